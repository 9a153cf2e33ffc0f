"""A regression's scores, and its intervals by normalised cross-conformal prediction (Vovk 2015).

An interval is the prediction ± a multiple of the row's expected error. The multiple is a quantile
of the out-of-fold errors, each divided by its own expected error.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.optimize import nnls
from scipy.special import stdtrit
from scipy.stats import spearmanr

# With fewer validation rows, errors are normalised by the Gaussian process's std alone.
_MIN_ROWS_TO_FIT = 50
# The minimum weight of that std in the expected error, which keeps the latter positive.
_STD_SHARE = 0.1
_STD_COLUMN = 0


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
class Intervals:
    """Calibrated interval widths. The field names are stored keys."""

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
