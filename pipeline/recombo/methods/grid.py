"""The grid of combinations that a method scores.

A grid of moderate size is enumerated, and a row gets one score for each combination. On a larger
grid a row gets one score for each level, and exact scores for a shortlist (see `scores`).
"""

import math
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from recombo.core.serialization import Storable
from recombo.data.grid import Unordered, combinations_of, find_among, is_among, trained_combinations
from recombo.data.schema import Schema, crossed_count
from recombo.data.splitting.folds import Rows
from recombo.training.gaussians import design_matrix

MAX_ENUMERATED = 2000


@dataclass(frozen=True)
class Grid(Storable):
    """The level counts of the factors, and the (combinations, factors) that training had."""

    levels: tuple[int, ...]
    trained: np.ndarray
    # This many of the last factors are modelled, but summed out of predictions.
    nuisance: int = 0
    # This many of those, the first ones, are given for each row.
    known: int = 0
    # `trained` has every permutation of the unordered levels. Predictions are always sorted.
    unordered: Unordered = Unordered()

    @classmethod
    def of(cls, rows: Rows) -> "Grid":
        trained = trained_combinations(rows.label_blocks(), len(rows.schema.factors))
        return cls.of_schema(rows.schema, trained)

    @classmethod
    def of_schema(cls, schema: Schema, trained: np.ndarray) -> "Grid":
        trained = schema.unordered.with_mirrors(trained)
        return cls(schema.level_counts, trained, schema.nuisance, schema.known, schema.unordered)

    @property
    def is_enumerated(self) -> bool:
        return math.prod(self.levels) <= MAX_ENUMERATED

    @cached_property
    def scored(self) -> "Grid":
        """The grid without its known and its nuisance factors."""
        return self._first(len(self.levels) - self.nuisance)

    @cached_property
    def crossed(self) -> "Grid":
        """The grid whose combinations are either seen or holes. See `Schema.crossed`."""
        return self._first(crossed_count(len(self.levels), self.nuisance, self.known))

    def _first(self, factors: int) -> "Grid":
        return Grid(
            self.levels[:factors],
            combinations_of(self.trained[:, :factors]),
            unordered=self.unordered,
        )

    @property
    def known_factors(self) -> tuple[int, ...]:
        return tuple(range(len(self.levels) - self.nuisance, len(self.levels))[: self.known])

    def has_seen(self, labels: np.ndarray) -> np.ndarray:
        """A mask of the (..., factors) `labels` that are of a seen combination, and no hole."""
        return self.crossed.find_trained(labels[..., : len(self.crossed.levels)]) >= 0

    def find_trained(self, combinations: np.ndarray) -> np.ndarray:
        """The index in `trained` of each of the (..., factors) `combinations`, or −1."""
        return find_among(combinations, self.trained)

    def is_correct(self, predicted: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """(rows,): whether every scored factor is right."""
        count = len(self.scored.levels)
        return np.asarray((predicted[:, :count] == labels[:, :count]).all(1))

    def has_untrained_level(self, combinations: np.ndarray) -> np.ndarray:
        """A mask of the (..., factors) `combinations` that only a prompt can predict."""
        is_trained = [np.isin(combinations[..., k], c) for k, c in enumerate(self.trained.T)]
        return np.asarray(~np.all(is_trained, axis=0))

    @cached_property
    def lacks_levels(self) -> bool:
        return any(len(set(c)) < n for c, n in zip(self.trained.T, self.levels, strict=True))

    @cached_property
    def combinations(self) -> np.ndarray:
        """(combinations, factors), in the order of the score columns of an enumerated grid."""
        return np.indices(self.levels).reshape(len(self.levels), -1).T

    @cached_property
    def is_seen(self) -> np.ndarray:
        """A mask over `combinations`."""
        return is_among(self.combinations, self.trained)

    @cached_property
    def is_valid(self) -> np.ndarray:
        """A mask of the `combinations` that can be predicted."""
        return self.unordered.is_valid(self.combinations)

    @cached_property
    def is_hole(self) -> np.ndarray:
        return self.is_valid & ~self.is_seen

    @cached_property
    def hole_count(self) -> int:
        seen = int(self.unordered.is_valid(self.trained).sum())
        return self.unordered.grid_size(self.levels) - seen

    @property
    def is_mostly_holes(self) -> bool:
        return self.hole_count > len(self.trained)

    @cached_property
    def blocks(self) -> list[slice]:
        """Each factor's columns in an array that has a column for every level."""
        edges = np.cumsum([0, *self.levels]).tolist()
        return list(map(slice, edges[:-1], edges[1:]))

    def from_level_logits(self, logits: np.ndarray) -> np.ndarray:
        """Scores from (rows, all levels) logits. A combination gets the sum of its levels'."""
        if self.unordered:
            logits = self._without_order(logits)
        if not self.is_enumerated:
            return logits
        return (design_matrix(self.combinations, self.levels) @ logits.T).T

    def _without_order(self, logits: np.ndarray) -> np.ndarray:
        """Gives the unordered factors the mean of their logits."""
        by_factor = np.split(logits, np.cumsum(self.levels)[:-1], 1)
        factors = self.unordered.factors
        shared = np.mean([by_factor[factor] for factor in factors], axis=0)
        positions = (
            [shared] * len(factors)
            if self.is_enumerated
            else assign_positions(shared, self.unordered)
        )
        for factor, scores in zip(factors, positions, strict=True):
            by_factor[factor] = scores
        return np.hstack(by_factor)

    def column_indices(self, labels: np.ndarray) -> np.ndarray:
        """(rows,): the index of each row's label among `combinations`."""
        return np.asarray(np.ravel_multi_index(tuple(labels.T), self.levels))

    def sum_over_levels(self, level_scores: np.ndarray, combinations: np.ndarray) -> np.ndarray:
        """(rows, count): each combination's sum of (rows, all levels) `level_scores`.

        `combinations` is (rows or 1, count, factors), and may lack the last factors. Unordered
        levels count in their best order.
        """
        blocks = self.blocks[: combinations.shape[2]]
        by_order = [
            sum(
                _gather(level_scores[:, block], combinations[:, :, factor])
                for block, factor in zip(blocks, order, strict=True)
            )
            for order in self.unordered.orders(len(blocks))
        ]
        return np.asarray(reduce(np.maximum, by_order))


def _gather(scores: np.ndarray, columns: np.ndarray) -> np.ndarray:
    if len(columns) == 1:
        return scores.take(columns[0], axis=1)
    return np.take_along_axis(scores, columns, axis=1)


def assign_positions(shared_logits: np.ndarray, unordered: Unordered) -> list[np.ndarray]:
    """Each unordered factor's (rows, levels) scores, from logits that ignore the order.

    The top-k levels are assigned to the k positions in sorted order. A repeatable level can be
    chosen again, with its probability divided by its count (the D'Hondt method). Each position's
    scores then mask the levels of the other positions.
    """
    rows, remaining = np.arange(len(shared_logits)), shared_logits.copy()
    counts, chosen = np.zeros(shared_logits.shape), []
    for _ in unordered.factors:
        best = remaining.argmax(1)
        counts[rows, best] += 1
        divided = shared_logits[rows, best] - np.log(counts[rows, best] + 1)
        remaining[rows, best] = np.where(np.isin(best, unordered.repeatable), divided, -np.inf)
        chosen.append(best)
    scores = []
    for level in np.sort(chosen, axis=0):
        masked = np.where(counts > 0, shared_logits.min(1, keepdims=True), shared_logits)
        masked[rows, level] = shared_logits[rows, level]
        scores.append(masked)
    return scores


def sort_positions(scores: list[np.ndarray]) -> list[np.ndarray]:
    """Reorders each row's (rows, levels) scores, so that its best levels are in canonical order."""
    stacked = np.stack(scores)
    order = stacked.argmax(2).argsort(0, kind="stable")
    return list(np.take_along_axis(stacked, order[:, :, None], axis=0))
