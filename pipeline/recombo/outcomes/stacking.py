"""Stacking: the weights with which the ensemble `joined` averages its members."""

import numpy as np
from scipy.optimize import nnls

_RESAMPLES = 50
_CROSS_FIT_PARTS = 5
# A member with less weight is dropped, so that it is neither stored nor run.
_MIN_WEIGHT = 0.02


def stacking_weights(errors: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Non-negative weights that sum to 1 and minimise the squared out-of-fold error.

    `errors` is (rows, members), and `units` has each row's group for resampling. Averaging over
    a Bayesian bootstrap keeps a few lucky rows from giving one member all the weight.
    """
    random, count = np.random.default_rng(0), errors.shape[1]
    if not errors.any():
        return np.full(count, 1 / count)
    errors = errors / np.linalg.norm(errors)
    weights = np.zeros(count)
    for _ in range(_RESAMPLES):
        row_weights = np.sqrt(random.exponential(size=units.max() + 1))[units, None]
        # The last row is a soft sum-to-one constraint. Normalising afterwards makes it exact.
        matrix = np.vstack([row_weights * errors, np.ones(count)])
        solution = nnls(matrix, np.append(np.zeros(len(errors)), 1), maxiter=100 * count)[0]
        weights += solution / solution.sum() / _RESAMPLES
    weights[weights < _MIN_WEIGHT] = 0
    return np.asarray(weights / weights.sum())


def cross_fitted_average(
    predictions: np.ndarray, truth: np.ndarray, units: np.ndarray
) -> np.ndarray:
    """The weighted average of (rows, members) `predictions`, with weights from the other rows."""
    average, parts = np.empty(len(truth)), units % _CROSS_FIT_PARTS
    for part in np.unique(parts):
        others = parts != part
        weights = stacking_weights(predictions[others] - truth[others, None], units[others])
        average[~others] = predictions[~others] @ weights
    return average
