"""Each column's marginal distribution, which keeps sampled rows to the values that can occur.

A smooth column is shifted and scaled. A "lumpy" column (counts, mostly zeros, or values close to
a bound) is handled as in a Gaussian copula: a latent normal score is shifted instead, and then
mapped through the column's empirical quantiles.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, ndtri

# The quantiles lie at evenly spaced normal scores, so that rare values are represented.
_N_QUANTILES = 128
_MAX_SCORE = 3.7
_BISECTION_STEPS = 14
_BISECTION_SAMPLES = 256
# A value is a point mass if this fraction of the rows have it, and at least so many.
_POINT_MASS_FRACTION = 0.1
_MIN_TIES = 3
_MAX_SATURATED_SPREAD = 0.7


@dataclass(frozen=True)
class Marginals:
    """The support and the quantiles of each column. The field names are stored keys."""

    low: np.ndarray  # (columns,): the lower bound, or -inf
    high: np.ndarray  # (columns,): the upper bound, or inf
    is_whole: np.ndarray  # (columns,): whether all values are integers
    is_lumpy: np.ndarray  # (columns,): whether values are drawn through `quantiles`
    quantiles: np.ndarray  # (quantiles, lumpy columns)

    @classmethod
    def fit(cls, rows: np.ndarray, means: np.ndarray, stds: np.ndarray) -> "Marginals":
        """Fit to `rows`, which may hold NaN. `means` and `stds` are (combinations, columns)."""
        counts = (~np.isnan(rows)).sum(0)
        sorted_rows = np.sort(rows, 0)
        sorted_rows[0, counts == 0] = 0

        def quantiles_at(probabilities: np.ndarray) -> np.ndarray:
            ranks = (probabilities[:, None] * counts).astype(int).clip(0, (counts - 1).clip(min=0))
            return np.take_along_axis(sorted_rows, ranks, 0)

        def is_point_mass(values: np.ndarray) -> np.ndarray:
            ties = (rows == values).sum(0)
            return np.asarray(ties >= (_POINT_MASS_FRACTION * counts).clip(min=_MIN_TIES))

        minimum, maximum = quantiles_at(np.array([0.0, 1.0]))
        low = np.where(is_point_mass(minimum), minimum, np.where(minimum >= 0, 0, -np.inf))
        # A yes-or-no column is bounded however rare its ones are.
        is_binary = np.isin(np.nan_to_num(rows), (0, 1)).all(0)
        high = np.where(is_point_mass(maximum) | is_binary, maximum, np.inf)
        # A proportion or a percentage shows itself by varying less as it nears its limit.
        top_stds = np.take_along_axis(stds, means.argmax(0)[None], 0)[0]
        is_saturating = (top_stds < _MAX_SATURATED_SPREAD * np.median(stds, 0)) & (minimum >= 0)
        for limit in (100, 1):
            high[is_saturating & (0.9 * limit < maximum) & (maximum <= limit)] = limit
        is_near_bound = (np.minimum(means - low, high - means) < 2 * stds).mean(0) > 0.25
        deciles = quantiles_at(np.arange(0, 1, _POINT_MASS_FRACTION))
        has_point_mass = np.any(list(map(is_point_mass, deciles)), 0)
        is_lumpy = is_near_bound | has_point_mass | (minimum == maximum)
        quantiles = quantiles_at(ndtr(np.linspace(-_MAX_SCORE, _MAX_SCORE, _N_QUANTILES)))
        is_whole = ((rows == rows.round()) | np.isnan(rows)).all(0)
        return cls(low, high, is_whole, is_lumpy, quantiles[:, is_lumpy])

    @property
    def is_count(self) -> np.ndarray:
        """(columns,): whether a column is lumpy, and bounded only below, by zero."""
        return np.asarray(self.is_lumpy & (self.low == 0) & np.isinf(self.high))

    def to_latent(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Replace lumpy columns by the normal scores of their ranks, breaking ties at random."""
        latent = rows.copy()
        for column in np.flatnonzero(self.is_lumpy):
            order = rng.permutation(np.flatnonzero(~np.isnan(rows[:, column])))
            order = order[rows[order, column].argsort(kind="stable")]
            latent[order, column] = ndtri((np.arange(len(order)) + 0.5) / len(order))
        return latent

    def from_latent(
        self, residuals: np.ndarray, reference: np.ndarray, mean: np.ndarray, max_shift: np.ndarray
    ) -> np.ndarray:
        """Turn (rows, columns) latent `residuals` into rows whose expected value is `mean`.

        `reference` is a large, centred sample of such residuals. A lumpy column that is bounded
        only below is shifted by at most `max_shift`, and then scaled up to reach its mean.
        """
        lumpy = self.is_lumpy
        target_mean = mean[lumpy]
        is_bounded_only_below = np.isinf(self.high[lumpy]) & np.isfinite(self.low[lumpy])
        step = max(1, len(reference) // _BISECTION_SAMPLES)
        reference = np.sort(reference[:, lumpy], 0)[step // 2 :: step]

        # Bisect for the latent shift that gives each lumpy column its mean.
        lower = np.full(len(target_mean), -2 * _MAX_SCORE, np.float32)
        upper = np.where(is_bounded_only_below, max_shift[lumpy], -lower)
        for _ in range(_BISECTION_STEPS):
            middle = (lower + upper) / 2
            is_too_low = self._scores_to_values(reference + middle).mean(0, float) < target_mean
            lower = np.where(is_too_low, middle, lower)
            upper = np.where(is_too_low, upper, middle)
        shift = upper

        origin = np.where(is_bounded_only_below, self.low[lumpy], 0)
        shifted_mean = self._scores_to_values(reference + shift).mean(0) - origin
        is_scaled = is_bounded_only_below & (shift == max_shift[lumpy]) & (shifted_mean > 0)
        scale = np.ones(len(origin))
        np.divide(target_mean - origin, shifted_mean, out=scale, where=is_scaled)
        values = self._scores_to_values(residuals[:, lumpy] + shift)

        rows = residuals + mean
        rows[:, lumpy] = origin + scale.clip(min=1) * (values - origin)
        rows[:, self.is_whole] = rows[:, self.is_whole].round()
        return rows.clip(self.low, self.high).astype(np.float32)

    def _scores_to_values(self, scores: np.ndarray) -> np.ndarray:
        """The nearest stored quantile for each of the (rows, lumpy columns) normal scores."""
        positions = (scores + _MAX_SCORE) * ((_N_QUANTILES - 1) / (2 * _MAX_SCORE))
        indices = (positions + 0.5).clip(0, _N_QUANTILES - 1).astype(np.intp)
        return np.take_along_axis(self.quantiles, indices, 0)
