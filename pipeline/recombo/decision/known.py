"""Conditions probabilities on the factors whose levels are given.

`known` is (rows, all factors) of level indices, in which two negative values have a meaning.
"""

import numpy as np

from recombo.data.grid import is_among
from recombo.methods.grid import Grid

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


def agrees_with(grid: Grid, known: np.ndarray) -> np.ndarray:
    """(rows, columns of the grid): whether a column is possible, given a row's levels."""
    if grid.is_enumerated:
        orders = grid.unordered.orders(known.shape[1])
        return np.asarray(np.any([_agrees_in_order(grid, known[:, o]) for o in orders], axis=0))
    return _agrees_in_order(grid, grid.unordered.canonical(known))


def _agrees_in_order(grid: Grid, known: np.ndarray) -> np.ndarray:
    agrees = np.ones((len(known), grid.blocks[-1].stop), bool)
    for factor in np.flatnonzero((known >= 0).any(0)):
        if grid.is_enumerated:
            columns, levels = slice(None), grid.combinations[:, factor]
        else:
            columns, levels = grid.blocks[factor], np.arange(grid.levels[factor])
        given = known[:, factor, None]
        agrees[:, columns] &= (given < 0) | (given == levels)
    return agrees


def condition(log_probabilities: np.ndarray, grid: Grid, known: np.ndarray | None) -> np.ndarray:
    """Rules out the columns that disagree with a row's given levels, and normalises again."""
    if known is None or (known < 0).all():
        return log_probabilities
    return grid.log_softmax(np.where(agrees_with(grid, known), log_probabilities, -np.inf))


def condition_on_labels(
    log_probabilities: np.ndarray, grid: Grid, labels: np.ndarray
) -> np.ndarray:
    """For validation rows: conditions on the factors that `data.known` says will be given."""
    return condition(log_probabilities, grid, keep_factors(labels, grid.known_factors))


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
