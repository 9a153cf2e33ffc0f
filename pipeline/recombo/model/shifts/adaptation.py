"""Test-time adaptation: estimates the means of unseen combinations from an unlabelled batch, by EM.

Each unseen combination (a "hole") has a latent interaction that its rows share. In a basis where
the noise is white, the latent's prior has a variance λ on each axis. So n rows move the hole's mean
λn / (1 + λn) of the way to their own mean, and leave a posterior variance of λ / (1 + λn). A hole
that was detected in the batch can then be scored like a seen combination, and that score is mixed
with the model's log probabilities.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.special import entr, log_softmax, logsumexp, softmax

from recombo.core.serialization import Storable
from recombo.methods.grid import Grid
from recombo.methods.mixed_effects import MixedEffects
from recombo.model.distribution import NEW_LEVEL, NOT_GIVEN, agrees_with

_EM_PASSES = 5
# A hole with fewer expected rows than this is not adapted.
_MIN_ROWS = 5.0
# Adapting moves all the rows of a cluster one way, right or wrong. That gains only on average, so a
# batch needs this many combinations.
MIN_COMBINATIONS = 5
# The pseudo-count that smooths the batch's class prior.
_PRIOR_ROWS = 50
_IMPOSSIBLE = -1e12
# The `log_probabilities` and the `whitened` features of some rows. See `Adaptation`.
ScoredRows = tuple[np.ndarray, np.ndarray]


def squared_mahalanobis(rows: np.ndarray, means: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """The (rows, means) squared distances. The diagonal `variances` are shared or per mean."""
    variances = np.atleast_2d(variances)
    distances = np.square(rows) @ (1 / variances).T - 2 * rows @ (means / variances).T
    return (distances + (np.square(means) / variances).sum(1)).clip(min=1e-6)


def log_likelihoods(rows: np.ndarray, means: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """(rows, means), up to a constant. Each row has a noise level of its own, as in Student's t."""
    log_distances = np.log(squared_mahalanobis(rows, means, variances))
    return np.asarray(-(rows.shape[1] * log_distances + np.log(variances).sum(-1)) / 2)


def log_of(probabilities: np.ndarray) -> np.ndarray:
    """Stays finite, so that conditioning on given levels always leaves some combination."""
    return np.log(probabilities.clip(min=1e-300))


@dataclass(frozen=True)
class AdaptationConfig(Storable):
    """Adaptation hyperparameters, chosen by cross-validation. The defaults change no prediction."""

    # The weight of the model's log probabilities, that of the adapted scores, and a bias for holes.
    weights: tuple[float, ...] = (1.0, 0.0, 0.0)
    # The outlier threshold: a row is ignored if its squared Mahalanobis distance from every
    # combination is above this.
    max_distance: float = 1e300
    # The fraction of seen combinations' rows that are predicted as holes.
    false_positive_rate: float = 0.0


@dataclass(frozen=True)
class Adaptation(Storable):
    """A Gaussian model of every combination, with the statistics of the batches seen so far.

    In the methods, `whitened` is the (rows, features) input times `basis`, and `log_probabilities`
    is the model's (rows, combinations).
    """

    basis: np.ndarray  # (features, features): whitens the noise and diagonalises the interaction
    variances: np.ndarray  # (features,): the prior variance λ on each axis of the basis
    means: np.ndarray  # (combinations, features): in the basis, before any adaptation
    is_seen: np.ndarray  # (combinations,)
    counts: np.ndarray  # (holes,): the expected number of rows so far
    totals: np.ndarray  # (holes, features): the weighted sum of those rows
    config: AdaptationConfig
    # False in a model that was adapted before format 5, which keeps its answers.
    keeps_prior: bool = True

    @classmethod
    def of(cls, fit: MixedEffects, grid: Grid, config: AdaptationConfig) -> "Adaptation":
        """The state before any batch, from a fit of the `mixed_effects` method."""
        seen_whitener = fit.noise_whitener.astype(float)
        hole_whitener = fit.hole_whitener.astype(float)
        means = fit.means.astype(float)
        # Diagonalise the covariances of seen combinations and of holes simultaneously.
        relative = np.linalg.solve(hole_whitener, seen_whitener)
        eigenvalues, eigenvectors = np.linalg.eigh(relative.T @ relative)
        basis = seen_whitener @ eigenvectors
        variances = (eigenvalues - 1).clip(min=0)
        totals = np.zeros_like(means[~grid.is_seen])
        counts = np.zeros(len(totals))
        return cls(basis, variances, means @ basis, grid.is_seen, counts, totals, config)

    @property
    def is_active(self) -> bool:
        """Whether a hole has been detected, and the adapted scores have any weight."""
        return bool(self.config.weights[1] and self.counts.any())

    @cached_property
    def _posterior(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The indices of the detected holes, and their predictive means and variances."""
        is_detected = self.counts > 0
        holes, counts = np.flatnonzero(~self.is_seen)[is_detected], self.counts[is_detected, None]
        latent_variances = self.variances / (1 + self.variances * counts)
        moves = latent_variances * (self.totals[is_detected] - counts * self.means[holes])
        return holes, self.means[holes] + moves, 1 + latent_variances

    def adapt_log_probabilities(
        self, log_probabilities: np.ndarray, whitened: np.ndarray
    ) -> np.ndarray:
        """The adapted log probabilities.

        An undetected hole keeps its probability, because it may occur in a later batch.
        """
        if not self.is_active:
            return log_probabilities
        holes, means, variances = self._posterior
        is_known = self.is_seen.copy()
        is_known[holes] = True
        model_weight, adapted_weight, hole_bias = self.config.weights
        # Given levels may have ruled out all of these combinations.
        original = log_probabilities[:, is_known].clip(min=_IMPOSSIBLE)
        scores, moved = self.log_likelihoods(whitened), log_likelihoods(whitened, means, variances)
        if self.keeps_prior:
            # A hole may have taken another's cluster. Its own rows must not be pushed out.
            moved = np.logaddexp(moved, scores[:, holes]) - np.log(2)
        scores[:, holes] = moved
        logits = model_weight * original + adapted_weight * scores[:, is_known]
        logits += hole_bias * ~self.is_seen[is_known]
        adapted = log_probabilities.copy()
        adapted[:, is_known] = log_softmax(logits, 1) + logsumexp(original, 1, keepdims=True)
        return adapted

    def nearest_distance(self, whitened: np.ndarray) -> np.ndarray:
        """The squared Mahalanobis distance to the nearest combination, with a hole's variance."""
        return np.asarray(squared_mahalanobis(whitened, self.means, 1 + self.variances).min(1))

    def log_likelihoods(self, whitened: np.ndarray) -> np.ndarray:
        """(rows, combinations), before any adaptation."""
        scores = np.empty((len(whitened), len(self.means)))
        for mask, interaction in ((self.is_seen, 0), (~self.is_seen, 1)):
            variances = 1 + interaction * self.variances
            scores[:, mask] = log_likelihoods(whitened, self.means[mask], variances)
        return scores

    def fit(
        self, sample: Sequence[ScoredRows], batch: Iterable[ScoredRows]
    ) -> tuple["Adaptation", np.ndarray, int]:
        """Runs EM for the holes' latents and the batch's class prior, which only the E-step uses.

        The last pass reads the whole `batch`, and the others a `sample` of it. Returns the adapted
        state, each combination's expected number of rows, and the number of outliers.
        """
        is_hole, state = ~self.is_seen, self
        # Calibration assumes that half of the rows are of seen combinations, and half of holes.
        calibration_prior = 0.5 / np.where(is_hole, is_hole.sum(), self.is_seen.sum())
        log_prior_ratio = np.zeros(len(is_hole))

        def with_inliers(part: ScoredRows) -> tuple[np.ndarray, ...]:
            return *part, self.nearest_distance(part[1]) <= self.config.max_distance

        early = [list(map(with_inliers, sample))] * (_EM_PASSES - 1)
        for index, parts in enumerate([*early, map(with_inliers, batch)]):
            counts, totals = np.zeros(len(is_hole)), np.zeros_like(self.totals)
            n_outliers = n_predicted_holes = 0
            for log_probabilities, whitened, is_inlier in parts:
                before, inliers = log_probabilities[is_inlier], whitened[is_inlier]
                adapted = state.adapt_log_probabilities(before, inliers)
                responsibilities = softmax(adapted + log_prior_ratio, 1)
                counts += responsibilities.sum(0)
                totals += responsibilities[:, is_hole].T @ inliers
                n_outliers += int((~is_inlier).sum())
                n_predicted_holes += is_hole[before.argmax(1)].sum()
            log_prior_ratio = np.log(counts / calibration_prior + _PRIOR_ROWS)
            # Holes must be predicted two Poisson standard deviations more often than by mistake.
            false_positives = self.config.false_positive_rate * counts.sum()
            has_holes = n_predicted_holes > false_positives + 2 * np.sqrt(false_positives)
            # The first pass only estimates the class prior.
            is_detected = (counts[is_hole] >= _MIN_ROWS) & (index > 0 and has_holes)
            state = replace(
                self,
                counts=self.counts + counts[is_hole] * is_detected,
                totals=self.totals + totals * is_detected[:, None],
            )
        return state, counts, n_outliers


def effective_count(counts: np.ndarray) -> float:
    """The perplexity of the counts: how many equal ones would have the same entropy."""
    return float(np.exp(entr(counts / max(counts.sum(), 1e-9)).sum()))


@dataclass(frozen=True)
class Subgrid:
    """Gaussians in the basis of an `Adaptation`. A new level gets the mean over the levels."""

    # (candidates, features)
    means: np.ndarray
    # (candidates, features): the variance of the interaction, or 0 if the mean was measured.
    variances: np.ndarray
    # (features, features): the covariance between the levels of the given and the new factors.
    level_covariance: np.ndarray
    # (candidates, columns of the grid): spreads each candidate's probability over its columns.
    to_columns: sparse.csr_array
    # (candidates,): whether training had the candidate with any level of the new factors.
    is_seen: np.ndarray

    @classmethod
    def of(cls, model: Adaptation, grid: Grid, levels: np.ndarray) -> "Subgrid":
        """`levels` is one row of `known`."""
        columns = np.flatnonzero(agrees_with(grid, levels[None])[0])
        old_levels = np.where(levels == NEW_LEVEL, 0, grid.combinations[columns])
        candidates = np.unique(old_levels, axis=0, return_inverse=True)[1].ravel()

        def averaging(weights: np.ndarray) -> sparse.csr_array:
            shares = weights / np.bincount(candidates, weights)[candidates]
            shape = (candidates.max() + 1, len(grid.combinations))
            return sparse.csr_array((shares, (candidates, columns)), shape)

        is_seen = np.bincount(candidates, grid.is_seen[columns]) > 0
        is_measured = is_seen & (levels != NEW_LEVEL).all()
        covariance = np.zeros((model.means.shape[1],) * 2)
        for factor in np.flatnonzero(levels != NOT_GIVEN):
            by_level = np.moveaxis(model.means.reshape(*grid.levels, -1), factor, 0)
            effects = by_level.reshape(len(by_level), -1, len(covariance)).mean(1)
            effects -= effects.mean(0)
            covariance += effects.T @ effects / max(len(effects) - 1, 1)
        return cls(
            means=averaging(np.ones(len(columns))) @ model.means,
            variances=np.outer(~is_measured, model.variances),
            level_covariance=covariance,
            # Seen columns come first, so that the share of unseen rows says nothing of a new level.
            to_columns=averaging((grid.is_seen[columns] | ~is_seen[candidates]).astype(float)),
            is_seen=is_seen,
        )
