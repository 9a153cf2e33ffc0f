"""Turns the scores of one method, or of an ensemble, into probabilities and prediction sets.

`steps.calibrating` fits the weights. With a *gate*, a logistic regression first says whether a
row is of a seen combination or of a hole, and a softmax then says of which:

    p(combination) = p(seen) · p(combination | seen)    or    p(hole) · p(combination | hole)

Prediction sets come from class-conditional (Mondrian) split conformal prediction.
A set holds each combination whose probability reaches a threshold. Seen combinations and holes
have a threshold each, so the coverage does not depend on the share of unseen rows. Given levels
make the true combination more probable, so there are thresholds for each choice of known factors.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import log_expit

from recombo.core.serialization import Storable
from recombo.data.holes import Possible
from recombo.methods.grid import Grid
from recombo.methods.scores import MemberScores, Scores, with_shortlist
from recombo.methods.zero_shot import ZERO_SHOT
from recombo.model.distribution import (
    Distribution,
    Remainder,
    is_seen_combination,
    keep_factors,
    log_sum_exp,
    statistics_key,
    validated_factor_sets,
)

_MARGIN_KNEE = 3.0
# On a grid that is not enumerated, a set is cut to its likeliest combinations.
MAX_SET_SIZE = 1000
ROW_KINDS = ("unseen", "seen")


@dataclass(frozen=True)
class Calibration(Storable):
    """The members of a model, and how their scores combine."""

    members: list[str]
    # Each member's weight (inverse temperature) among the holes, and among seen combinations.
    on_holes: list[float]
    on_seen: list[float]
    # The log odds that a row is of a seen combination: weights of `gate_inputs`, then a bias.
    gate: list[float] | None = None
    # On a large grid, the weights of the level scores.
    on_levels: list[float] | None = None

    @classmethod
    def identity(cls, name: str) -> "Calibration":
        """A plain softmax of one method's scores."""
        return cls([name], [1.0], [1.0], None, [1.0])

    def distribution(
        self,
        scores: Mapping[str, Scores],
        grid: Grid,
        known: np.ndarray | None = None,
        possible: Possible | None = None,
    ) -> Distribution:
        """The probabilities, given the `known` levels. `possible` only extends a shortlist."""
        members = [scores[name] for name in self.members]
        members = [with_shortlist(member, grid, known, possible) for member in members]
        return self.apply(MemberScores.of(members, grid)).given(known)

    def apply(self, scores: MemberScores) -> Distribution:
        """The probabilities before any level is given."""
        grid, is_valid = scores.grid, scores.is_valid
        # Each kind of column: its mask, its members' weights and its (rows,) log probability.
        kinds = [(is_valid, self.on_seen, np.zeros(len(scores.values)))]
        if self.gate is not None and grid.hole_count:
            *slopes, bias = self.gate
            log_odds = gate_inputs(scores) @ slopes + bias
            kinds = [
                (is_valid & scores.is_seen, self.on_seen, log_expit(log_odds)),
                (is_valid & ~scores.is_seen, self.on_holes, log_expit(-log_odds)),
            ]
        remainder = None
        if scores.level_values is not None:
            level_logits = scores.level_values @ np.asarray(self.on_levels)
            remainder = Remainder.of(grid, scores.combinations, is_valid, level_logits)
            # The more numerous kind shares its probability with the unlisted combinations.
            mask, weights, log_total = kinds.pop(-1 if grid.is_mostly_holes else 0)
            remainder, log_listed_share = remainder.sharing_with(mask, log_total)
            kinds.append((mask, weights, log_total + log_listed_share))
        if ZERO_SHOT in self.members and grid.lacks_levels:
            is_named, weights, log_named, log_others = self._by_name(scores)
            kinds = [(mask & ~is_named, w, log_total + log_others) for mask, w, log_total in kinds]
            kinds.append((is_named, weights, log_named))
            remainder = remainder and remainder.scaled(log_others)
        result = np.full(scores.values.shape[:2], -np.inf)
        for mask, weights, log_total in kinds:
            logits = np.where(mask, np.einsum("rcm,m->rc", scores.values, weights), -np.inf)
            offsets = log_total - log_sum_exp(logits).clip(min=np.finfo(np.float32).min)
            result = np.where(mask, logits + offsets[:, None], result)
        distribution = Distribution(grid, scores.combinations, result, remainder)
        return distribution.reweighted(np.zeros(1)) if remainder else distribution

    def _by_name(self, scores: MemberScores) -> tuple[np.ndarray, list[float], Any, Any]:
        """The columns with a level that has no row, their weights, and their and the others' mass.

        Only the prompts can say whether a row has such a level, and which. To the other members
        those levels are all alike, so they only help with the remaining factors.
        """
        member = self.members.index(ZERO_SHOT)
        is_named = scores.is_valid & scores.grid.has_untrained_level(scores.combinations)
        named, others = (
            log_sum_exp(np.where(mask, scores.values[..., member], -np.inf))
            for mask in (is_named, scores.is_valid & ~is_named)
        )
        weights, total = [*self.on_holes], np.logaddexp(named, others)
        weights[member] = 1.0
        return is_named, weights, named - total, others - total


def softmax_of(scores: Scores, grid: Grid, known: np.ndarray | None = None) -> Distribution:
    """One method's probabilities without any calibration."""
    return Calibration.identity("method").distribution({"method": scores}, grid, known)


def gate_inputs(scores: MemberScores) -> np.ndarray:
    """(rows, inputs): the members' `evidence`, and the others' margins for a seen combination.

    A margin is the best seen combination's score minus the best hole's. Margins have heavy tails,
    so they go through arcsinh. Where no member has evidence, they also count as they are.
    """
    evidence = [values for values in scores.evidence if values is not None]
    margins = scores.best(scores.is_seen) - scores.best(scores.is_valid & ~scores.is_seen)
    margins = margins[:, [values is None for values in scores.evidence]]
    return np.column_stack([*(evidence or [margins]), np.arcsinh(margins / _MARGIN_KNEE)])


@dataclass(frozen=True)
class Conformal(Storable):
    """The sorted log probabilities of validation rows' true combinations, by `statistics_key`."""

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
                    parts.setdefault(statistics_key(kind, factors), []).append(scores[rows])
        return cls({key: np.sort(np.concatenate(part)) for key, part in parts.items()})

    def thresholds(self, coverage: float, grid: Grid, known: np.ndarray) -> np.ndarray:
        """(rows, ROW_KINDS) log probabilities, which are −∞ where validation had too few rows."""
        thresholds = np.zeros((len(known), len(ROW_KINDS)))
        # More given factors only raise the true probability, so a subset's threshold is safe.
        for factors in sorted(validated_factor_sets(grid), key=len):
            rows = (known[:, list(factors)] >= 0).all(1)
            thresholds[rows] = [
                _conformal_quantile(self.scores[statistics_key(kind, factors)], coverage)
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


def _conformal_quantile(sorted_scores: np.ndarray, coverage: float) -> float:
    """The value that a further score of the same distribution reaches with this probability."""
    rank = math.floor(round((len(sorted_scores) + 1) * (1 - coverage), 9))
    return float(sorted_scores[min(rank, len(sorted_scores)) - 1]) if rank else -math.inf
