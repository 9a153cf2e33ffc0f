"""The share of new rows that are of holes.

Calibration weighs rows of both kinds equally. For any other share of unseen rows, Bayes' rule adds
the log odds of that share to every hole. A batch can also estimate the share (Saerens et al. 2002).
"""

import numpy as np
from scipy.optimize import brentq

CALIBRATED_SHARE = 0.5
AUTO = "auto"
# The Beta prior counts as so many rows of each kind.
_PRIOR_ROWS = 3
# Holes differ from those of validation, which biases an estimate by up to about this much.
_TOLERANCE = 0.2


def estimate_share(probabilities: np.ndarray) -> float:
    """The share of holes that makes a batch most likely, from its `hole_probabilities`.

    This is the fixed point of EM for label shift. A Beta prior shrinks it towards one half.
    """

    def slope(share: float) -> float:
        likelihoods = share * probabilities + (1 - share) * (1 - probabilities)
        prior = _PRIOR_ROWS * (1 / share - 1 / (1 - share))
        return float(((2 * probabilities - 1) / likelihoods).sum() + prior)

    return float(brentq(slope, 1e-12, 1 - 1e-12))


def cautious_share(estimate: float) -> float:
    """The share to predict with: one half for an estimate near that, and an extreme one itself."""
    distance = estimate - CALIBRATED_SHARE
    return CALIBRATED_SHARE + distance * float(np.clip(abs(distance) / _TOLERANCE - 1, 0, 1))
