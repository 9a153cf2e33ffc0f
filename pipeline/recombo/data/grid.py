"""Facts about sets of combinations. A set is an array (combinations, factors) of level indices.

Nothing here enumerates the full grid.
"""

from collections import Counter
from itertools import combinations as subsets

import numpy as np
from scipy.cluster.hierarchy import DisjointSet


def cells_of(labels: np.ndarray) -> np.ndarray:
    """The distinct combinations, sorted."""
    return np.unique(labels, axis=0)


def is_among(labels: np.ndarray, cells: np.ndarray) -> np.ndarray:
    known = set(map(tuple, cells.tolist()))
    return np.fromiter((tuple(row) in known for row in labels.tolist()), bool, len(labels))


def _link(cells: np.ndarray) -> tuple[DisjointSet, np.ndarray]:
    """Joins the levels of each cell in turn, and notes the cells that joined something new."""
    levels = DisjointSet((k, i) for k in range(cells.shape[1]) for i in set(cells[:, k].tolist()))
    needed = np.zeros(len(cells), bool)
    for row, cell in enumerate(cells.tolist()):
        if levels.n_subsets == 1:
            break
        joins = [levels.merge((0, cell[0]), level) for level in enumerate(cell)]
        needed[row] = any(joins)
    return levels, needed


def blocks_of(cells: np.ndarray) -> np.ndarray:
    """A block number for each cell. Cells are in one block if shared levels chain them."""
    levels, _ = _link(cells)
    numbers: dict[tuple[int, int], int] = {}
    roots = (levels[0, first] for first in cells[:, 0].tolist())
    return np.array([numbers.setdefault(root, len(numbers)) for root in roots], np.int64)


def block_count(cells: np.ndarray) -> int:
    return int(_link(cells)[0].n_subsets)


def spare_cells(cells: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Indices, in random order, of cells that can all go without losing a level or a link."""
    order = random.permutation(len(cells))
    return order[~_link(cells[order])[1]][::-1]


def missing_levels(kept: np.ndarray, cells: np.ndarray) -> list[tuple[int, int]]:
    """The (factor, level) pairs of `cells` that `kept` lacks."""
    return [
        (k, int(level))
        for k in range(cells.shape[1])
        for level in np.setdiff1d(cells[:, k], kept[:, k])
    ]


def divergence(train: np.ndarray, test: np.ndarray, order: int, alpha: float) -> float:
    """1 − Σ pᵅ·q¹⁻ᵅ over groups of `order` levels, as Keysers et al. (2020) define it."""

    def shares(labels: np.ndarray) -> dict[tuple[object, ...], float]:
        counts = Counter(
            (factors, *row)
            for factors in subsets(range(labels.shape[1]), order)
            for row in labels[:, factors].tolist()
        )
        total = counts.total()
        return {key: count / total for key, count in counts.items()}

    p, q = shares(train), shares(test)
    return max(0.0, 1 - sum(p[key] ** alpha * q[key] ** (1 - alpha) for key in p if key in q))


def atom_divergence(train: np.ndarray, test: np.ndarray) -> float:
    return divergence(train, test, 1, 0.5)


def compound_divergence(train: np.ndarray, test: np.ndarray) -> float:
    return divergence(train, test, train.shape[1], 0.1)
