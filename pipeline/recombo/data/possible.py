"""Which combinations can occur, as the user's `possible` table says."""

import math
from dataclasses import dataclass

import numpy as np

from recombo.core.serialization import Storable
from recombo.data.grid import combination_ids, find_among
from recombo.data.unordered import Unordered


@dataclass(frozen=True)
class Possible(Storable):
    """The allowed combinations of some of the factors. Any level of the others goes with them."""

    factors: tuple[int, ...]
    combinations: np.ndarray  # (combinations, len(factors)) of level indices

    def allows(self, labels: np.ndarray) -> np.ndarray:
        """A mask over the (..., all factors) `labels`."""
        return find_among(labels[..., list(self.factors)], self.combinations) >= 0

    def including(self, labels: np.ndarray) -> "Possible":
        """This table and the (rows, all factors) `labels`."""
        return Possible(
            self.factors, _distinct(np.vstack([self.combinations, labels[:, list(self.factors)]]))
        )

    def of_first(self, factor_count: int) -> "Possible":
        """What it says about the first factors alone."""
        factors = tuple(factor for factor in self.factors if factor < factor_count)
        return Possible(factors, _distinct(self.combinations[:, : len(factors)]))

    def count(self, level_counts: tuple[int, ...], unordered: Unordered) -> int:
        """How many combinations of all the factors it allows."""
        free = [1 if factor in self.factors else n for factor, n in enumerate(level_counts)]
        if set(unordered.factors) & set(self.factors):
            labels = np.zeros((len(self.combinations), len(level_counts)), np.int64)
            labels[:, self.factors] = self.combinations
            return int(unordered.is_valid(labels).sum()) * math.prod(free)
        return len(self.combinations) * unordered.grid_size(free)


def _distinct(rows: np.ndarray) -> np.ndarray:
    """The distinct rows, sorted. Unlike `np.unique`, this takes rows without columns."""
    return rows[np.unique(combination_ids(rows), return_index=True)[1]]
