"""Selects the method that predicts an outcome, and calibrates its intervals, out of fold."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from recombo.core.journal import Result
from recombo.core.results import pack_results, unpack_results
from recombo.data.grid import combination_ids
from recombo.methods.regressors import GAUSSIAN_PROCESS, get_regressor
from recombo.outcomes.bundle import MEASURED_LEVELS, NEW_LEVELS, CalibratedAverage, to_user_scale
from recombo.outcomes.intervals import Intervals, error_features
from recombo.outcomes.scores import regression_scores
from recombo.outcomes.stacking import cross_fitted_average, stacking_weights
from recombo.selection.choice import JOINED

# A single method replaces the ensemble only if it is better by this many standard errors.
_REQUIRED_LEAD = 2.0


@dataclass(frozen=True)
class OutOfFold:
    """Validation rows, with the predictions of the folds that left them out."""

    labels: np.ndarray  # (rows, factors)
    truth: np.ndarray  # (rows,)
    std: np.ndarray  # (rows,): the Gaussian process's standard deviation
    predictions: dict[str, np.ndarray]  # (rows,) for each method

    @classmethod
    def concatenate(cls, parts: Sequence["OutOfFold"]) -> "OutOfFold":
        return cls(
            np.concatenate([part.labels for part in parts]),
            np.concatenate([part.truth for part in parts]),
            np.concatenate([part.std for part in parts]),
            {
                name: np.concatenate([part.predictions[name] for part in parts])
                for name in parts[0].predictions
            },
        )

    def matrix(self, names: Collection[str]) -> np.ndarray:
        """The (rows, methods) predictions."""
        return np.stack([self.predictions[name] for name in names], axis=1)

    def stored(self) -> Result:
        rows = Result({"labels": self.labels, "truth": self.truth, "std": self.std})
        predictions = Result(self.predictions, list(self.predictions))
        return pack_results({"rows": rows, "predictions": predictions})

    @classmethod
    def from_stored(cls, stored: Result) -> "OutOfFold":
        parts = unpack_results(stored)
        by_name = parts["predictions"]
        predictions = {name: by_name.arrays[name] for name in by_name.notes}
        return cls(**parts["rows"].arrays, predictions=predictions)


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

    @property
    def required(self) -> list[str]:
        """The methods that the stored model must hold."""
        members = (name for average in self.averages.values() for name in average.weights)
        return list(dict.fromkeys([GAUSSIAN_PROCESS, *members]))


def select_outcome_model(
    out_of_fold: dict[str, OutOfFold],
    choose: str,
    excluded: Collection[str],
    minimum: float,
    knee: float = 0.0,
) -> OutcomeSelection:
    """Selects a method by its out-of-fold error, and calibrates its intervals.

    `choose` is `auto` or a method. `minimum` is the lowest mean of a measured combination. The
    rows are on the model's scale, which `knee` gives, and the scores are in the user's units.
    """
    joined_averages, predictions = {}, {}
    for kind, rows in out_of_fold.items():
        members = [name for name in rows.predictions if get_regressor(name).in_ensemble]
        matrix, units = rows.matrix(members), combination_ids(rows.labels)
        predictions[kind] = dict(rows.predictions)
        joined = predictions[kind][JOINED] = cross_fitted_average(matrix, rows.truth, units)
        weights = stacking_weights(matrix - rows.truth[:, None], units)
        by_name = {name: float(w) for name, w in zip(members, weights, strict=True) if w}
        joined_averages[kind] = _calibrate(rows, by_name, joined, minimum)
    # With `auto`, new levels use the ensemble: the best method may differ for them.
    chosen = {MEASURED_LEVELS: choose, NEW_LEVELS: JOINED if choose == "auto" else choose}
    if choose == "auto":
        candidates = {k: v for k, v in predictions[MEASURED_LEVELS].items() if k not in excluded}
        chosen[MEASURED_LEVELS] = _best_method(out_of_fold[MEASURED_LEVELS], candidates)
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
    )


def _calibrate(
    rows: OutOfFold, weights: dict[str, float], prediction: np.ndarray, minimum: float
) -> CalibratedAverage:
    members = rows.matrix({GAUSSIAN_PROCESS: 0.0} | weights)
    features = error_features(rows.std, members, prediction, minimum)
    return CalibratedAverage(weights, Intervals.fit(features, np.abs(rows.truth - prediction)))


def _best_method(rows: OutOfFold, predictions: dict[str, np.ndarray]) -> str:
    """The ensemble, unless a paired test over the combinations shows that one method is better."""
    units = combination_ids(rows.labels)
    errors = {
        name: np.bincount(units, np.square(p - rows.truth)) for name, p in predictions.items()
    }
    best = min(errors, key=lambda name: errors[name].sum())
    lead = (errors[JOINED] - errors[best]) / (errors[JOINED].max() or 1)
    return best if lead.mean() > _REQUIRED_LEAD * lead.std() / np.sqrt(len(lead)) else JOINED
