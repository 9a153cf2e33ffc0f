"""Turns the scores of one method, or of an ensemble, into probabilities.

`steps.calibrating` fits the weights. With a *gate*, a logistic regression first says whether a
row is of a seen combination or of a hole, and a softmax then says of which:

    p(combination) = p(seen) · p(combination | seen)    or    p(hole) · p(combination | hole)
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.special import log_expit

from recombo.core.serialization import Storable
from recombo.data.possible import Possible
from recombo.methods.grid import Grid
from recombo.methods.scores import MemberScores, Scores, with_shortlist
from recombo.model.distribution import Distribution, Remainder, log_sum_exp

_MARGIN_KNEE = 3.0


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
        result = np.full(scores.values.shape[:2], -np.inf)
        for mask, weights, log_total in kinds:
            logits = np.where(mask, scores.values @ weights, -np.inf)
            offsets = log_total - log_sum_exp(logits).clip(min=np.finfo(np.float32).min)
            result = np.where(mask, logits + offsets[:, None], result)
        distribution = Distribution(grid, scores.combinations, result, remainder)
        return distribution.reweighted(np.zeros(1)) if remainder else distribution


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
