"""The share of new rows that are of holes.

Calibration weighs rows of both kinds equally. For any other share of unseen rows, Bayes' rule adds
the log odds of that share to every hole. A batch can also estimate the share (Saerens et al. 2002).
"""

import numpy as np
from scipy.optimize import brentq

CALIBRATED_SHARE = 0.5
_PRIOR_ROWS = 0.5


def estimate_share(probabilities: np.ndarray) -> float:
    """The share of holes that makes a batch most likely, from its `hole_probabilities`.

    This is the fixed point of EM for label shift. A weak Beta prior keeps it off 0 and 1.
    """

    def slope(share: float) -> float:
        likelihoods = share * probabilities + (1 - share) * (1 - probabilities)
        prior = _PRIOR_ROWS * (1 / share - 1 / (1 - share))
        return float(((2 * probabilities - 1) / likelihoods).sum() + prior)

    return float(brentq(slope, 1e-12, 1 - 1e-12))
