"""Finds each row's best combinations on a grid that is too large to enumerate.

The seen combinations are few enough to score them all. For the holes, a beam search over the level
scores retrieves candidates, and the method's exact scores rerank them. Time and memory so grow with
the levels and the seen combinations, and not with the grid.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from recombo.data.grid import combination_keys, first_occurrences
from recombo.data.possible import Possible
from recombo.methods.grid import Grid
from recombo.methods.scores import Scores

# A method lists so many seen combinations for each row, and so many holes.
SHORTLIST_SIZE = 100
_BEAM_MULTIPLE = 3
# Rows are scored in blocks of about so many values.
_BLOCK_VALUES = 1 << 21
_MIN_BLOCK_COLUMNS = 2000
# A beam might miss the few holes of a nearly full grid, so there they are listed.
_FEW_HOLES = 4000
_MAX_LISTED_GRID = 200_000


def row_blocks(rows: int, columns: int) -> Iterator[slice]:
    """Slices of the rows, each small enough to hold a score for so many columns."""
    size = max(1, _BLOCK_VALUES // max(columns, _MIN_BLOCK_COLUMNS))
    return (slice(start, start + size) for start in range(0, max(rows, 1), size))


def with_shortlist(
    scores: Scores, grid: Grid, known: np.ndarray | None = None, possible: Possible | None = None
) -> Scores:
    """Adds the shortlist, and the best of the combinations that `known` and `possible` allow.

    `known` is (rows, factors) of level indices, with a negative one where none is given.
    """
    if grid.is_enumerated:
        return scores
    shortlist = scores.shortlist
    if shortlist is None:
        shortlist = _best_combinations(scores, grid, None)
    known = None if known is None or (known < 0).all() else grid.unordered.canonical(known)
    parts = [shortlist]
    if known is not None:
        parts.append(_best_combinations(scores, grid, known))
    if possible:
        parts.append(best_holes(scores, grid, SHORTLIST_SIZE, known, possible)[0].astype(np.int16))
    return replace(scores, shortlist=np.hstack(parts))


def _best_combinations(scores: Scores, grid: Grid, known: np.ndarray | None) -> np.ndarray:
    """(rows, count, factors): the best holes and the best seen combinations, padded with −1."""
    holes = best_holes(scores, grid, SHORTLIST_SIZE, known)[0]
    return np.hstack([holes, _best_seen(scores, grid, known)]).astype(np.int16)


def _best_seen(scores: Scores, grid: Grid, known: np.ndarray | None) -> np.ndarray:
    parts, is_valid = [], grid.unordered.is_valid(grid.trained)
    for rows in row_blocks(len(scores.values), len(grid.trained)):
        values = scores.take(rows).of_seen(grid)
        values[:, ~is_valid] = -np.inf
        if known is not None:
            values[~agrees_in_order(grid.trained[None], known[rows])] = -np.inf
        columns, best = top_columns(values, SHORTLIST_SIZE)
        parts.append(np.where(best[..., None] > -np.inf, grid.trained[columns], -1))
    return np.concatenate(parts)


def best_holes(
    scores: Scores,
    grid: Grid,
    count: int,
    known: np.ndarray | None = None,
    possible: Possible | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's best holes, (rows, count, factors) padded with −1, and their exact scores."""
    table, holes, values = _hole_table(grid, possible), [], []
    for rows in row_blocks(len(scores.values), len(table.combinations) if table else 0):
        block = scores.take(rows)
        level_scores = block.values.astype(np.float32)
        if known is not None:
            level_scores[~agreeing_levels(grid, known[rows])] = -np.inf
        beam, totals = beam_search(level_scores, grid, _BEAM_MULTIPLE * count, table)
        is_hole = (totals > -np.inf) & (grid.find_trained(beam) < 0)
        exact = np.where(is_hole, block.of_holes(grid, beam), -np.inf)
        columns, best = top_columns(exact, count)
        chosen = np.take_along_axis(beam, columns[..., None], 1)
        holes.append(np.where(best[..., None] > -np.inf, chosen, -1))
        values.append(best)
    return np.concatenate(holes), np.concatenate(values)


def _hole_table(grid: Grid, possible: Possible | None) -> Possible | None:
    """The combinations to search among, or None for the whole grid."""
    factors = tuple(range(len(grid.levels)))
    if possible and possible.factors == factors:
        table = possible.combinations
    elif math.prod(grid.levels) <= _MAX_LISTED_GRID and grid.hole_count <= max(
        _FEW_HOLES, len(grid.trained)
    ):
        table = grid.combinations[grid.is_hole]
        table = table[possible.allows(table)] if possible else table
    else:
        return possible
    is_hole = grid.find_trained(table) < 0
    # One seen combination keeps an empty table's shapes valid, and is masked like any other.
    return Possible(factors, table[is_hole] if is_hole.any() else grid.trained[:1])


def beam_search(
    level_scores: np.ndarray, grid: Grid, width: int, table: Possible | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The `width` combinations with the highest sums of (rows, all levels) scores. It is exact.

    Returns them as (rows, width, factors), and their sums, which are −∞ for an invalid or repeated
    one. The factors of `table` take only the levels of one of its rows.
    """
    listed = table.factors if table else ()
    free = [factor for factor in range(len(grid.levels)) if factor not in listed]
    row_count = len(level_scores)
    rows = np.arange(row_count)[:, None]
    beam, totals = np.zeros((row_count, 1, len(grid.levels)), np.int32), np.zeros((row_count, 1))
    if table:
        labels = np.zeros((len(table.combinations), len(grid.levels)), np.int32)
        labels[:, listed] = table.combinations
        listed_scores = level_scores.copy()
        for factor in free:
            listed_scores[:, grid.blocks[factor]] = 0
        columns, totals = top_columns(grid.sum_over_levels(listed_scores, labels[None]), width)
        beam = labels[columns]
    for factor in free:
        levels, scores = top_columns(level_scores[:, grid.blocks[factor]], width)
        # An extension is beaten by all those whose two ranks are both as good.
        ranks = np.arange(1, totals.shape[1] + 1)[:, None] * np.arange(1, scores.shape[1] + 1)
        parents, level_ranks = np.nonzero(ranks <= width)
        columns, totals = top_columns(totals[:, parents] + scores[:, level_ranks], width)
        beam = beam[rows, parents[columns]]
        beam[:, :, factor] = levels[rows, level_ranks[columns]]
    if grid.unordered:
        beam = grid.unordered.canonical(beam)
        is_first = first_occurrences(combination_keys(beam)) == np.arange(beam.shape[1])
        totals = np.where(is_first & grid.unordered.is_valid(beam), totals, -np.inf)
    return beam, totals


def top_columns(values: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The columns of each row's `count` highest values, and those values, the highest first."""
    columns = np.broadcast_to(np.arange(values.shape[1]), values.shape)
    if values.shape[1] > count:
        columns = np.argpartition(-values, count - 1, axis=1)[:, :count]
        values = np.take_along_axis(values, columns, 1)
    order = np.argsort(-values, 1)
    return np.take_along_axis(columns, order, 1), np.take_along_axis(values, order, 1)


def agrees_in_order(combinations: np.ndarray, known: np.ndarray) -> np.ndarray:
    """(rows, count): whether (rows or 1, count, factors) `combinations` have the given levels."""
    agrees = np.ones((len(known), combinations.shape[1]), bool)
    for factor in np.flatnonzero((known >= 0).any(0)):
        given = known[:, factor, None]
        agrees &= (given < 0) | (given == combinations[:, :, factor])
    return agrees


def agreeing_levels(grid: Grid, known: np.ndarray) -> np.ndarray:
    """(rows, all levels): whether a level is the given one, or its factor is not given."""
    given = np.repeat(known, grid.levels, axis=1)
    return np.asarray((given < 0) | (given == np.concatenate(list(map(np.arange, grid.levels)))))


def exact_scores(scores: Scores, grid: Grid, combinations: np.ndarray) -> np.ndarray:
    """The (rows, count) scores of (rows, count, factors) `combinations`, seen or not."""
    values = scores.of_holes(grid, combinations)
    if scores.distances and scores.distances.seen_means is not None:
        indices = grid.find_trained(combinations)
        for rows in row_blocks(len(values), len(grid.trained)):
            seen = np.take_along_axis(scores.take(rows).of_seen(grid), indices[rows], 1)
            values[rows] = np.where(indices[rows] >= 0, seen, values[rows])
    return values
