"""A fit that goes on from its newest whole checkpoint, on any number of workers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from recombo.core.journal import Result, await_result, load_result, save_result
from recombo.core.storage import Storage
from recombo.data.shards import Shards
from recombo.experiment.jobs import TRIAL_STAGES, Curve, TuningData, curve_steps, trial_point
from recombo.training.loop import Fit
from recombo.training.plan import FitPlan

_CHECKPOINT, _MODEL, _STEP = "checkpoint-", "model", "step"
# The one before the newest stands in if that is damaged.
_KEPT = 2


@dataclass(frozen=True)
class TrainJob:
    plan: FitPlan
    rows: Shards
    # Given for a tuning trial, which is scored at each of its stages.
    validation: TuningData | None = None


def finished_fit(place: Storage) -> Result | None:
    """The weights, with the curve as notes."""
    return load_result(place / _MODEL)


def await_fit(place: Storage) -> Result:
    """A fit that a worker has finished."""
    return await_result(place, finished_fit)


def save_finished(place: Storage, fit: Fit, curve: Curve) -> None:
    save_result(place / _MODEL, Result(fit.snapshot().weights(), curve))


def newest_checkpoint(place: Storage) -> Result | None:
    return next(filter(None, (load_result(place / name) for name in _checkpoints(place))), None)


def steps_done(place: Storage) -> int:
    return int((place / _STEP).read() or 0)


def _checkpoints(place: Storage) -> list[str]:
    """Newest first."""
    whole = [name for name in place.names() if name.removeprefix(_CHECKPOINT).isdigit()]
    return whole[::-1]


def continuing_fit(
    job: TrainJob,
    place: Storage,
    until: int,
    checkpoint_every: int,
    report: Callable[[dict[str, float]], object] = lambda point: None,
    device: torch.device | str = "cpu",
    rank: int = 0,
    workers: int = 1,
) -> Iterator[None]:
    """Yields after each step, for `take_turns`."""
    plan = job.plan
    fit, curve = Fit(plan, job.rows, device, rank, workers), []
    if checkpoint := newest_checkpoint(place):
        fit.restore(checkpoint.arrays)
        curve = checkpoint.notes
    marks = curve_steps(plan, TRIAL_STAGES) if job.validation else curve_steps(plan)
    if not job.validation:
        marks = sorted({*marks, *range(checkpoint_every, plan.steps, checkpoint_every)})
    for step in (mark for mark in marks if fit.step < mark <= until):
        yield from fit.steps_until(step)
        losses = fit.losses()
        point = {"step": step, **losses}
        if rank == 0:
            curve.append(trial_point(fit, losses, job.validation) if job.validation else point)
            (place / _STEP).write(str(step).encode())
            if step < plan.steps and (job.validation or step % checkpoint_every == 0):
                _save_checkpoint(place, fit, curve)
        report(point)
    if rank == 0 and fit.step == plan.steps:
        save_finished(place, fit, curve)
        place.keep_only({_MODEL, _STEP})


def _save_checkpoint(place: Storage, fit: Fit, curve: Curve) -> None:
    name = f"{_CHECKPOINT}{fit.step:09d}"
    save_result(place / name, Result(fit.state(), curve))
    for old in [other for other in _checkpoints(place) if other <= name][_KEPT:]:
        (place / old).remove()
