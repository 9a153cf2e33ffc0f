"""Chooses a batch of combinations to measure, by batch Bayesian optimization.

Each pick has the highest upper confidence bound. The picks before it count as measured, which
lowers the uncertainty around them (GP-BUCB; Desautels et al. 2014), and those that share its
levels add a penalty.
"""

import numpy as np

from recombo.data.design import Design
from recombo.outcomes.model import OutcomeModel, in_blocks

MAX_SUGGESTIONS = 1000
# The batch is chosen from this many candidates with the highest upper confidence bounds.
_SHORTLIST_SIZE = 2000
# The coverage of a Gaussian's mean ± one standard deviation.
_ONE_STD_COVERAGE = 0.6827
# The penalty for an earlier pick that has all the same levels, in standard deviations.
_OVERLAP_PENALTY = 0.5


def choose_batch(
    model: OutcomeModel, candidates: np.ndarray, count: int, sign: int, explore: float
) -> np.ndarray:
    """Up to `count` rows of `candidates`. `sign` is 1 to maximise, and -1 to minimise.

    `explore` multiplies the standard deviation and the penalty, so 0 takes the best predictions.
    """
    centres, stds = model.centres_and_half_widths(candidates, _ONE_STD_COVERAGE)
    means = sign * centres
    if not model.fit.scale:
        # Every result so far is equal, so only the distance from those runs tells candidates apart.
        stds = in_blocks(model.posterior.std, candidates)
    # A random order breaks ties, which are common among levels that were never measured.
    order = np.random.default_rng(0).permutation(len(candidates))
    order = order[np.argsort(-(means + explore * stds)[order], kind="stable")][:_SHORTLIST_SIZE]
    candidates, means, stds = candidates[order], means[order], stds[order]

    covariance = model.posterior.covariance(candidates)
    noise = model.posterior.noise_variance
    variances = covariance.diagonal() + noise
    remaining, penalties = variances.copy(), np.zeros(len(candidates))
    # A pivoted Cholesky factor of the posterior covariance, with a column for each pick.
    explained = np.zeros((len(candidates), min(count, len(candidates))))
    picks: list[int] = []
    for step in range(explained.shape[1]):
        bonus = np.sqrt(remaining.clip(min=0) / variances) * stds - penalties
        scores = means + explore * bonus
        scores[picks] = -np.inf
        pick = int(scores.argmax())
        picks.append(pick)
        residual_covariance = covariance[pick] - explained @ explained[pick]
        explained[:, step] = residual_covariance / np.sqrt(max(remaining[pick], noise))
        remaining -= np.square(explained[:, step])
        overlap = _shared_levels(model.design, candidates, candidates[pick])
        penalties += _OVERLAP_PENALTY * stds.mean() * np.square(overlap)
    return candidates[picks]


def _shared_levels(design: Design, labels: np.ndarray, combination: np.ndarray) -> np.ndarray:
    """(rows,): the share of the factors in which each row has the level of `combination`."""
    shares = [(labels == combination[order]).mean(1) for order in design.factor_orders]
    return np.asarray(np.max(shares, axis=0))
