"""Corrects for label shift between the seen combinations and the holes.

Calibration weighs rows of both kinds equally. For any other share of unseen rows, Bayes' rule adds
the log odds of that share to every hole. A batch can also estimate the share (Saerens et al. 2002).
"""

import numpy as np
from scipy.optimize import brentq
from scipy.special import logit

from recombo.methods.grid import Grid, Prediction

CALIBRATED_SHARE = 0.5
# A share of 0 or 1 stays finite, because known factors may leave a row only the other kind.
_MAX_LOG_ODDS = 1e6
# On a grid that is not enumerated, the odds multiply a difference of sums, which rounding limits.
_MAX_FACTORISED_LOG_ODDS = 20.0
_PRIOR_ROWS = 0.5


def predict_with_share(log_probabilities: np.ndarray, grid: Grid, share: float) -> Prediction:
    """The most probable combinations, if this `share` of the rows is expected to be of holes."""
    if share == CALIBRATED_SHARE or not grid.crossed.hole_count:
        return grid.predict(log_probabilities)
    if not grid.is_enumerated:
        return _predict_factorised(log_probabilities, grid, share)
    log_odds = float(np.clip(logit(share), -_MAX_LOG_ODDS, _MAX_LOG_ODDS))
    return grid.predict(grid.log_softmax(log_probabilities + log_odds * _is_hole_column(grid)))


def hole_probabilities(log_probabilities: np.ndarray, grid: Grid) -> np.ndarray:
    """(rows,): each row's probability of being of any hole."""
    if grid.is_enumerated:
        return np.asarray(np.exp(log_probabilities[:, _is_hole_column(grid)]).sum(1).clip(max=1))
    return np.asarray((1 - _seen_probabilities(log_probabilities, grid).sum(1)).clip(min=0))


def estimate_share(probabilities: np.ndarray) -> float:
    """The share of holes that makes a batch most likely, from its `hole_probabilities`.

    This is the fixed point of EM for label shift. A weak Beta prior keeps it off 0 and 1.
    """

    def slope(share: float) -> float:
        likelihoods = share * probabilities + (1 - share) * (1 - probabilities)
        prior = _PRIOR_ROWS * (1 / share - 1 / (1 - share))
        return float(((2 * probabilities - 1) / likelihoods).sum() + prior)

    return float(brentq(slope, 1e-12, 1 - 1e-12))


def _is_hole_column(grid: Grid) -> np.ndarray:
    is_hole = ~grid.crossed.is_seen
    return is_hole.repeat(len(grid.combinations) // len(is_hole))


def _seen_probabilities(log_probabilities: np.ndarray, grid: Grid) -> np.ndarray:
    """(rows, seen combinations), where the factors are independent."""
    pairs = zip(grid.blocks, grid.crossed.trained.T, strict=False)
    return np.asarray(np.exp(sum(log_probabilities[:, block][:, c] for block, c in pairs)))


def _predict_factorised(log_probabilities: np.ndarray, grid: Grid, share: float) -> Prediction:
    """Every combination gets the holes' weight, and then the seen ones are corrected."""
    log_odds = float(np.clip(logit(share), -_MAX_FACTORISED_LOG_ODDS, _MAX_FACTORISED_LOG_ODDS))
    odds, trained, scored = np.exp(log_odds), grid.crossed.trained, len(grid.scored.levels)
    by_factor = [np.exp(log_probabilities[:, block]) for block in grid.blocks[: trained.shape[1]]]
    corrections = (1 - odds) * _seen_probabilities(log_probabilities, grid)
    totals = odds + corrections.sum(1, keepdims=True)
    marginals = []
    for factor, probabilities in enumerate(by_factor[:scored]):
        weights = odds * probabilities
        np.add.at(weights.T, trained[:, factor], corrections.T)
        marginals.append((weights / totals).clip(0, 1))
    if scored == 1:
        return grid.prediction(marginals[0].argmax(1)[:, None], marginals[0].max(1), marginals)
    best_seen, best_hole, margins = grid.best_seen_and_hole(log_probabilities)
    is_hole = margins + logit(np.clip(share, 1e-300, 1 - 1e-16)) > 0
    levels, rows = np.where(is_hole[:, None], best_hole, best_seen), np.arange(len(margins))
    joint = np.prod([p[rows, levels[:, factor]] for factor, p in enumerate(by_factor)], 0)
    confidence = joint * np.where(is_hole, odds, 1) / totals[:, 0]
    return grid.prediction(levels[:, :scored], confidence, marginals)
