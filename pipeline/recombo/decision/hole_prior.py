"""Which holes occur: what the user's `possible` table says, or else what validation learnt.

Calibration takes all holes to be equally likely. Bayes' rule replaces that prior with another.
"""

from dataclasses import dataclass, field
from itertools import combinations as pairs_of

import numpy as np

from recombo.core.journal import Result
from recombo.data.possible import Possible
from recombo.decision.distribution import Distribution
from recombo.methods.grid import Grid

# Stored models hold weights for these features, so their definitions must not change.
_SMOOTHING = 0.1
_NAME_SHARPNESS = 8.0
_MAX_PAIR_CELLS = 1 << 24


class FillPattern:
    """Features of a combination that are higher the more it resembles the `filled` ones.

    1. How many filled cells its levels have, as a log ratio to the average level.
    2. For each pair of its levels, how often levels with the same partners go together. This is
       the pointwise mutual information of a three-step random walk, as in collaborative filtering.
    3. With `name_vectors`, (all levels, any), the same for levels with similar names.
    """

    def __init__(
        self,
        filled: np.ndarray,
        level_counts: tuple[int, ...],
        name_vectors: np.ndarray | None = None,
    ) -> None:
        self._shares = [
            (np.bincount(column, minlength=count) + _SMOOTHING) / (len(filled) + _SMOOTHING * count)
            for column, count in zip(filled.T, level_counts, strict=True)
        ]
        neighbours = []
        if name_vectors is not None:
            by_factor = np.split(name_vectors.astype(np.float32), np.cumsum(level_counts)[:-1])
            neighbours = list(map(_neighbour_weights, by_factor))
        self._feature_count = 3 if neighbours else 2
        self._tables = {}
        cells = 0
        for first, second in pairs_of(range(len(level_counts)), 2):
            cells += level_counts[first] * level_counts[second]
            if cells > _MAX_PAIR_CELLS:
                break
            joint = np.zeros((level_counts[first], level_counts[second]), np.float32)
            np.add.at(joint, (filled[:, first], filled[:, second]), 1 / len(filled))
            row_shares, column_shares = self._shares[first][:, None], self._shares[second]
            by_row = (joint / row_shares).astype(np.float32)
            by_column = (joint / column_shares).astype(np.float32)
            ratios = [by_column @ by_row.T @ joint / row_shares / column_shares]
            if neighbours:
                of_like_rows = neighbours[first] @ by_row / column_shares
                ratios.append((of_like_rows + by_column @ neighbours[second].T / row_shares) / 2)
            self._tables[first, second] = np.log(np.dstack(ratios) + _SMOOTHING, dtype=np.float32)

    def features(self, combinations: np.ndarray) -> np.ndarray:
        """(..., features) of the (..., factors) `combinations`."""
        features = np.zeros((*combinations.shape[:-1], self._feature_count), np.float32)
        for factor, shares in enumerate(self._shares):
            features[..., 0] += np.log(shares * len(shares))[combinations[..., factor]]
        for (first, second), table in self._tables.items():
            features[..., 1:] += table[combinations[..., first], combinations[..., second]]
        return features


def _neighbour_weights(vectors: np.ndarray) -> np.ndarray:
    """(levels, levels): a softmax over the other levels, by the cosine between centred names."""
    centred = vectors - vectors.mean(0)
    unit = centred / np.linalg.norm(centred, axis=1, keepdims=True).clip(min=1e-9)
    weights = np.exp(_NAME_SHARPNESS * unit @ unit.T)
    np.fill_diagonal(weights, 0)
    return np.asarray(weights / weights.sum(1, keepdims=True).clip(min=1e-9))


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
