"""Facts about sets of combinations. A set is an array (combinations, factors) of level indices.

Nothing here enumerates the full grid.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from recombo.data.lazy import blocks


def combinations_of(labels: np.ndarray) -> np.ndarray:
    """The distinct combinations, sorted."""
    return np.array(sorted(count_combinations([labels])), np.int64).reshape(-1, labels.shape[1])


def count_combinations(parts: Iterable[np.ndarray]) -> Counter[tuple[int, ...]]:
    """The rows of each combination, over any number of blocks of labels."""
    return Counter(
        tuple(row) for part in parts for block in blocks(part, 4096) for row in block.tolist()
    )


def numbered(labels: np.ndarray) -> np.ndarray:
    """A number for each row, from 0 and in sorted order. Rows of one combination share theirs."""
    numbers = np.zeros(len(labels), np.int64)
    for column in labels.T:
        # Numbering anew after each factor keeps a grid of any size from overflowing.
        wide = numbers * (int(column.max(initial=0)) + 2) + column
        numbers = np.unique(wide, return_inverse=True)[1]
    return numbers


def is_among(labels: np.ndarray, combinations: np.ndarray) -> np.ndarray:
    if not len(combinations):
        return np.zeros(len(labels), bool)
    numbers = numbered(np.concatenate([labels, combinations]))
    return np.isin(numbers[: len(labels)], numbers[len(labels) :])


def _link(combinations: np.ndarray) -> tuple[DisjointSet, np.ndarray]:
    """Joins the levels of each combination in turn, and notes those that joined something new."""
    levels = DisjointSet(
        (k, i) for k in range(combinations.shape[1]) for i in set(combinations[:, k].tolist())
    )
    needed = np.zeros(len(combinations), bool)
    for row, combination in enumerate(combinations.tolist()):
        if levels.n_subsets == 1:
            break
        joins = [levels.merge((0, combination[0]), level) for level in enumerate(combination)]
        needed[row] = any(joins)
    return levels, needed


def blocks_of(combinations: np.ndarray) -> np.ndarray:
    """A block number for each combination. Two are in one block if shared levels chain them."""
    levels, _ = _link(combinations)
    numbers: dict[tuple[int, int], int] = {}
    roots = (levels[0, first] for first in combinations[:, 0].tolist())
    return np.array([numbers.setdefault(root, len(numbers)) for root in roots], np.int64)


def block_count(combinations: np.ndarray) -> int:
    return int(_link(combinations)[0].n_subsets)


def spare_combinations(combinations: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Indices, in random order, of those that can all go without losing a level or a link."""
    order = random.permutation(len(combinations))
    return order[~_link(combinations[order])[1]][::-1]


def missing_levels(kept: np.ndarray, combinations: np.ndarray) -> list[tuple[int, int]]:
    """The (factor, level) pairs of `combinations` that `kept` lacks."""
    return [
        (k, int(level))
        for k in range(combinations.shape[1])
        for level in np.setdiff1d(combinations[:, k], kept[:, k])
    ]


def divergence(train: Mapping[Any, int], test: Mapping[Any, int], alpha: float) -> float:
    """1 − Σ pᵅ·q¹⁻ᵅ between two sets of counts, as Keysers et al. (2020) define it."""
    overlap = sum(train[key] ** alpha * test[key] ** (1 - alpha) for key in train if key in test)
    scale = sum(train.values()) ** alpha * sum(test.values()) ** (1 - alpha)
    return float(max(0.0, 1 - overlap / (scale or 1)))


def atom_divergence(train: np.ndarray, test: np.ndarray) -> float:
    def levels(labels: np.ndarray) -> dict[tuple[int, int], int]:
        counts = (np.bincount(column).tolist() for column in labels.T)
        return {(k, level): n for k, own in enumerate(counts) for level, n in enumerate(own)}

    return divergence(levels(train), levels(test), 0.5)


def compound_divergence(train: np.ndarray, test: np.ndarray) -> float:
    return divergence(count_combinations([train]), count_combinations([test]), 0.1)


def removable(combinations: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Those of the indices `wanted` that can all go without losing a level or a link.

    Where some must stay, the last do.
    """
    order = np.concatenate([np.setdiff1d(np.arange(len(combinations)), wanted), wanted[::-1]])
    is_needed = _link(combinations[order])[1][::-1][: len(wanted)]
    return np.asarray(wanted[~is_needed])


def trained_combinations(label_blocks: Iterable[np.ndarray], factors: int) -> np.ndarray:
    found = sorted(count_combinations(label_blocks)) if factors else []
    return np.array(found, np.int64).reshape(len(found), factors)
