"""Cross-validates the methods for one outcome, selects among them and calibrates the intervals."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import nnls
from scipy.stats import skew

from recombo.core.progress import Progress
from recombo.core.sections import Data
from recombo.core.serialization import Arrays, Storable
from recombo.data.design import Design
from recombo.data.grid import combination_ids
from recombo.data.schema import Samples
from recombo.data.splitting.outcomes import OutcomeFold, combination_folds
from recombo.methods import GAUSSIAN_PROCESS, JOINED, REGRESSORS
from recombo.methods.base import Method
from recombo.methods.outcomes.base import CombinationMeans, PredictFunction, RegressionMethod
from recombo.methods.outcomes.gaussian_process import Posterior, ProductKernelProcess
from recombo.model.outcomes import (
    MEASURED_LEVELS,
    NEW_LEVELS,
    CalibratedAverage,
    Intervals,
    error_features,
    in_blocks,
    regression_scores,
    to_model_scale,
    to_user_scale,
)
from recombo.steps.selection import best_method, check_requested, unstorable_notes
from recombo.training.backend import Backend, Call, run_groups

_RESAMPLES = 50
_CROSS_FIT_PARTS = 5
# A member with less weight is dropped, so that it is neither stored nor run.
_MIN_WEIGHT = 0.02
# A log scale is tried, with these methods, from this ratio of the largest value to the smallest.
_MIN_LOG_RANGE = 100
_SCALE_METHODS = (GAUSSIAN_PROCESS, "additive")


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


@dataclass(frozen=True)
class OutOfFold(Storable):
    """Validation rows, with the predictions of the folds that left them out."""

    labels: np.ndarray  # (rows, factors)
    truth: np.ndarray  # (rows,)
    std: np.ndarray  # (rows,): the Gaussian process's standard deviation
    predictions: dict[str, np.ndarray]  # (rows,) for each method

    def matrix(self, names: Collection[str]) -> np.ndarray:
        """The (rows, methods) predictions."""
        return np.stack([self.predictions[name] for name in names], axis=1)


@dataclass(frozen=True)
class OutcomeSelection:
    """The selected method, and the validation scores of all."""

    method: str
    # The method for rows that have a level that was never measured.
    method_for_new_levels: str
    # For the selected method and for `joined`, keyed by MEASURED_LEVELS or NEW_LEVELS.
    averages: dict[str, CalibratedAverage]
    joined_averages: dict[str, CalibratedAverage]
    # Scores by those two keys, and then by method.
    validation: dict[str, dict[str, dict[str, float | None]]]
    # The selected method's out-of-fold predictions for rows of measured levels.
    predictions: np.ndarray
    # Messages about the selection, to show to the user.
    notes: list[str]

    @property
    def required(self) -> list[str]:
        """The methods that the stored model must hold."""
        members = (name for average in self.averages.values() for name in average.weights)
        return list(dict.fromkeys([GAUSSIAN_PROCESS, *members]))


def select_outcome_model(
    out_of_fold: dict[str, OutOfFold],
    choose: str,
    methods: Mapping[str, Method],
    minimum: float,
    knee: float = 0.0,
) -> OutcomeSelection:
    """Selects a method by its out-of-fold error, and calibrates its intervals.

    `choose` is `auto` or a method. `minimum` is the lowest mean of a measured combination. The
    rows are on the model's scale, which `knee` gives, and the scores are in the user's units.
    """
    eligible = [JOINED, *(name for name, method in methods.items() if method.can_be_stored)]
    if choose != "auto":
        check_requested(choose, eligible, methods)
    joined_averages, predictions = {}, {}
    for kind, rows in out_of_fold.items():
        members = [name for name in rows.predictions if methods[name].in_ensemble]
        matrix, units = rows.matrix(members), combination_ids(rows.labels)
        predictions[kind] = dict(rows.predictions)
        joined = predictions[kind][JOINED] = cross_fitted_average(matrix, rows.truth, units)
        weights = stacking_weights(matrix - rows.truth[:, None], units)
        by_name = {name: float(w) for name, w in zip(members, weights, strict=True) if w}
        joined_averages[kind] = _calibrate(rows, by_name, joined, minimum)
    # With `auto`, new levels use the ensemble: the best method may differ for them.
    chosen = {MEASURED_LEVELS: choose, NEW_LEVELS: JOINED if choose == "auto" else choose}
    notes, truth = [], out_of_fold[MEASURED_LEVELS].truth
    if choose == "auto":
        errors = {
            name: float(np.sqrt(np.square(found - truth).mean() / (truth.var() or 1)))
            for name, found in predictions[MEASURED_LEVELS].items()
        }
        chosen[MEASURED_LEVELS] = name = best_method(errors, (n for n in eligible if n in errors))
        notes = unstorable_notes(errors, name, [n for n in errors if n not in eligible])
    averages = dict(joined_averages)
    for kind, rows in out_of_fold.items():
        if (name := chosen[kind]) != JOINED:
            averages[kind] = _calibrate(rows, {name: 1.0}, rows.predictions[name], minimum)
    validation = {
        kind: {
            name: regression_scores(to_user_scale(rows.truth, knee), to_user_scale(p, knee))
            for name, p in predictions[kind].items()
        }
        for kind, rows in out_of_fold.items()
    }
    return OutcomeSelection(
        method=chosen[MEASURED_LEVELS],
        method_for_new_levels=chosen[NEW_LEVELS],
        averages=averages,
        joined_averages=joined_averages,
        validation=validation,
        predictions=predictions[MEASURED_LEVELS][chosen[MEASURED_LEVELS]],
        notes=notes,
    )


def _calibrate(
    rows: OutOfFold, weights: dict[str, float], prediction: np.ndarray, minimum: float
) -> CalibratedAverage:
    members = rows.matrix({GAUSSIAN_PROCESS: 0.0} | weights)
    features = error_features(rows.std, members, prediction, minimum)
    return CalibratedAverage(weights, Intervals.fit(features, np.abs(rows.truth - prediction)))


@dataclass(frozen=True)
class Measurements:
    """The rows that have one outcome, and the scale on which it is modelled."""

    rows: Samples
    measured: np.ndarray  # (rows,), in the user's units
    # The lowest and the highest possible value, in those units.
    limits: tuple[float, float] = (-np.inf, np.inf)
    # See `to_model_scale`.
    knee: float = 0.0

    @classmethod
    def of(cls, rows: Samples, outcome: int, data: Data) -> "Measurements":
        rows = rows.take(np.isfinite(rows.inputs[:, outcome]))
        low, high = data.bounds.get(data.outcome[outcome], (None, None))
        limits = (-np.inf if low is None else low, np.inf if high is None else high)
        return cls(rows, rows.inputs[:, outcome], limits)

    @property
    def values(self) -> np.ndarray:
        return to_model_scale(self.measured, self.knee)

    @property
    def bounds(self) -> np.ndarray:
        return to_model_scale(np.array(self.limits), self.knee)

    def training_data(self, indices: np.ndarray | slice = slice(None)) -> CombinationMeans:
        design = Design(self.rows.schema)
        return CombinationMeans.of(design, self.rows.labels[indices], self.values[indices])

    def fold_calls(self, folds: list[OutcomeFold]) -> Callable[[str, Method], list[Call]]:
        """Returns the function that gives a method's calls. All methods share the folds' data."""
        data = [
            (self.training_data(fold.train), self.rows.labels[fold.validation].tolist())
            for fold in folds
        ]
        return lambda name, method: [
            method.call(predict_fold, *arguments, name=f"{name} fold {number}")
            for number, arguments in enumerate(data)
        ]

    def out_of_fold(self, folds: list[OutcomeFold], results: dict[str, list[Arrays]]) -> OutOfFold:
        """Joins each method's results of `fold_calls`."""
        rows = np.concatenate([fold.validation for fold in folds])
        std = np.concatenate([fold["std"] for fold in results[GAUSSIAN_PROCESS]])
        predictions = {
            name: np.concatenate([fold["predictions"] for fold in by_fold]).clip(*self.bounds)
            for name, by_fold in results.items()
        }
        # Undo the standardisation with the scale of all rows. A fold with a constant y has none.
        std = std * self.training_data().scale
        return OutOfFold(self.rows.labels[rows], self.values[rows], std, predictions)


def choose_scale(
    data: Measurements, fold_count: int, seed: int, backend: Backend, progress: Progress
) -> Measurements:
    """Takes a log scale if the values span orders of magnitude, and it validates better.

    The error is judged in the user's units and on the scale itself. With zeros or both signs, the
    scale turns linear near zero. Its gap there would flatter it, so only the user's units count.
    """
    magnitudes = np.abs(data.measured[data.measured != 0])
    if not len(magnitudes) or magnitudes.max() < _MIN_LOG_RANGE * magnitudes.min():
        return data
    has_one_sign = abs(np.sign(data.measured).mean()) == 1
    logarithmic = replace(data, knee=float(magnitudes.min()) * (1e-30 if has_one_sign else 1))
    if abs(skew(logarithmic.values)) > abs(skew(data.measured)):
        return data

    folds, calls = combination_folds(data.rows, fold_count, seed), {}
    for option in (data, logarithmic):
        calls_of = option.fold_calls(folds)
        for name in _SCALE_METHODS:
            calls[option.knee, name] = calls_of(name, replace(REGRESSORS[name], seed=seed))
    results = run_groups(backend, calls, progress)

    def unexplained(option: Measurements) -> float:
        rows = option.out_of_fold(folds, {n: results[option.knee, n] for n in _SCALE_METHODS})
        own = np.column_stack([rows.truth, rows.matrix(_SCALE_METHODS)])
        scales = [to_user_scale(own, option.knee)] + ([own] if has_one_sign else [])
        errors = [np.square(v[:, 1:] - v[:, :1]).mean(0).min() / v[:, 0].var() for v in scales]
        return float(np.prod(errors))

    return min(data, logarithmic, key=unexplained)


def predict_fold(
    method: RegressionMethod, training: CombinationMeans, labels: list[list[int]], device: str
) -> Arrays:
    """Fits a method and predicts `labels`.

    `labels` is a list because the journal's key is its repr, which NumPy would truncate.
    """
    fit, rows = method.fit(training, device), np.array(labels)
    predict: PredictFunction
    if isinstance(fit, ProductKernelProcess):
        # One posterior gives the mean and the std, so the covariance is inverted once.
        posterior = Posterior(fit, training.design)
        predict, arrays = posterior.mean, {"std": in_blocks(posterior.std, rows)}
    else:
        predict, arrays = fit.predictor(training.design), {}
    return {"predictions": training.offset + training.scale * in_blocks(predict, rows), **arrays}
