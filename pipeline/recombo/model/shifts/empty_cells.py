"""Predicts rows of a table that have more empty cells than validation has allowed for.

The methods need whole rows, so the cells are imputed, by their conditional mean. The Gaussians of
`mixed_effects` can also do without them, by marginalising. The probability that imputing moves
between the combinations under those Gaussians is then moved back.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import softmax

from recombo.core.serialization import Storable
from recombo.data.projection import Projection
from recombo.methods.grid import Grid
from recombo.methods.mixed_effects import MixedEffects
from recombo.methods.scores import Distances
from recombo.model.distribution import Distribution, log_sum_exp
from recombo.training.gaussians import squared_distances, whitening

# A row is left to the methods if its empty cells are as likely as those of this share of training.
_USUAL_SHARE = 0.99
# Of Student's t, which lets a row be noisier than the others.
_DEGREES_OF_FREEDOM = 10
_MAX_LOST_SHARE = 0.9999
_MIN_RESIDUAL_VARIANCE = 0.1


@dataclass(frozen=True)
class EmptyCellStatistics(Storable):
    """How often each column was empty in training."""

    # (columns,): the negative log probability that a cell is empty, and the usual sum in a row.
    surprisals: np.ndarray
    usual: float
    # Of the scores of `mixed_effects`.
    inverse_temperature: float

    @classmethod
    def of(cls, rows: np.ndarray, inverse_temperature: float) -> "EmptyCellStatistics":
        is_empty = np.isnan(rows)
        surprisals = -np.log((is_empty.sum(0) + 1) / (len(rows) + 2))
        usual = float(np.quantile(is_empty @ surprisals, _USUAL_SHARE, method="higher"))
        return cls(surprisals, usual + 1e-6, min(inverse_temperature, 1.0))

    def is_unusual(self, rows: np.ndarray) -> np.ndarray:
        """(rows,): whether an unprojected row has unusual empty cells, and is not blank."""
        is_empty = np.isnan(rows)
        is_surprising = is_empty @ self.surprisals > self.usual
        return np.asarray(is_surprising & ~is_empty.all(1))


@dataclass(frozen=True)
class _Gaussian:
    """A whitener, and the whitened means, or on a large grid the levels' effects."""

    whitener: np.ndarray
    means: np.ndarray

    def lost_directions(self, noise: np.ndarray) -> tuple[np.ndarray, float]:
        """Adds `noise.T @ noise` to the covariance, by Woodbury's identity.

        Returns P, where the precision becomes I − PPᵀ, and the new log normaliser.
        """
        whitened = noise @ self.whitener
        factor = whitening(np.eye(len(noise)) + whitened @ whitened.T)
        normaliser = np.log(self.whitener.diagonal()).sum() + np.log(factor.diagonal()).sum()
        return whitened.T @ factor, float(normaliser)


class EmptyCells:
    """Marginalises the empty cells of rows out of a fit of `mixed_effects`."""

    def __init__(
        self, stored: EmptyCellStatistics, fit: MixedEffects, projection: Projection, grid: Grid
    ) -> None:
        self._stored, self._projection, self._grid = stored, projection, grid
        means = fit.means if grid.is_enumerated else fit.effects
        noise, hole = fit.noise_whitener.astype(float), fit.hole_whitener.astype(float)
        self._seen, self._holes = _Gaussian(noise, means @ noise), _Gaussian(hole, means @ hole)
        self._covariance = np.linalg.inv(hole @ hole.T) + np.cov(fit.means.T, ddof=0)
        self._total = _Gaussian(whitening(self._covariance), np.zeros(0))

    def distribution(
        self, rows: np.ndarray, predict: Callable[[np.ndarray], Distribution]
    ) -> Distribution:
        """The probabilities of unprojected `rows`. `predict` gives those of imputed rows."""
        unusual, filled, groups = np.flatnonzero(self._stored.is_unusual(rows)), rows.copy(), []
        patterns, pattern_ids = np.unique(np.isnan(rows[unusual]), axis=0, return_inverse=True)
        for number, is_empty in enumerate(patterns):
            members = unusual[pattern_ids.ravel() == number]
            features, noise = self._observe(rows[members], is_empty)
            lost = self._total.whitener @ self._total.lost_directions(noise)[0]
            imputed = features - features @ lost @ (lost.T @ self._covariance)
            filled[np.ix_(members, is_empty)] = self._projection.invert(imputed, is_empty)
            groups.append((members, features, noise))
        distribution = predict(filled)
        values, whole = distribution.log_probabilities.astype(float), self._projection(filled)
        for members, features, noise in groups:
            columns = distribution.combinations[members if distribution.remainder else slice(None)]
            is_allowed = values[members] > -np.inf
            marginal = self._posterior(features, noise, columns, is_allowed)
            shared = np.minimum(
                marginal, self._posterior(whole[members], noise[:0], columns, is_allowed)
            )
            listed = np.exp(log_sum_exp(values[members]))[:, None]
            kept = np.exp(values[members]) * shared.sum(1, keepdims=True)
            mixed = (kept + listed * (marginal - shared)).clip(min=1e-300)
            values[members] = np.where(is_allowed, np.log(mixed), -np.inf)
        return replace(distribution, log_probabilities=values)

    def _observe(self, rows: np.ndarray, is_empty: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The least-squares features, and the (directions, features) noise that the gaps add.

        This is probabilistic PCA. A direction that only the empty columns show gets a vast noise.
        """
        basis = self._projection.arrays["basis"].astype(float)
        (column_count, width), length = basis.shape, np.linalg.norm(basis[:, 0])
        _, singular_values, directions = np.linalg.svd(basis[is_empty] / length, False)
        shares = np.square(singular_values).clip(max=_MAX_LOST_SHARE)
        odds, features = shares / (1 - shares), self._projection(rows).astype(float)
        residual_variance = (column_count - width / length**2) / max(column_count - width, 1)
        deviations = length * np.sqrt(odds * max(residual_variance, _MIN_RESIDUAL_VARIANCE))
        least_squares = features + (features @ directions.T * odds) @ directions
        return least_squares, deviations[:, None] * directions

    def _posterior(
        self, features: np.ndarray, noise: np.ndarray, columns: np.ndarray, is_allowed: np.ndarray
    ) -> np.ndarray:
        """(rows, columns). As in calibration, the holes together are as likely as the others."""
        grid, scores = self._grid, self._log_likelihoods(self._holes, features, noise, columns)
        is_seen = grid.find_trained(columns) >= 0
        if grid.is_enumerated:
            scores = np.where(
                is_seen, self._log_likelihoods(self._seen, features, noise, columns), scores
            )
        log_prior = -np.log(np.where(is_seen, len(grid.trained), max(grid.hole_count, 1)))
        logits = self._stored.inverse_temperature * scores + log_prior
        return np.asarray(softmax(np.where(is_allowed, logits, -1e30), 1))

    def _log_likelihoods(
        self, gaussian: _Gaussian, features: np.ndarray, noise: np.ndarray, columns: np.ndarray
    ) -> np.ndarray:
        def squared(rows: np.ndarray, means: np.ndarray) -> np.ndarray:
            if self._grid.is_enumerated:
                return squared_distances(rows, means)
            return Distances(rows, means).squared(self._grid, columns)

        rows, (lost, normaliser) = features @ gaussian.whitener, gaussian.lost_directions(noise)
        distances = squared(rows, gaussian.means) - squared(rows @ lost, gaussian.means @ lost)
        exponent = (_DEGREES_OF_FREEDOM + rows.shape[1] - np.square(lost).sum()) / 2
        return np.asarray(
            normaliser - exponent * np.log1p(distances.clip(min=0) / _DEGREES_OF_FREEDOM)
        )
