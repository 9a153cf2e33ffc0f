"""Training that saves checkpoints and resumes from the latest one, on any number of workers."""

from collections.abc import Callable, Iterator

import torch

from recombo.core.storage import Storage, await_result
from recombo.training.jobs import TRIAL_STAGES, Curve, Job, Trained, curve_steps, trial_point
from recombo.training.loop import Resumable

_CHECKPOINT_PREFIX = "checkpoint-"
_MODEL_FILE = "model"
_STEP_FILE = "step"
# The previous checkpoint is the fallback if the latest is damaged.
_MAX_CHECKPOINTS = 2


def load_finished_fit(folder: Storage) -> Trained | None:
    """None if training is not done."""
    return (folder / _MODEL_FILE).load()


def await_fit(folder: Storage) -> Trained:
    """Load a fit that a worker has finished, waiting for it to appear in shared storage."""
    return await_result(folder, load_finished_fit)


def save_finished_fit(folder: Storage, fit: Resumable, curve: Curve) -> None:
    (folder / _MODEL_FILE).save(Trained(fit.weights(), curve))


def load_latest_checkpoint(folder: Storage) -> Trained | None:
    """Load the latest checkpoint that is not damaged, if there is one."""
    for name in _list_checkpoints(folder):
        if checkpoint := (folder / name).load():
            return checkpoint
    return None


def read_steps_done(folder: Storage) -> int:
    return int((folder / _STEP_FILE).read() or 0)


def _list_checkpoints(folder: Storage) -> list[str]:
    """List the checkpoints' file names, latest first, without partly written files."""
    names = [name for name in folder.names() if name.removeprefix(_CHECKPOINT_PREFIX).isdigit()]
    return names[::-1]


def train_with_checkpoints(
    job: Job,
    folder: Storage,
    stop_step: int,
    checkpoint_every: int,
    report: Callable[[dict[str, float]], object] = lambda point: None,
    device: torch.device | str = "cpu",
    rank: int = 0,
    world_size: int = 1,
) -> Iterator[None]:
    """Train from the latest checkpoint in `folder` up to `stop_step`. Only rank 0 writes files.

    This is a generator that yields after each step, so that `run_interleaved` can alternate fits.
    `report` receives the step and the losses at each point of the learning curve.
    """
    plan = job.plan
    fit = job.start(device, rank, world_size)
    curve: Curve = []
    # Rank 0 decides for all, because a shared folder may look different from each node.
    shared = [load_latest_checkpoint(folder) if rank == 0 else None]
    if world_size > 1:
        torch.distributed.broadcast_object_list(shared)
    if checkpoint := shared.pop():
        fit.restore(checkpoint.weights)
        curve = checkpoint.curve
    if job.validation:
        report_steps = curve_steps(plan, TRIAL_STAGES)
    else:
        checkpoint_steps = range(checkpoint_every, plan.steps, checkpoint_every)
        report_steps = sorted({*curve_steps(plan), *checkpoint_steps})
    for step in report_steps:
        if not fit.step < step <= stop_step:
            continue
        yield from fit.steps_until(step)
        losses = fit.losses()
        point = {"step": step, **losses}
        if rank == 0:
            curve.append(trial_point(job, fit, losses) if job.validation else point)
            (folder / _STEP_FILE).write(str(step).encode())
            if step < plan.steps and (job.validation or step % checkpoint_every == 0):
                _save_checkpoint(folder, fit, curve)
        report(point)
    if rank == 0 and fit.step == plan.steps:
        save_finished_fit(folder, fit, curve)
        folder.keep_only({_MODEL_FILE, _STEP_FILE})


def _save_checkpoint(folder: Storage, fit: Resumable, curve: Curve) -> None:
    name = f"{_CHECKPOINT_PREFIX}{fit.step:09d}"
    (folder / name).save(Trained(fit.state(), curve))
    # A later checkpoint can only be a damaged one, so it does not count towards the limit.
    names_so_far = [other for other in _list_checkpoints(folder) if other <= name]
    for old_name in names_so_far[_MAX_CHECKPOINTS:]:
        (folder / old_name).remove()
