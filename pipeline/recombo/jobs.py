"""Units of work that run the same in this process or on a Ray worker."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from recombo.calibration import trial_scores
from recombo.data.schema import Samples
from recombo.models.slot_model import SlotModel, Weights
from recombo.search import predict
from recombo.training.loop import DivergedError, Fit, fit_model
from recombo.training.plan import FitPlan

TRIAL_STAGES = 4
_CURVE_POINTS = 25
Curve = list[dict[str, float]]


@dataclass(frozen=True)
class TuningData:
    train: Samples
    val_unseen: Samples
    val_seen: Samples


@dataclass(frozen=True)
class Trained:
    weights: Weights
    curve: Curve


def prepare_process(threads: int = 1) -> str:
    """Sets up a worker for repeatable, fast arithmetic, and names the device that it was given."""
    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)
    return "cuda" if torch.cuda.is_available() else "cpu"


def curve_steps(plan: FitPlan) -> list[int]:
    """The steps at which a final fit notes its losses. The last is the end."""
    return sorted(
        {-(-plan.steps * point // _CURVE_POINTS) for point in range(1, _CURVE_POINTS + 1)}
    )


def trial_stages(
    plan: FitPlan, data: TuningData, device: str
) -> Iterator[tuple[dict[str, float], SlotModel]]:
    """Trains in TRIAL_STAGES equal stages, and scores each on the validation rows."""
    fit = Fit(plan, data.train.inputs, data.train.labels, device)
    for stage in range(1, TRIAL_STAGES + 1):
        losses = fit.run_until(-(-plan.steps * stage // TRIAL_STAGES))
        model = fit.snapshot()
        scores = trial_scores(model, plan, data.val_unseen, data.val_seen)
        yield {"stage": stage, "step": fit.step, **losses, **scores}, model


def score_plan(plan: FitPlan, data: TuningData, device: str) -> dict[str, float]:
    try:
        model = fit_model(plan, data.train.inputs, data.train.labels, device)
    except DivergedError:
        return {"val_unseen": -1.0, "val_seen": -1.0}
    return trial_scores(model, plan, data.val_unseen, data.val_seen)


def fit_weights(plan: FitPlan, training: Samples, device: str) -> Weights:
    return fit_model(plan, training.inputs, training.labels, device).weights()


def fit_and_predict(
    plan: FitPlan, training: Samples, tests: Sequence[np.ndarray], device: str
) -> list[np.ndarray]:
    model = fit_model(plan, training.inputs, training.labels, device)
    return [predict(model, inputs).labels[0] for inputs in tests]
