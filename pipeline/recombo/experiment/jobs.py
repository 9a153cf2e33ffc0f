"""Units of work that run the same in this process or on a Ray worker."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from recombo.core.journal import Result
from recombo.data.shards import Shards
from recombo.experiment.search_choice import trial_scores
from recombo.models.build import Model
from recombo.search.answers import LocalSearcher
from recombo.training.loop import DivergedError, Fit, fit_model
from recombo.training.plan import FitPlan

TRIAL_STAGES = 4
# A weak trial is stopped halfway. Replay starts at 30% of a fit, so the first stage says little.
DECIDING_STAGE = 2
_CURVE_POINTS = 25
Curve = list[dict[str, float]]


@dataclass(frozen=True)
class TuningData:
    train: Shards
    val_unseen: Shards
    val_seen: Shards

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


def fit_and_predict(
    plan: FitPlan, training: Shards, tests: dict[str, Shards], device: str
) -> Result:
    search = LocalSearcher(fit_model(plan, training, device))
    return Result(
        {
            split: np.concatenate([search(shard.read()).outputs[0] for shard in own.input_shards()])
            for split, own in tests.items()
        }
    )
