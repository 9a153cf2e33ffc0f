"""What a Tune actor runs. It is apart from the searcher, so that actors never import Optuna."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from ray import tune

from recombo.cluster.worker import prepare_process
from recombo.core.journal import Result, await_result
from recombo.core.storage import Storage
from recombo.experiment.checkpoints import TrainJob, finished_fit, newest_checkpoint, save_finished
from recombo.experiment.jobs import (
    DECIDING_STAGE,
    TRIAL_STAGES,
    TuningData,
    curve_steps,
    trial_stages,
)
from recombo.training.loop import DivergedError
from recombo.training.plan import FitPlan

POINT = "point/"


def run_trial(
    config: dict[str, Any], data: list[TuningData], storage: Storage, use_gpu: bool, group: Any
) -> None:
    plan, own = FitPlan.from_json(config["plan"]), data[config["repeat"]]
    place = storage / config["name"]
    points = _on_group(plan, own, place, group) if group else _here(plan, own, place, use_gpu)
    try:
        for point in points:
            named = {POINT + name: value for name, value in point.items()}
            tune.report({"val_unseen": point["val_unseen"], **named})
    except DivergedError as error:
        tune.report({"val_unseen": 0.0, "failure": str(error)})


def _here(
    plan: FitPlan, data: TuningData, place: Storage, use_gpu: bool
) -> Iterator[dict[str, float]]:
    for point, fit in trial_stages(plan, data, prepare_process(use_gpu)):
        if fit.step == plan.steps:
            save_finished(place, fit, [])
        yield point


def _on_group(
    plan: FitPlan, data: TuningData, place: Storage, group: Any
) -> Iterator[dict[str, float]]:
    """One Ray Train run up to ASHA's decision, and another if the trial goes on."""
    from recombo.cluster.training import fit_on_ray

    reported = 0
    for until in sorted({*curve_steps(plan, TRIAL_STAGES)[DECIDING_STAGE - 1 :][:1], plan.steps}):
        if not _reached(until, place):
            fit_on_ray(TrainJob(plan, data.train, data), place, until, group)
        curve = await_result(place, partial(_reached, until)).notes
        yield from curve[reported:]
        reported = len(curve)


def _reached(step: int, place: Storage) -> Result | None:
    found = finished_fit(place) or newest_checkpoint(place)
    # A trial of one worker keeps no curve there.
    return found if found and found.notes and found.notes[-1]["step"] >= step else None
