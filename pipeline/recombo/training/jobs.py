"""Fits and hyperparameter searches as jobs, which run the same in this process and on Ray.

A fit saves checkpoints, and resumes from the latest one on any number of workers.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, ClassVar, Protocol, Self

import numpy as np
import torch

from recombo.core.errors import RecomboError
from recombo.core.progress import Log, Progress, Record
from recombo.core.serialization import Storable
from recombo.core.space import Space, Values
from recombo.core.storage import Journal, Storage, await_result
from recombo.training.architectures import Weights
from recombo.training.loop import DivergedError, Resumable, Trainer, run_interleaved

# The fractions of training at which trials are compared. Earlier scores rank them poorly.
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

# How many standard errors a trial must lead the starting values by, to replace them.
_STANDARD_ERRORS = 2


class TrialScores(Protocol):
    def summary(self) -> dict[str, float]:
        """`val_unseen`, `val_seen` and `score`."""

    def resampled(self) -> list[float]:
        """`score` on each of some bootstrap resamples of the rows."""


# Scores the loop that a trial's `start` returned. Its repr identifies the rows and the metric.
Validation = Callable[[Any], TrialScores]


@dataclass(frozen=True)
class Job:
    """One fit. Its repr identifies all that its result depends on, for the journal."""

    # The hyperparameters, `steps` among them, as a frozen dataclass of plain values.
    plan: Any
    rows: Any
    # Only a tuning trial has one.
    validation: Validation | None = None
    # The name of its Ray task and of its logged curve.
    name: str = field(default="fit", repr=False)
    # Whether it is small enough to take turns with other fits on one GPU.
    can_interleave: ClassVar[bool] = False

    def start(self, device: torch.device | str, rank: int = 0, workers: int = 1) -> Resumable:
        """Builds the loop at step zero. With several workers, a process group must exist."""
        raise NotImplementedError


class TrainJob(Job):
    """Trains g, h and f, or a plain network, from a `TrainConfig`."""

    can_interleave = True

    def start(self, device: torch.device | str, rank: int = 0, workers: int = 1) -> Trainer:
        return Trainer(self.plan, self.rows, device, rank, workers)


@dataclass(frozen=True)
class Trained(Storable):
    """The weights of a finished fit, or the whole state of a checkpoint, and the curve so far."""

    weights: Weights
    curve: Curve
    # A finished trial's `TrialScores.resampled`.
    resampled: Sequence[float] = ()


def rung_steps(plan: Any) -> list[int]:
    return [math.ceil(share * plan.steps) for share in RUNGS]


@dataclass(frozen=True)
class Segment:
    """A job's training from its latest checkpoint in `folder`, to its end or to a trial's rung."""

    name: str
    job: Job
    folder: Storage
    stop_step: int

    def steps(
        self,
        checkpoint_every: int,
        device: torch.device | str = "cpu",
        rank: int = 0,
        workers: int = 1,
        on_point: Callable[[], object] = lambda: None,
    ) -> Iterator[None]:
        """Trains, and yields after each step, so that `run_interleaved` can alternate fits.

        Only rank 0 writes files. A trial saves checkpoints at its rungs alone.
        """
        job, plan = self.job, self.job.plan
        # Rank 0 decides for all, because a shared folder may look different from each node.
        shared = [(self.is_done(), self.latest_checkpoint()) if rank == 0 else (False, None)]
        if workers > 1:
            torch.distributed.broadcast_object_list(shared)
        is_done, checkpoint = shared.pop()
        if is_done:
            return
        fit, curve = job.start(device, rank, workers), checkpoint.curve if checkpoint else []
        if checkpoint:
            fit.restore(checkpoint.weights)
        del checkpoint
        if rank == 0:
            (self.folder / _CURVE_FILE).save(curve)
        rungs = rung_steps(plan) if job.validation else []
        checkpoint_steps = rungs or range(checkpoint_every, plan.steps, checkpoint_every)
        points = (math.ceil(plan.steps * n / _CURVE_POINTS) for n in range(1, _CURVE_POINTS + 1))
        for step in sorted({*points, *checkpoint_steps}):
            if not fit.step < step <= self.stop_step:
                continue
            yield from fit.steps_until(step)
            point = {"step": step, **fit.losses()}
            if rank == 0:
                scores = job.validation(fit) if job.validation and step in rungs else None
                curve.append(point | (scores.summary() if scores else {}))
                if step == plan.steps:
                    resampled = scores.resampled() if scores else []
                    (self.folder / _MODEL_FILE).save(Trained(fit.weights(), curve, resampled))
                elif step in checkpoint_steps:
                    self._save_checkpoint(fit, curve)
                # Saved last, so that every point on the curve already has its checkpoint.
                (self.folder / _CURVE_FILE).save(curve)
                on_point()
        if rank == 0 and fit.step == plan.steps:
            self.remove_checkpoints()

    @contextmanager
    def recording_divergence(self) -> Iterator[None]:
        try:
            yield
        except DivergedError as error:
            (self.folder / _FAILURE_FILE).save(str(error))

    def curve(self) -> Curve:
        """The points so far, up to `stop_step`."""
        points = (self.folder / _CURVE_FILE).load() or []
        return [point for point in points if point["step"] <= self.stop_step]

    def is_done(self) -> bool:
        has_arrived = any(point["step"] == self.stop_step for point in self.curve())
        is_last = self.stop_step == self.job.plan.steps
        return has_arrived and not (is_last and (self.folder / _MODEL_FILE).load() is None)

    def result(self) -> tuple[Curve, str | None] | None:
        """A trial's curve, and why it diverged if it did. None if it has yet to run."""
        if self.is_done():
            return self.curve(), None
        failure = (self.folder / _FAILURE_FILE).load()
        return (self.curve(), failure) if failure else None

    def finished_fit(self) -> Trained:
        """Loads the final weights, waiting for the file to appear in shared storage."""
        return await_result(self.folder, lambda folder: (folder / _MODEL_FILE).load())

    def latest_checkpoint(self) -> Trained | None:
        """Loads the latest checkpoint that is not damaged, if there is one."""
        return next(filter(None, ((self.folder / n).load() for n in self._checkpoints())), None)

    def _checkpoints(self) -> list[str]:
        """The file names, latest first, without partly written files."""
        names = reversed(self.folder.names())
        return [name for name in names if name.removeprefix(_CHECKPOINT_PREFIX).isdigit()]

    def _save_checkpoint(self, fit: Resumable, curve: Curve) -> None:
        name = f"{_CHECKPOINT_PREFIX}{fit.step:09d}"
        (self.folder / name).save(Trained(fit.state(), curve))
        # A later checkpoint can only be a damaged one, so it does not count towards the limit.
        names_so_far = [other for other in self._checkpoints() if other <= name]
        for old_name in names_so_far[_MAX_CHECKPOINTS:]:
            (self.folder / old_name).remove()

    def remove_checkpoints(self) -> None:
        self.folder.keep_only({_MODEL_FILE, _CURVE_FILE, _FAILURE_FILE})


def whole_fits(jobs: Sequence[Job], journal: Journal) -> list[Segment]:
    """A fit's key is only its plan and rows, so other workers or devices can resume it."""
    return [Segment(j.name, j, journal.entry_location("fit", j), j.plan.steps) for j in jobs]


def fit_interleaved(
    segments: Sequence[Segment],
    checkpoint_every: int,
    device: str,
    on_point: Callable[[], object] = lambda: None,
) -> None:
    """Trains in this process. Small fits alternate at every step."""
    steps = [segment.steps(checkpoint_every, device, on_point=on_point) for segment in segments]
    can_interleave = all(segment.job.can_interleave for segment in segments)
    run_interleaved(steps if can_interleave else [chain.from_iterable(steps)])


def report_fits(segments: Sequence[Segment], progress: Progress, log: Log) -> float:
    """Logs the curves so far, updates the progress, and returns the steps that are done."""
    curves = [segment.curve() for segment in segments]
    log(Record(curves={f"{s.name}.": curve for s, curve in zip(segments, curves, strict=True)}))
    steps = sum(curve[-1]["step"] for curve in curves if curve)
    progress(steps, sum(segment.stop_step for segment in segments))
    return steps


class Searchable(Protocol):
    """A planner: it turns settings into the plan of a fit."""

    def with_values(self, values: Values) -> Self: ...

    def variants(self) -> list[Values]:
        """Settings that the first trials try in turn. The later ones take the best."""

    def space(self) -> Space: ...

    def resolved(self) -> Values:
        """The settings that can be searched, with each `auto` replaced by its value."""


@dataclass(frozen=True)
class SearchJob:
    """One hyperparameter search."""

    name: str
    seed: int
    trials: int
    planner: Searchable
    # Makes a trial's fit from the planner with that trial's values.
    job: Callable[[Any], Job]


@dataclass
class Trial(Storable):
    """One setting of the hyperparameters, and its results. Trial 0 has the starting values."""

    variant: Values
    # The variant's values and the sampled ones.
    values: Values
    # Every searchable setting, with `auto` resolved.
    resolved: Values
    plan: Any
    curve: Curve = field(default_factory=list)
    # The validation score at each rung that it has reached.
    scores: list[float] = field(default_factory=list)
    failure: str | None = None
    # At the last rung it has weights, and its score on bootstrap resamples that all trials share.
    weights: Weights | None = None
    resampled: Sequence[float] = ()

    @property
    def outcome(self) -> str:
        if self.failure:
            return "diverged"
        return "stopped" if self.weights is None else "finished"

    def noise(self, start: "Trial") -> float | None:
        """Two standard errors of its score minus `start`'s. None unless both have finished."""
        if not (self.resampled and start.resampled):
            return None
        return float(_STANDARD_ERRORS * np.std(np.subtract(self.resampled, start.resampled)))


def winner(trials: Sequence[Trial]) -> int:
    """The number of the best trial whose lead is beyond the noise, or else 0."""
    start = trials[0]
    eligible = [
        number
        for number, trial in enumerate(trials)
        if trial.outcome == "finished"
        and (start.failure or trial.scores[-1] - start.scores[-1] > (trial.noise(start) or 0))
    ]
    if start.failure and not eligible:
        raise RecomboError(f"No tuning trial finished. {start.failure}")
    return max(eligible, key=lambda number: trials[number].scores[-1], default=0)
