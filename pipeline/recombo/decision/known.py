"""The factors whose levels are given for each row.

`known` is (rows, all factors) of level indices, in which two negative values have a meaning.
"""

import numpy as np

from recombo.data.grid import is_among
from recombo.methods.grid import Grid
from recombo.methods.scores import agrees_in_order

NOT_GIVEN = -1
# A level that training never had.
NEW_LEVEL = -2


def keep_factors(labels: np.ndarray, factors: tuple[int, ...]) -> np.ndarray:
    """`known` for rows of which only these factors' labels are given."""
    return np.where(np.isin(np.arange(labels.shape[1]), factors), labels, NOT_GIVEN)


def validated_factor_sets(grid: Grid) -> list[tuple[int, ...]]:
    """The choices of given factors for which a model stores statistics of its validation rows."""
    singles = [(factor,) for factor in range(len(grid.levels))]
    return list(dict.fromkeys([(), *singles, grid.known_factors]))


def factor_set_name(factors: tuple[int, ...]) -> str:
    """Part of a stored key, such as `0,2`."""
    return ",".join(map(str, factors))


def agrees_with(
    grid: Grid, known: np.ndarray, combinations: np.ndarray | None = None
) -> np.ndarray:
    """(rows, columns): whether a combination is possible, given a row's levels.

    `combinations` is (rows or 1, columns, factors), and by default all of an enumerated grid.
    """
    columns = grid.combinations[None] if combinations is None else combinations
    orders = grid.unordered.orders(known.shape[1])
    return np.asarray(np.any([agrees_in_order(columns, known[:, o]) for o in orders], axis=0))


def is_seen_combination(levels: np.ndarray, grid: Grid, known: np.ndarray | None) -> np.ndarray:
    """Whether training had these (rows, scored factors) `levels` together with the given ones."""
    if known is None:
        return is_among(levels, grid.scored.trained)
    trained = grid.crossed.trained
    partial = np.hstack([levels, known[:, levels.shape[1] : trained.shape[1]]])
    is_seen = np.zeros(len(levels), bool)
    for is_given in np.unique(partial >= 0, axis=0):
        rows = ((partial >= 0) == is_given).all(1)
        is_seen[rows] = is_among(partial[rows][:, is_given], trained[:, is_given])
    return is_seen & (partial != NEW_LEVEL).all(1)
