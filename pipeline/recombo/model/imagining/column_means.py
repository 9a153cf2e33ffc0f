"""Each column's mean in every combination, and its change between two, by Gaussian processes.

One gene may depend on the cell type, another on the treatment, and a third on both. So each column
weights several kernels by their posterior probability, and the prior over kernels is estimated from
all columns (empirical Bayes). Under every kernel, an unseen combination borrows most from the
combinations that resemble it.
"""

import math
from dataclasses import dataclass
from itertools import product
from warnings import warn

import numpy as np
from scipy import sparse
from scipy.special import ndtri, stdtrit

from recombo.core.serialization import Storable
from recombo.data.grid import combination_ids
from recombo.training.gaussians import (
    GaussianProcess,
    Moments,
    design_matrix,
    fit_effects,
    squared_distances,
)

# Candidates for the fields of `_Kernel`.
_GAMMAS = (0.3, 1.5)
_EFFECT_VARIANCES = (0.1, 1.0, 10.0)
_INTERACTION_VARIANCES = (0.03, 0.3, 3.0)
_NUGGETS = (0.03, 0.3)
# The relative variance of the part of a level's effect that it shares with no other level.
_LEVEL_NUGGET = 0.05
# If all kernels together would need more multiplications than this, only a few are used.
_MAX_COST = 2e10
# The cost, in multiplications, of looking up one factor's part of one covariance entry.
_LOOKUP_COST = 300
_EM_ITERATIONS = 10
_BLOCK_COLUMNS = 256
_MIN_KERNEL_WEIGHT = 1e-4
# Count-like means are predicted after this power transform, which makes counts nearly symmetric.
_COUNT_POWER = 2 / 3
# The most means that a model stores. Combinations with more rows have priority.
_MAX_VALUES = 1 << 21
_MIN_COMBINATIONS = 300
# The Gaussian process conditions on at most this many combinations, those nearest to the query.
_MAX_CONDITIONED = 1000


@dataclass(frozen=True)
class CombinationGroups:
    """Rows grouped by their combination of levels."""

    combinations: np.ndarray  # (groups, factors)
    row_groups: np.ndarray  # (rows,): each row's index into `combinations`
    counts: np.ndarray  # (groups,)

    @classmethod
    def of(cls, labels: np.ndarray) -> "CombinationGroups":
        unique, inverse, counts = np.unique(labels, axis=0, return_inverse=True, return_counts=True)
        return cls(unique, inverse.ravel(), counts)

    def means(self, rows: np.ndarray) -> np.ndarray:
        """The (groups, columns) means, ignoring NaN. A group of only NaN gets the column's mean."""
        membership = sparse.csr_array((np.ones(len(rows)), (self.row_groups, np.arange(len(rows)))))
        is_missing = np.isnan(rows)
        sums = membership @ np.where(is_missing, 0, rows)
        counts = membership @ ~is_missing
        column_means = sums.sum(0) / counts.sum(0).clip(min=1)
        return np.where(counts > 0, sums / counts.clip(min=1), column_means)

    def deviations(self, means: np.ndarray, stds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each column's standard deviation within a combination, and with that between them."""
        within = self.counts @ np.square(stds) / self.counts.sum()
        return np.sqrt(within), np.sqrt(within + means.var(0))

    def effects(self, means: np.ndarray, level_counts: tuple[int, ...]) -> np.ndarray:
        """The additive model's (levels of all factors, columns) effects, intercept included."""
        intercept = means.mean(0)
        # Fit a block at a time, because `fit_effects` also builds a (columns, columns) covariance.
        n_blocks = math.ceil(means.shape[1] / _BLOCK_COLUMNS)
        effects = []
        for block in np.array_split(means - intercept, n_blocks, axis=1):
            moments = Moments(self.combinations, self.counts, block, noise=np.zeros(0))
            effects.append(fit_effects(moments, level_counts)[0])
        return np.hstack(effects) + intercept / len(level_counts)


@dataclass(frozen=True)
class _Kernel:
    """A covariance between combinations: a constant, each factor's effect, and an interaction."""

    # The coefficient of the RBF kernel on the distances between levels.
    gamma: float
    effect_variances: tuple[float, ...]
    interaction_variance: float
    # The relative variance of the interaction that a combination shares with no other.
    nugget: float

    def __call__(
        self, level_distances: list[np.ndarray], first: np.ndarray, second: np.ndarray
    ) -> np.ndarray:
        """The (first, second) covariance of two arrays of combinations."""
        matches = []
        similarities = []
        main_effects = np.zeros((len(first), len(second)))
        for factor, distances in enumerate(level_distances):
            is_same = first[:, factor, None] == second[:, factor]
            similarity = np.exp(-self.gamma * distances)[first[:, factor, None], second[:, factor]]
            main_effects += self.effect_variances[factor] * (_LEVEL_NUGGET * is_same + similarity)
            matches.append(is_same)
            similarities.append(similarity)
        # Interactions are correlated if the levels are similar, and more so for each equal level.
        interaction = np.prod(similarities, 0) * (1 + sum(matches))
        interaction += self.nugget * np.all(matches, 0)
        return max(_EFFECT_VARIANCES) + main_effects + self.interaction_variance * interaction


def _candidate_kernels(n_factors: int, cost_per_kernel: float) -> list[_Kernel]:
    """Kernels in which at most one factor's effect variance differs from the others'."""
    effect_variances = dict.fromkeys(
        tuple(variance if factor == chosen else others for factor in range(n_factors))
        for chosen in range(n_factors)
        for variance, others in product(_EFFECT_VARIANCES, repeat=2)
    )
    grid = list(product(_GAMMAS, effect_variances, _INTERACTION_VARIANCES, _NUGGETS))
    if len(grid) * cost_per_kernel > _MAX_COST:
        grid = list(
            product(_GAMMAS[1:], [(1.0,) * n_factors], _INTERACTION_VARIANCES, _NUGGETS[1:])
        )
    return [*(_Kernel(*hyperparameters) for hyperparameters in grid), _additive_kernel(n_factors)]


def _additive_kernel(n_factors: int) -> _Kernel:
    """Independent level effects with no interaction, which predicts their plain sum."""
    variances = (max(_EFFECT_VARIANCES),) * n_factors
    return _Kernel(gamma=1e6, effect_variances=variances, interaction_variance=0, nugget=0)


def can_show_interaction(combinations: np.ndarray, level_counts: tuple[int, ...]) -> bool:
    """False if level effects alone fit any means, as with a control and single treatments."""
    if len(combinations) > sum(level_counts):
        return True
    design = design_matrix(combinations, level_counts).toarray()
    return bool(np.linalg.matrix_rank(design) < len(combinations))


def distances_between_levels(
    effects: np.ndarray, level_counts: tuple[int, ...]
) -> list[np.ndarray]:
    """For each factor, the squared distances between its levels' effects, with a median of 1."""
    level_distances = []
    for factor_effects in np.split(effects, np.cumsum(level_counts)[:-1]):
        centred = factor_effects - factor_effects.mean(0)
        distances = squared_distances(centred, centred)
        np.fill_diagonal(distances, 0)
        median = np.median(distances[distances > 0]) if len(distances) > 1 else 1
        level_distances.append(distances / median)
    return level_distances


class MeanModel:
    """Each column's mixture of Gaussian processes, given the (groups, columns) observed `means`.

    `noise_std` is each column's standard deviation within a combination. `n_queries` is how many
    combinations will be predicted, which limits the number of kernels.
    """

    def __init__(
        self,
        groups: CombinationGroups,
        means: np.ndarray,
        noise_std: np.ndarray,
        level_distances: list[np.ndarray],
        n_queries: int,
    ) -> None:
        n_groups, n_columns = means.shape
        n_factors = len(level_distances)
        self._groups, self._level_distances = groups, level_distances
        self._centre = means.mean(0)
        targets = (means - self._centre) / noise_std
        variances = targets.var(0)
        self._amplitude = float(np.median(variances[variances > 0])) if variances.any() else 1.0
        # Scale down columns whose means vary far more than their rows: no kernel would fit them.
        column_scale = np.sqrt(variances / (self._amplitude * max(_EFFECT_VARIANCES))).clip(min=1)
        self._targets = targets / column_scale
        self._scale = noise_std * column_scale
        n_lookups = n_factors * n_groups * (n_groups + n_queries)
        cost_per_kernel = n_groups**2 * (n_groups + n_columns) + _LOOKUP_COST * n_lookups
        self._kernels = _candidate_kernels(n_factors, cost_per_kernel)
        if not can_show_interaction(groups.combinations, tuple(map(len, level_distances))):
            self._kernels = [_additive_kernel(n_factors)]
        log_likelihoods = [
            self._process(kernel).log_marginal_likelihood(self._targets) for kernel in self._kernels
        ]
        self._posteriors = _kernel_posteriors(np.array(log_likelihoods))

    def _covariance(self, kernel: _Kernel, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return self._amplitude * kernel(self._level_distances, first, second)

    def _process(self, kernel: _Kernel) -> GaussianProcess:
        seen, counts = self._groups.combinations, self._groups.counts
        noise = np.diag(1 / counts + 1e-6 * self._amplitude)
        return GaussianProcess(self._covariance(kernel, seen, seen) + noise)

    def predict(self, combinations: np.ndarray) -> np.ndarray:
        """The (combinations, columns) posterior means."""
        predictions = np.zeros((len(combinations), len(self._centre)))
        for kernel, weights in zip(self._kernels, self._posteriors, strict=True):
            mask = weights > _MIN_KERNEL_WEIGHT
            if mask.any():
                cross = self._covariance(kernel, combinations, self._groups.combinations)
                posterior_mean = self._process(kernel).mean(cross, self._targets[:, mask])
                predictions[:, mask] += weights[mask] * posterior_mean
        return self._centre + self._scale * predictions

    def contrast_std(self, combinations: np.ndarray, contrast: np.ndarray) -> np.ndarray:
        """(columns,): the posterior deviation of a weighted sum of the combinations' means.

        It includes the disagreement between the kernels.
        """
        means, variances = [], []
        for kernel in self._kernels:
            process = self._process(kernel)
            cross = contrast[None] @ self._covariance(
                kernel, combinations, self._groups.combinations
            )
            prior = contrast @ self._covariance(kernel, combinations, combinations) @ contrast
            means.append(process.mean(cross, self._targets)[0])
            variances.append(process.variance(cross, prior))
        deviations = means - (self._posteriors * means).sum(0)
        variance = (self._posteriors * (variances + np.square(deviations))).sum(0)
        return np.asarray(self._scale * np.sqrt(variance))


def predict_with_counts(
    groups: CombinationGroups,
    means: np.ndarray,
    noise_std: np.ndarray,
    is_count: np.ndarray,
    level_distances: list[np.ndarray],
    combinations: np.ndarray,
) -> np.ndarray:
    """`MeanModel.predict`, with a power transform of the count-like columns."""
    is_count = is_count & means.any(0)
    # Where the data supports only the plain sum of effects, the transform would distort it.
    is_count &= can_show_interaction(groups.combinations, tuple(map(len, level_distances)))
    count_means = means[:, is_count]
    means = means.copy()
    means[:, is_count] = count_means**_COUNT_POWER
    # Transform the noise by the delta method.
    noise_std = noise_std.copy()
    noise_std[is_count] *= _COUNT_POWER * count_means.mean(0) ** (_COUNT_POWER - 1)
    model = MeanModel(groups, means, noise_std, level_distances, len(combinations))
    predictions = model.predict(combinations)
    predictions[:, is_count] = predictions[:, is_count].clip(min=0) ** (1 / _COUNT_POWER)
    return predictions


def _kernel_posteriors(log_likelihoods: np.ndarray) -> np.ndarray:
    """The (kernels, columns) posterior probabilities, under a prior over kernels fitted by EM."""
    likelihoods = np.exp(log_likelihoods - log_likelihoods.max(0))
    prior = np.ones((1, 1))
    for _ in range(_EM_ITERATIONS):
        posteriors = likelihoods * prior
        posteriors /= posteriors.sum(0)
        # A pseudo-count of one column keeps a narrow table from collapsing onto one kernel.
        prior = posteriors.sum(1, keepdims=True) + 1 / len(posteriors)
    return np.asarray(posteriors)


@dataclass(frozen=True)
class ObservedMeans(Storable):
    """The training rows' statistics by combination."""

    combinations: np.ndarray  # (combinations, factors)
    counts: np.ndarray  # (combinations,)
    means: np.ndarray  # (combinations, columns)
    stds: np.ndarray  # (combinations, columns)

    @classmethod
    def of(cls, groups: CombinationGroups, means: np.ndarray, stds: np.ndarray) -> "ObservedMeans":
        order = np.argsort(-groups.counts, kind="stable")
        one_per_level = [
            order[np.unique(levels, True)[1]] for levels in groups.combinations[order].T
        ]
        limit = max(_MIN_COMBINATIONS, _MAX_VALUES // means.shape[1])
        kept = np.unique(np.concatenate([order[:limit], *one_per_level]))
        statistics = (values[kept].astype(np.float32) for values in (means, stds))
        return cls(groups.combinations[kept], groups.counts[kept], *statistics)

    def effect(
        self,
        combinations: np.ndarray,
        contrast: np.ndarray,
        level_counts: tuple[int, ...],
        is_count: np.ndarray,
        coverage: float,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The sum of the means of the distinct `combinations`, each times its `contrast`.

        Returns each column's estimate, the half width of its interval, and the additive model's.
        Seen combinations get their observed means and Welch's interval. If any is a hole, all get
        the Gaussian process's posterior. `is_count` marks the count-like columns.
        """
        shared_levels = np.max([(self.combinations == row).sum(1) for row in combinations], axis=0)
        kept = np.sort(np.argsort(-shared_levels, kind="stable")[:_MAX_CONDITIONED])
        groups = CombinationGroups(self.combinations[kept], np.arange(0), self.counts[kept])
        means, stds = self.means[kept].astype(float), self.stds[kept].astype(float).clip(min=1e-35)
        effects = groups.effects(means, level_counts)
        additive = contrast @ (design_matrix(combinations, level_counts) @ effects)

        ids = combination_ids(np.vstack([combinations, groups.combinations]))
        is_same = ids[: len(combinations), None] == ids[len(combinations) :]
        quantile = (1 + coverage) / 2
        if is_same.any(1).all():
            weights = contrast @ is_same
            variances = (np.square(weights) / groups.counts)[:, None] * np.square(stds)
            shares = variances / variances.sum(0).clip(min=1e-300)
            inverse_degrees = (np.square(shares) / (groups.counts - 1).clip(min=1)[:, None]).sum(0)
            multiple = stdtrit(1 / inverse_degrees.clip(min=1e-9), quantile)
            return weights @ means, multiple * np.sqrt(variances.sum(0)), additive

        if not can_show_interaction(groups.combinations, level_counts):
            warn(
                "The data cannot show how these levels interact, so this is the plain sum of their "
                "effects. The interval allows for sampling noise, and for no interaction.",
                stacklevel=4,
            )
        noise_std, scale = groups.deviations(means, stds)
        distances = distances_between_levels(effects / scale, level_counts)
        change = contrast @ predict_with_counts(
            groups, means, noise_std, is_count, distances, combinations
        )
        model = MeanModel(groups, means, noise_std, distances, len(combinations))
        return change, ndtri(quantile) * model.contrast_std(combinations, contrast), additive
