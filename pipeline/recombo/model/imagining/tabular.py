"""Samples tabular rows of any combination: a predicted mean, and the noise of similar rows.

Each column keeps its marginal distribution, so that sampled rows have values that can occur.
A smooth column is shifted and scaled. A non-Gaussian column (counts, mostly zeros, or values close
to a bound) is handled as in a Gaussian copula: a latent normal score is shifted instead, and then
mapped through the column's empirical quantiles.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import ndtr, ndtri

from recombo.core.serialization import Storable
from recombo.data.leaks import secret_generator
from recombo.methods.grid import Grid
from recombo.model.imagining.column_means import (
    CombinationGroups,
    MeanModel,
    ObservedMeans,
    distances_between_levels,
    predict_with_counts,
)
from recombo.training.gaussians import design_matrix

# The quantiles lie at evenly spaced normal scores, so that rare values are represented.
_N_QUANTILES = 128
_MAX_SCORE = 3.7
_BISECTION_STEPS = 14
_BISECTION_SAMPLES = 256
# A value is a point mass if this fraction of the rows have it, and at least this many.
_POINT_MASS_FRACTION = 0.1
_MIN_TIES = 3
_MAX_SATURATED_SPREAD = 0.7
# The size limit for a stored table with a row for every combination.
_MAX_GRID_VALUES = 1 << 21
# A model stores as many rows of residuals as fit in this budget, within the limits below.
_RESIDUAL_VALUES = 1 << 20
_MIN_RESIDUAL_ROWS = 100
_MAX_RESIDUAL_ROWS = 2000
# Each combination's variance is shrunk towards a common one, which counts as this many rows.
_PRIOR_ROWS = 2
# A residual's weight falls by a factor of e over this fraction of the stored rows, nearest first.
_NEIGHBOUR_FRACTION = 0.125
_MIN_NEIGHBOURS = 30
_REFERENCE_ROWS = 1024
# Each stored residual is a mixture of at least this many rows.
_MIXED_ROWS = 32
_SIDES: tuple[Literal["left", "right"], ...] = ("left", "right")


@dataclass(frozen=True)
class Marginals(Storable):
    """The support and the quantiles of each column."""

    low: np.ndarray  # (columns,): the lower bound, or -inf
    high: np.ndarray  # (columns,): the upper bound, or inf
    is_integer: np.ndarray  # (columns,): whether all values are integers
    is_non_gaussian: np.ndarray  # (columns,): whether values are drawn through `quantiles`
    quantiles: np.ndarray  # (quantiles, non-Gaussian columns)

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
        is_non_gaussian = is_near_bound | has_point_mass | (minimum == maximum)
        quantiles = quantiles_at(ndtr(np.linspace(-_MAX_SCORE, _MAX_SCORE, _N_QUANTILES)))
        is_integer = ((rows == rows.round()) | np.isnan(rows)).all(0)
        return cls(low, high, is_integer, is_non_gaussian, quantiles[:, is_non_gaussian])

    @property
    def is_count(self) -> np.ndarray:
        """(columns,): whether a column is count-like: non-Gaussian, and bounded only by 0."""
        return np.asarray(self.is_non_gaussian & (self.low == 0) & np.isinf(self.high))

    def to_latent(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Replace non-Gaussian columns by the normal scores of their ranks. Ties are random."""
        latent = rows.copy()
        for column in np.flatnonzero(self.is_non_gaussian):
            order = rng.permutation(np.flatnonzero(~np.isnan(rows[:, column])))
            order = order[rows[order, column].argsort(kind="stable")]
            latent[order, column] = ndtri((np.arange(len(order)) + 0.5) / len(order))
        return latent

    def from_latent(
        self, residuals: np.ndarray, reference: np.ndarray, mean: np.ndarray, max_shift: np.ndarray
    ) -> np.ndarray:
        """Turn (rows, columns) latent `residuals` into rows whose expected value is `mean`.

        `reference` is a large, centred sample of such residuals. A non-Gaussian column that is
        bounded only below is shifted by at most `max_shift`, and then scaled up to its mean.
        """
        columns = self.is_non_gaussian
        target_mean = mean[columns]
        is_bounded_only_below = np.isinf(self.high[columns]) & np.isfinite(self.low[columns])
        step = max(1, len(reference) // _BISECTION_SAMPLES)
        reference = np.sort(reference[:, columns], 0)[step // 2 :: step]

        # Bisect for the latent shift that gives each non-Gaussian column its mean.
        lower = np.full(len(target_mean), -2 * _MAX_SCORE, np.float32)
        upper = np.where(is_bounded_only_below, max_shift[columns], -lower)
        for _ in range(_BISECTION_STEPS):
            middle = (lower + upper) / 2
            is_too_low = self._scores_to_values(reference + middle).mean(0, float) < target_mean
            lower = np.where(is_too_low, middle, lower)
            upper = np.where(is_too_low, upper, middle)
        shift = upper

        origin = np.where(is_bounded_only_below, self.low[columns], 0)
        shifted_mean = self._scores_to_values(reference + shift).mean(0) - origin
        is_scaled = is_bounded_only_below & (shift == max_shift[columns]) & (shifted_mean > 0)
        scale = np.ones(len(origin))
        np.divide(target_mean - origin, shifted_mean, out=scale, where=is_scaled)
        values = self._scores_to_values(residuals[:, columns] + shift)

        rows = residuals + mean
        rows[:, columns] = origin + scale.clip(min=1) * (values - origin)
        rows[:, self.is_integer] = rows[:, self.is_integer].round()
        return rows.clip(self.low, self.high).astype(np.float32)

    def _scores_to_values(self, scores: np.ndarray) -> np.ndarray:
        """The nearest stored quantiles of (rows, non-Gaussian columns) normal scores."""
        positions = (scores + _MAX_SCORE) * ((_N_QUANTILES - 1) / (2 * _MAX_SCORE))
        indices = (positions + 0.5).clip(0, _N_QUANTILES - 1).astype(np.intp)
        return np.take_along_axis(self.quantiles, indices, 0)


@dataclass(frozen=True)
class TabularSampler(Storable):
    """A generative model of flat rows, given the combination. `Marginals` defines its latents."""

    # The number of levels of each factor.
    levels: tuple[int, ...]
    # If true, `means` and `log_stds` have a row for each combination of the grid. If false,
    # they have a row for each level, and a combination is the sum of its levels' rows.
    is_listed: bool
    marginals: Marginals
    means: np.ndarray
    # The log standard deviations in the latent space.
    log_stds: np.ndarray
    # (columns,): the standard deviation over all rows.
    scale: np.ndarray
    # (columns,): the highest latent mean of a seen combination.
    max_latent_mean: np.ndarray
    # (stored rows, columns): random mixtures of training rows' standardised latent residuals.
    residuals: np.ndarray
    # (stored rows, factors): the labels of one of the rows in each mixture.
    residual_labels: np.ndarray
    # The per-combination statistics for `effect`.
    observed: ObservedMeans | None = None

    @classmethod
    def fit(
        cls,
        rows: np.ndarray,
        labels: np.ndarray,
        level_counts: tuple[int, ...],
        sources: np.ndarray | None = None,
    ) -> "TabularSampler":
        """Fit to `rows`, which are flattened and may hold NaN, and (rows, factors) `labels`.

        `sources` names each row's group.
        """
        rows = rows.reshape(len(rows), -1).astype(np.float32)
        n_rows, n_columns = rows.shape
        rng = np.random.default_rng(0)
        groups = CombinationGroups.of(labels)
        means, _, stds = _group_statistics(groups, rows, level_counts)
        marginals = Marginals.fit(rows, means, stds)
        latent = marginals.to_latent(rows, rng)
        _, latent_centres, latent_stds = _group_statistics(groups, latent, level_counts)
        log_stds = np.log(latent_stds)
        noise_std, scale = groups.deviations(means, stds)

        grid = Grid(level_counts, groups.combinations)
        is_listed = grid.is_enumerated and len(grid.combinations) * n_columns <= _MAX_GRID_VALUES
        if is_listed:
            effects = groups.effects(means / scale, level_counts)
            distances = distances_between_levels(effects, level_counts)
            mean_table = predict_with_counts(
                groups, means, noise_std, marginals.is_count, distances, grid.combinations
            )
            model = MeanModel(
                groups, log_stds, np.ones(n_columns), distances, len(grid.combinations)
            )
            log_std_table = model.predict(grid.combinations).clip(log_stds.min(0), log_stds.max(0))
        else:
            mean_table = groups.effects(means, level_counts)
            log_std_table = groups.effects(log_stds, level_counts)

        n_stored = np.clip(_RESIDUAL_VALUES // n_columns, _MIN_RESIDUAL_ROWS, _MAX_RESIDUAL_ROWS)
        indices = rng.permutation(n_rows)[:n_stored]
        # Rows that are mixed should be alike, so the factor with the largest effects sorts first.
        by_factor = (CombinationGroups.of(levels[:, None]) for levels in groups.combinations.T)
        spreads = [levels.means(means / scale).var(0).sum() for levels in by_factor]
        indices = indices[np.lexsort(labels[indices].T[np.argsort(spreads)])]
        row_groups = groups.row_groups[indices]
        residuals = (latent[indices] - latent_centres[row_groups]) / latent_stds[row_groups]
        # A missing value has no residual, and neither has the only row of a combination.
        is_unknown = np.isnan(residuals) | ~residuals.any(1, keepdims=True)
        residuals[is_unknown] = rng.normal(size=is_unknown.sum())
        # The mean of a single row is that row, so the model's own estimate stands in for it.
        if is_listed:
            estimates = mean_table[grid.column_indices(groups.combinations)]
        else:
            estimates = design_matrix(groups.combinations, level_counts) @ mean_table
        is_single = groups.counts[:, None] == 1
        if sources is not None:
            # Rows of one donor are not independent, so `effect` compares their means (pseudobulk).
            donors = CombinationGroups.of(
                np.column_stack([labels, np.unique(sources, False, True)[1]])
            )
            groups = CombinationGroups.of(donors.combinations[:, :-1])
            means, _, stds = _group_statistics(groups, donors.means(rows), level_counts)
        means = np.where(is_single, estimates, means)
        return cls(
            levels=level_counts,
            is_listed=is_listed,
            marginals=marginals,
            means=mean_table.astype(np.float32),
            log_stds=log_std_table.astype(np.float32),
            scale=scale.astype(np.float32),
            max_latent_mean=latent_centres.max(0).astype(np.float32),
            residuals=_mix(residuals, secret_generator(rows)).astype(np.float16),
            residual_labels=labels[indices],
            observed=ObservedMeans.of(groups, means, stds),
        )

    def _look_up(self, table: np.ndarray, combinations: np.ndarray) -> np.ndarray:
        """The (combinations, columns) values of `means` or `log_stds`."""
        if self.is_listed:
            return table[np.ravel_multi_index(tuple(combinations.T), self.levels)]
        return np.asarray(design_matrix(combinations, self.levels) @ table, np.float32)

    def __call__(self, combination: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw (count, columns) rows of the combination."""
        mean = self._look_up(self.means, combination[None])[0]
        std = np.exp(self._look_up(self.log_stds, combination[None])[0])
        # Prefer residuals from combinations whose means are close to this one.
        distances = np.square(
            (self._look_up(self.means, self.residual_labels) - mean) / self.scale
        ).sum(1)
        ranks = np.sort(distances).searchsorted(distances)
        probabilities = np.exp(-ranks / max(_MIN_NEIGHBOURS, _NEIGHBOUR_FRACTION * len(ranks)))
        probabilities /= probabilities.sum()
        residuals = self.residuals - np.float32(probabilities) @ self.residuals
        residuals *= std / np.sqrt(probabilities @ np.square(residuals)).clip(min=1e-6)

        def sample_residuals(n_rows: int) -> np.ndarray:
            """Mix pairs of residuals, which preserves their covariance and copies neither."""
            first, second = rng.choice(len(probabilities), (2, n_rows), p=probabilities)
            angle = rng.uniform(np.pi / 12, np.pi / 4, (n_rows, 1)).astype(np.float32)
            return np.cos(angle) * residuals[first] + np.sin(angle) * residuals[second]

        reference = sample_residuals(_REFERENCE_ROWS)
        reference -= reference.mean(0)
        return self.marginals.from_latent(
            sample_residuals(count), reference, mean, self.max_latent_mean
        )

    def change(
        self, rows: np.ndarray, source: np.ndarray, target: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Predict what `rows` of the combination `source` would be under `target`. NaN stays NaN.

        A continuous column is shifted by the difference of the means. One with many ties, such as
        counts, uses quantile mapping, so that zeros can become positive and the reverse.
        """
        source_mean, target_mean = self._look_up(self.means, np.stack([source, target]))
        changed, marginals = rows + (target_mean - source_mean), self.marginals
        before, after = (np.sort(self(c, _REFERENCE_ROWS, rng), axis=0) for c in (source, target))
        for column in np.flatnonzero(marginals.is_non_gaussian):
            values = rows[:, column]
            first, last = (before[:, column].searchsorted(values, side) for side in _SIDES)
            # Ties, such as zeros, are broken at random.
            ranks = rng.integers(first, np.maximum(last, first + 1)).clip(max=_REFERENCE_ROWS - 1)
            old, new = before[ranks, column], after[ranks, column]
            is_at_bound = (new == marginals.low[column]) & (new != old)
            changed[:, column] = np.where(is_at_bound, new, values + (new - old))
        changed[:, marginals.is_integer] = changed[:, marginals.is_integer].round()
        # Clip to the training bounds, unless the original value was already outside them.
        changed = changed.clip(np.fmin(marginals.low, rows), np.fmax(marginals.high, rows))
        return np.where(np.isnan(rows), np.nan, changed)


def _mix(residuals: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Rotates each block of rows at random, which keeps its covariance and none of its rows."""
    parts = np.array_split(residuals, max(1, len(residuals) // _MIXED_ROWS))
    return np.vstack([np.linalg.qr(rng.normal(size=(len(p), len(p))))[0] @ p for p in parts])


def _group_statistics(
    groups: CombinationGroups, rows: np.ndarray, level_counts: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The means, the centres that residuals are measured from, and positive standard deviations.

    Each is (groups, columns).
    """
    means = groups.means(rows)
    counts = groups.counts[:, None]
    has_replicates = np.median(counts) >= 2
    if has_replicates:
        centres = means
        degrees_of_freedom = counts - 1.0
    else:
        # A single row equals its group's mean, so measure residuals from the additive model.
        centres = design_matrix(groups.combinations, level_counts) @ groups.effects(
            means, level_counts
        )
        n_parameters = sum(level_counts) - len(level_counts) + 1
        degrees_of_freedom = counts * max(1, len(rows) - n_parameters) / len(rows)
    sums_of_squares = groups.means(np.square(rows - centres[groups.row_groups])) * counts
    prior_variance = sums_of_squares.sum(0) / degrees_of_freedom.sum()
    if has_replicates:
        mask = degrees_of_freedom[:, 0] > 0
        median_variance = np.median(sums_of_squares[mask] / degrees_of_freedom[mask], 0)
        prior_variance = np.maximum(median_variance, 1e-3 * prior_variance)
    variances = (sums_of_squares + _PRIOR_ROWS * prior_variance) / (
        degrees_of_freedom + _PRIOR_ROWS
    )
    return means, centres, np.sqrt(variances + 1e-12 * means.var(0) + 1e-70)
