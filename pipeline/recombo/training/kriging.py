"""Kriging (Gaussian process regression) of any combination's mean from the seen means.

The kernel is the additive model plus an interaction. The interaction is correlated between
combinations that share one level and have similar levels of the other factors, so an unseen
combination borrows most from those that resemble it. Leave-one-out residuals select the
hyperparameters, and estimate the error for an unseen combination.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy import sparse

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
# With more seen combinations than this, only the first kernel is tried.
_MAX_COMBINATIONS_FOR_SEARCH = 300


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

    @classmethod
    def of(
        cls, moments: Moments, level_counts: tuple[int, ...], groups: np.ndarray | None = None
    ) -> "Kriging":
        """Select the hyperparameters that have the lowest leave-one-out error."""
        whitener = whitening(moments.noise)
        means = (moments.means - moments.means.mean(0)) @ whitener
        effects = fit_effects(moments, level_counts)[0] @ whitener
        level_distances = []
        for factor_effects in np.split(effects, np.cumsum(level_counts)[:-1]):
            distances = squared_distances(factor_effects, factor_effects)
            pairwise = distances[np.triu_indices(len(distances), 1)]
            level_distances.append(distances / (np.median(pairwise) if len(pairwise) else 1))
        sampling_variances = _sampling_variances(moments, means)
        kernels = _KERNELS if len(means) <= _MAX_COMBINATIONS_FOR_SEARCH else _KERNELS[:1]
        candidates = [
            cls(
                moments.combinations,
                level_distances,
                variance,
                gamma,
                nugget,
                sampling_variances,
                groups,
            )
            for (variance, gamma), nugget in product(kernels, _NUGGETS)
        ]

        def mean_log_error(candidate: Kriging) -> float:
            return _mean_log_error(candidate.leave_one_out_residuals(means))

        return min(candidates, key=mean_log_error)

    def leave_one_out_residuals(self, means: np.ndarray) -> np.ndarray:
        """The leave-one-out residuals of the (seen combinations, features) `means`."""
        return self._process().leave_one_out_residuals(means - means.mean(0), self.groups)

    def weights(self, combinations: np.ndarray) -> np.ndarray:
        """The (combinations, seen) matrix that maps seen means to predictions. Rows sum to 1."""
        is_same = (combinations[:, None] == self.seen).all(2)
        weights = self._process().weights(self._kernel(combinations) + self.nugget * is_same)
        # The remaining weight goes to the prior mean, which is the average of the seen means.
        return weights + (1 - weights.sum(1, keepdims=True)) / len(self.seen)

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
            is_same_level = combinations[:, factor, None] == self.seen[:, factor]
            similarity_of_others = np.exp(-self.gamma * (total_distance - distance))
            covariance += is_same_level * (1 + self.interaction_variance * similarity_of_others)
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

    @classmethod
    def of(
        cls, moments: Moments, level_counts: tuple[int, ...], groups: np.ndarray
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

        def fit(nugget: float) -> AdditiveKriging:
            weights = 1 / (nugget + sampling_variances)
            weighted = design.T @ sparse.diags_array(weights)
            inverse = symmetric_inverse((weighted @ design).toarray() + np.eye(sum(level_counts)))
            effects = inverse @ (weighted @ centred)
            residuals = centred - design @ effects
            entries = inverse[columns[group_design.row], group_design.col[:, None]].sum(1)
            leverages = weights * np.bincount(group_design.row, entries * group_design.data)
            effects[: level_counts[0]] += mean
            seen_means = moments.means - (1 - nugget * weights)[:, None] * residuals
            return cls(effects, seen_means, residuals / (1 - leverages)[:, None])

        return min(
            map(fit, _NUGGETS),
            key=lambda fitted: _mean_log_error(fitted.leave_one_out_residuals @ whitener),
        )


def _sampling_variances(moments: Moments, whitened_means: np.ndarray) -> np.ndarray:
    """The variance of each seen mean, on the kernel's scale."""
    return np.asarray(2 / (moments.counts * (np.square(whitened_means).mean() + 1e-9)))


def _mean_log_error(residuals: np.ndarray) -> float:
    return float(np.log(np.square(residuals).sum(1) + 1e-9).mean())
