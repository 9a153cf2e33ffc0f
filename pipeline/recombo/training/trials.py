"""A hyperparameter search, its trials, and the rule that picks their winner."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

import numpy as np

from recombo.core.errors import RecomboError
from recombo.core.serialization import Storable
from recombo.core.space import Space, Values
from recombo.training.architectures import Weights
from recombo.training.jobs import Curve, Job

# How many standard errors a trial must lead the starting values by, to replace them.
_STANDARD_ERRORS = 2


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
