"""Fits and tuning trials as jobs, which run the same in this process and on a Ray worker.

A job saves checkpoints, and resumes from the latest one on any number of workers.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, ClassVar, Protocol

import torch

from recombo.core.progress import Log, Progress, Record
from recombo.core.serialization import Storable
from recombo.core.storage import Storage, await_result
from recombo.data.shards import Shards
from recombo.data.splitting.folds import Rows
from recombo.training.architectures import Weights
from recombo.training.batches import Examples
from recombo.training.config import TrainConfig
from recombo.training.loop import DivergedError, Resumable, Trainer, run_interleaved

# The shares of its steps after which a trial is scored. Earlier scores rank trials poorly.
RUNGS = (1 / 4, 1 / 2, 1)
_CURVE_POINTS = 25
# Each point has a step, and the losses or scores at that step.
Curve = list[dict[str, float]]
_CHECKPOINT_PREFIX = "checkpoint-"
_MODEL_FILE = "model"
_CURVE_FILE = "curve"
_FAILURE_FILE = "failure"
# The previous checkpoint is the fallback if the latest is damaged.
_MAX_CHECKPOINTS = 2


class Plan(Protocol):
    """The hyperparameters of one fit, as a frozen dataclass of plain values."""

    @property
    def steps(self) -> int: ...


class TrialScores(Protocol):
    def summary(self) -> dict[str, float]:
        """`val_unseen`, `val_seen` and `score`."""

    def resampled(self) -> list[float]:
        """`score` on each of some bootstrap resamples of the rows."""


# Scores the loop that a trial's `start` returned. Its repr identifies the rows and the metric.
Validation = Callable[[Any], TrialScores]


class Job(Protocol):
    """One fit. Its repr identifies all that its result depends on, for the journal."""

    # Whether it is small enough to take turns with other fits on one GPU.
    can_interleave: ClassVar[bool]

    @property
    def plan(self) -> Plan: ...

    @property
    def validation(self) -> Validation | None:
        """Only a tuning trial has one."""

    @property
    def name(self) -> str:
        """For its task and its logged curve."""

    def start(self, device: torch.device | str, rank: int = 0, workers: int = 1) -> Resumable:
        """Builds the loop at step zero. With several workers, a process group must exist."""


@dataclass(frozen=True)
class TrainJob:
    """A `Job` that trains g, h and f, or a plain network."""

    plan: TrainConfig
    rows: Rows
    validation: Validation | None = None
    name: str = field(default="fit", repr=False)
    can_interleave: ClassVar[bool] = True

    def start(self, device: torch.device | str, rank: int = 0, workers: int = 1) -> Trainer:
        return Trainer(self.plan, training_source(self.rows, self.plan), device, rank, workers)


@dataclass(frozen=True)
class Trained(Storable):
    """The weights of a finished fit, or the whole state of a checkpoint, and the curve so far."""

    weights: Weights
    curve: Curve
    # A finished trial's `TrialScores.resampled`.
    resampled: Sequence[float] = ()


@dataclass(frozen=True)
class Segment:
    """A trial's training from its latest checkpoint in `folder` to one of its rungs."""

    name: str
    job: Job
    folder: Storage
    stop_step: int

    def train(self, device: str) -> None:
        steps = train_with_checkpoints(self.job, self.folder, self.stop_step, device=device)
        run_interleaved([steps])

    @contextmanager
    def recording_divergence(self) -> Iterator[None]:
        try:
            yield
        except DivergedError as error:
            (self.folder / _FAILURE_FILE).save(str(error))

    def result(self) -> tuple[Curve, str | None] | None:
        """The curve up to the rung, and why it diverged if it did. None if it has yet to run."""
        curve = [point for point in read_curve(self.folder) if point["step"] <= self.stop_step]
        if curve and curve[-1]["step"] == self.stop_step:
            is_whole = self.stop_step < self.job.plan.steps or load_finished_fit(self.folder)
            return (curve, None) if is_whole else None
        return (curve, failure) if (failure := (self.folder / _FAILURE_FILE).load()) else None

    def remove_checkpoints(self) -> None:
        self.folder.keep_only({_MODEL_FILE, _CURVE_FILE, _FAILURE_FILE})


def training_source(rows: Rows, plan: TrainConfig) -> Examples | Shards:
    """Rows in the form that `Trainer` takes. Only files can be streamed."""
    return (
        rows
        if isinstance(rows, Shards)
        else Examples.from_samples(rows.sample(), plan.model.target)
    )


def rung_steps(plan: Plan) -> list[int]:
    return [math.ceil(share * plan.steps) for share in RUNGS]


def fit_interleaved(
    fits: Sequence[tuple[Job, Storage]],
    checkpoint_every: int,
    device: str,
    report: Callable[[dict[str, float]], object] = lambda point: None,
) -> None:
    """Trains the unfinished jobs in this process. Small ones alternate at every step."""
    steps = [
        train_with_checkpoints(job, folder, job.plan.steps, checkpoint_every, report, device)
        for job, folder in fits
        if not load_finished_fit(folder)
    ]
    can_interleave = all(job.can_interleave for job, _ in fits)
    run_interleaved(steps if can_interleave else [chain.from_iterable(steps)])


def report_fits(fits: Sequence[tuple[Job, Storage]], progress: Progress, log: Log) -> float:
    """Logs the curves so far, updates the progress, and returns the steps that are done."""
    curves = [read_curve(folder) for _, folder in fits]
    log(Record(curves={f"{job.name}.": c for (job, _), c in zip(fits, curves, strict=True)}))
    steps = sum(curve[-1]["step"] for curve in curves if curve)
    progress(steps, sum(job.plan.steps for job, _ in fits))
    return steps


def load_finished_fit(folder: Storage) -> Trained | None:
    """None if training is not done."""
    return (folder / _MODEL_FILE).load()


def await_fit(folder: Storage) -> Trained:
    """Load a fit that a worker has finished, waiting for it to appear in shared storage."""
    return await_result(folder, load_finished_fit)


def load_latest_checkpoint(folder: Storage) -> Trained | None:
    """Load the latest checkpoint that is not damaged, if there is one."""
    for name in _list_checkpoints(folder):
        if checkpoint := (folder / name).load():
            return checkpoint
    return None


def read_curve(folder: Storage) -> Curve:
    """The curve of a fit that may still be running."""
    return (folder / _CURVE_FILE).load() or []


def _list_checkpoints(folder: Storage) -> list[str]:
    """List the checkpoints' file names, latest first, without partly written files."""
    names = [name for name in folder.names() if name.removeprefix(_CHECKPOINT_PREFIX).isdigit()]
    return names[::-1]


def train_with_checkpoints(
    job: Job,
    folder: Storage,
    stop_step: int,
    checkpoint_every: int = 1,
    report: Callable[[dict[str, float]], object] = lambda point: None,
    device: torch.device | str = "cpu",
    rank: int = 0,
    world_size: int = 1,
) -> Iterator[None]:
    """Train from the latest checkpoint in `folder` up to `stop_step`. Only rank 0 writes files.

    This is a generator that yields after each step, so that `run_interleaved` can alternate fits.
    `report` receives the step and the losses at each point of the learning curve. A trial saves
    checkpoints at its rungs alone.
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
    rungs = rung_steps(plan) if job.validation else []
    checkpoint_steps = rungs or range(checkpoint_every, plan.steps, checkpoint_every)
    curve_steps = (math.ceil(plan.steps * n / _CURVE_POINTS) for n in range(1, _CURVE_POINTS + 1))
    for step in sorted({*curve_steps, *checkpoint_steps}):
        if not fit.step < step <= stop_step:
            continue
        yield from fit.steps_until(step)
        point = {"step": step, **fit.losses()}
        if rank == 0:
            scores = job.validation(fit) if job.validation and step in rungs else None
            curve.append(point | (scores.summary() if scores else {}))
            if step == plan.steps:
                resampled = scores.resampled() if scores else []
                (folder / _MODEL_FILE).save(Trained(fit.weights(), curve, resampled))
                folder.keep_only({_MODEL_FILE, _CURVE_FILE})
            elif step in checkpoint_steps:
                _save_checkpoint(folder, fit, curve)
            # Last, so that whoever reads a point finds its checkpoint too.
            (folder / _CURVE_FILE).save(curve)
        report(point)


def _save_checkpoint(folder: Storage, fit: Resumable, curve: Curve) -> None:
    name = f"{_CHECKPOINT_PREFIX}{fit.step:09d}"
    (folder / name).save(Trained(fit.state(), curve))
    # A later checkpoint can only be a damaged one, so it does not count towards the limit.
    names_so_far = [other for other in _list_checkpoints(folder) if other <= name]
    for old_name in names_so_far[_MAX_CHECKPOINTS:]:
        (folder / old_name).remove()
