"""Factors that share their levels and have no order, such as the two drugs of a pair.

Labels are stored in *canonical* order, with the levels of those factors sorted. The other orders
of a combination are its *mirrors*.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations

import numpy as np

from recombo.core.serialization import Storable


@dataclass(frozen=True)
class Unordered(Storable):
    """Factors whose order does not matter, as in a pair of drugs: A + B equals B + A.

    With no `factors`, every method leaves labels as they are. Labels are (rows, all factors).
    """

    factors: tuple[int, ...] = ()
    # The levels that may occur more than once in a combination.
    repeatable: tuple[int, ...] = ()

    @classmethod
    def of(cls, factors: Sequence[int], labels: np.ndarray, level_count: int) -> "Unordered":
        """Builds it from the data. A level may repeat, as in A + A, only if it does in `labels`.

        If just one level is ever paired with itself, it is a control, and only it may repeat.
        """
        levels = np.sort(labels[:, list(factors)], axis=1)
        repeated = np.unique(levels[:, 1:][levels[:, 1:] == levels[:, :-1]]).tolist()
        return cls(tuple(factors), tuple(range(level_count) if len(repeated) > 1 else repeated))

    def __bool__(self) -> bool:
        return bool(self.factors)

    def orders(self, factor_count: int) -> list[np.ndarray]:
        """The column permutations that leave a combination the same, with the identity first."""
        orders = []
        for permuted in permutations(self.factors):
            order = np.arange(factor_count)
            order[list(self.factors)] = permuted
            orders.append(order)
        return orders

    def canonical(self, labels: np.ndarray) -> np.ndarray:
        """A sorted copy. `labels` may have further leading axes."""
        labels, factors = labels.copy(), list(self.factors)
        labels[..., factors] = np.sort(labels[..., factors], axis=-1)
        return labels

    def mirrors(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The distinct permutations of each row, and the index of the row that each came from."""
        if not self.factors:
            return labels, np.arange(len(labels))
        rows = np.arange(len(labels))[:, None]
        parts = [np.hstack([rows, labels[:, order]]) for order in self.orders(labels.shape[1])]
        distinct = np.unique(np.vstack(parts), axis=0)
        return distinct[:, 1:], distinct[:, 0]

    def with_mirrors(self, combinations: np.ndarray) -> np.ndarray:
        """The `combinations` and their permutations, sorted and without duplicates."""
        return np.unique(self.mirrors(combinations)[0], axis=0) if self.factors else combinations

    def is_valid(self, labels: np.ndarray) -> np.ndarray:
        """Whether each of the (..., factors) `labels` is canonical, with no forbidden repeat."""
        levels = labels[..., list(self.factors)]
        first, second = levels[..., :-1], levels[..., 1:]
        is_repeat = (first == second) & np.isin(first, self.repeatable)
        return np.asarray(((first < second) | is_repeat).all(-1))

    def grid_size(self, level_counts: Sequence[int]) -> int:
        """The number of valid combinations."""
        size = math.prod(n for factor, n in enumerate(level_counts) if factor not in self.factors)
        if not self.factors:
            return size
        positions, repeatable = len(self.factors), len(self.repeatable)
        others = level_counts[self.factors[0]] - repeatable
        # `rest` positions hold a multiset of repeatable levels, and the others distinct levels.
        return size * sum(
            math.comb(others, positions - rest)
            * (math.comb(repeatable + rest - 1, rest) if rest else 1)
            for rest in range(positions + 1)
        )
