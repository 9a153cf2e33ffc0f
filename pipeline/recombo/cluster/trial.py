"""The function that a Tune actor runs. It has its own module, so that actors skip Optuna."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from ray import tune

from recombo.cluster.worker import prepare_process
from recombo.core.journal import Result, await_result
from recombo.core.storage import Storage
from recombo.execution.checkpoints import (
    load_finished_fit,
    load_latest_checkpoint,
    save_finished_fit,
)
from recombo.training.loop import DivergedError
from recombo.tuning.jobs import Job
from recombo.tuning.trials import (
    DECIDING_STAGE,
    TRIAL_STAGES,
    curve_steps,
    trial_stages,
)

if TYPE_CHECKING:
    from recombo.cluster.training import WorkerGroup

# Marks the values of a learning-curve point among the keys that Tune adds to a result.
POINT_PREFIX = "point/"


def run_trial(
    config: dict[str, Any],
    job_factories: list[Callable[[Any], Job]],
    storage: Storage,
    use_gpu: bool,
    group: "WorkerGroup | None",
) -> None:
    """Train one trial, and report each point of its learning curve, or its failure, to Tune."""
    job = job_factories[config["repeat"]](config["plan"])
    folder = storage / config["name"]
    points = _train_with_ddp(job, folder, group) if group else _train_alone(job, folder, use_gpu)
    try:
        for point in points:
            tune.report({POINT_PREFIX + name: value for name, value in point.items()})
    except DivergedError as error:
        tune.report({"failure": str(error)})


def _train_alone(job: Job, folder: Storage, use_gpu: bool) -> Iterator[dict[str, float]]:
    for point, fit in trial_stages(job, prepare_process(use_gpu)):
        if fit.step == job.plan.steps:
            save_finished_fit(folder, fit, curve=[])
        yield point


def _train_with_ddp(job: Job, folder: Storage, group: "WorkerGroup") -> Iterator[dict[str, float]]:
    """Run Ray Train up to the early-stopping decision, and again if the trial continues."""
    from recombo.cluster.training import fit_on_ray

    # A slice, because a very short trial has too few stages to reach the decision.
    decision_steps = curve_steps(job.plan, TRIAL_STAGES)[DECIDING_STAGE - 1 : DECIDING_STAGE]
    points_reported = 0
    for stop_step in sorted({*decision_steps, job.plan.steps}):
        if not _load_if_reached(stop_step, folder):
            fit_on_ray(job, folder, stop_step, group)
        curve = await_result(folder, partial(_load_if_reached, stop_step)).notes
        yield from curve[points_reported:]
        points_reported = len(curve)


def _load_if_reached(step: int, folder: Storage) -> Result | None:
    """Load the finished fit or the latest checkpoint, if its learning curve reaches `step`."""
    saved = load_finished_fit(folder) or load_latest_checkpoint(folder)
    # A single-worker trial saves an empty curve.
    return saved if saved and saved.notes and saved.notes[-1]["step"] >= step else None
