"""Gaussian models in closed form: the additive model, and Gaussian process regression.

The additive model is x = Σₖ effectₖ[level] + interaction[combination] + noise.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.linalg import lapack, solve_triangular
from scipy.sparse.linalg import splu

# A combination with this many rows has half the weight of a very large one.
_HALF_WEIGHT_ROWS = 10
_RIDGE = 1e-4
_MIN_SHRINKAGE = 1e-4


@dataclass(frozen=True)
class Moments:
    """Class means and pooled covariance, as in linear discriminant analysis, by combination."""

    combinations: np.ndarray  # (combinations, factors)
    counts: np.ndarray  # (combinations,)
    means: np.ndarray  # (combinations, features)
    noise: np.ndarray  # (features, features): the covariance within a combination

    @classmethod
    def of(cls, features: np.ndarray, labels: np.ndarray) -> "Moments":
        """Estimate the moments from (rows, features) `features` and (rows, factors) `labels`."""
        combinations, inverse, counts = np.unique(
            labels, axis=0, return_inverse=True, return_counts=True
        )
        inverse = inverse.ravel()
        n_rows = len(labels)
        membership = sparse.csr_array((np.ones(n_rows), (inverse, np.arange(n_rows))))
        means = membership @ features / counts[:, None]
        noise = ledoit_wolf((features - means[inverse]).astype(np.float32))
        noise *= n_rows / max(n_rows - len(counts), 1)
        # With one row per combination the noise cannot be measured, so more is added.
        jitter = (1e-6 if noise.any() else 0.1) * (features.var(0).mean() or 1.0)
        return cls(combinations, counts, means, noise + jitter * np.eye(len(noise)))

    @property
    def between_covariance(self) -> np.ndarray:
        """The (features, features) covariance between the combinations' means."""
        centred = self.means - self.means.mean(0)
        return centred.T @ centred / len(centred)


def ledoit_wolf(centred: np.ndarray) -> np.ndarray:
    """The Ledoit-Wolf shrunk covariance of centred (rows, features) data.

    Importing scikit-learn's version would cost each worker a second.
    """
    n_rows, n_features = centred.shape
    gram = (centred.T @ centred).astype(float)
    shrinkage = max(ledoit_wolf_shrinkage(centred, gram), _MIN_SHRINKAGE)
    target = np.trace(gram) / n_features * np.eye(n_features)
    return ((1 - shrinkage) * gram + shrinkage * target) / n_rows


def ledoit_wolf_shrinkage(centred: np.ndarray, gram: np.ndarray | None = None) -> float:
    """The weight of the scaled identity. XᵀX or XXᵀ will do as `gram`, by default the smaller."""
    n_rows, n_features = centred.shape
    if gram is None:
        gram = centred.T @ centred if n_rows > n_features else centred @ centred.T
    squared_norm = np.square(gram).sum() / n_rows**2
    fourth_moment = np.square(np.square(centred, dtype=float).sum(1)).mean()
    sampling_variance = (fourth_moment - squared_norm) / n_rows
    distance_to_target = max(squared_norm - (np.trace(gram) / n_rows) ** 2 / n_features, 1e-30)
    return float(np.clip(sampling_variance / distance_to_target, 0, 1))


def design_matrix(combinations: np.ndarray, level_counts: tuple[int, ...]) -> sparse.csr_array:
    """The one-hot design matrix, of shape (combinations, levels of all factors)."""
    n_rows, n_factors = combinations.shape
    columns = (combinations + np.cumsum([0, *level_counts[:-1]])).ravel()
    rows = np.arange(n_rows).repeat(n_factors)
    shape = (n_rows, sum(level_counts))
    return sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape=shape)


def fit_effects(moments: Moments, level_counts: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Fit the main effects to the combinations' means by weighted ridge regression.

    Returns the (levels of all factors, features) effects, and the (features, features) covariance
    of the residuals, which estimates that of the interaction.
    """
    weights = moments.counts / (moments.counts + _HALF_WEIGHT_ROWS)
    design = design_matrix(moments.combinations, level_counts)
    weighted_design = design.T @ sparse.diags_array(weights)
    gram = weighted_design @ design + _RIDGE * sparse.eye_array(sum(level_counts))
    effects = splu(gram.tocsc()).solve(weighted_design @ moments.means)
    residuals = moments.means - design @ effects
    return effects, (weights * residuals.T) @ residuals / weights.sum()


def whitening(covariance: np.ndarray) -> np.ndarray:
    """The Cholesky whitening matrix W: if x has this covariance, x @ W has the identity."""
    lower = np.linalg.cholesky(covariance)
    return np.ascontiguousarray(solve_triangular(lower, np.eye(len(lower)), lower=True).T)


def squared_distances(rows: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The (rows, points) squared Euclidean distances, clipped to be positive."""
    distances = -2 * rows @ points.T
    distances += np.square(rows).sum(1)[:, None]
    distances += np.square(points).sum(1)
    return distances.clip(min=1e-6, out=distances)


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
