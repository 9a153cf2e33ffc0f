"""The grid of combinations that a method scores, and how scores become predictions.

A grid of moderate size is enumerated, and a row gets one score for each combination. On a larger
grid a row gets one score for each level of each factor, and the factors count as independent.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import log_softmax, logsumexp

from recombo.data.grid import combinations_of, is_among, trained_combinations
from recombo.data.schema import Schema, crossed_count
from recombo.data.splitting.holdout_split import Rows
from recombo.data.unordered import Unordered
from recombo.methods.unordered_scores import assign_positions
from recombo.models.additive import design_matrix

MAX_ENUMERATED = 2000


@dataclass(frozen=True)
class Prediction:
    """The most probable combination of the scored factors, for each row."""

    # (rows, factors): each factor's level, and that level's marginal probability.
    levels: np.ndarray
    level_probabilities: np.ndarray
    # (rows,): the probability that every factor is right.
    confidence: np.ndarray
    # For each factor, (rows, levels) probabilities.
    marginals: list[np.ndarray]


@dataclass(frozen=True)
class Grid:
    """The level counts of the factors, and the (combinations, factors) that training had."""

    levels: tuple[int, ...]
    trained: np.ndarray
    # So many of the last factors are modelled, but summed out of predictions.
    nuisance: int = 0
    # So many of those, the first ones, are given for each row.
    known: int = 0
    # `trained` has every permutation of the unordered levels. Predictions are always sorted.
    unordered: Unordered = Unordered()  # noqa: RUF009 (frozen)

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
        """(rows,): whether each row of `labels` is of a seen combination, and not of a hole."""
        return is_among(labels[:, : len(self.crossed.levels)], self.crossed.trained)

    def is_correct(self, predicted: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """(rows,): whether every scored factor is right."""
        count = len(self.scored.levels)
        return np.asarray((predicted[:, :count] == labels[:, :count]).all(1))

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

    @cached_property
    def blocks(self) -> list[slice]:
        """The score columns that share a softmax: all of them, or those of each factor."""
        sizes = [len(self.combinations)] if self.is_enumerated else self.levels
        edges = np.cumsum([0, *sizes]).tolist()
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
        by_factor, factors = (
            np.split(logits, np.cumsum(self.levels)[:-1], 1),
            self.unordered.factors,
        )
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
        """(rows, blocks): the score column of each row's label in each block."""
        if self.is_enumerated:
            return np.ravel_multi_index(tuple(labels.T), self.levels)[:, None]
        return labels + [block.start for block in self.blocks]

    def log_softmax(self, scores: np.ndarray) -> np.ndarray:
        if self.unordered and self.is_enumerated:
            scores = np.where(self.is_valid, scores, -np.inf)
        return np.hstack([log_softmax(scores[:, block], 1) for block in self.blocks])

    def predict(self, log_probabilities: np.ndarray) -> Prediction:
        """The most probable combination. Seen combinations and holes compete as they are."""
        probabilities = np.exp(log_probabilities.astype(float))
        shape = self.scored.levels
        if self.is_enumerated:
            joint = _group_columns(probabilities, self.scored).sum(2)
            levels = np.stack(np.unravel_index(joint.argmax(1), shape), 1)
            axes = range(1, len(shape) + 1)
            marginals = [joint.reshape(-1, *shape).sum(tuple(set(axes) - {axis})) for axis in axes]
        else:
            marginals = [probabilities[:, block] for block in self.blocks[: len(shape)]]
            levels = np.stack([marginal.argmax(1) for marginal in marginals], 1)
        largest = [joint] if self.is_enumerated else marginals
        return self.prediction(levels, np.prod([p.max(1) for p in largest], 0), marginals)

    def prediction(
        self, levels: np.ndarray, confidence: np.ndarray, marginals: list[np.ndarray]
    ) -> Prediction:
        """Unordered factors share their marginals. Their confidence is for either position."""
        levels, factors = self.unordered.canonical(levels), list(self.unordered.factors)
        rows, marginals = np.arange(len(levels)), list(marginals)
        if factors:
            shared = np.mean([marginals[factor] for factor in factors], axis=0)
            marginals = [shared if k in factors else m for k, m in enumerate(marginals)]
        probabilities = np.stack([m[rows, levels[:, k]] for k, m in enumerate(marginals)], 1)
        probabilities[:, factors] *= len(factors)
        return Prediction(levels, probabilities.clip(max=1), confidence.clip(max=1), marginals)

    def log_probability_of(self, log_probabilities: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """(rows,): that of each row's own combination of the scored factors."""
        rows = np.arange(len(levels))
        if self.is_enumerated:
            columns = np.ravel_multi_index(tuple(levels.T), self.scored.levels)
            grouped = _group_columns(log_probabilities, self.scored)
            return np.asarray(logsumexp(grouped[rows, columns], 1))
        starts = [block.start for block in self.blocks[: levels.shape[1]]]
        by_order = [
            log_probabilities[rows[:, None], levels[:, order] + starts].sum(1)
            for order in self.unordered.orders(levels.shape[1])
        ]
        return np.asarray(np.max(by_order, axis=0))

    def likeliest(self, log_probabilities: np.ndarray, limit: int) -> tuple[np.ndarray, np.ndarray]:
        """(rows, count, scored factors) combinations and their log probabilities, the best first.

        An enumerated grid gives all its combinations, and a larger one at most `limit`.
        """
        if not self.is_enumerated:
            blocks = self.blocks[: len(self.scored.levels)]
            beam, scores = _beam_search([log_probabilities[:, block] for block in blocks], limit)
            return self.unordered.canonical(beam), scores
        joint = logsumexp(_group_columns(log_probabilities, self.scored), 2)
        order = np.argsort(-joint, 1, kind="stable")
        return self.scored.combinations[order], np.take_along_axis(joint, order, 1)

    def best_seen_and_hole(
        self, log_probabilities: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each row's best seen combination, its best hole, and the hole's log-probability margin.

        The first two are (rows, crossed factors). The crossed grid must have a hole.
        """
        grid = self.crossed
        if self.is_enumerated:
            joint = logsumexp(_group_columns(log_probabilities, grid), 2)
            seen_scores, hole_scores = joint[:, grid.is_seen], joint[:, grid.is_hole]
            best_hole = grid.combinations[grid.is_hole][hole_scores.argmax(1)]
            hole_score = hole_scores.max(1)
        else:
            by_factor = [log_probabilities[:, block] for block in self.blocks[: len(grid.levels)]]
            seen_scores = sum(z[:, grid.trained[:, k]] for k, z in enumerate(by_factor))
            best_hole, hole_score = _best_hole(by_factor, grid.trained, beam_width=2)
        best_seen, best_hole = self.unordered.canonical(
            np.stack([grid.trained[seen_scores.argmax(1)], best_hole])
        )
        return best_seen, best_hole, hole_score - seen_scores.max(1)


def _group_columns(scores: np.ndarray, leading: Grid) -> np.ndarray:
    """Reshapes to (rows, combinations of the `leading` factors, combinations of the others)."""
    count = math.prod(leading.levels)
    return scores.reshape(len(scores), count, scores.shape[1] // count)


def _beam_search(by_factor: list[np.ndarray], width: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's `width` best combinations and their scores, the best first. It is exact.

    `by_factor` has (rows, levels) scores that add up.
    """
    rows = np.arange(len(by_factor[0]))[:, None]
    beam = np.zeros((len(rows), 1, 0), np.int64)
    totals = np.zeros((len(rows), 1))
    for scores in by_factor:
        best_levels = np.argsort(-scores, 1, kind="stable")
        # An extension is beaten by all those whose two ranks are both as good.
        ranks = np.arange(1, totals.shape[1] + 1)[:, None] * np.arange(1, scores.shape[1] + 1)
        parents, level_ranks = np.nonzero(ranks <= width)
        levels = best_levels[:, level_ranks]
        extended = totals[:, parents] + scores[rows, levels]
        order = np.argsort(-extended, 1, kind="stable")[:, :width]
        beam = np.dstack([beam[rows, parents[order]], levels[rows, order]])
        totals = extended[rows, order]
    return beam, totals


def _best_hole(
    by_factor: list[np.ndarray], trained: np.ndarray, beam_width: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's best combination outside `trained`, and its score. The beam widens as needed."""
    rows = np.arange(len(by_factor[0]))
    beam, totals = _beam_search(by_factor, beam_width)
    is_hole = ~is_among(beam.reshape(-1, len(by_factor)), trained).reshape(totals.shape)
    best, score = beam[rows, is_hole.argmax(1)], totals[rows, is_hole.argmax(1)]
    for batch in np.array_split(rows[~is_hole.any(1)], 4):
        # In four batches, so that the wider beam needs no more memory.
        if len(batch):
            remaining = [scores[batch] for scores in by_factor]
            best[batch], score[batch] = _best_hole(remaining, trained, 4 * beam_width)
    return best, score
