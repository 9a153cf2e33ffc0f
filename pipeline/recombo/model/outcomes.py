"""The model of one outcome: a weighted average of methods, with prediction intervals.

The intervals are normalised cross-conformal ones (Vovk 2015): the prediction ± a multiple of the
row's expected error. The multiple is a quantile of the out-of-fold errors, each divided by its own
expected error.

Cross-validation leaves out combinations, and so says nothing about an untried numeric level.
Such a row is interpolated linearly between its predictions at the two neighbouring levels. The
curve in between counts as a Brownian bridge, whose roughness is estimated by leaving each of those
levels out.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import cast

import numpy as np
from scipy.optimize import nnls
from scipy.special import ndtri, stdtrit
from scipy.stats import spearmanr

from recombo.core.serialization import Arrays, Storable
from recombo.data.design import Design
from recombo.data.lazy import blocks
from recombo.methods import GAUSSIAN_PROCESS
from recombo.methods.outcomes.base import PredictFunction, RegressionMethod
from recombo.methods.outcomes.gaussian_process import Posterior, ProductKernelProcess

# With fewer validation rows, errors are normalised by the Gaussian process's std alone.
_MIN_ROWS_TO_FIT = 50
# The minimum weight of that std in the expected error, which keeps the latter positive.
_STD_SHARE = 0.1
_STD_COLUMN = 0
# Rows with an unmeasured level get separate ensemble weights and intervals.
MEASURED_LEVELS = "measured_levels"
NEW_LEVELS = "new_levels"
DEFAULT_COVERAGE = 0.9
_BLOCK_ROWS = 2000


def error_features(
    std: np.ndarray, members: np.ndarray, prediction: np.ndarray, minimum: float
) -> np.ndarray:
    """(rows, 4): the predictors of the absolute error.

    These are the Gaussian process's standard deviation, the disagreement between the (rows,
    members) predictions, the prediction's height above the lowest measurement, and a constant.
    """
    height = (prediction - minimum).clip(min=0)
    return np.stack([std, members.std(1), height, np.ones(len(std))], axis=1)


@dataclass(frozen=True)
class Intervals(Storable):
    """Calibrated interval widths."""

    # The expected absolute error is `error_features` times these.
    coefficients: np.ndarray
    # Sorted nonconformity scores: each absolute out-of-fold residual over its predicted size.
    scores: np.ndarray
    # The largest std of any validation row. A row with a larger one gets a wider interval.
    max_std: np.ndarray

    @classmethod
    def fit(cls, features: np.ndarray, errors: np.ndarray) -> "Intervals":
        """Fits a linear model of the absolute out-of-fold `errors`, and calibrates it."""
        std, coefficients = features[:, _STD_COLUMN], np.zeros(features.shape[1])
        if not (errors.any() and std.any()):
            return cls(coefficients, np.zeros(len(errors)), std.max(keepdims=True))
        coefficients[_STD_COLUMN] = errors.mean() / std.mean()
        if len(errors) >= _MIN_ROWS_TO_FIT:
            scales = np.where(features.any(0), features.mean(0), 1)
            fitted = nnls(features / scales, errors / errors.mean())[0] * errors.mean() / scales
            coefficients = _STD_SHARE * coefficients + (1 - _STD_SHARE) * fitted
        expected = features @ coefficients
        scores = np.divide(errors, expected, out=np.zeros(len(errors)), where=expected > 0)
        return cls(coefficients, np.sort(scores), std.max(keepdims=True))

    def supports(self, coverage: float) -> bool:
        """Whether there are enough validation rows to have a quantile this high."""
        return self._rank(coverage) <= len(self.scores)

    def _rank(self, coverage: float) -> int:
        return max(1, math.ceil(round(coverage * (len(self.scores) + 1), 9)))

    def half_widths(self, features: np.ndarray, coverage: float) -> np.ndarray:
        """Half of each row's interval width. With too few scores, it uses Student's t quantile."""
        if self.supports(coverage):
            multiple = self.scores[self._rank(coverage) - 1]
        else:
            quantile = stdtrit(len(self.scores), (1 + coverage) / 2)
            multiple = max(self.scores[-1], quantile * np.sqrt(np.square(self.scores).mean()))
        widening = (features[:, _STD_COLUMN] / (self.max_std[0] or 1)).clip(min=1)
        return np.asarray(multiple * widening * (features @ self.coefficients))


def regression_scores(truth: np.ndarray, predictions: np.ndarray) -> dict[str, float | None]:
    """R², Spearman's rank correlation, and the errors. A score that is undefined is None."""
    errors = predictions - truth
    scores: dict[str, float | None] = dict.fromkeys(["r2", "spearman", "rmse", "mae"])
    if len(truth):
        scores["rmse"] = float(np.sqrt(np.square(errors).mean()))
        scores["mae"] = float(np.abs(errors).mean())
    if len(truth) and np.ptp(truth):
        scores["r2"] = float(1 - np.square(errors).mean() / truth.var())
        if np.ptp(predictions):
            scores["spearman"] = float(spearmanr(truth, predictions).statistic)
    return scores


def to_model_scale(values: np.ndarray, knee: float) -> np.ndarray:
    """arcsinh, which is logarithmic above the knee. A knee of 0 leaves the values as they are."""
    return np.arcsinh(values / knee) if knee else values


@np.errstate(over="ignore")
def to_user_scale(values: np.ndarray, knee: float) -> np.ndarray:
    return knee * np.sinh(values) if knee else values


@dataclass(frozen=True)
class CalibratedAverage(Storable):
    """A weighted average of methods, and its intervals. A single method has the weight 1."""

    weights: dict[str, float]
    intervals: Intervals


@dataclass(frozen=True)
class OutcomeFit(Storable):
    """The model of one outcome."""

    method: str
    # By MEASURED_LEVELS, and by NEW_LEVELS if whole levels were left out in validation.
    averages: dict[str, CalibratedAverage]
    # Each method's fit. Its predictions are standardised, as `offset` and `scale` say.
    fits: dict[str, RegressionMethod]
    offset: float
    scale: float
    # The lowest and the highest value that the outcome can have, on the model's scale, or ±inf.
    bounds: np.ndarray
    # The (combinations, factors) that were measured, and each one's mean.
    combinations: np.ndarray
    means: np.ndarray
    # Each method's cross-validated scores, on rows whose levels were all measured.
    validation: dict[str, dict[str, float | None]] | None = None
    # See `to_model_scale`. All but the validation scores are on that scale.
    knee: float = 0.0


def in_blocks(predict: PredictFunction, labels: np.ndarray) -> np.ndarray:
    """Applies `predict` to a block of rows at a time, which bounds its memory."""
    return np.concatenate(
        [[], *(predict(block) for block in blocks(labels, _BLOCK_ROWS) if len(block))]
    )


@dataclass(frozen=True)
class Estimate(Storable):
    """Predictions and intervals, each of shape (rows,). The limits are clipped to the bounds."""

    prediction: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def columns(self, name: str) -> Arrays:
        return {f"{name}_pred": self.prediction, f"{name}_low": self.low, f"{name}_high": self.high}


class ResponseSurface:
    """A stored fit, ready to predict. `design` may have further levels than it had in training."""

    def __init__(self, fit: OutcomeFit, design: Design) -> None:
        self.fit = fit
        self.design = design
        self.posterior = Posterior(cast(ProductKernelProcess, fit.fits[GAUSSIAN_PROCESS]), design)
        self._predictors = {
            name: self.posterior.mean if name == GAUSSIAN_PROCESS else method.predictor(design)
            for name, method in fit.fits.items()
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
