"""The probability that lies outside the shortlist of a large grid.

Each unlisted combination gets the product of its levels' probabilities, times one weight a row. So
a row about which the model is unsure keeps a low confidence, however short the list.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import log_softmax

from recombo.methods.grid import Grid
from recombo.methods.shortlist import agreeing_levels, beam_search

# Below this, the unlisted share of the product is only rounding error.
_MIN_UNLISTED_SHARE = 1e-9
# This bounds the weight, which would otherwise magnify that error.
_MIN_LISTED_SHARE = 1e-6


@dataclass(frozen=True)
class Remainder:
    """A weighted product distribution, less the combinations that are listed."""

    grid: Grid
    # The shortlist, (rows, columns, factors), and a mask of the columns that are not padding.
    combinations: np.ndarray
    is_listed: np.ndarray
    # (rows, all levels), normalised within each factor.
    level_log_probabilities: np.ndarray
    # (rows, columns): the product's probability of each listed combination.
    listed_shares: np.ndarray
    # (rows,)
    log_weight: np.ndarray

    @classmethod
    def of(
        cls, grid: Grid, combinations: np.ndarray, is_listed: np.ndarray, level_logits: np.ndarray
    ) -> "Remainder":
        """With a weight of one."""
        levels = np.hstack([log_softmax(level_logits[:, b].astype(float), 1) for b in grid.blocks])
        shares = np.exp(grid.sum_over_levels(levels, combinations)) * is_listed
        return cls(grid, combinations, is_listed, levels, shares, np.zeros(len(levels)))

    @cached_property
    def _effective_log_weight(self) -> np.ndarray:
        has_any = 1 - self.listed_shares.sum(1) > _MIN_UNLISTED_SHARE
        return np.where(has_any, self.log_weight, -np.inf)

    @property
    def log_mass(self) -> np.ndarray:
        """(rows,): the log probability of all unlisted combinations together."""
        unlisted = (1 - self.listed_shares.sum(1)).clip(min=_MIN_UNLISTED_SHARE)
        return np.asarray(self._effective_log_weight + np.log(unlisted))

    @property
    def level_probabilities(self) -> np.ndarray:
        """(rows, all levels): the weighted product's marginals, with `listed_probabilities`."""
        return np.asarray(
            np.exp(self._effective_log_weight[:, None] + self.level_log_probabilities)
        )

    @property
    def listed_probabilities(self) -> np.ndarray:
        """(rows, columns): what the weighted product would give to the listed combinations."""
        return np.asarray(np.exp(self._effective_log_weight)[:, None] * self.listed_shares)

    def scaled(self, log_factor: float | np.ndarray) -> "Remainder":
        return replace(self, log_weight=self.log_weight + log_factor)

    def sharing_with(
        self, is_sharing: np.ndarray, log_total: np.ndarray
    ) -> tuple["Remainder", np.ndarray]:
        """Divides a probability between it and some listed columns, as the product would.

        Returns the weighted remainder, and the (rows,) log share that the columns keep.
        """
        unlisted = np.exp(self.log_mass)
        listed = np.maximum((self.listed_shares * is_sharing).sum(1), _MIN_LISTED_SHARE)
        log_sum = np.log(listed + unlisted)
        return self.scaled(log_total - log_sum), np.log(listed) - log_sum

    def uniform_in(self, rows: np.ndarray) -> "Remainder":
        """Gives every combination a weight of one, in the rows that the mask marks."""
        logits = np.where(rows[:, None], 0, self.level_log_probabilities)
        uniform = Remainder.of(self.grid, self.combinations, self.is_listed, logits)
        return uniform.scaled(np.where(rows, np.log(self.grid.levels).sum(), self.log_weight))

    def given(self, known: np.ndarray) -> "Remainder":
        """What agrees with the given levels. The whole distribution must be normalised again."""
        known, levels = self.grid.unordered.canonical(known), self.level_log_probabilities
        columns = np.maximum(known, 0) + [block.start for block in self.grid.blocks]
        log_share = np.take_along_axis(levels, columns, 1).sum(1, where=known >= 0)
        agreeing = np.where(agreeing_levels(self.grid, known), levels, -np.inf)
        restricted = Remainder.of(self.grid, self.combinations, self.is_listed, agreeing)
        return restricted.scaled(self._effective_log_weight + log_share)

    def log_probabilities_of(self, combinations: np.ndarray) -> np.ndarray:
        """Of (rows, count, first factors) `combinations`, if they are not listed."""
        products = self.grid.sum_over_levels(self.level_log_probabilities, combinations)
        return np.asarray(self._effective_log_weight[:, None] + products)

    def log_probabilities_within(self, leading: np.ndarray, firsts: np.ndarray) -> np.ndarray:
        """The unlisted probability of each listed combination of the first factors.

        `firsts` is each column's first with the same `leading` levels. Only those get any.
        """
        rows, columns = np.indices(firsts.shape)
        listed = np.zeros(firsts.shape)
        np.add.at(listed, (rows, firsts), self.listed_shares)
        total = np.exp(self.grid.sum_over_levels(self.level_log_probabilities, leading))
        unlisted = np.where((firsts == columns) & self.is_listed, total - listed, 0)
        is_kept = unlisted > _MIN_UNLISTED_SHARE * total
        log_shares = np.log(unlisted, where=is_kept, out=np.full(firsts.shape, -np.inf))
        return np.asarray(self._effective_log_weight[:, None] + log_shares)

    def likeliest(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The product's best combinations of the scored factors, and their log probabilities."""
        combinations, totals = beam_search(self.level_log_probabilities, self.grid.scored, count)
        return combinations, self._effective_log_weight[:, None] + totals
