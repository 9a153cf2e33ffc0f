"""What a method says about a batch of rows."""

from dataclasses import dataclass, replace
from itertools import combinations as pairs_of

import numpy as np

from recombo.core.journal import Result
from recombo.methods.grid import Grid
from recombo.models.additive import design_matrix, squared_distances

_MIN_DISTANCE = 1e-6


@dataclass(frozen=True)
class Distances:
    """Scores any combination of a large grid by the rows' distance to its mean.

    A mean is the sum of its levels' effects, so the means of the holes are never stored.
    """

    # (rows, features) and (all levels, features), both whitened.
    rows: np.ndarray
    effects: np.ndarray
    # If seen combinations have means of their own: the rows and those means, whitened for them,
    # and the log normalisers of the holes and of the seen. Scores then follow Student's t.
    seen_rows: np.ndarray | None = None
    seen_means: np.ndarray | None = None
    log_normalisers: np.ndarray | None = None

    def take(self, rows: np.ndarray | slice) -> "Distances":
        seen_rows = None if self.seen_rows is None else self.seen_rows[rows]
        return replace(self, rows=self.rows[rows], seen_rows=seen_rows)

    def squared(self, grid: Grid, combinations: np.ndarray) -> np.ndarray:
        """(rows, count) squared distances to the additive means of (rows or 1, count, factors)."""
        by_level = np.square(self.effects).sum(1) - 2 * self.rows @ self.effects.T
        total = Grid(grid.levels, grid.trained).sum_over_levels(by_level, combinations)
        for first, second in pairs_of(range(len(grid.levels)), 2):
            products = self.effects[grid.blocks[first]] @ self.effects[grid.blocks[second]].T
            total += 2 * products[combinations[..., first], combinations[..., second]]
        total += np.square(self.rows).sum(1, keepdims=True)
        return total.clip(min=_MIN_DISTANCE)

    def of_holes(self, grid: Grid, combinations: np.ndarray) -> np.ndarray:
        return self._score(self.squared(grid, combinations), is_seen=False)

    def of_seen(self, grid: Grid) -> np.ndarray:
        if self.seen_rows is None or self.seen_means is None:
            means = design_matrix(grid.trained, grid.levels) @ self.effects
            return self._score(squared_distances(self.rows, means.astype(np.float32)), True)
        return self._score(squared_distances(self.seen_rows, self.seen_means), is_seen=True)

    def _score(self, squared: np.ndarray, is_seen: bool) -> np.ndarray:
        if self.log_normalisers is None:
            return -squared / 2
        log_normaliser = float(self.log_normalisers[int(is_seen)])
        return np.asarray(log_normaliser - self.rows.shape[1] / 2 * np.log(squared))


@dataclass(frozen=True)
class Scores:
    """A method's output for a batch of rows."""

    # On any scale: (rows, combinations) of an enumerated grid, or (rows, all levels) of a larger
    # one. For an image or a sequence, the output itself.
    values: np.ndarray
    # (rows, any): inputs for the calibration's gate, which tend to be higher for seen combinations.
    evidence: np.ndarray | None = None
    # (rows, 1): the probability of an output sequence.
    confidence: np.ndarray | None = None
    # (rows,): the steps of the latent search.
    search_steps: np.ndarray | None = None
    # On a large grid, the exact scores, if the sums of `values` only approximate them.
    distances: Distances | None = None
    # On a large grid, each row's best combinations: (rows, count, factors), padded with −1.
    shortlist: np.ndarray | None = None

    def take(self, rows: np.ndarray | slice) -> "Scores":
        arrays = {k: v[rows] for k, v in vars(self).items() if isinstance(v, np.ndarray)}
        return replace(self, **arrays, distances=self.distances and self.distances.take(rows))

    def of_holes(self, grid: Grid, combinations: np.ndarray) -> np.ndarray:
        """On a large grid, the (rows, count) scores of (rows or 1, count, factors) holes."""
        if self.distances:
            return self.distances.of_holes(grid, combinations)
        return grid.sum_over_levels(self.values, combinations)

    def of_seen(self, grid: Grid) -> np.ndarray:
        """On a large grid, the (rows, trained combinations) scores."""
        if self.distances:
            return self.distances.of_seen(grid)
        return grid.sum_over_levels(self.values, grid.trained[None])

    def stored(self) -> Result:
        """What calibration needs. The best score becomes zero, so that float32 keeps margins."""
        values = (self.values - self.values.max(1, keepdims=True)).astype(np.float32)
        arrays = {"values": values, "evidence": self.evidence, "shortlist": self.shortlist}
        arrays |= vars(self.distances) if self.distances else {}
        return Result({name: array for name, array in arrays.items() if array is not None})

    @classmethod
    def from_stored(cls, stored: Result) -> "Scores":
        arrays = dict(stored.arrays)
        values = arrays.pop("values")
        evidence, shortlist = arrays.pop("evidence", None), arrays.pop("shortlist", None)
        distances = Distances(**arrays) if arrays else None
        return cls(values, evidence, distances=distances, shortlist=shortlist)
