"""Prediction sets, by class-conditional (Mondrian) split conformal prediction.

A set holds each combination whose probability reaches a threshold. Seen combinations and holes
have a threshold each, so the coverage does not depend on the share of unseen rows. Given levels
make the true combination more probable, so there are thresholds for each choice of known factors.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from recombo.decision.known import (
    condition,
    factor_set_name,
    is_seen_combination,
    keep_factors,
    validated_factor_sets,
)
from recombo.methods.grid import Grid

# On a grid that is not enumerated, a set is cut to its likeliest combinations.
MAX_SET_SIZE = 200
KINDS = ("unseen", "seen")


@dataclass(frozen=True)
class Conformal:
    """The sorted log probabilities of the true combinations of validation rows.

    The keys are stored. `seen:0,2` has the rows of seen combinations, given factors 0 and 2.
    """

    scores: dict[str, np.ndarray]

    @classmethod
    def of(cls, folds: Iterable[tuple[Grid, np.ndarray, np.ndarray]]) -> "Conformal":
        """Each fold has a grid, and the labels and the log probabilities of its rows."""
        parts: dict[str, list[np.ndarray]] = {}
        for grid, labels, log_probabilities in folds:
            levels = labels[:, : len(grid.scored.levels)]
            for factors in validated_factor_sets(grid):
                known = keep_factors(labels, factors)
                scores = grid.log_probability_of(condition(log_probabilities, grid, known), levels)
                is_seen = is_seen_combination(levels, grid, known)
                for kind, rows in zip(KINDS, (~is_seen, is_seen), strict=True):
                    parts.setdefault(_key(kind, factors), []).append(scores[rows])
        return cls({key: np.sort(np.concatenate(part)) for key, part in parts.items()})

    def thresholds(self, coverage: float, grid: Grid, known: np.ndarray) -> np.ndarray:
        """(rows, KINDS) log probabilities, which are −∞ where validation had too few rows."""
        thresholds = np.zeros((len(known), len(KINDS)))
        # More given factors only raise the true probability, so a subset's threshold is safe.
        for factors in sorted(validated_factor_sets(grid), key=len):
            rows = (known[:, list(factors)] >= 0).all(1)
            thresholds[rows] = [
                _conformal_quantile(self.scores[_key(kind, factors)], coverage) for kind in KINDS
            ]
        return thresholds

    def sets(
        self,
        log_probabilities: np.ndarray,
        grid: Grid,
        known: np.ndarray,
        coverage: float,
        predicted: np.ndarray,
    ) -> list[list[tuple[int, ...]]]:
        """Each row's combinations of the scored factors: `predicted`, and then by probability."""
        thresholds = self.thresholds(coverage, grid, known)
        candidates, scores = grid.likeliest(log_probabilities, MAX_SET_SIZE)
        rows, ranks = np.nonzero((scores >= thresholds.min(1)[:, None]) & (scores > -np.inf))
        levels = candidates[rows, ranks]
        kinds = is_seen_combination(levels, grid, known[rows]).astype(int)
        is_member = scores[rows, ranks] >= thresholds[rows, kinds]
        is_member &= grid.unordered.is_valid(levels)
        # A dict is an ordered set. Beam search can return one unordered pair twice.
        sets = [{tuple(combination): None} for combination in predicted.tolist()]
        for row, combination in zip(rows[is_member], levels[is_member].tolist(), strict=True):
            sets[row][tuple(combination)] = None
        return list(map(list, sets))


def _key(kind: str, factors: tuple[int, ...]) -> str:
    return f"{kind}:{factor_set_name(factors)}"


def _conformal_quantile(sorted_scores: np.ndarray, coverage: float) -> float:
    """The value that a further score of the same distribution reaches with this probability."""
    rank = math.floor(round((len(sorted_scores) + 1) * (1 - coverage), 9))
    return float(sorted_scores[min(rank, len(sorted_scores)) - 1]) if rank else -math.inf
