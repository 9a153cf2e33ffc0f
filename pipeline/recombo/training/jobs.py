"""Fits and tuning trials as jobs, which run the same in this process and on a Ray worker.

A job saves checkpoints, and resumes from the latest one on any number of workers.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any, ClassVar, Protocol

import torch

from recombo.core.errors import RecomboError
from recombo.core.sections import Tune
from recombo.core.serialization import Storable
from recombo.core.storage import Storage, await_result
from recombo.data.shards import Shards
from recombo.data.splitting.folds import HoldoutSplit, Rows
from recombo.training.architectures import Weights
from recombo.training.batches import Examples
from recombo.training.config import TrainConfig
from recombo.training.loop import DivergedError, Resumable, Trainer, run_interleaved, train_network
from recombo.training.planner import Planner, Variant
from recombo.training.search_tuning import DIVERGED_SCORE, score_trial

# The lowest and the highest value of each hyperparameter, by name.
SearchRanges = dict[str, tuple[float, float]]
TRIAL_STAGES = 4
# A weak trial is stopped halfway. Replay starts at 30% of a fit, so the first stage says little.
DECIDING_STAGE = 2
_CURVE_POINTS = 25
# Each point has a step, and the losses or scores at that step.
Curve = list[dict[str, float]]
_CHECKPOINT_PREFIX = "checkpoint-"
_MODEL_FILE = "model"
_STEP_FILE = "step"
# The previous checkpoint is the fallback if the latest is damaged.
_MAX_CHECKPOINTS = 2


class Plan(Protocol):
    """The hyperparameters of one fit, as a frozen dataclass of plain values."""

    @property
    def steps(self) -> int: ...


class Job(Protocol):
    """One fit. Its repr identifies all that its result depends on, for the journal."""

    # Whether it is small enough to take turns with other fits on one GPU.
    can_interleave: ClassVar[bool]

    @property
    def plan(self) -> Plan: ...

    @property
    def validation(self) -> object:
        """The rows that a tuning trial is scored on after each of its stages. Otherwise None."""

    def start(self, device: torch.device | str, rank: int = 0, workers: int = 1) -> Resumable:
        """Builds the loop at step zero. With several workers, a process group must exist."""

    def score(self, fit: Any) -> dict[str, float]:
        """A trial's `val_unseen`, `val_seen` and `score`, for the loop that `start` returned."""


class SearchJob(Protocol):
    """One hyperparameter search: a few variants, each with numbers to tune."""

    @property
    def seed(self) -> int: ...

    @property
    def trials(self) -> int: ...

    @property
    def data(self) -> object:
        """The rows of every trial. Its repr identifies them."""

    def variants(self) -> list[Any]:
        """The discrete choices, each with a distinct `str`. The first is the default."""

    def initial_values(self, variant: Any) -> dict[str, float]:
        """The hyperparameters of the variant's first trial."""

    def bounds(self, variant: Any, settings: Tune) -> SearchRanges: ...

    def trial_plan(self, variant: Any, values: dict[str, float]) -> Plan: ...

    def job_factory(self) -> Callable[[Any], Job]:
        """A function from a trial's plan to its job, which can be sent to a worker."""


@dataclass(frozen=True)
class TrainJob:
    """A `Job` that trains g, h and f, or a plain network."""

    plan: TrainConfig
    rows: Rows
    validation: HoldoutSplit | None = None
    can_interleave: ClassVar[bool] = True

    def start(self, device: torch.device | str, rank: int = 0, workers: int = 1) -> Trainer:
        return Trainer(self.plan, training_source(self.rows, self.plan), device, rank, workers)

    def score(self, fit: Trainer) -> dict[str, float]:
        assert self.validation is not None
        return score_trial(fit.snapshot(), self.plan, self.validation)


@dataclass(frozen=True)
class TuneJob:
    """The `SearchJob` of g, h and f for one repeat: the variant, λ and α."""

    planner: Planner
    seed: int
    data: HoldoutSplit
    trials: int

    def variants(self) -> list[Variant]:
        return self.planner.variants()

    def initial_values(self, variant: Variant) -> dict[str, float]:
        return dict(zip(("lambda", "alpha"), self.planner.initial_values(variant), strict=True))

    def bounds(self, variant: Variant, settings: Tune) -> SearchRanges:
        ranges = {"lambda": settings.lambda_range, "alpha": settings.alpha_range}
        factor = self.planner.target.tuning_factor
        bounds = {}
        for name, start in self.initial_values(variant).items():
            setting = ranges[name]
            if not self.trials:
                bounds[name] = (start, start)
            elif setting == "auto":
                bounds[name] = (start / factor, start * factor)
            else:
                bounds[name] = (setting[0], setting[1])
        return bounds

    def trial_plan(self, variant: Variant, values: dict[str, float]) -> TrainConfig:
        plan = self.planner.plan(variant, values["lambda"], values["alpha"], self.seed)
        return self.planner.trial_plan(plan)

    def job_factory(self) -> Callable[[TrainConfig], TrainJob]:
        return partial(TrainJob, rows=self.data.train, validation=self.data)


@dataclass(frozen=True)
class Trained(Storable):
    """The weights of a finished fit, or the whole state of a checkpoint, and the curve so far."""

    weights: Weights
    curve: Curve


@dataclass
class Trial(Storable):
    """One short fit, and its validation scores so far."""

    # Of the types that its `SearchJob` uses.
    variant: Any
    plan: Any
    curve: Curve = field(default_factory=list)
    # Only a trial that ran to its end has weights.
    weights: Weights | None = None
    failure: str | None = None

    @property
    def score(self) -> float:
        return self.curve[-1]["score"]

    @property
    def outcome(self) -> str:
        if self.failure:
            return "diverged"
        return "stopped" if self.weights is None else "finished"


def training_source(rows: Rows, plan: TrainConfig) -> Examples | Shards:
    """Rows in the form that `Trainer` takes. Only files can be streamed."""
    return (
        rows
        if isinstance(rows, Shards)
        else Examples.from_samples(rows.sample(), plan.model.target)
    )


def curve_steps(plan: Plan, points: int = _CURVE_POINTS) -> list[int]:
    """The evenly spaced steps at which a fit records a point. The last is the end."""
    return sorted({-(-plan.steps * point // points) for point in range(1, points + 1)})


def trial_point(job: Job, fit: Resumable, losses: dict[str, float]) -> dict[str, float]:
    """A point of a trial's curve: its stage, its losses and its validation scores."""
    stage = TRIAL_STAGES * fit.step // job.plan.steps
    return {"stage": stage, "step": fit.step, **losses, **job.score(fit)}


def trial_stages(job: Job, device: str) -> Iterator[tuple[dict[str, float], Resumable]]:
    """Trains in equal stages, and yields the point and the fit after each."""
    fit = job.start(device)
    for step in curve_steps(job.plan, TRIAL_STAGES):
        run_interleaved([fit.steps_until(step)])
        yield trial_point(job, fit, fit.losses()), fit


def run_fits(jobs: Sequence[Job], fits: Iterable[Iterator[None]]) -> None:
    """Runs each job's iterator of steps: in turns if the jobs allow it, or else one by one."""
    can_interleave = all(job.can_interleave for job in jobs)
    run_interleaved(fits if can_interleave else [chain.from_iterable(fits)])


def score_plan(plan: TrainConfig, data: HoldoutSplit, device: str) -> dict[str, float]:
    """Trains to the end, and returns only the validation scores."""
    try:
        model = train_network(plan, training_source(data.train, plan), device)
    except DivergedError:
        return dict.fromkeys(["val_unseen", "val_seen", "score"], DIVERGED_SCORE)
    return score_trial(model, plan, data)


def best_trial(trials: Sequence[Trial], purpose: str) -> Trial:
    """The trial with the best score, of those that ran to their end."""
    finished = [trial for trial in trials if trial.weights is not None]
    if not finished:
        raise RecomboError(f"No {purpose} trial finished. {trials[0].failure}")
    return max(finished, key=lambda trial: trial.score)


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
