"""Each row's probabilities over the combinations, and the steps that turn them into a decision.

Calibration weighs seen and unseen rows equally. For any other share of unseen rows, Bayes' rule
adds that share's log odds to every hole. A batch can estimate the share (Saerens et al. 2002).

Outside a large grid's shortlist, each combination gets the product of its levels' probabilities,
times one weight a row. So an unsure row keeps a low confidence, however short the list.

`known` is (rows, all factors) of given level indices, in which two negative values have a meaning.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.optimize import brentq
from scipy.special import log_softmax, logit

from recombo.data.grid import combination_keys, first_occurrences, is_among
from recombo.methods.grid import Grid
from recombo.methods.scores import agreeing_levels, agrees_in_order, beam_search, top_columns

NOT_GIVEN = -1
# A level that training never had.
NEW_LEVEL = -2
CALIBRATED_SHARE = 0.5
AUTO = "auto"
# The Beta prior counts as this many rows of each kind.
_PRIOR_ROWS = 3
# Holes differ from those of validation, which biases an estimate by up to about this much.
_TOLERANCE = 0.2
# Below this, the unlisted share of the product is only rounding error.
_MIN_UNLISTED_SHARE = 1e-9
# This bounds the weight, which would otherwise magnify that error.
_MIN_LISTED_SHARE = 1e-6
# A share of 0 or 1 stays finite, because known factors may leave a row only the other kind.
_MAX_LOG_ODDS = 1e6


def keep_factors(labels: np.ndarray, factors: tuple[int, ...]) -> np.ndarray:
    """`known` for rows of which only these factors' labels are given."""
    return np.where(np.isin(np.arange(labels.shape[1]), factors), labels, NOT_GIVEN)


def validated_factor_sets(grid: Grid) -> list[tuple[int, ...]]:
    """The choices of given factors for which a model stores statistics of its validation rows."""
    singles = [(factor,) for factor in range(len(grid.levels))]
    return list(dict.fromkeys([(), *singles, grid.known_factors]))


def statistics_key(kind: str, factors: tuple[int, ...]) -> str:
    """The key of stored statistics. `seen:0,2` means seen rows with factors 0 and 2 given."""
    return f"{kind}:{','.join(map(str, factors))}"


def agrees_with(
    grid: Grid, known: np.ndarray, combinations: np.ndarray | None = None
) -> np.ndarray:
    """(rows, columns): whether a combination is possible, given a row's levels.

    `combinations` is (rows or 1, columns, factors), and by default all of an enumerated grid.
    """
    columns = grid.combinations[None] if combinations is None else combinations
    orders = grid.unordered.orders(known.shape[1])
    return np.asarray(np.any([agrees_in_order(columns, known[:, o]) for o in orders], axis=0))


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


def estimate_share(probabilities: np.ndarray) -> float:
    """The share of holes that makes a batch most likely, from its `hole_probabilities`.

    This is the fixed point of EM for label shift. A Beta prior shrinks it towards one half.
    """

    def slope(share: float) -> float:
        likelihoods = share * probabilities + (1 - share) * (1 - probabilities)
        prior = _PRIOR_ROWS * (1 / share - 1 / (1 - share))
        return float(((2 * probabilities - 1) / likelihoods).sum() + prior)

    return float(brentq(slope, 1e-12, 1 - 1e-12))


def cautious_share(estimate: float) -> float:
    """The share to predict with: one half for an estimate near that, and an extreme one itself."""
    distance = estimate - CALIBRATED_SHARE
    return CALIBRATED_SHARE + distance * float(np.clip(abs(distance) / _TOLERANCE - 1, 0, 1))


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
class Distribution:
    """A categorical distribution for each row, over all combinations or over a shortlist."""

    grid: Grid
    # (1, columns, factors) if all rows share the columns, and otherwise (rows, columns, factors).
    combinations: np.ndarray
    # (rows, columns). Padding and unsorted unordered levels have −∞.
    log_probabilities: np.ndarray
    # What lies outside a shortlist.
    remainder: Remainder | None = None

    @classmethod
    def enumerated(cls, grid: Grid, logits: np.ndarray) -> "Distribution":
        """The softmax of (rows, combinations) logits."""
        mask = np.where(grid.is_valid, 0, -np.inf)
        return cls(grid, grid.combinations[None], logits).reweighted(mask)

    def reweighted(
        self, log_weights: np.ndarray, remainder_log_weight: float | np.ndarray = 0.0
    ) -> "Distribution":
        """Bayes' rule: multiplies the probabilities by weights, and normalises them again."""
        values = self.log_probabilities + log_weights
        totals = log_sum_exp(values)
        remainder = self.remainder and self.remainder.scaled(remainder_log_weight)
        if remainder:
            totals = np.logaddexp(totals, remainder.log_mass)
        # A row with nothing left stays without a NaN.
        totals[totals == -np.inf] = 0
        remainder = remainder and remainder.scaled(-totals)
        return replace(self, log_probabilities=values - totals[:, None], remainder=remainder)

    def given(self, known: np.ndarray | None) -> "Distribution":
        """Conditions on the levels that are given."""
        if known is None or (known < 0).all():
            return self
        mask = np.where(agrees_with(self.grid, known, self.combinations), 0, -np.inf)
        remainder = self.remainder and self.remainder.given(known)
        return replace(self, remainder=remainder).reweighted(mask)

    def given_labels(self, labels: np.ndarray) -> "Distribution":
        """For validation rows: conditions on the factors that `data.known` says will be given."""
        return self.given(keep_factors(labels, self.grid.known_factors))

    def with_unseen_share(self, share: float) -> "Distribution":
        """Corrects for label shift, if this `share` of the rows is expected to be of holes."""
        if share == CALIBRATED_SHARE or not self.grid.crossed.hole_count:
            return self
        log_odds = float(np.clip(logit(share), -_MAX_LOG_ODDS, _MAX_LOG_ODDS))
        is_hole = ~self.grid.has_seen(self.combinations)
        return self.reweighted(log_odds * is_hole, log_odds * self.grid.crossed.is_mostly_holes)

    def without_evidence(self, rows: np.ndarray) -> "Distribution":
        """Gives every combination the same probability, in the rows that the mask marks."""
        values, remainder = self.log_probabilities.copy(), self.remainder
        if remainder:
            remainder = remainder.uniform_in(rows)
            values[rows] = np.where(remainder.is_listed[rows], 0, -np.inf)
        else:
            values[rows] = np.where(self.grid.is_valid, 0, -np.inf)
        return replace(self, log_probabilities=values, remainder=remainder).reweighted(np.zeros(1))

    def hole_probabilities(self) -> np.ndarray:
        """(rows,): each row's probability of being of any hole."""
        is_hole = ~self.grid.has_seen(self.combinations)
        probabilities = (np.exp(self.log_probabilities) * is_hole).sum(1)
        if self.remainder and self.grid.crossed.is_mostly_holes:
            probabilities += np.exp(self.remainder.log_mass)
        return np.asarray(probabilities.clip(max=1))

    def summed_to(self, factor_count: int) -> tuple[np.ndarray, np.ndarray]:
        """The combinations of the first factors, and their (rows, columns) log probabilities.

        Of the columns that become equal, the first gets their sum, and the others −∞.
        """
        combinations, values = self.combinations[:, :, :factor_count], self.log_probabilities
        if factor_count == len(self.grid.levels):
            return combinations, values
        firsts = first_occurrences(combination_keys(combinations))
        sums = np.full(values.shape, -np.inf)
        np.logaddexp.at(sums, (np.arange(len(values))[:, None], firsts), values)
        if self.remainder:
            unlisted = self.remainder.log_probabilities_within(combinations, firsts)
            sums = np.logaddexp(sums, unlisted)
        return combinations, sums

    def predict(self) -> Prediction:
        """The most probable combination. Seen combinations and holes compete as they are."""
        combinations, values = self.summed_to(len(self.grid.scored.levels))
        levels, rows = _best(combinations, values), np.arange(len(values))
        marginals, factors = self._marginals(), list(self.grid.unordered.factors)
        if factors:
            # Unordered factors share their marginals. Their confidence is for either position.
            shared = np.mean([marginals[factor] for factor in factors], axis=0)
            marginals = [shared if k in factors else m for k, m in enumerate(marginals)]
        probabilities = np.stack([m[rows, levels[:, k]] for k, m in enumerate(marginals)], 1)
        probabilities[:, factors] *= len(factors)
        confidence = np.exp(values.max(1), dtype=float).clip(max=1)
        return Prediction(levels, probabilities.clip(max=1), confidence, marginals)

    def most_probable(self, factor_count: int | None = None) -> np.ndarray:
        """(rows, factors): the best combination of the first factors, by default the scored."""
        return _best(*self.summed_to(factor_count or len(self.grid.scored.levels)))

    def _marginals(self) -> list[np.ndarray]:
        probabilities, marginals = np.exp(self.log_probabilities, dtype=float), []
        if self.remainder:
            probabilities -= self.remainder.listed_probabilities
        rows = np.arange(len(probabilities))[:, None]
        for factor, count in enumerate(self.grid.scored.levels):
            cells = (rows * count + self.combinations[:, :, factor]).ravel()
            sums = np.bincount(cells, probabilities.ravel(), len(rows) * count).reshape(-1, count)
            if self.remainder:
                sums += self.remainder.level_probabilities[:, self.grid.blocks[factor]]
            marginals.append(sums.clip(0, 1))
        return marginals

    def log_probability_of(self, levels: np.ndarray) -> np.ndarray:
        """(rows,): that of each row's own combination of the scored factors."""
        combinations, values = self.summed_to(levels.shape[1])
        is_same = combination_keys(combinations) == combination_keys(levels)[:, None]
        listed = values.max(1, where=is_same, initial=-np.inf)
        if not self.remainder:
            return np.asarray(listed)
        unlisted = self.remainder.log_probabilities_of(levels[:, None])[:, 0]
        return np.where(listed > -np.inf, listed, unlisted)

    def likeliest(self, limit: int) -> tuple[np.ndarray, np.ndarray]:
        """(rows, count, scored factors) combinations and their log probabilities, the best first.

        An enumerated grid gives all its combinations, and a larger one at most `limit`.
        """
        combinations, values = self.summed_to(len(self.grid.scored.levels))
        combinations = np.broadcast_to(combinations, (*values.shape, combinations.shape[2]))
        if self.remainder:
            others, other_values = self.remainder.likeliest(limit)
            # The listed columns come first, so one that the beam finds again is dropped.
            keys = combination_keys(np.hstack([combinations, others]))
            keys[:, : values.shape[1]][values == -np.inf] = np.iinfo(np.uint64).max
            combinations = np.hstack([combinations, others])
            values = np.hstack([values, other_values])
            values[first_occurrences(keys) != np.arange(keys.shape[1])] = -np.inf
        columns, values = top_columns(values, values.shape[1] if self.grid.is_enumerated else limit)
        return np.take_along_axis(combinations, columns[:, :, None], 1), values

    def best_seen_and_hole(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each row's best seen combination, its best hole, and the hole's log-probability margin.

        The first two are (rows, crossed factors), and are −1 where no such combination is left.
        """
        combinations, values = self.summed_to(len(self.grid.crossed.levels))
        is_seen = self.grid.has_seen(combinations)
        seen, holes = np.where(is_seen, values, -np.inf), np.where(is_seen, -np.inf, values)
        best_seen, best_hole = (
            np.where(kind.max(1, keepdims=True) > -np.inf, _best(combinations, kind), -1)
            for kind in (seen, holes)
        )
        lowest = np.finfo(np.float32).min
        return best_seen, best_hole, holes.max(1, initial=lowest) - seen.max(1, initial=lowest)


def _best(combinations: np.ndarray, values: np.ndarray) -> np.ndarray:
    rows = np.arange(len(values)) if len(combinations) > 1 else 0
    return np.asarray(combinations[rows, values.argmax(1)], np.int64)


def log_sum_exp(values: np.ndarray) -> np.ndarray:
    """Over each row. SciPy's is several times slower."""
    largest = values.max(1, initial=np.finfo(np.float32).min)
    with np.errstate(divide="ignore"):
        return np.asarray(largest + np.log(np.exp(values - largest[:, None]).sum(1)))
