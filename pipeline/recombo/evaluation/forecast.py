"""How well the model that is fitted on everything will do on each hole, and which to fill first."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu
from scipy.special import stdtrit

from recombo.models.additive import design_of

COVERAGE = 0.9
LEAST_TRIED, _MOST_TRIED = 3, 1000
# Of a level's effect on accuracy, against a combination's own luck.
_LEVEL_SHARES = (0.03, 0.1, 0.3, 1.0)
# The prior for the slope on an imitation's accuracy.
_SLOPE, _SLOPE_DOUBT = 0.7, 0.4
# Real holes are no random draw of the grid, and this much doubt stays however many were tried.
_LEAST_DOUBT = 0.025
_RANKED = 50


@dataclass(frozen=True)
class Tried:
    """Combinations that cross-validation left out."""

    held: np.ndarray
    rows: np.ndarray
    accuracy: np.ndarray
    imitated: np.ndarray


@dataclass(frozen=True)
class Forecast:
    # Columns of expected, low and high: for each hole, and for their mean.
    each: np.ndarray
    overall: np.ndarray


def forecast(tried: Tried, holes: np.ndarray, imitated: np.ndarray) -> Forecast:
    """A Gaussian process: accuracy = mean + slope · imitation's + the levels' effects + luck."""
    tried = Tried(*(column[:_MOST_TRIED] for column in vars(tried).values()))
    count, every = len(tried.held), np.concatenate([tried.held, holes])
    lead = np.concatenate([tried.imitated, imitated]) - tried.imitated.mean()
    shared = sum(column[:, None] == column for column in every.T)
    left = tried.accuracy - _SLOPE * lead[:count]
    mean = (tried.accuracy * tried.rows).sum() / tried.rows.sum()
    # Perfect scores on few rows do not show that there is no luck.
    variance = left.var(ddof=1) + 0.25 / tried.rows.sum()
    counting = mean * (1 - mean) / tried.rows
    variance = max(variance - counting.mean(), variance / 2)
    fits = []
    for share in _LEVEL_SHARES:
        luck = variance / (1 + share * every.shape[1])
        prior = (
            1
            + _SLOPE_DOUBT**2 * np.outer(lead, lead)
            + luck * (share * shared + np.eye(len(every)))
        )
        known = prior[:count, :count] + np.diag(counting)
        weights = np.linalg.solve(known, prior[:count, count:])
        surprise = np.linalg.slogdet(known)[1] + (left - mean) @ np.linalg.solve(known, left - mean)
        expected = mean + _SLOPE * lead[count:] + (left - mean) @ weights
        fits.append((surprise, expected, prior[count:, count:] - prior[count:, :count] @ weights))
    shares = np.exp(-(np.array([own[0] for own in fits]) - min(own[0] for own in fits)) / 2)
    expected, covariance = (np.average([own[n] for own in fits], 0, shares) for n in (1, 2))
    expected, reach = expected.clip(0, 1), stdtrit(count - 1, (1 + COVERAGE) / 2)
    doubt = np.sqrt(covariance.mean() + _LEAST_DOUBT**2)
    each = expected[:, None] + reach * np.sqrt(covariance.diagonal())[:, None] * [0, -1, 1]
    return Forecast(
        each.clip(0, 1), (expected.mean() + reach * doubt * np.array([0, -1, 1])).clip(0, 1)
    )


def collection_order(
    present: np.ndarray,
    holes: np.ndarray,
    levels: tuple[int, ...],
    weakness: np.ndarray,
    confusions: np.ndarray,
) -> np.ndarray:
    """Indices of the holes, the most useful first, each given that the earlier ones are filled.

    Filling a hole mends its own errors, those of other holes that are taken for it, and the share
    of the rest by which it lowers their variance in the additive model.
    """
    design, wanted = design_of(present, levels), design_of(holes, levels)
    normal = design.T @ design + 0.01 * sparse.eye_array(sum(levels))
    leverage = wanted @ splu(normal.tocsc()).solve(wanted.T.toarray())
    is_open = np.ones(len(holes), bool)
    order: list[int] = []
    while True:
        doubt = 1 + leverage.diagonal()
        mended = weakness[:, None] * np.square(leverage) / np.outer(doubt, doubt) + confusions / 2
        np.fill_diagonal(mended, weakness + 1e-6 * doubt)
        ranked = np.argsort(-np.where(is_open, is_open @ mended, -1), kind="stable")[
            : is_open.sum()
        ]
        if len(order) == _RANKED or len(ranked) <= 1:
            return np.array([*order, *ranked], np.int64)
        order.append(best := ranked[0])
        is_open[best] = False
        leverage = leverage - np.outer(leverage[best], leverage[best]) / doubt[best]
