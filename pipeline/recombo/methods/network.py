"""What the methods that train a PyTorch model share. Their options are a plan and a search."""

from dataclasses import asdict

import numpy as np

from recombo.core.journal import Result
from recombo.methods.base import FitContext, Method, Options, Scorer, Scores, TrainingSet
from recombo.methods.grid import Grid
from recombo.models.build import frozen
from recombo.models.targets import Target
from recombo.search.answers import local_searcher
from recombo.search.objective import SearchSpec
from recombo.training.plan import FitPlan
from recombo.tuning.trials import Trial, fit_weights


def network_options(plan: FitPlan, search: SearchSpec | None = None) -> Options:
    return {"plan": asdict(plan), "search": asdict(search or SearchSpec())}


def plan_of(options: Options) -> FitPlan:
    return FitPlan.from_json(options["plan"])


class Network(Method):
    """A method whose fit is a model's weights, with its options as the notes."""

    reads_features = False
    is_network = True
    is_thread_safe = False

    def applies_to(self, target: Target, level_counts: tuple[int, ...]) -> bool:
        return True

    def fold_options(self, options: Options, context: FitContext) -> Options:
        return {**options, "plan": asdict(context.planner.trial_plan(plan_of(options)))}

    def fit(self, options: Options, training: TrainingSet, device: str) -> Result:
        return Result(fit_weights(plan_of(options), training.rows, device).arrays, options)

    def scorer(self, fitted: Result, grid: Grid, device: str, precision: str) -> Scorer:
        spec = plan_of(fitted.notes).model
        search = SearchSpec(**fitted.notes["search"])
        searcher = local_searcher(spec, fitted.arrays, precision, device)
        model = frozen(spec, fitted.arrays)

        def score(rows: np.ndarray) -> Scores:
            result = searcher(rows, [search])
            logits = model.target.level_logits(model, result.slots[0])
            if logits is None:
                return Scores(result.outputs[0], None, result.confidence[0], result.steps[0])
            return Scores(grid.from_level_logits(logits), search_steps=result.steps[0])

        return score


def trial_fit(trial: Trial | None) -> Result | None:
    """The fit of a trial that ran to its end."""
    if trial is None or trial.weights is None:
        return None
    return Result(trial.weights, network_options(trial.plan))
