"""The interfaces through which a backend trains and tunes any kind of network."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Protocol

import torch

from recombo.core.settings import Tune
from recombo.models.network import Weights

# The lowest and the highest value of each hyperparameter, by name.
Bounds = dict[str, tuple[float, float]]


class Plan(Protocol):
    """The hyperparameters of one fit, as a frozen dataclass of plain values."""

    @property
    def steps(self) -> int: ...


class Trainer(Protocol):
    """A training loop that can stop and resume at any step. `training.loop.Fit` documents it."""

    step: int

    def steps_until(self, step: int) -> Iterator[None]: ...

    def losses(self) -> dict[str, float]: ...

    def weights(self) -> Weights: ...

    def state(self) -> Weights: ...

    def restore(self, state: Weights) -> None: ...


class Job(Protocol):
    """One fit. Its repr identifies all that its result depends on, for the journal."""

    # Whether it is small enough to take turns with other fits on one GPU.
    can_interleave: ClassVar[bool]

    @property
    def plan(self) -> Plan: ...

    @property
    def validation(self) -> object:
        """The rows that a tuning trial is scored on after each of its stages. Otherwise None."""

    def start(self, device: torch.device | str, rank: int = 0, workers: int = 1) -> Trainer:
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

    def bounds(self, variant: Any, settings: Tune) -> Bounds: ...

    def trial_plan(self, variant: Any, values: dict[str, float]) -> Plan: ...

    def job_factory(self) -> Callable[[Any], Job]:
        """A function from a trial's plan to its job, which can be sent to a worker."""


def balanced_accuracy(unseen: float | None, seen: float | None) -> float:
    """The criterion of every choice: the mean of both accuracies. None means no such rows."""
    scores = [score for score in (unseen, seen) if score is not None]
    return sum(scores) / len(scores) if scores else 0.0
