"""Prediction sets, by class-conditional (Mondrian) split conformal prediction.

A set holds each combination whose probability reaches a threshold. Seen combinations and holes
have a threshold each, so the coverage does not depend on the share of unseen rows. Given levels
make the true combination more probable, so there are thresholds for each choice of known factors.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from recombo.core.serialization import Storable
from recombo.data.possible import Possible
from recombo.methods.grid import Grid
from recombo.model.distribution import (
    Distribution,
    factor_set_name,
    is_seen_combination,
    keep_factors,
    validated_factor_sets,
)

# On a grid that is not enumerated, a set is cut to its likeliest combinations.
MAX_SET_SIZE = 1000
ROW_KINDS = ("unseen", "seen")


@dataclass(frozen=True)
class Conformal(Storable):
    """The sorted log probabilities of the true combinations of validation rows.

    The keys are stored. `seen:0,2` has the rows of seen combinations, given factors 0 and 2.
    """

    scores: dict[str, np.ndarray]

    @classmethod
    def of(cls, folds: Iterable[tuple[np.ndarray, Distribution]]) -> "Conformal":
        """Each fold has the labels and the probabilities of its rows."""
        parts: dict[str, list[np.ndarray]] = {}
        for labels, distribution in folds:
            grid = distribution.grid
            levels = labels[:, : len(grid.scored.levels)]
            for factors in validated_factor_sets(grid):
                known = keep_factors(labels, factors)
                scores = distribution.given(known).log_probability_of(levels)
                is_seen = is_seen_combination(levels, grid, known)
                for kind, rows in zip(ROW_KINDS, (~is_seen, is_seen), strict=True):
                    parts.setdefault(_key(kind, factors), []).append(scores[rows])
        return cls({key: np.sort(np.concatenate(part)) for key, part in parts.items()})

    def thresholds(self, coverage: float, grid: Grid, known: np.ndarray) -> np.ndarray:
        """(rows, ROW_KINDS) log probabilities, which are −∞ where validation had too few rows."""
        thresholds = np.zeros((len(known), len(ROW_KINDS)))
        # More given factors only raise the true probability, so a subset's threshold is safe.
        for factors in sorted(validated_factor_sets(grid), key=len):
            rows = (known[:, list(factors)] >= 0).all(1)
            thresholds[rows] = [
                _conformal_quantile(self.scores[_key(kind, factors)], coverage)
                for kind in ROW_KINDS
            ]
        return thresholds

    def sets(
        self,
        distribution: Distribution,
        known: np.ndarray,
        coverage: float,
        predicted: np.ndarray,
        possible: Possible | None = None,
        is_incomplete: np.ndarray | None = None,
    ) -> list[list[tuple[int, ...]]]:
        """Each row's combinations of the scored factors: `predicted`, and then by probability.

        `possible` only removes members, so that the thresholds still hold. They do not for a row
        that `is_incomplete`, whose set also grows until its probability reaches the coverage.
        """
        grid = distribution.grid
        thresholds = self.thresholds(coverage, grid, known)
        candidates, scores = distribution.likeliest(MAX_SET_SIZE)
        if is_incomplete is not None:
            last = (np.exp(scores).cumsum(1) < coverage).sum(1).clip(max=scores.shape[1] - 1)
            lowest = np.where(is_incomplete, scores[np.arange(len(last)), last], np.inf)
            thresholds = np.minimum(thresholds, lowest[:, None])
        rows, ranks = np.nonzero((scores >= thresholds.min(1)[:, None]) & (scores > -np.inf))
        levels = candidates[rows, ranks]
        kinds = is_seen_combination(levels, grid, known[rows]).astype(int)
        is_member = scores[rows, ranks] >= thresholds[rows, kinds]
        if possible:
            is_member &= possible.of_first(levels.shape[1]).allows(levels)
        # A dict is an ordered set.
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
