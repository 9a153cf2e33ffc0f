"""Which holes occur: what the user's `possible` table says, or else what validation learnt.

Calibration takes all holes to be equally likely. Bayes' rule replaces that prior with another.
"""

from dataclasses import dataclass, field

import numpy as np

from recombo.core.journal import Result
from recombo.data.fill_pattern import FillPattern
from recombo.data.possible import Possible
from recombo.decision.distribution import Distribution
from recombo.methods.grid import Grid


@dataclass(frozen=True)
class Plausibility:
    """A log-linear prior over the holes. The field names are stored keys."""

    # Of the features of `FillPattern`.
    weights: list[float]
    bias: float
    # The share of the holes that the gate, in effect, takes to occur.
    effective_share: float
    # A text encoder's features of the levels' names, if they are used.
    name_vectors: np.ndarray | None = field(default=None, repr=False)

    def stored(self) -> Result:
        notes = {key: value for key, value in vars(self).items() if key != "name_vectors"}
        vectors = self.name_vectors
        return Result({} if vectors is None else {"name_vectors": vectors}, notes)

    @classmethod
    def from_stored(cls, stored: Result) -> "Plausibility":
        return cls(**stored.notes, name_vectors=stored.arrays.get("name_vectors"))


class HolePrior:
    """Applies a model's prior over the holes of its grid. `is_gated` is true of its calibration."""

    def __init__(self, grid: Grid, plausibility: Plausibility | None, is_gated: bool) -> None:
        self._grid = grid
        self._plausibility = plausibility
        self._is_gated = is_gated
        if plausibility:
            self._pattern = FillPattern(grid.trained, grid.levels, plausibility.name_vectors)

    def log_weights(self, combinations: np.ndarray) -> np.ndarray:
        """How much likelier than calibration assumes each of the (..., factors) holes is."""
        assert self._plausibility is not None
        features = self._pattern.features(combinations)
        return np.asarray(features @ self._plausibility.weights + self._plausibility.bias)

    def apply(self, distribution: Distribution, possible: Possible | None = None) -> Distribution:
        """`possible` must include the seen combinations. It replaces the plausibility."""
        if possible:
            return self._restrict(distribution, possible)
        if self._plausibility is None:
            return distribution
        is_hole = self._grid.find_trained(distribution.combinations) < 0
        log_weights = self.log_weights(distribution.combinations) * is_hole
        if distribution.remainder is None:
            return distribution.reweighted(log_weights)
        # The unlisted holes are taken to be as plausible as the listed ones.
        is_listed = is_hole & distribution.remainder.is_listed
        mean_weight = ((np.exp(log_weights) * is_listed).sum(1) + 1) / (is_listed.sum(1) + 1)
        return distribution.reweighted(log_weights, np.log(mean_weight))

    def _restrict(self, distribution: Distribution, possible: Possible) -> Distribution:
        grid, log_gain = self._grid, 0.0
        count = possible_hole_count(grid, possible)
        if self._is_gated and count:
            # The gate gives the holes half of the prior, which the possible ones now share.
            share = self._plausibility.effective_share if self._plausibility else 1.0
            log_gain = max(0.0, float(np.log(share * grid.hole_count / count)))
        is_allowed = possible.allows(distribution.combinations)
        # Given levels that the table rules out still get an answer.
        has_answer = (is_allowed & (distribution.log_probabilities > -np.inf)).any(1, keepdims=True)
        is_hole = grid.find_trained(distribution.combinations) < 0
        log_weights = np.where(is_allowed | ~has_answer, log_gain * is_hole, -np.inf)
        return distribution.reweighted(log_weights, -np.inf)


def possible_hole_count(grid: Grid, possible: Possible) -> int:
    """`possible` must include the seen combinations."""
    seen = grid.unordered.grid_size(grid.levels) - grid.hole_count
    return possible.count(grid.levels, grid.unordered) - seen
