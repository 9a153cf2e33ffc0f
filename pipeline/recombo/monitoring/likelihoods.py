"""Distances and likelihoods of rows whose noise has been whitened."""

import numpy as np


def squared_mahalanobis(rows: np.ndarray, means: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """The (rows, means) squared distances, where each mean has a diagonal covariance."""
    variances = np.broadcast_to(variances, means.shape)
    distances = np.square(rows) @ (1 / variances).T - 2 * rows @ (means / variances).T
    return (distances + (np.square(means) / variances).sum(1)).clip(min=1e-6)


def log_likelihoods(rows: np.ndarray, means: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """(rows, means), up to a constant. Each row has a noise level of its own, as in Student's t."""
    log_distances = np.log(squared_mahalanobis(rows, means, variances))
    return np.asarray(-(rows.shape[1] * log_distances + np.log(variances).sum(-1)) / 2)


def log_of(probabilities: np.ndarray) -> np.ndarray:
    """Stays finite, so that conditioning on given levels always leaves some combination."""
    return np.log(probabilities.clip(min=1e-300))
