"""Operations on sets of combinations, each an array (combinations, factors) of level indices.

A set defines a graph: its nodes are the levels, and each combination links its levels. A "block"
of the grid is a connected component of that graph. Nothing here enumerates the full grid.
"""

from collections import Counter
from collections.abc import Iterable

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from recombo.data.lazy import blocks

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def combinations_of(labels: np.ndarray) -> np.ndarray:
    """The distinct rows of `labels` (rows, factors), sorted."""
    return np.array(sorted(count_combinations([labels])), np.int64).reshape(-1, labels.shape[1])


def count_combinations(parts: Iterable[np.ndarray]) -> Counter[tuple[int, ...]]:
    """Counts the rows of each combination, over any number of label arrays."""
    return Counter(
        tuple(row) for part in parts for block in blocks(part, 4096) for row in block.tolist()
    )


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
    if not len(combinations):
        return np.zeros(len(labels), bool)
    ids = combination_ids(np.concatenate([labels, combinations]))
    return np.isin(ids[: len(labels)], ids[len(labels) :])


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
    order = random.permutation(len(combinations))
    _, in_forest = _spanning_forest(combinations[order])
    return order[~in_forest][::-1]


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
