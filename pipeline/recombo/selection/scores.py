"""Validation scores from out-of-fold predictions, with the calibration cross-fitted too."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from recombo.core.journal import Result
from recombo.core.results import unpack_results
from recombo.data.schema import Schema
from recombo.decision.distribution import Distribution
from recombo.methods.base import Scores
from recombo.methods.grid import Grid
from recombo.selection.calibrating import CalibrationRows, FoldPredictions, fit_calibration

# The accuracy on "unseen" and on "seen" combinations. None where there are no such rows.
Accuracies = dict[str, float | None]


def fold_predictions(schema: Schema, results: Sequence[Sequence[Result]]) -> list[FoldPredictions]:
    """Joins `results[method][fold]`, as `score_fold` returns them, into one object a fold."""
    folds = []
    for fold_results in zip(*results, strict=True):
        parts = {
            name: part for result in fold_results for name, part in unpack_results(result).items()
        }
        rows = parts.pop("rows").arrays
        scores = {name: Scores.from_stored(part) for name, part in parts.items()}
        grid = Grid.of_schema(schema, rows["trained"])
        folds.append(FoldPredictions(grid, rows["labels"], scores, rows["groups"]))
    return folds


def validation_scores(
    members: list[str], folds: Sequence[FoldPredictions], is_gated: bool
) -> Accuracies:
    """The accuracy of these members together, on rows that had no part in their calibration."""
    return accuracies(cross_fitted(members, folds, is_gated))


def accuracies(folds: Iterable[tuple[np.ndarray, Distribution]]) -> Accuracies:
    correct: dict[str, list[bool]] = {"unseen": [], "seen": []}
    for labels, distribution in folds:
        grid, predicted = distribution.grid, distribution.given_labels(labels).most_probable()
        is_correct, is_seen = grid.is_correct(predicted, labels), grid.has_seen(labels)
        correct["unseen"] += is_correct[~is_seen].tolist()
        correct["seen"] += is_correct[is_seen].tolist()
    return {name: float(np.mean(rows)) if rows else None for name, rows in correct.items()}


def cross_fitted(
    members: list[str], folds: Sequence[FoldPredictions], is_gated: bool
) -> Iterator[tuple[np.ndarray, Distribution]]:
    """Each fold's labels and probabilities, calibrated on the other folds alone."""
    return cross_fit(members, [fold.of_members(members) for fold in folds], is_gated)


def cross_fit(
    members: list[str], folds: Sequence[CalibrationRows], is_gated: bool
) -> Iterator[tuple[np.ndarray, Distribution]]:
    for fold, others in _leave_one_out(folds):
        yield fold.labels, fit_calibration(members, others, is_gated).apply(fold.scores)


def _leave_one_out(
    folds: Sequence[CalibrationRows],
) -> Iterator[tuple[CalibrationRows, list[CalibrationRows]]]:
    """Each fold with the others, less the rows of its own groups. A single fold is cut in two."""
    if len(folds) == 1:
        folds = [folds[0].take(folds[0].groups % 2 == half) for half in (0, 1)]
    for fold in folds:
        # A row can be unseen in one fold, and set aside as a seen row in another.
        others = [other.take(~np.isin(other.groups, fold.groups)) for other in folds]
        if len(fold.labels):
            yield fold, [other for other in others if len(other.labels)]
