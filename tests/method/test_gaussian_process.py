"""`GaussianProcess` against scikit-learn's regressor, and against refitting."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF

from recombo.training.gaussians import GaussianProcess

KERNEL = 2.0 * RBF(length_scale=1.5)
N_POINTS = 20

rng = np.random.default_rng(0)
POINTS = rng.normal(size=(N_POINTS, 3))
NEW_POINTS = rng.normal(size=(7, 3))
TARGETS = np.sin(POINTS[:, :2]) + 0.3 * rng.normal(size=(N_POINTS, 2))
# Each point has a different noise variance, as means of groups of different sizes do.
NOISE = rng.uniform(0.05, 0.5, N_POINTS)


@pytest.fixture
def process():
    return GaussianProcess(KERNEL(POINTS) + np.diag(NOISE))


def fit_sklearn(targets, indices=slice(None)):
    regressor = GaussianProcessRegressor(KERNEL, alpha=NOISE[indices], optimizer=None)
    return regressor.fit(POINTS[indices], targets[indices])


@pytest.mark.parametrize("targets", [TARGETS[:, 0], TARGETS], ids=["one output", "two outputs"])
def test_posterior_mean_matches_sklearn(process, targets):
    expected = fit_sklearn(targets).predict(NEW_POINTS)
    cross_covariance = KERNEL(NEW_POINTS, POINTS)
    assert_allclose(process.mean(cross_covariance, targets), expected)
    assert_allclose(process.weights(cross_covariance) @ targets, expected)


def test_posterior_covariance_matches_sklearn(process):
    _, expected = fit_sklearn(TARGETS[:, 0]).predict(NEW_POINTS, return_cov=True)
    covariance = process.covariance(KERNEL(NEW_POINTS, POINTS), KERNEL(NEW_POINTS))
    assert_allclose(covariance, expected, atol=1e-10)


def test_log_marginal_likelihood_matches_sklearn_up_to_the_constant_term(process):
    expected = [fit_sklearn(column).log_marginal_likelihood() for column in TARGETS.T]
    constant = -N_POINTS / 2 * np.log(2 * np.pi)
    assert_allclose(process.log_marginal_likelihood(TARGETS) + constant, expected)
    assert_allclose(process.log_marginal_likelihood(TARGETS[:, 0]) + constant, expected[0])


def test_leave_one_out_residuals_match_refitting(process):
    predictions = np.empty_like(TARGETS)
    for index in range(N_POINTS):
        refitted = fit_sklearn(TARGETS, np.delete(np.arange(N_POINTS), index))
        predictions[index] = refitted.predict(POINTS[[index]])[0]
    assert_allclose(process.leave_one_out_residuals(TARGETS), TARGETS - predictions)
