"""Exact Gaussian process regression with a zero prior mean. Callers supply the kernel matrices."""

import numpy as np
from scipy.linalg import lapack


class GaussianProcess:
    """A Gaussian process conditioned on `n` observed points.

    `covariance` is the (n, n) covariance of the observations, noise included. Targets are (n,) or
    (n, outputs), and all outputs share the kernel. `cross_covariance` is always (new points, n).
    """

    def __init__(self, covariance: np.ndarray) -> None:
        self._covariance = covariance
        self._precision = symmetric_inverse(covariance)

    def weights(self, cross_covariance: np.ndarray) -> np.ndarray:
        """The (new points, n) matrix that maps the targets to the posterior mean."""
        return cross_covariance @ self._precision

    def mean(self, cross_covariance: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """The posterior mean at the new points."""
        return cross_covariance @ (self._precision @ targets)

    def covariance(self, cross_covariance: np.ndarray, prior: np.ndarray) -> np.ndarray:
        """The posterior covariance of the new points, given their prior covariance."""
        return prior - self.weights(cross_covariance) @ cross_covariance.T

    def variance(self, cross_covariance: np.ndarray, prior: np.ndarray) -> np.ndarray:
        """The posterior variance of each new point, given its prior variance."""
        explained = np.einsum("ij,ij->i", self.weights(cross_covariance), cross_covariance)
        return (prior - explained).clip(min=0)

    def log_likelihood_gradient(self, targets: np.ndarray) -> np.ndarray:
        """The (n, n) gradient of the log marginal likelihood of (n,) targets, for `covariance`."""
        solution = self._precision @ targets
        gradient = np.outer(solution, solution)
        gradient -= self._precision
        gradient /= 2
        return gradient

    def log_marginal_likelihood(self, targets: np.ndarray) -> np.ndarray:
        """One value for each output, without the constant term."""
        mahalanobis = (targets * (self._precision @ targets)).sum(0)
        return -(mahalanobis + np.linalg.slogdet(self._covariance)[1]) / 2

    def leave_one_out_residuals(
        self, targets: np.ndarray, groups: np.ndarray | None = None
    ) -> np.ndarray:
        """Each target minus its prediction from the other points. `targets` is (n, outputs).

        Points with the same value in `groups` are left out together.
        """
        if groups is not None and len(np.unique(groups)) < len(groups):
            within_groups = np.where(groups[:, None] == groups, self._precision, 0)
            return np.linalg.solve(within_groups, self._precision @ targets)
        return self._precision @ targets / self._precision.diagonal()[:, None]


def symmetric_inverse(matrix: np.ndarray) -> np.ndarray:
    """The inverse by Cholesky, which is the fastest, or by LU if rounding rules that out."""
    lower, failure = lapack.dpotrf(matrix, lower=True)
    if failure:
        return np.linalg.inv(matrix)
    triangle = lapack.dpotri(lower, lower=True, overwrite_c=True)[0]
    inverse = triangle + triangle.T
    np.fill_diagonal(inverse, triangle.diagonal())
    return np.asarray(inverse)
