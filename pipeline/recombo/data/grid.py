"""Operations on sets of combinations, each an array (combinations, factors) of level indices.

A set defines a graph: its nodes are the levels, and each combination links its levels. A "block"
of the grid is a connected component of that graph. Nothing here enumerates the full grid.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, permutations

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from recombo.core.serialization import Storable
from recombo.data.lazy import blocks

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def combinations_of(labels: np.ndarray) -> np.ndarray:
    """The distinct rows of `labels` (rows, factors), sorted."""
    first_rows = np.unique(combination_ids(labels), return_index=True)[1]
    return labels[first_rows].astype(np.int64)


def count_combinations(parts: Iterable[np.ndarray]) -> Counter[tuple[int, ...]]:
    """Counts the rows of each combination, over any number of label arrays."""
    rows = (zip(*block.T.tolist(), strict=True) for part in parts for block in blocks(part, 4096))
    return Counter(chain.from_iterable(rows))


def combination_ids(labels: np.ndarray) -> np.ndarray:
    """Each row's index among the sorted distinct combinations, shape (rows,)."""
    ids = np.zeros(len(labels), np.int64)
    for column in labels.T:
        # Renumbering after each factor prevents overflow on a grid of any size.
        codes = ids * (int(column.max(initial=0)) + 2) + column
        ids = np.unique(codes, return_inverse=True)[1]
    return ids


def is_among(labels: np.ndarray, combinations: np.ndarray) -> np.ndarray:
    """Row-wise `np.isin`: a mask of the rows of `labels` that occur in `combinations`."""
    return find_among(labels, combinations) >= 0


def combination_keys(combinations: np.ndarray) -> np.ndarray:
    """A 64-bit hash of each of the (..., factors) `combinations`, which is quick to sort."""
    keys = np.zeros(combinations.shape[:-1], np.uint64)
    for factor in range(combinations.shape[-1]):
        keys = keys * _HASH_MULTIPLIER + combinations[..., factor].astype(np.uint64)
    return keys


def find_among(combinations: np.ndarray, table: np.ndarray) -> np.ndarray:
    """The row of `table` that equals each of the (..., factors) `combinations`, or −1."""
    keys, table_keys = combination_keys(combinations), combination_keys(table)
    if not len(table):
        return np.full(keys.shape, -1)
    order = table_keys.argsort()
    rows = order[table_keys[order].searchsorted(keys).clip(max=len(table) - 1)]
    return np.where(table_keys[rows] == keys, rows, -1)


def first_occurrences(keys: np.ndarray) -> np.ndarray:
    """For each of the (rows, columns) `keys`, the first column of its row with the same key."""
    order = keys.argsort(1, kind="stable")
    ordered = np.take_along_axis(keys, order, 1)
    is_first = np.ones(keys.shape, bool)
    is_first[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    run_starts = np.maximum.accumulate(is_first * np.arange(keys.shape[1]), 1)
    firsts = np.empty_like(order)
    np.put_along_axis(firsts, order, np.take_along_axis(order, run_starts, 1), 1)
    return firsts


def _spanning_forest(combinations: np.ndarray) -> tuple[DisjointSet, np.ndarray]:
    """Runs union-find over the (factor, level) nodes, adding the combinations in order.

    Returns the components, and a mask of the combinations that merged two of them.
    """
    components = DisjointSet(
        (factor, level)
        for factor, column in enumerate(combinations.T)
        for level in set(column.tolist())
    )
    in_forest = np.zeros(len(combinations), bool)
    for row, combination in enumerate(combinations.tolist()):
        if components.n_subsets == 1:
            break
        merged = [components.merge((0, combination[0]), node) for node in enumerate(combination)]
        in_forest[row] = any(merged)
    return components, in_forest


def component_ids(combinations: np.ndarray) -> np.ndarray:
    """The connected component of each combination, numbered in order of first appearance."""
    components, _ = _spanning_forest(combinations)
    ids: dict[tuple[int, int], int] = {}
    roots = (components[0, level] for level in combinations[:, 0].tolist())
    return np.array([ids.setdefault(root, len(ids)) for root in roots], np.int64)


def count_components(combinations: np.ndarray) -> int:
    """The number of connected components."""
    components, _ = _spanning_forest(combinations)
    return int(components.n_subsets)


def spare_combinations(combinations: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Indices, in random order, of the combinations outside a random spanning forest.

    All of them can be removed together without losing a level or splitting a component.
    """
    return removable_indices(combinations, random.permutation(len(combinations))[::-1])


def removable_indices(combinations: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """The indices in `candidates` that can all go without losing a level or splitting a component.

    Earlier candidates have priority: where some must stay, the last ones do.
    """
    others = np.setdiff1d(np.arange(len(combinations)), candidates)
    _, in_forest = _spanning_forest(combinations[np.concatenate([others, candidates[::-1]])])
    is_needed = in_forest[::-1][: len(candidates)]
    return np.asarray(candidates[~is_needed])


def missing_levels(subset: np.ndarray, combinations: np.ndarray) -> list[tuple[int, int]]:
    """The (factor, level) pairs that occur in `combinations` but not in `subset`."""
    return [
        (factor, int(level))
        for factor in range(combinations.shape[1])
        for level in np.setdiff1d(combinations[:, factor], subset[:, factor])
    ]


def trained_combinations(label_blocks: Iterable[np.ndarray], factors: int) -> np.ndarray:
    """`combinations_of` for labels that come in chunks. Empty if there are no factors."""
    combinations = sorted(count_combinations(label_blocks)) if factors else []
    return np.array(combinations, np.int64).reshape(len(combinations), factors)


@dataclass(frozen=True)
class Unordered(Storable):
    """Factors whose order does not matter, as in a pair of drugs: A + B equals B + A.

    Labels are stored in *canonical* order, with the levels of those factors sorted. The other
    orders of a combination are its *mirrors*.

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
        return combinations_of(self.mirrors(combinations)[0]) if self.factors else combinations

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
