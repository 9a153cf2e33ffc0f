"""The ordinary network: the encoders, data and steps of g, h and f, with cross-entropy alone."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from recombo.core.record import Progress
from recombo.execution.backend import Backend, Call
from recombo.methods.base import FitContext, Options, Tuning
from recombo.methods.network import Network, network_options, plan_of
from recombo.training.plan import LossSpec
from recombo.tuning.trials import Trial, score_plan

_MANY_LEVELS_WEIGHT_DECAY = 1.0


class Plain(Network):
    """Tuned over the learning rate and weight decay, with as many trials as g, h and f get."""

    description = "An ordinary network."
    is_gated = False

    def candidates(self, context: FitContext) -> list[Options]:
        planner, trials = context.planner, context.settings.tune.trials
        variants = planner.variants()
        plan = planner.plan_from_scratch(variants[0], norm_weight=0.0, alpha=0.0, seed=context.seed)
        spec = replace(plan.model, composition=None, prior_scale=None, structure=None)
        spec = replace(spec, target=planner.target.supervised().name)
        if spec.encoder == "linear" and planner.has_many_levels:
            # With few rows for each of many levels, a deeper or freer network only overfits.
            spec = replace(spec, encoder="residual")
            plan = replace(plan, weight_decay=max(plan.weight_decay, _MANY_LEVELS_WEIGHT_DECAY))
        elif spec.encoder == "linear":
            # A hidden layer is what this rival has over the linear ones.
            spec = replace(spec, encoder="mlp")
        plan = replace(plan, model=spec, loss=LossSpec(), memory=1)
        augments = dict.fromkeys(variant.augment for variant in variants)
        plans = [replace(plan, augment=augment) for augment in augments]
        random = np.random.default_rng([plan.seed, 3])
        for _ in range(trials):
            rate = plan.learning_rate * 10 ** random.uniform(-1, 0.4)
            decay = 10 ** random.uniform(-3, 0)
            plans.append(replace(plan, learning_rate=rate, weight_decay=decay))
        return [network_options(plan) for plan in plans[: max(trials, 1)]]

    def tune(
        self, contexts: Sequence[FitContext], backend: Backend, progress: Progress
    ) -> list[Tuning]:
        """Gives each candidate one short trial, since folds for them all would take too long."""
        return [self._run_trials(context, backend, progress) for context in contexts]

    def _run_trials(self, context: FitContext, backend: Backend, progress: Progress) -> Tuning:
        candidates = self.candidates(context)
        if len(candidates) == 1 or not context.can_tune:
            return Tuning(candidates[:1])
        short_plans = [plan_of(self.fold_options(options, context)) for options in candidates]
        calls = [Call(score_plan, (plan, context.tuning_split)) for plan in short_plans]
        variant = context.planner.variants()[0]
        trials = [
            Trial(variant, plan_of(options), curve=[result.notes])
            for options, result in zip(candidates, backend.run(calls, progress), strict=True)
        ]
        best = max(trials, key=lambda trial: trial.score)
        return Tuning([network_options(best.plan)], trials, best)


def with_seen_softmax(tuning: Tuning) -> Options:
    """The tuned network, trained with the seen-combination softmax instead."""
    plan = plan_of(tuning.candidates[0])
    return network_options(replace(plan, loss=LossSpec(seen_softmax=True)))


def best_on_seen(tuning: Tuning) -> Options:
    """The options of the trial that did best on rows of seen combinations."""
    if not tuning.trials:
        return tuning.candidates[0]
    return network_options(max(tuning.trials, key=lambda trial: trial.curve[-1]["val_seen"]).plan)
