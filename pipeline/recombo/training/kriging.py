"""Kriging (Gaussian process regression) of any combination's mean from the seen means.

The kernel is the additive model plus an interaction. The interaction is correlated between
combinations that share one level and have similar levels of the other factors, so an unseen
combination borrows most from those that resemble it. Leave-one-out residuals select the
hyperparameters, and estimate the error for an unseen combination. The levels of an ordered factor
count as partly the same, by a Matérn kernel on their ranks.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import Any, TypeVar

import numpy as np
from scipy import sparse

from recombo.data.order import Ranks
from recombo.training.gaussians import (
    GaussianProcess,
    Moments,
    design_matrix,
    fit_effects,
    squared_distances,
    symmetric_inverse,
    whitening,
)

# Candidates for (interaction_variance, gamma). The first wins a tie.
_KERNELS = ((1.0, 1.0), (0.0, 1.0), (0.3, 1.0), (0.3, 3.0), (3.0, 1.0), (3.0, 3.0), (1.0, 3.0))
_NUGGETS = (0.1, 0.03, 0.3, 1.0)
# With more seen combinations than this, only the first five candidates are tried.
_MAX_COMBINATIONS_FOR_SEARCH = 300
# Candidates for the distance, in levels, over which an ordered factor's effects are alike.
_LENGTHS = (2.0, 5.0, 12.0)
# With more levels each length takes seconds, and is tried only if neighbouring levels are alike.
_MAX_UNSCREENED_LEVELS, _MIN_AUTOCORRELATION = 200, 0.05
# By the index of an ordered factor, the (levels, levels) correlations of its effects.
Correlations = Mapping[int, np.ndarray]
T = TypeVar("T")


@dataclass(frozen=True)
class Kriging:
    """A kernel over combinations, and the (combinations, factors) `seen` ones to predict from."""

    seen: np.ndarray
    # For each factor, the squared distances between its levels' effects, scaled to a median of 1.
    level_distances: list[np.ndarray]
    interaction_variance: float
    # The coefficient of the RBF kernel on those distances.
    gamma: float
    # The variance of the interaction that a combination shares with no other.
    nugget: float
    # Of each seen mean.
    sampling_variances: np.ndarray
    # Group ids for leave-one-group-out, so that A + B and B + A are left out together.
    groups: np.ndarray | None = None
    correlations: Correlations = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        moments: Moments,
        level_counts: tuple[int, ...],
        groups: np.ndarray,
        ranks: Ranks,
        metric: np.ndarray | None = None,
    ) -> "Kriging":
        """Select the hyperparameters that have the lowest leave-one-out error.

        Levels are similar if their effects are close under the whitener `metric`, or the noise's.
        """
        whitener = whitening(moments.noise)
        means = (moments.means - moments.means.mean(0)) @ whitener
        effects = fit_effects(moments, level_counts)[0] @ (whitener if metric is None else metric)
        level_distances = []
        for factor_effects in np.split(effects, np.cumsum(level_counts)[:-1]):
            distances = squared_distances(factor_effects, factor_effects)
            pairwise = distances[np.triu_indices(len(distances), 1)]
            level_distances.append(distances / (np.median(pairwise) if len(pairwise) else 1))
        variances = _sampling_variances(moments, means)

        def fit(values: tuple[float, float, float], order: Correlations) -> tuple[Kriging, float]:
            kriging = cls(moments.combinations, level_distances, *values, variances, groups, order)
            return kriging, _mean_log_error(kriging.leave_one_out_residuals(means))

        candidates = [(*kernel, nugget) for kernel, nugget in product(_KERNELS, _NUGGETS)]
        if len(means) > _MAX_COMBINATIONS_FOR_SEARCH:
            candidates = candidates[: len(_NUGGETS) + 1]
        return _select(fit, candidates, ranks)

    def leave_one_out_residuals(self, means: np.ndarray) -> np.ndarray:
        """The leave-one-out residuals of the (seen combinations, features) `means`."""
        return self._process.leave_one_out_residuals(means - means.mean(0), self.groups)

    def weights(self, combinations: np.ndarray) -> np.ndarray:
        """The (combinations, seen) matrix that maps seen means to predictions. Rows sum to 1."""
        is_same = (combinations[:, None] == self.seen).all(2)
        weights = self._process.weights(self._kernel(combinations) + self.nugget * is_same)
        # The remaining weight goes to the prior mean, which is the average of the seen means.
        return weights + (1 - weights.sum(1, keepdims=True)) / len(self.seen)

    @cached_property
    def _process(self) -> GaussianProcess:
        noise = np.diag(self.nugget + self.sampling_variances)
        return GaussianProcess(self._kernel(self.seen) + noise)

    def _kernel(self, combinations: np.ndarray) -> np.ndarray:
        """The (combinations, seen) prior covariance, without the nugget."""
        factor_distances = [
            distances[combinations[:, factor, None], self.seen[:, factor]]
            for factor, distances in enumerate(self.level_distances)
        ]
        total_distance = sum(factor_distances)
        covariance = np.ones((len(combinations), len(self.seen)))
        for factor, distance in enumerate(factor_distances):
            levels = combinations[:, factor, None], self.seen[:, factor]
            order = self.correlations.get(factor)
            sameness = np.equal(*levels) if order is None else order[levels]
            similarity_of_others = np.exp(-self.gamma * (total_distance - distance))
            covariance += sameness * (1 + self.interaction_variance * similarity_of_others)
        return covariance


@dataclass(frozen=True)
class AdditiveKriging:
    """`Kriging` for a large grid: no two combinations share an interaction.

    The kernel then has the rank of the number of levels, so it is solved as ridge regression.
    """

    # (all levels, features). A hole's mean is the sum of its levels' effects.
    effects: np.ndarray
    # Both (seen combinations, features).
    seen_means: np.ndarray
    leave_one_out_residuals: np.ndarray
    # (seen combinations,): how much of its own mean each one's sum of effects takes up.
    leverages: np.ndarray

    @classmethod
    def of(
        cls, moments: Moments, level_counts: tuple[int, ...], groups: np.ndarray, ranks: Ranks
    ) -> "AdditiveKriging":
        """Selects the nugget as `Kriging` does. Combinations of one group have the same mean."""
        whitener, mean = whitening(moments.noise), moments.means.mean(0)
        centred = moments.means - mean
        sampling_variances = _sampling_variances(moments, centred @ whitener)
        design = design_matrix(moments.combinations, level_counts)
        membership = sparse.csr_array((np.ones(len(groups)), (groups, np.arange(len(groups)))))
        columns = design.indices.reshape(len(groups), -1)
        # Each row of the design, summed with those that are left out together with it.
        group_design = (membership.T @ (membership @ design)).tocoo()

        def fit(nugget: float, order: Correlations) -> tuple[AdditiveKriging, float]:
            weights = 1 / (nugget + sampling_variances)
            weighted = design.T @ sparse.diags_array(weights)
            inverse = _posterior_covariance(weighted @ design, level_counts, order)
            effects = inverse @ (weighted @ centred)
            residuals = centred - design @ effects
            entries = inverse[columns[group_design.row], group_design.col[:, None]].sum(1)
            leverages = weights * np.bincount(group_design.row, entries * group_design.data)
            effects[: level_counts[0]] += mean
            seen_means = moments.means - (1 - nugget * weights)[:, None] * residuals
            left_out = residuals / (1 - leverages)[:, None]
            return cls(effects, seen_means, left_out, leverages), _mean_log_error(
                left_out @ whitener
            )

        sums = np.split(design.T @ (centred @ whitener), np.cumsum(level_counts)[:-1])
        return _select(
            fit, _NUGGETS, {k: r for k, r in ranks.items() if _may_be_smooth(sums[k], r)}
        )


def _posterior_covariance(
    gram: sparse.csr_array, level_counts: tuple[int, ...], order: Correlations
) -> np.ndarray:
    """The (all levels, all levels) inverse of `gram` plus the effects' prior precision."""
    priors = [
        symmetric_inverse(order[factor]) if factor in order else sparse.eye_array(count)
        for factor, count in enumerate(level_counts)
    ]
    precision, size = sparse.csr_array(gram + sparse.block_diag(priors)), level_counts[0]
    if 0 in order or size == precision.shape[0]:
        return symmetric_inverse(precision.toarray())
    # The first factor's block is diagonal, so only its Schur complement needs inverting.
    variances = sparse.diags_array(1 / precision.diagonal()[:size])
    coupling = variances @ precision[:size, size:]
    rest = symmetric_inverse(
        (precision[size:, size:] - precision[size:, :size] @ coupling).toarray()
    )
    cross = -(coupling @ rest)
    return np.block([[variances - coupling @ cross.T, cross], [cross.T, rest]])


def _may_be_smooth(sums: np.ndarray, ranks: np.ndarray) -> bool:
    """Whether an order is worth its fits, by the autocorrelation of (levels, features) `sums`."""
    ordered = sums[ranks.argsort()]
    is_correlated = np.vdot(ordered[1:], ordered[:-1]) > _MIN_AUTOCORRELATION * np.vdot(sums, sums)
    return len(ranks) <= _MAX_UNSCREENED_LEVELS or bool(is_correlated)


def _select(
    fit: Callable[[Any, Correlations], tuple[T, float]], candidates: Sequence[Any], ranks: Ranks
) -> T:
    """The fit with the lowest error. Each factor's order is kept only if it lowers that."""

    def best_of(options: Iterable[tuple[Any, Correlations]]) -> tuple[float, T, Any, Correlations]:
        results = ((*fit(*option)[::-1], *option) for option in options)
        return min(results, key=lambda result: result[0])

    best = best_of((values, {}) for values in candidates)
    for factor, rank in ranks.items():
        error, _, values, order = best
        distances = np.abs(rank[:, None] - rank)
        ordered = best_of((values, {**order, factor: _matern(distances / n)}) for n in _LENGTHS)
        best = ordered if ordered[0] < error else best
    return (best_of((values, best[3]) for values in candidates) if best[3] else best)[1]


def _matern(distances: np.ndarray) -> np.ndarray:
    """The Matérn 3/2 kernel, with a little on the diagonal to keep it invertible."""
    scaled = np.sqrt(3) * distances
    return np.asarray((1 + scaled) * np.exp(-scaled) + 1e-3 * np.eye(len(distances)))


def _sampling_variances(moments: Moments, whitened_means: np.ndarray) -> np.ndarray:
    """The variance of each seen mean, on the kernel's scale."""
    return np.asarray(2 / (moments.counts * (np.square(whitened_means).mean() + 1e-9)))


def _mean_log_error(residuals: np.ndarray) -> float:
    return float(np.log(np.square(residuals).sum(1) + 1e-9).mean())
