"""Samples tabular rows of any combination: a predicted mean, and the noise of similar rows."""

from dataclasses import dataclass, fields
from typing import Literal

import numpy as np

from recombo.core.journal import Result
from recombo.data.duplicates import secret_generator
from recombo.imagining.column_means import (
    CombinationGroups,
    MeanModel,
    distances_between_levels,
    predict_with_counts,
)
from recombo.imagining.effects import ObservedMeans
from recombo.imagining.marginals import Marginals
from recombo.methods.grid import Grid
from recombo.models.additive import design_matrix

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
# Each stored residual is a mixture of at least so many rows.
_MIXED_ROWS = 32
_SIDES: tuple[Literal["left", "right"], ...] = ("left", "right")


@dataclass(frozen=True)
class TabularSampler:
    """A generative model of flat rows, conditional on the combination.

    The names of all fields but `marginals` and `observed` are stored keys. `Marginals` defines
    the latent space.
    """

    # The number of levels of each factor.
    levels: tuple[int, ...]
    # If true, `means` and `log_spreads` have a row for each combination of the grid. If false,
    # they have a row for each level, and a combination is the sum of its levels' rows.
    is_listed: bool
    marginals: Marginals
    means: np.ndarray
    # The log standard deviations in the latent space.
    log_spreads: np.ndarray
    # (columns,): the standard deviation over all rows.
    scale: np.ndarray
    # (columns,): the highest latent mean of a seen combination.
    furthest: np.ndarray
    # (stored rows, columns): random mixtures of training rows' standardised latent residuals.
    scatter: np.ndarray
    # (stored rows, factors): the labels of one of the rows in each mixture.
    donors: np.ndarray
    # The per-combination statistics for `effect`. None in a model of format 3.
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
        noise_std = np.sqrt(groups.counts @ np.square(stds) / n_rows)
        scale = np.sqrt(np.square(noise_std) + means.var(0))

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
            log_spreads=log_std_table.astype(np.float32),
            scale=scale.astype(np.float32),
            furthest=latent_centres.max(0).astype(np.float32),
            scatter=_mix(residuals, secret_generator(rows)).astype(np.float16),
            donors=labels[indices],
            observed=ObservedMeans.of(groups, means, stds),
        )

    def _look_up(self, table: np.ndarray, combinations: np.ndarray) -> np.ndarray:
        """The (combinations, columns) values of `means` or `log_spreads`."""
        if self.is_listed:
            return table[np.ravel_multi_index(tuple(combinations.T), self.levels)]
        return np.asarray(design_matrix(combinations, self.levels) @ table, np.float32)

    def __call__(self, combination: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw (count, columns) rows of the combination."""
        mean = self._look_up(self.means, combination[None])[0]
        std = np.exp(self._look_up(self.log_spreads, combination[None])[0])
        # Prefer residuals from combinations whose means are close to this one.
        distances = np.square((self._look_up(self.means, self.donors) - mean) / self.scale).sum(1)
        ranks = np.sort(distances).searchsorted(distances)
        probabilities = np.exp(-ranks / max(_MIN_NEIGHBOURS, _NEIGHBOUR_FRACTION * len(ranks)))
        probabilities /= probabilities.sum()
        residuals = self.scatter - np.float32(probabilities) @ self.scatter
        residuals *= std / np.sqrt(probabilities @ np.square(residuals)).clip(min=1e-6)

        def sample_residuals(n_rows: int) -> np.ndarray:
            """Mix pairs of residuals, which preserves their covariance and copies neither."""
            first, second = rng.choice(len(probabilities), (2, n_rows), p=probabilities)
            angle = rng.uniform(np.pi / 12, np.pi / 4, (n_rows, 1)).astype(np.float32)
            return np.cos(angle) * residuals[first] + np.sin(angle) * residuals[second]

        reference = sample_residuals(_REFERENCE_ROWS)
        reference -= reference.mean(0)
        return self.marginals.from_latent(sample_residuals(count), reference, mean, self.furthest)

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
        for column in np.flatnonzero(marginals.is_lumpy):
            values = rows[:, column]
            first, last = (before[:, column].searchsorted(values, side) for side in _SIDES)
            # Ties, such as zeros, are broken at random.
            ranks = rng.integers(first, np.maximum(last, first + 1)).clip(max=_REFERENCE_ROWS - 1)
            old, new = before[ranks, column], after[ranks, column]
            is_at_bound = (new == marginals.low[column]) & (new != old)
            changed[:, column] = np.where(is_at_bound, new, values + (new - old))
        changed[:, marginals.is_whole] = changed[:, marginals.is_whole].round()
        # Clip to the training bounds, unless the original value was already outside them.
        changed = changed.clip(np.fmin(marginals.low, rows), np.fmax(marginals.high, rows))
        return np.where(np.isnan(rows), np.nan, changed)

    def stored(self) -> Result:
        arrays = {key: value for key, value in vars(self).items() if isinstance(value, np.ndarray)}
        notes = {"levels": list(self.levels), "is_listed": self.is_listed}
        arrays |= self.observed.stored() if self.observed else {}
        return Result(arrays | vars(self.marginals), notes)

    @classmethod
    def from_stored(cls, stored: Result) -> "TabularSampler":
        arrays = dict(stored.arrays)
        marginals = Marginals(**{field.name: arrays.pop(field.name) for field in fields(Marginals)})
        observed, notes = ObservedMeans.pop_from(arrays), stored.notes
        return cls(
            tuple(notes["levels"]), notes["is_listed"], marginals, **arrays, observed=observed
        )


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
