"""Cross-validates and fits methods on any backend, for labels and for outcomes."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from recombo.core.progress import Progress, span_progress
from recombo.core.serialization import Storable
from recombo.data.splitting.folds import HoldoutSplit
from recombo.methods.base import (
    ClassificationMethod,
    Ensemble,
    Method,
    TrainingContext,
    TrainingSet,
)
from recombo.methods.grid import Grid
from recombo.methods.scores import with_shortlist
from recombo.model.distribution import keep_factors
from recombo.steps.calibrating import FoldPredictions, validation_scores
from recombo.training.backend import Backend, Call, run_groups, side_by_side
from recombo.training.search_tuning import balanced_accuracy

# The share of the progress bar for the folds.
_FOLDS_SHARE = 0.9


@dataclass(frozen=True)
class Candidate(Storable):
    """A method's fit on all the training rows, and its out-of-fold scores, if it has any."""

    fit: ClassificationMethod
    folds: Sequence[FoldPredictions] = ()


@dataclass(frozen=True)
class Entry:
    """One method to cross-validate and fit, for labels or for an outcome."""

    # Copies of it with the hyperparameters to choose among.
    candidates: Sequence[Any]
    training: Any
    # From a name and a candidate to one call for each fold. By default the method is only fitted.
    fold_calls: Callable[[str, Any], list[Call]] = lambda name, method: []


# By the method's name, its fit on all the training rows and the result of each fold.
Validated = dict[str, tuple[Any, list[Any]]]


def fit_method(method: Method, training: Any, device: str) -> Any:
    return method.fit(training, device)


def fit_all(
    methods: Mapping[str, Method], training: Any, backend: Backend, progress: Progress
) -> dict[str, Any]:
    calls = [method.call(fit_method, training, name=name) for name, method in methods.items()]
    return dict(zip(methods, backend.run(calls, progress), strict=True))


def score_fold(
    method: ClassificationMethod, name: str, fold: HoldoutSplit, device: str
) -> FoldPredictions:
    """Fits on the fold's training rows, and scores its validation rows."""
    fit = method.fit(TrainingSet(fold.train, fold.projection), device)
    return score_validation_rows(fit, name, fold, device)


def score_validation_rows(
    fit: ClassificationMethod, name: str, fold: HoldoutSplit, device: str
) -> FoldPredictions:
    """The scores of a fit and of its variants."""
    grid, rows = Grid.of(fold.train), fold.validation_rows()
    groups = np.array([zlib.crc32(str(group).encode()) for group in rows.sources[:, 0]])
    ensemble = Ensemble(fit.with_variants(name), grid, fold.projection, device)
    known = keep_factors(rows.labels, grid.known_factors)
    # If a method reads an encoder's own features, its fold has those as its inputs.
    scores = ensemble.scores(rows.inputs, rows.inputs, rows.inputs)
    compact = {key: with_shortlist(s, grid, known).compact() for key, s in scores.items()}
    return FoldPredictions(grid, rows.labels, compact, groups)


def fold_calls(context: TrainingContext, name: str, method: ClassificationMethod) -> list[Call]:
    return [
        method.for_folds(context).call(score_fold, name, fold, name=f"{name} fold {number}")
        for number, fold in enumerate(context.folds)
    ]


def validation_score(name: str, folds: Sequence[FoldPredictions], is_gated: bool) -> float:
    return balanced_accuracy(**validation_scores([name], folds, is_gated))


def cross_validate(
    groups: Sequence[Mapping[str, Entry]], backend: Backend, progress: Progress
) -> list[Validated]:
    """Runs the entries of all the groups side by side, and returns the results of each group.

    Of several candidates, the one with the best accuracy over the folds is fitted.
    """
    entries = {(k, name): entry for k, group in enumerate(groups) for name, entry in group.items()}
    best = {key: 0 for key, entry in entries.items() if len(entry.candidates) == 1}

    def fit_calls(chosen: dict[tuple[int, str], int]) -> dict[Any, list[Call]]:
        return {
            key: [entries[key].candidates[n].call(fit_method, entries[key].training, name=key[1])]
            for key, n in chosen.items()
        }

    folds = {
        (key, number): entry.fold_calls(key[1], method)
        for key, entry in entries.items()
        for number, method in enumerate(entry.candidates)
    }
    # The long fits go first, so that the short folds fill the cores beside them.
    results = run_groups(backend, fit_calls(best) | folds, span_progress(progress, 0, _FOLDS_SHARE))
    compared = {key: entry.candidates for key, entry in entries.items() if key not in best}
    scoring = {
        (key, number): partial(validation_score, key[1], results[key, number], method.is_gated)
        for key, methods in compared.items()
        for number, method in enumerate(methods)
    }
    scores = side_by_side(backend, scoring)
    chosen = {
        key: int(np.argmax([scores[key, number] for number in range(len(methods))]))
        for key, methods in compared.items()
    }
    results |= run_groups(backend, fit_calls(chosen), span_progress(progress, _FOLDS_SHARE, 1))
    best |= chosen
    return [
        {name: (results[k, name][0], results[(k, name), best[k, name]]) for name in group}
        for k, group in enumerate(groups)
    ]
