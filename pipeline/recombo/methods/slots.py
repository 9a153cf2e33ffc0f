"""Li's method: g, the latent search through h, then f. The plain networks are special cases."""

from dataclasses import asdict

import numpy as np
import torch

from recombo.core.journal import Result
from recombo.data.shards import Shards
from recombo.methods.base import Method, Options, Scorer, Scores, Setting, Training
from recombo.methods.grid import Grid
from recombo.models.build import frozen
from recombo.search.answers import local_searcher
from recombo.search.objective import SearchSpec
from recombo.training.examples import Examples
from recombo.training.loop import fit_model
from recombo.training.plan import FitPlan


def options_of(plan: FitPlan, search: SearchSpec = SearchSpec()) -> Options:  # noqa: B008 (frozen)
    return {"plan": asdict(plan), "search": asdict(search)}


class Network(Method):
    reads_features = False
    is_network = True

    def shortened(self, options: Options, setting: Setting) -> Options:
        return {**options, "plan": {**options["plan"], "steps": setting.trial_steps}}

    def fit(self, options: Options, training: Training, device: str) -> Result:
        plan, rows = FitPlan.from_json(options["plan"]), training.rows
        source = rows if isinstance(rows, Shards) else Examples.of(rows, plan.model.target)
        return Result(fit_model(plan, source, device).weights(), options)

    def scorer(self, fitted: Result, grid: Grid, device: str, precision: str) -> Scorer:
        spec, search = FitPlan.from_json(fitted.notes["plan"]).model, fitted.notes["search"]
        searcher = local_searcher(spec, fitted.arrays, precision, device)
        model = frozen(spec, fitted.arrays)

        def scores(rows: np.ndarray) -> Scores:
            found = searcher(rows, [SearchSpec(**search)])
            if not model.target.names_levels:
                return Scores(found.outputs[0], None, found.confidence[0], found.steps[0])
            logits = torch.cat(model.get_submodule("f")(torch.from_numpy(found.slots[0])), 1)
            return Scores(grid.from_levels(logits.double().numpy()), search_steps=found.steps[0])

        return scores


class Slots(Network):
    """The stages `tune`, `train` and `infer` choose its options, so it proposes none."""

    def candidates(self, setting: Setting) -> list[Options]:
        return []

    def companions(self, fitted: Result) -> dict[str, Result]:
        plan = FitPlan.from_json(fitted.notes["plan"])
        if plan.model.composition is None:
            return {}
        return {"encoder_only": Result(fitted.arrays, options_of(plan))}
