"""Predicts between the measured levels of a numeric factor.

Cross-validation leaves out combinations, and so says nothing about a value that was never tried.
Such a row is interpolated linearly between its predictions at the two neighbouring levels. The
curve in between counts as a Brownian bridge, whose roughness is estimated by leaving each of those
levels out.
"""

import numpy as np

from recombo.data.design import Design
from recombo.methods.regressors.base import PredictFunction


def interpolate(
    predict: PredictFunction,
    labels: np.ndarray,
    direct: np.ndarray,
    design: Design,
    measured: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The (rows,) predictions, and the standard deviations that interpolating adds.

    `direct` is `predict(labels)`, and `measured` has the combinations of training.
    """
    predictions, variances = direct.copy(), np.zeros(len(labels))
    for factor, is_measured in enumerate(design.is_measured(measured)):
        quantities, levels = design.quantities[factor], np.flatnonzero(is_measured)
        # Where most runs have a value of their own, validation has tested new values already.
        if not quantities or 2 * (np.bincount(measured[:, factor]) == 1).sum() > len(measured):
            continue
        levels = levels[quantities.values[levels].argsort()]
        knots, values = quantities.values[levels], quantities.values[labels[:, factor]]
        rows = np.flatnonzero(~is_measured[labels[:, factor]])
        if len(levels) < 2 or not len(rows):
            continue
        # The two neighbours, and the level beyond each. At an end, a neighbour is repeated.
        nearest = knots.searchsorted(values[rows]).clip(1, len(levels) - 1)
        nearest = (nearest + np.arange(-2, 2)[:, None]).clip(0, len(levels) - 1)
        moved = np.tile(labels[rows], (len(nearest), 1))
        moved[:, factor] = levels[nearest].ravel()
        heights, inside = predict(moved).reshape(nearest.shape), values[rows].clip(*knots[[0, -1]])
        line, variance = _bridge(knots[nearest], heights, inside)
        predictions[rows] += np.where(inside == values[rows], line - direct[rows], 0)
        # Beyond the range, the steepest of the last slopes may go on or reverse.
        gaps = np.diff(knots[nearest], axis=0)
        slopes = np.diff(heights, axis=0) / np.where(gaps, gaps, np.inf)
        variances[rows] += variance + np.square(np.abs(slopes).max(0) * (values[rows] - inside))
    return predictions, np.sqrt(variances)


def _bridge(x: np.ndarray, y: np.ndarray, at: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and variance at (rows,) points between the middle two of (4, rows) knots."""

    def between(left: int, right: int, point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        share = (point - x[left]) / (x[right] - x[left])
        return y[left] + share * (y[right] - y[left]), share * (x[right] - point)

    roughness = np.zeros(len(at))
    for knot in (1, 2):
        line, length = between(knot - 1, knot + 1, x[knot])
        roughness = np.maximum(roughness, np.square(y[knot] - line) / np.where(length, length, 1))
    # Two levels show no curvature, so the whole change could lie anywhere between them.
    has_two_levels = (x[0] == x[1]) & (x[2] == x[3])
    roughness[has_two_levels] = (np.square(y[2] - y[1]) / (x[2] - x[1]))[has_two_levels]
    line, length = between(1, 2, at)
    return line, roughness * length
