"""Tuning trials and other short fits. They run the same in this process and on a Ray worker."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any, ClassVar

import torch

from recombo.core.journal import Result
from recombo.core.settings import Tune
from recombo.data.shards import Shards
from recombo.data.splitting.folds import HoldoutSplit, Rows
from recombo.models.network import Weights
from recombo.training.examples import Examples
from recombo.training.loop import DivergedError, Fit, fit_model, run_interleaved
from recombo.training.plan import FitPlan
from recombo.tuning.jobs import Bounds, Job, Plan, Trainer
from recombo.tuning.planner import Planner, Variant
from recombo.tuning.search import DIVERGED_SCORE, score_trial

TRIAL_STAGES = 4
# A weak trial is stopped halfway. Replay starts at 30% of a fit, so the first stage says little.
DECIDING_STAGE = 2
_CURVE_POINTS = 25
# Each point has a step, and the losses or scores at that step.
Curve = list[dict[str, float]]


@dataclass(frozen=True)
class TrainJob:
    """A `Job` that trains g, h and f, or a plain network."""

    plan: FitPlan
    rows: Rows
    validation: HoldoutSplit | None = None
    can_interleave: ClassVar[bool] = True

    def start(self, device: torch.device | str, rank: int = 0, workers: int = 1) -> Fit:
        return Fit(self.plan, training_source(self.rows, self.plan), device, rank, workers)

    def score(self, fit: Fit) -> dict[str, float]:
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

    def bounds(self, variant: Variant, settings: Tune) -> Bounds:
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

    def trial_plan(self, variant: Variant, values: dict[str, float]) -> FitPlan:
        plan = self.planner.plan(variant, values["lambda"], values["alpha"], self.seed)
        return self.planner.trial_plan(plan)

    def job_factory(self) -> Callable[[FitPlan], TrainJob]:
        return partial(TrainJob, rows=self.data.train, validation=self.data)


@dataclass
class Trial:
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

    def stored(self) -> Result:
        """How the trial ended, for the journal."""
        return Result(self.weights or {}, {"curve": self.curve, "failure": self.failure})

    def restore(self, stored: Result) -> None:
        self.curve = stored.notes["curve"]
        self.failure = stored.notes["failure"]
        self.weights = stored.arrays or None


def training_source(rows: Rows, plan: FitPlan) -> Examples | Shards:
    """Rows in the form that `Fit` takes. Only files can be streamed."""
    return (
        rows
        if isinstance(rows, Shards)
        else Examples.from_samples(rows.sample(), plan.model.target)
    )


def curve_steps(plan: Plan, points: int = _CURVE_POINTS) -> list[int]:
    """The evenly spaced steps at which a fit records a point. The last is the end."""
    return sorted({-(-plan.steps * point // points) for point in range(1, points + 1)})


def trial_point(job: Job, fit: Trainer, losses: dict[str, float]) -> dict[str, float]:
    """A point of a trial's curve: its stage, its losses and its validation scores."""
    stage = TRIAL_STAGES * fit.step // job.plan.steps
    return {"stage": stage, "step": fit.step, **losses, **job.score(fit)}


def trial_stages(job: Job, device: str) -> Iterator[tuple[dict[str, float], Trainer]]:
    """Trains in equal stages, and yields the point and the fit after each."""
    fit = job.start(device)
    for step in curve_steps(job.plan, TRIAL_STAGES):
        run_interleaved([fit.steps_until(step)])
        yield trial_point(job, fit, fit.losses()), fit


def run_fits(jobs: Sequence[Job], fits: Iterable[Iterator[None]]) -> None:
    """Runs each job's iterator of steps: in turns if the jobs allow it, or else one by one."""
    can_interleave = all(job.can_interleave for job in jobs)
    run_interleaved(fits if can_interleave else [chain.from_iterable(fits)])


def score_plan(plan: FitPlan, data: HoldoutSplit, device: str) -> Result:
    """Trains to the end, and returns only the validation scores."""
    try:
        model = fit_model(plan, training_source(data.train, plan), device)
    except DivergedError:
        return Result(notes=dict.fromkeys(["val_unseen", "val_seen", "score"], DIVERGED_SCORE))
    return Result(notes=score_trial(model, plan, data))


def fit_weights(plan: FitPlan, rows: Rows, device: str) -> Result:
    return Result(fit_model(plan, training_source(rows, plan), device).weights())
