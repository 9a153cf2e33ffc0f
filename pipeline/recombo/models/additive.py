"""x = Σₖ effectₖ[level] + interaction[combination] + noise, fitted in closed form."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.linalg import solve_triangular
from scipy.sparse.linalg import splu

# A combination of so many rows counts half as much as a very large one.
_HALF_WEIGHT_ROWS = 10
_RIDGE, _LEAST_SHRINKAGE = 1e-4, 1e-4


@dataclass(frozen=True)
class Moments:
    """Each combination's mean, and the covariance of rows about it."""

    combinations: np.ndarray
    counts: np.ndarray
    means: np.ndarray
    noise: np.ndarray

    @classmethod
    def of(cls, features: np.ndarray, labels: np.ndarray) -> "Moments":
        combinations, which, counts = np.unique(
            labels, axis=0, return_inverse=True, return_counts=True
        )
        rows = len(labels)
        members = sparse.csr_array((np.ones(rows), (which.ravel(), np.arange(rows))))
        means = members @ features / counts[:, None]
        noise = ledoit_wolf((features - means[which.ravel()]).astype(np.float32))
        noise *= rows / max(rows - len(counts), 1)
        # With one row a combination there is no noise to measure.
        floor = (1e-6 if noise.any() else 0.1) * (features.var(0).mean() or 1.0)
        return cls(combinations, counts, means, noise + floor * np.eye(len(noise)))

    @property
    def spread(self) -> np.ndarray:
        """The covariance of the means."""
        centred = self.means - self.means.mean(0)
        return centred.T @ centred / len(centred)


def ledoit_wolf(centred: np.ndarray) -> np.ndarray:
    """The shrunk covariance. scikit-learn's would cost each worker a second to import."""
    rows, width = centred.shape
    sample = (centred.T @ centred).astype(float) / rows
    target = np.trace(sample) / width * np.eye(width)
    fourth = np.square(np.square(centred, dtype=float).sum(1)).mean()
    doubt = (fourth - np.square(sample).sum()) / rows
    share = np.clip(doubt / (np.square(sample - target).sum() + 1e-30), _LEAST_SHRINKAGE, 1)
    return (1 - share) * sample + share * target


def design_of(combinations: np.ndarray, levels: tuple[int, ...]) -> sparse.csr_array:
    """A row for each combination, with a one for each of its levels."""
    count, factors = combinations.shape
    columns = (combinations + np.cumsum([0, *levels[:-1]])).ravel()
    rows = np.arange(count).repeat(factors)
    return sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape=(count, sum(levels)))


def fit_effects(moments: Moments, levels: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Every level's effect, one factor after another, and the interaction's covariance."""
    weights = moments.counts / (moments.counts + _HALF_WEIGHT_ROWS)
    design = design_of(moments.combinations, levels)
    weighted = design.T @ sparse.diags_array(weights)
    normal = weighted @ design + _RIDGE * sparse.eye_array(sum(levels))
    effects = splu(normal.tocsc()).solve(weighted @ moments.means)
    residuals = moments.means - design @ effects
    return effects, (weights * residuals.T) @ residuals / weights.sum()


def whitening(covariance: np.ndarray) -> np.ndarray:
    """Rows times this have the identity for that covariance."""
    lower = np.linalg.cholesky(covariance)
    return np.ascontiguousarray(solve_triangular(lower, np.eye(len(lower)), lower=True).T)


def squared_distances(rows: np.ndarray, points: np.ndarray) -> np.ndarray:
    found = np.square(rows).sum(1)[:, None] - 2 * rows @ points.T + np.square(points).sum(1)
    return found.clip(min=1e-6)
