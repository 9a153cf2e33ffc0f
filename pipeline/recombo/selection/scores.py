"""Validation scores from out-of-fold predictions, with the calibration cross-fitted too."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from recombo.calibration import FoldPredictions, calibrate
from recombo.core.journal import Result
from recombo.core.results import unpack_results
from recombo.data.grid import is_among
from recombo.data.schema import Schema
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
        grid = Grid(schema.level_counts, rows["trained"], schema.nuisance)
        folds.append(FoldPredictions(grid, rows["labels"], scores, rows["groups"]))
    return folds


def validation_scores(
    members: list[str], folds: Sequence[FoldPredictions], is_gated: bool, limit: int | None = None
) -> Accuracies:
    """The accuracy of these members together, on rows that had no part in their calibration.

    With a `limit`, only so many of the first folds are scored. All of them still calibrate.
    """
    correct: dict[str, list[bool]] = {"unseen": [], "seen": []}
    for fold, others in islice(_leave_one_out(folds), limit):
        log_probabilities = calibrate(members, others, is_gated).log_probabilities(
            fold.scores, fold.grid
        )
        predicted = fold.grid.predict(log_probabilities).levels
        labels = fold.labels[:, : predicted.shape[1]]
        is_correct = (predicted == labels).all(1)
        is_seen = is_among(labels, fold.grid.scored.trained)
        correct["unseen"] += is_correct[~is_seen].tolist()
        correct["seen"] += is_correct[is_seen].tolist()
    return {name: float(np.mean(rows)) if rows else None for name, rows in correct.items()}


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
