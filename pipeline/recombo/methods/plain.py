"""The same encoders, data and steps as g, h and f, with the prediction loss alone."""

from dataclasses import replace

import numpy as np

from recombo.methods.base import Options, Setting
from recombo.methods.slots import Network, options_of
from recombo.training.plan import FitPlan, LossSpec


class Plain(Network):
    is_gated = False

    def candidates(self, setting: Setting) -> list[Options]:
        """As many as g, h and f have trials, over the learning rate and the weight decay."""
        spec = replace(setting.plan.model, composition=None, prior_scale=None, structure=None)
        spec = replace(spec, target=setting.target.name)
        # A hidden layer is what this rival has over the linear ones.
        spec = replace(spec, encoder="mlp") if spec.encoder == "linear" else spec
        plan = replace(setting.plan, model=spec, loss=LossSpec(), memory=1)
        random = np.random.default_rng([plan.seed, 3])
        starts = [replace(plan, augment=augment) for augment in setting.augments]
        drawn = [
            replace(
                plan,
                learning_rate=plan.learning_rate * 10 ** random.uniform(-1, 0.4),
                weight_decay=10 ** random.uniform(-3, 0),
            )
            for _ in range(setting.trials)
        ]
        return [options_of(own) for own in (starts + drawn)[: max(setting.trials, 1)]]


def with_seen_softmax(options: Options) -> Options:
    return options_of(replace(FitPlan.from_json(options["plan"]), loss=LossSpec(seen_softmax=True)))
