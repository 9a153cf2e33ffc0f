"""Detects distribution shift in a batch, even if none of its rows is an outlier on its own.

Drifted rows are far from every seen combination, but so are the rows of unseen combinations
("holes"). So the test estimates the batch's share of holes, and reports drift if the distance is
larger than that share accounts for. A distance is measured by its rank: its quantile, from 0 to 1,
among the distances of validation rows.
"""

from dataclasses import dataclass

import numpy as np

from recombo.core.serialization import Arrays
from recombo.methods.grid import Grid
from recombo.model.distribution import (
    agrees_with,
    keep_factors,
    statistics_key,
    validated_factor_sets,
)
from recombo.model.shifts.adaptation import Adaptation, squared_mahalanobis

MIN_DRIFT_ROWS = 30
_QUANTILES = np.linspace(0.005, 0.995, 100)
# A batch with a lower mean rank has not drifted. Without drift or holes, the mean rank is 0.5.
_MIN_RANK = 0.63
# How far a batch's mean rank may exceed the expected one, interpolated by the holes' mean rank.
# The farther holes are from seen combinations, the more an error in their estimated share matters.
_HOLE_RANKS, _TOLERANCES = (0.75, 1.0), (0.04, 0.12)
# A batch with this mean rank among the validation rows of holes is far from every combination.
_FAR_RANK = 0.85
# Rows count as duplicates if their spread, times this factor, is below that of all validation rows.
_COPY_FACTOR = 3
_RANK_DEVIATION = 12**-0.5
_TO_SEEN, _MARGIN, _TO_ANY = range(3)
# Stands for the log distance where the given levels leave no combination of a kind.
_NO_COMBINATION = 1e3


def drift_statistics(
    model: Adaptation, grid: Grid, whitened: np.ndarray, known: np.ndarray
) -> np.ndarray:
    """(rows, 3) log distances: to a seen combination, to a hole less that, and to either."""
    is_possible = agrees_with(grid, known)

    def nearest(distances: np.ndarray, is_candidate: np.ndarray) -> np.ndarray:
        return np.asarray(np.log(distances).min(1, where=is_candidate, initial=_NO_COMBINATION))

    is_seen, is_hole = is_possible & model.is_seen, is_possible & ~model.is_seen
    as_hole, as_seen = (
        squared_mahalanobis(whitened, model.means, 1 + k * model.variances) for k in (1, 0)
    )
    to_seen, to_hole = nearest(as_hole, is_seen), nearest(as_hole, is_hole)
    within_noise = nearest(as_seen, is_seen)
    margins = np.where(is_hole.any(1), to_hole - to_seen, _NO_COMBINATION)
    return np.column_stack([within_noise, margins, np.minimum(to_seen, to_hole)])


def reference_quantiles(validation: np.ndarray, training: np.ndarray) -> np.ndarray:
    """The quantiles of the `drift_statistics` of the folds' validation rows of one kind."""
    quantiles = np.quantile(validation, _QUANTILES, 0)
    # PCA of wide data keeps more of its own rows' noise, which must not pass for drift.
    floor = np.quantile(training[:, _TO_SEEN], _QUANTILES)
    quantiles[:, _TO_SEEN] = np.maximum(quantiles[:, _TO_SEEN], floor)
    return quantiles


@dataclass(frozen=True)
class DriftDetector:
    """Compares a batch with the `reference_quantiles` of each `statistics_key`."""

    model: Adaptation
    grid: Grid
    reference: Arrays

    def are_copies(self, whitened: np.ndarray) -> bool:
        """Whether the rows' spread, tripled, is still below that of every validation row."""
        enlarged = _COPY_FACTOR * (whitened - whitened.mean(0))
        return len(whitened) > 1 and self._noise_rank(enlarged, np.zeros_like(enlarged[:1])) == 0

    def are_clustered(self, whitened: np.ndarray, means: np.ndarray) -> bool:
        """Whether the rows' `_noise_rank` about these cluster means is at most `_FAR_RANK`."""
        return self._noise_rank(whitened, means) <= _FAR_RANK

    def _noise_rank(self, whitened: np.ndarray, means: np.ndarray) -> float:
        """The rows' mean rank by distance to the nearest of `means`, among seen validation rows.

        It is 0.5 if they scatter about those means as rows do about their own combination's.
        """
        if (seen := self.reference.get(statistics_key("seen", ()))) is None:
            return 0.5
        distances = squared_mahalanobis(whitened, means, np.ones(whitened.shape[1])).min(1)
        return _mean_rank(np.log(distances)[:, None], seen, _TO_SEEN)

    def has_drifted(self, whitened: np.ndarray, known: np.ndarray) -> bool:
        factor_sets = [f for f in validated_factor_sets(self.grid) if (known[:, f] >= 0).all()]
        factors = max(factor_sets, key=len)
        seen, unseen = (
            self.reference.get(statistics_key(kind, factors)) for kind in ("seen", "unseen")
        )
        if seen is None or len(whitened) < MIN_DRIFT_ROWS:
            return False
        batch = drift_statistics(self.model, self.grid, whitened, keep_factors(known, factors))
        rank = _mean_rank(batch, seen, _TO_SEEN)
        if rank < _MIN_RANK + _RANK_DEVIATION / len(batch) ** 0.5:
            return False
        if self.model.is_seen.all():
            return True
        if unseen is None:
            return False
        seen_margin = _mean_rank(seen, unseen, _MARGIN)
        batch_margin = _mean_rank(batch, unseen, _MARGIN)
        hole_share = (seen_margin - batch_margin) / max(seen_margin - 0.5, 1e-3)
        hole_rank = _mean_rank(unseen, seen, _TO_SEEN)
        expected_rank = 0.5 + np.clip(hole_share, 0, 1) * (hole_rank - 0.5)
        tolerance = np.interp(hole_rank, _HOLE_RANKS, _TOLERANCES)
        is_far = _mean_rank(batch, unseen, _TO_ANY) >= _FAR_RANK
        return bool(is_far or rank - expected_rank >= tolerance)


def _mean_rank(rows: np.ndarray, quantiles: np.ndarray, statistic: int) -> float:
    """From 0 to 1: the mean share of the reference below a row, with ties counting half."""
    values, reference = rows[:, statistic], quantiles[:, statistic]
    below = reference.searchsorted(values, "left") + reference.searchsorted(values, "right")
    return float(below.mean() / 2 / len(reference))
