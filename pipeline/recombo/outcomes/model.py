"""Predicts one outcome, in the user's units, for combinations given as level indices.

Cross-validation leaves out combinations, and so says nothing about an untried numeric level.
Such a row is interpolated linearly between its predictions at the two neighbouring levels. The
curve in between counts as a Brownian bridge, whose roughness is estimated by leaving each of those
levels out.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from recombo.data.design import Design
from recombo.data.lazy import blocks
from recombo.methods.regressors import GAUSSIAN_PROCESS, get_regressor
from recombo.methods.regressors.base import PredictFunction
from recombo.methods.regressors.gaussian_process import Posterior
from recombo.outcomes.bundle import MEASURED_LEVELS, NEW_LEVELS, OutcomeFit, to_user_scale
from recombo.outcomes.intervals import error_features

DEFAULT_COVERAGE = 0.9
_BLOCK_ROWS = 2000


def in_blocks(predict: PredictFunction, labels: np.ndarray) -> np.ndarray:
    """Applies `predict` to a block of rows at a time, which bounds its memory."""
    return np.concatenate(
        [[], *(predict(block) for block in blocks(labels, _BLOCK_ROWS) if len(block))]
    )


@dataclass(frozen=True)
class Estimate:
    """Predictions and intervals, each of shape (rows,). The limits are clipped to the bounds."""

    prediction: np.ndarray
    low: np.ndarray
    high: np.ndarray


class OutcomeModel:
    """A stored fit, ready to predict. `design` may have further levels than it had in training."""

    def __init__(self, fit: OutcomeFit, design: Design) -> None:
        self.fit = fit
        self.design = design
        self.posterior = Posterior(fit.fits[GAUSSIAN_PROCESS], design)
        self._predictors = {
            name: self.posterior.mean
            if name == GAUSSIAN_PROCESS
            else get_regressor(name).predictor(result, design)
            for name, result in fit.fits.items()
        }

    def method_predictions(self, labels: np.ndarray, names: Iterable[str]) -> np.ndarray:
        """The (rows, methods) predictions of the methods in `names`, on the model's scale."""
        fit = self.fit
        standardised = np.stack([in_blocks(self._predictors[name], labels) for name in names], 1)
        return np.asarray((fit.offset + fit.scale * standardised).clip(*fit.bounds))

    def row_kinds(self, labels: np.ndarray) -> dict[str, np.ndarray]:
        """A mask of the rows that each of the fit's averages predicts."""
        if NEW_LEVELS not in self.fit.averages:
            return {MEASURED_LEVELS: np.ones(len(labels), bool)}
        is_new = self.design.has_new_level(labels, self.fit.combinations)
        return {MEASURED_LEVELS: ~is_new, NEW_LEVELS: is_new}

    def _average(self, labels: np.ndarray) -> np.ndarray:
        predictions = np.empty(len(labels))
        for kind, mask in self.row_kinds(labels).items():
            weights = self.fit.averages[kind].weights
            predictions[mask] = self.method_predictions(labels[mask], weights) @ [*weights.values()]
        return predictions

    def to_user_scale(self, values: np.ndarray) -> np.ndarray:
        return to_user_scale(values.clip(*self.fit.bounds), self.fit.knee)

    def predict(self, labels: np.ndarray) -> np.ndarray:
        direct, measured = self._average(labels), self.fit.combinations
        return self.to_user_scale(
            interpolate(self._average, labels, direct, self.design, measured)[0]
        )

    def estimate(self, labels: np.ndarray, coverage: float = DEFAULT_COVERAGE) -> Estimate:
        """The predictions, with prediction intervals at the level `coverage`."""
        centre, half_width = self.centres_and_half_widths(labels, coverage)
        if not self.fit.scale:
            # Results that are all equal say nothing about how far the next one may lie.
            half_width[:] = np.inf
        limits = (centre, centre - half_width, centre + half_width)
        return Estimate(*map(self.to_user_scale, limits))

    def centres_and_half_widths(
        self, labels: np.ndarray, coverage: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """The intervals on the model's scale, before any bound is applied."""
        fit, (direct, half_width) = self.fit, np.empty((2, len(labels)))
        for kind, mask in self.row_kinds(labels).items():
            average = fit.averages[kind]
            weights = {GAUSSIAN_PROCESS: 0.0} | average.weights
            members = self.method_predictions(labels[mask], weights)
            std = fit.scale * in_blocks(self.posterior.std, labels[mask])
            direct[mask] = members @ [*weights.values()]
            features = error_features(std, members, direct[mask], fit.means.min())
            half_width[mask] = average.intervals.half_widths(features, coverage)
        centre, added_std = interpolate(
            self._average, labels, direct, self.design, fit.combinations
        )
        if NEW_LEVELS not in fit.averages:
            # Validation left out no level, so a new one may differ as much as the runs do.
            added_std[self.design.has_new_level(labels, fit.combinations)] = fit.scale
        return centre, np.hypot(half_width, ndtri((1 + coverage) / 2) * added_std)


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
