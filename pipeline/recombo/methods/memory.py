"""The memory of the exact search: what h leaves unexplained in each seen combination.

A hole borrows that from similar combinations, by kriging, which also fits h's additive parts again.
A seen combination keeps its own residual, but only as far as that is interaction and not noise.
"""

from dataclasses import replace

import numpy as np

from recombo.methods.base import TrainingSet
from recombo.methods.mixed_effects import KrigedMeans, MixedEffects
from recombo.methods.scores import Product
from recombo.training.gaussians import Moments, ledoit_wolf_shrinkage, whitening

# Rows of one combination are seldom independent, so this many count as one. However many there
# are, a seen mean keeps at most the given share of its residual.
_ROWS_PER_SAMPLE = 12
_MAX_KEPT = 0.6
# The shares of the residuals' covariance that widen the noise, for a seen combination and a hole.
_SEEN_SHARE, _HOLE_SHARE = 0.1, 0.5
# Letting a hole's slots move from their centres, against a quadratic penalty, is the same as adding
# a share of the covariance between combinations. That refines every candidate in closed form.
_BETWEEN_SHARE = 0.05
# A hole may also differ in directions in which no training row varies.
_ISOTROPIC_SHARE = 0.02


def fit_memory(training: TrainingSet, product: Product, metric: np.ndarray) -> MixedEffects:
    """`product` is h's product term at the levels' centres, and `metric` is h's whitener."""
    kriged = KrigedMeans.of(training, product, metric)
    moments, interaction = kriged.moments, kriged.interaction
    of_holes = (
        moments.noise + _HOLE_SHARE * interaction + _BETWEEN_SHARE * moments.between_covariance
    )
    of_holes += _ISOTROPIC_SHARE * of_holes.diagonal().mean() * np.eye(len(of_holes))
    # The part of a residual that its levels' effects take up stays in the mean.
    noise = (1 - kriged.leverages[:, None]) * _noise_in(kriged.residuals, moments)
    kriged = replace(kriged, seen_means=moments.means - noise)
    return MixedEffects.of(kriged, moments.noise + _SEEN_SHARE * interaction, of_holes)


def _noise_in(residuals: np.ndarray, moments: Moments) -> np.ndarray:
    """The part of the seen combinations' leave-one-out `residuals` that is sampling noise.

    This is the best linear unbiased predictor of a random effect, in each direction on its own.
    Where the residuals vary no more than noise does, they are all noise.
    """
    whitener = whitening(moments.noise)
    whitened = residuals @ whitener
    variances, axes = np.linalg.eigh(whitened.T @ whitened / len(whitened))
    variances += ledoit_wolf_shrinkage(whitened) * (variances.mean() - variances)
    interaction = (variances - np.mean(1 / moments.counts)).clip(min=0)
    kept = _MAX_KEPT * interaction / (interaction + _ROWS_PER_SAMPLE / moments.counts[:, None])
    basis = whitener @ axes
    return np.asarray((residuals @ basis * (1 - kept)) @ np.linalg.inv(basis))
