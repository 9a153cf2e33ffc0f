"""Gaussian process regression of an outcome, with the kernel of `models/product_kernel.py`."""

from functools import cached_property

import numpy as np

from recombo.core.journal import Result
from recombo.data.design import Design
from recombo.methods.regressors.base import CombinationMeans, PredictFunction, RegressionMethod
from recombo.models.gaussian_process import GaussianProcess
from recombo.models.product_kernel import ProductKernel, fit_kernel

# An exact Gaussian process takes O(n³) time, so larger data is subsampled.
_MAX_COMBINATIONS = 2000


class ProductKernelProcess(RegressionMethod):
    """Learns the kernel from all combinations, and conditions on at most `_MAX_COMBINATIONS`."""

    description = "A Gaussian process that learns which levels of each factor behave alike."
    is_rival = False

    def fit(self, training: CombinationMeans, seed: int) -> Result:
        random = np.random.default_rng(seed)
        data = {"labels": training.labels, "targets": training.targets, "weights": training.weights}
        parameters = fit_kernel(training.design, **data, random=random)
        rows = np.sort(random.permutation(len(training))[:_MAX_COMBINATIONS])
        return Result(parameters | {name: array[rows] for name, array in data.items()})

    def predictor(self, fitted: Result, design: Design) -> PredictFunction:
        return Posterior(fitted, design).mean


class Posterior:
    """The fitted process, in standardised units. `labels` are (rows, factors) level indices."""

    def __init__(self, fitted: Result, design: Design) -> None:
        self._arrays = fitted.arrays
        self._kernel = ProductKernel(design, fitted.arrays)
        self.noise_variance = self._kernel.noise_variance

    @cached_property
    def _process(self) -> GaussianProcess:
        noise = np.diag(self.noise_variance / self._arrays["weights"])
        return GaussianProcess(self._cross_covariance(self._arrays["labels"]) + noise)

    def _cross_covariance(self, labels: np.ndarray) -> np.ndarray:
        return self._kernel(labels, self._arrays["labels"])

    def mean(self, labels: np.ndarray) -> np.ndarray:
        return self._process.mean(self._cross_covariance(labels), self._arrays["targets"])

    def std(self, labels: np.ndarray) -> np.ndarray:
        """The standard deviation of a new measurement, noise included."""
        prior = self._kernel.diagonal(labels)
        variance = self._process.variance(self._cross_covariance(labels), prior)
        return np.sqrt(variance + self.noise_variance)

    def covariance(self, labels: np.ndarray) -> np.ndarray:
        """The (rows, rows) covariance of the true outcomes, without noise."""
        prior = self._kernel(labels, labels)
        return self._process.covariance(self._cross_covariance(labels), prior)
