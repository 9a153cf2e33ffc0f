"""Units of work that run the same in this process or on a Ray worker."""

from collections.abc import Iterator
from dataclasses import dataclass

from recombo.core.journal import Result
from recombo.data.schema import Samples
from recombo.data.shards import Shards
from recombo.experiment.search_choice import trial_scores
from recombo.models.build import Model
from recombo.training.loop import DivergedError, Fit, fit_model
from recombo.training.plan import FitPlan

TRIAL_STAGES = 4
# A weak trial is stopped halfway. Replay starts at 30% of a fit, so the first stage says little.
DECIDING_STAGE = 2
_CURVE_POINTS, _FOLD_ROWS = 25, 1000
Curve = list[dict[str, float]]


@dataclass(frozen=True)
class TuningData:
    train: Shards
    val_unseen: Shards
    val_seen: Shards

    def parts(self) -> tuple[Shards, Samples]:
        """As a fold has them: the rows to fit on, and the rows to test."""
        tested = [own.sample().at_most(_FOLD_ROWS) for own in (self.val_unseen, self.val_seen)]
        return self.train, Samples.joined(tested)

    def scores(self, model: Model, plan: FitPlan) -> dict[str, float]:
        return trial_scores(model, plan, self.val_unseen.sample(), self.val_seen.sample())


def curve_steps(plan: FitPlan, points: int = _CURVE_POINTS) -> list[int]:
    """The steps at which a fit notes how it is doing. The last is the end."""
    return sorted({-(-plan.steps * point // points) for point in range(1, points + 1)})


def trial_point(fit: Fit, losses: dict[str, float], data: TuningData) -> dict[str, float]:
    stage = TRIAL_STAGES * fit.step // fit.plan.steps
    return {"stage": stage, "step": fit.step, **losses, **data.scores(fit.snapshot(), fit.plan)}


def trial_stages(
    plan: FitPlan, data: TuningData, device: str
) -> Iterator[tuple[dict[str, float], Fit]]:
    """Trains in equal stages, and scores each on the validation rows."""
    fit = Fit(plan, data.train, device)
    for step in curve_steps(plan, TRIAL_STAGES):
        yield trial_point(fit, fit.run_until(step), data), fit


def score_plan(plan: FitPlan, data: TuningData, device: str) -> Result:
    try:
        return Result(notes=data.scores(fit_model(plan, data.train, device), plan))
    except DivergedError:
        return Result(notes={"val_unseen": -1.0, "val_seen": -1.0})


def fit_weights(plan: FitPlan, training: Shards, device: str) -> Result:
    return Result(fit_model(plan, training, device).weights())
