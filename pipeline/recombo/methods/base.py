"""What every method does, so that all are validated, reported and handed over alike."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from recombo.core.journal import Result
from recombo.data.projection import Projection
from recombo.data.schema import Samples
from recombo.data.shards import Shards
from recombo.methods.grid import Grid
from recombo.models.targets import TARGETS, Target
from recombo.training.plan import FitPlan

# Plain values that JSON can hold.
Options = dict[str, Any]
MOST_ROWS = 20_000
# The logit of a level that a fit never saw.
ABSENT = -1e3


@dataclass(frozen=True)
class Setting:
    """What a method may know as it proposes candidates."""

    # The networks' default plan, and how long a trial of it is.
    plan: FitPlan
    trial_steps: int
    trials: int
    augments: tuple[bool, ...]
    is_listed: bool

    @property
    def target(self) -> Target:
        """The one that rivals train on."""
        own = TARGETS[self.plan.model.target]
        return TARGETS[own.rivals_target or self.plan.model.target]


@dataclass(frozen=True)
class Training:
    rows: Samples | Shards
    # None if the rows are features already.
    projection: Projection | None = None

    def sample(self) -> Samples:
        most = max(MOST_ROWS, 40 * max(self.rows.schema.level_counts))
        return self.rows.sample().at_most(most)

    def features(self) -> tuple[np.ndarray, np.ndarray]:
        """Of as many rows as a closed-form fit needs, with their labels."""
        rows = self.sample()
        return self.projection(rows.inputs) if self.projection else rows.inputs, rows.labels


@dataclass(frozen=True)
class Scores:
    # Laid out as the grid says, in any unit. For an entangled output, the answers themselves.
    values: np.ndarray
    # Columns that tend to be higher where a row's combination was seen.
    evidence: np.ndarray | None = None
    # Of an entangled answer.
    chances: np.ndarray | None = None
    search_steps: np.ndarray | None = None


Scorer = Callable[[np.ndarray], Scores]


class Method:
    # Whether it reads the projected features, even where the networks read raw inputs.
    reads_features = True
    # Whether a fit takes long, so that candidates get one short trial, and may use a GPU.
    is_network = False
    # Whether calibration may shift its answers between seen and unseen combinations.
    is_gated = True
    # Whether it has a say in `joined`.
    joins = True

    def candidates(self, setting: Setting) -> list[Options]:
        """The first is the default. There is none where the method does not apply."""
        return [{}] if setting.target.uses_labels else []

    def shortened(self, options: Options, setting: Setting) -> Options:
        """For a trial or a fold."""
        return options

    def fit(self, options: Options, training: Training, device: str) -> Result:
        """Arrays and JSON notes, which is all that a model stores of it."""
        raise NotImplementedError

    def scorer(self, fitted: Result, grid: Grid, device: str, precision: str) -> Scorer:
        raise NotImplementedError

    def companions(self, fitted: Result) -> dict[str, Result]:
        """Other ways to answer with the same fit, by the name that results give them."""
        return {}

    def can_be_stored(self, fitted: Result) -> bool:
        return True
