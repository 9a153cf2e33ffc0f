"""Validation scores from out-of-fold predictions, with the calibration cross-fitted too."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from recombo.calibration import FoldPredictions, calibrate
from recombo.core.journal import Result
from recombo.core.results import unpack_results
from recombo.data.schema import Schema
from recombo.decision.known import condition_on_labels
from recombo.methods.base import Scores
from recombo.methods.grid import Grid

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
        scores = {name: Scores(**part.arrays) for name, part in parts.items()}
        grid = Grid.of_schema(schema, rows["trained"])
        folds.append(FoldPredictions(grid, rows["labels"], scores, rows["groups"]))
    return folds


def validation_scores(
    members: list[str], folds: Sequence[FoldPredictions], is_gated: bool, limit: int | None = None
) -> Accuracies:
    """The accuracy of these members together, on rows that had no part in their calibration.

    With a `limit`, only so many of the first folds are scored. All of them still calibrate.
    """
    correct: dict[str, list[bool]] = {"unseen": [], "seen": []}
    for grid, labels, log_probabilities in islice(cross_fitted(members, folds, is_gated), limit):
        predicted = grid.predict(condition_on_labels(log_probabilities, grid, labels)).levels
        is_correct, is_seen = grid.is_correct(predicted, labels), grid.has_seen(labels)
        correct["unseen"] += is_correct[~is_seen].tolist()
        correct["seen"] += is_correct[is_seen].tolist()
    return {name: float(np.mean(rows)) if rows else None for name, rows in correct.items()}


def cross_fitted(
    members: list[str], folds: Sequence[FoldPredictions], is_gated: bool
) -> Iterator[tuple[Grid, np.ndarray, np.ndarray]]:
    """Each fold's grid, labels and log probabilities, calibrated on the other folds alone."""
    for fold, others in _leave_one_out(folds):
        calibration = calibrate(members, others, is_gated)
        yield fold.grid, fold.labels, calibration.log_probabilities(fold.scores, fold.grid)


def _leave_one_out(
    folds: Sequence[FoldPredictions],
) -> Iterator[tuple[FoldPredictions, list[FoldPredictions]]]:
    """Each fold with the others, less the rows of its own groups. A single fold is cut in two."""
    if len(folds) == 1:
        folds = [folds[0].take(folds[0].groups % 2 == half) for half in (0, 1)]
    for fold in folds:
        # A row can be unseen in one fold, and set aside as a seen row in another.
        others = [other.take(~np.isin(other.groups, fold.groups)) for other in folds]
        if len(fold.labels):
            yield fold, [other for other in others if len(other.labels)]
