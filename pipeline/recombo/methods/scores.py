"""What methods say about a batch of rows, and on a large grid each row's shortlist.

The seen combinations are few enough to score them all. For the holes, a beam search over the level
scores retrieves candidates, and the method's exact scores rerank them. Time and memory so grow with
the levels and the seen combinations, and not with the grid.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations as pairs_of

import numpy as np

from recombo.core.serialization import Storable
from recombo.data.grid import combination_keys, first_occurrences
from recombo.data.holes import Possible
from recombo.methods.grid import Grid
from recombo.nn.compositions import pairwise_products
from recombo.training.gaussians import design_matrix, squared_distances

_MIN_DISTANCE = 1e-6
# A method lists this many seen combinations for each row, and this many holes.
SHORTLIST_SIZE = 100
_BEAM_MULTIPLE = 3
# Rows are scored in blocks of about this many values.
_BLOCK_VALUES = 1 << 21
_MIN_BLOCK_COLUMNS = 2000
# A beam might miss the few holes of a nearly full grid, so there they are listed.
_FEW_HOLES = 4000
_MAX_LISTED_GRID = 200_000


@dataclass(frozen=True)
class Product(Storable):
    """h's product term at the levels' centres: (all levels, rank) and (rank, features)."""

    codes: np.ndarray
    output: np.ndarray

    def code(self, grid: Grid, combinations: np.ndarray) -> np.ndarray:
        """(count, rank), which `output` turns into the term of each of (count, factors)."""
        codes = [
            self.codes[b][levels] for b, levels in zip(grid.blocks, combinations.T, strict=True)
        ]
        return np.asarray(pairwise_products(codes))

    def transformed(self, matrix: np.ndarray) -> "Product":
        return Product(self.codes, (self.output @ matrix).astype(np.float32))


def decode(
    grid: Grid, combinations: np.ndarray, effects: np.ndarray, product: Product | None
) -> np.ndarray:
    """The (count, features) means of (count, factors): their effects' sum, and any product term."""
    means = design_matrix(combinations, grid.levels) @ effects
    return np.asarray(
        means + product.code(grid, combinations) @ product.output if product else means
    )


@dataclass(frozen=True)
class Distances(Storable):
    """Scores any combination of a large grid by the rows' distance to its mean.

    A mean is the sum of its levels' effects and of any product term, so none is stored for a hole.
    """

    # (rows, features) and (all levels, features), both whitened.
    rows: np.ndarray
    effects: np.ndarray
    # If seen combinations have means of their own: the rows and those means, whitened for them,
    # and the log normalisers of the holes and of the seen. Scores then follow Student's t.
    seen_rows: np.ndarray | None = None
    seen_means: np.ndarray | None = None
    log_normalisers: np.ndarray | None = None
    product: Product | None = None

    def take(self, rows: np.ndarray | slice) -> "Distances":
        seen_rows = None if self.seen_rows is None else self.seen_rows[rows]
        return replace(self, rows=self.rows[rows], seen_rows=seen_rows)

    def squared(self, grid: Grid, combinations: np.ndarray) -> np.ndarray:
        """(rows, count) squared distances to the means of (rows or 1, count, factors)."""
        by_level = np.square(self.effects).sum(1) - 2 * self.rows @ self.effects.T
        total = Grid(grid.levels, grid.trained).sum_over_levels(by_level, combinations)
        for first, second in pairs_of(range(len(grid.levels)), 2):
            products = self.effects[grid.blocks[first]] @ self.effects[grid.blocks[second]].T
            total += 2 * products[combinations[..., first], combinations[..., second]]
        total += np.square(self.rows).sum(1, keepdims=True)
        if self.product:
            total += self._added_by(self.product, grid, combinations)
        return total.clip(min=_MIN_DISTANCE)

    def _added_by(self, product: Product, grid: Grid, combinations: np.ndarray) -> np.ndarray:
        """‖p‖² − 2·p·(row − effects) for the product term p, in the few dimensions of its codes."""
        keys = combination_keys(combinations).ravel()
        _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
        distinct, output = combinations.reshape(len(keys), len(grid.levels))[firsts], product.output
        codes, inverse = product.code(grid, distinct), inverse.reshape(combinations.shape[:2])
        additive = decode(grid, distinct, self.effects @ output.T, None)
        constants = (codes * (codes @ (output @ output.T) + 2 * additive)).sum(1)
        overlaps = codes[inverse] @ (self.rows @ output.T)[:, :, None]
        return np.asarray(constants[inverse] - 2 * overlaps[:, :, 0])

    def of_holes(self, grid: Grid, combinations: np.ndarray) -> np.ndarray:
        return self._score(self.squared(grid, combinations), is_seen=False)

    def of_seen(self, grid: Grid) -> np.ndarray:
        if self.seen_rows is None or self.seen_means is None:
            means = decode(grid, grid.trained, self.effects, self.product)
            return self._score(squared_distances(self.rows, means.astype(np.float32)), True)
        return self._score(squared_distances(self.seen_rows, self.seen_means), is_seen=True)

    def _score(self, squared: np.ndarray, is_seen: bool) -> np.ndarray:
        if self.log_normalisers is None:
            return -squared / 2
        log_normaliser = float(self.log_normalisers[int(is_seen)])
        return np.asarray(log_normaliser - self.rows.shape[1] / 2 * np.log(squared))


@dataclass(frozen=True)
class ScoreTable(Storable):
    """In place of `Distances`, the (rows, combinations) scores of some of the factors."""

    values: np.ndarray
    factors: tuple[int, ...]

    def take(self, rows: np.ndarray | slice) -> "ScoreTable":
        return ScoreTable(self.values[rows], self.factors)

    def of_holes(self, grid: Grid, combinations: np.ndarray) -> np.ndarray:
        levels = [combinations[..., factor] for factor in self.factors]
        columns = np.ravel_multi_index(levels, [grid.levels[k] for k in self.factors], "clip")
        return np.take_along_axis(self.values, columns, 1)

    def of_seen(self, grid: Grid) -> np.ndarray:
        return self.of_holes(grid, grid.trained[None])


@dataclass(frozen=True)
class Scores(Storable):
    """A method's output for a batch of rows."""

    # On any scale: (rows, combinations) of an enumerated grid, or (rows, all levels) of a larger
    # one. For an image or a sequence, the output itself.
    values: np.ndarray
    # (rows, any): inputs for the calibration's gate, which tend to be higher for seen combinations.
    evidence: np.ndarray | None = None
    # (rows, 1): the probability of an output sequence.
    confidence: np.ndarray | None = None
    # (rows,): the steps of the latent search.
    search_steps: np.ndarray | None = None
    # On a large grid, the exact scores, if the sums of `values` only approximate them.
    distances: Distances | ScoreTable | None = None
    # On a large grid, each row's best combinations: (rows, count, factors), padded with −1.
    shortlist: np.ndarray | None = None

    def take(self, rows: np.ndarray | slice) -> "Scores":
        arrays = {k: v[rows] for k, v in vars(self).items() if isinstance(v, np.ndarray)}
        return replace(self, **arrays, distances=self.distances and self.distances.take(rows))

    def of_holes(self, grid: Grid, combinations: np.ndarray) -> np.ndarray:
        """On a large grid, the (rows, count) scores of (rows or 1, count, factors) holes."""
        if self.distances:
            return self.distances.of_holes(grid, combinations)
        return grid.sum_over_levels(self.values, combinations)

    def of_seen(self, grid: Grid) -> np.ndarray:
        """On a large grid, the (rows, trained combinations) scores."""
        if self.distances:
            return self.distances.of_seen(grid)
        return grid.sum_over_levels(self.values, grid.trained[None])

    def compact(self) -> "Scores":
        """What calibration needs. The best score becomes zero, so that float32 keeps margins."""
        values = (self.values - self.values.max(1, keepdims=True)).astype(np.float32)
        return replace(self, values=values, confidence=None, search_steps=None)


def row_blocks(rows: int, columns: int) -> Iterator[slice]:
    """Slices of the rows, each small enough to hold a score for this many columns."""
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
    if isinstance(scores.distances, Distances) and scores.distances.seen_means is not None:
        indices = grid.find_trained(combinations)
        for rows in row_blocks(len(values), len(grid.trained)):
            seen = np.take_along_axis(scores.take(rows).of_seen(grid), indices[rows], 1)
            values[rows] = np.where(indices[rows] >= 0, seen, values[rows])
    return values


@dataclass(frozen=True)
class MemberScores:
    """The columns are all the combinations, or on a large grid all that any member shortlists."""

    grid: Grid
    # (rows, columns, factors), and two (rows, columns) masks. Shared columns have a single row.
    combinations: np.ndarray
    is_valid: np.ndarray
    is_seen: np.ndarray
    # (rows, columns, members)
    values: np.ndarray
    # Each member's, if it has any.
    evidence: list[np.ndarray | None]
    # On a large grid, (rows, all levels, members).
    level_values: np.ndarray | None = None

    @classmethod
    def of(cls, members: Sequence[Scores], grid: Grid) -> "MemberScores":
        evidence = [scores.evidence for scores in members]
        values = _by_member([scores.values for scores in members])
        if grid.is_enumerated:
            masks = grid.is_valid[None], grid.is_seen[None]
            return cls(grid, grid.combinations[None], *masks, values, evidence)
        combinations, is_valid = _union([with_shortlist(s, grid).shortlist for s in members])
        exact = _by_member([exact_scores(s, grid, combinations) for s in members])
        is_seen = grid.find_trained(combinations) >= 0
        return cls(grid, combinations, is_valid, is_seen, exact, evidence, values)

    def take(self, rows: np.ndarray) -> "MemberScores":
        names = ["values"]
        if not self.grid.is_enumerated:
            names += ["combinations", "is_valid", "is_seen", "level_values"]
        evidence = [None if values is None else values[rows] for values in self.evidence]
        return replace(self, evidence=evidence, **{n: getattr(self, n)[rows] for n in names})

    def columns_of(self, labels: np.ndarray) -> np.ndarray:
        """(rows,): the column of each row's label, or −1 if it is not shortlisted."""
        if self.grid.is_enumerated:
            return self.grid.column_indices(labels)
        is_same = combination_keys(self.combinations) == combination_keys(labels)[:, None]
        is_same &= self.is_valid
        return np.where(is_same.any(1), is_same.argmax(1), -1)

    def best(self, is_candidate: np.ndarray) -> np.ndarray:
        """(rows, members): the highest score among the candidates, or the lowest if none."""
        best = np.where(is_candidate[:, :, None], self.values, -np.inf).max(1)
        return np.asarray(best if is_candidate.any(1).all() else np.fmax(best, self.values.min(1)))


def _by_member(arrays: list[np.ndarray]) -> np.ndarray:
    """Stacks on a last axis. Each array stays contiguous, so reducing over its columns is fast."""
    return np.moveaxis(np.stack(arrays), 0, 2)


def _union(shortlists: Sequence[np.ndarray | None]) -> tuple[np.ndarray, np.ndarray]:
    """Each row's distinct combinations, and a mask. Padding repeats a row's first combination."""
    combinations = np.hstack([shortlist for shortlist in shortlists if shortlist is not None])
    is_first = first_occurrences(combination_keys(combinations)) == np.arange(combinations.shape[1])
    is_valid = is_first & (combinations[:, :, 0] >= 0)
    order = np.argsort(~is_valid, 1, kind="stable")[:, : is_valid.sum(1).max(initial=1)]
    is_valid = np.take_along_axis(is_valid, order, 1)
    order = np.where(is_valid, order, order[:, :1])
    return np.take_along_axis(combinations, order[:, :, None], 1), is_valid
