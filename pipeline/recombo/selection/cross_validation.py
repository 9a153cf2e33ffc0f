"""Tunes, cross-validates and fits each method, on any backend."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from recombo.core.journal import Result, pack_results, unpack_results
from recombo.core.record import Progress, phase_progress
from recombo.data.schema import Schema
from recombo.data.splitting.folds import HoldoutSplit
from recombo.decision.known import keep_factors
from recombo.execution.backend import Backend, Call
from recombo.methods import get_method, staged_methods
from recombo.methods.base import FitContext, InferenceChoice, Options, TrainingSet, Tuning
from recombo.methods.ensemble import Ensemble, FittedMethod
from recombo.methods.grid import Grid
from recombo.methods.scores import with_shortlist
from recombo.selection.calibrating import fold_predictions, validation_scores
from recombo.selection.features import is_cross_validated
from recombo.tuning.jobs import balanced_accuracy


@dataclass(frozen=True)
class FitRequest:
    """A method to fit once, with the given options and rows."""

    method: str
    options: Options
    training: TrainingSet

    def call(self) -> Call:
        arguments = (self.method, self.options, self.training)
        method = get_method(self.method)
        return Call(fit_method, arguments, method.is_network, method.is_thread_safe)


@dataclass(frozen=True)
class FittedCandidate:
    """A method with its options chosen: its final fit, and its out-of-fold scores."""

    method: str
    options: Options
    fit: Result
    # What `score_fold` returned for each fold. Empty if the method was only fitted.
    folds: Sequence[Result] = ()

    @property
    def fitted(self) -> FittedMethod:
        return FittedMethod(self.method, self.fit)

    def stored(self) -> Result:
        parts = {"fit": self.fit, "method": Result(notes=[self.method, self.options])}
        return pack_results(parts | {str(number): fold for number, fold in enumerate(self.folds)})

    @classmethod
    def from_stored(cls, stored: Result) -> "FittedCandidate":
        parts = unpack_results(stored)
        method, options = parts.pop("method").notes
        fit = parts.pop("fit")
        return cls(method, options, fit, list(parts.values()))


def fit_method(name: str, options: Options, training: TrainingSet, device: str) -> Result:
    return get_method(name).fit(options, training, device)


def score_fold(name: str, options: Options, fold: HoldoutSplit, device: str) -> Result:
    """Fits on the fold's training rows, and scores its validation rows."""
    fit = fit_method(name, options, TrainingSet(fold.train, fold.projection), device)
    return score_validation_rows(FittedMethod(name, fit), fold, device)


def score_validation_rows(fitted: FittedMethod, fold: HoldoutSplit, device: str) -> Result:
    """The scores of a fit and of its variants, in the form that `fold_predictions` reads."""
    grid, rows = Grid.of(fold.train), fold.validation_rows()
    groups = np.array([zlib.crc32(str(group).encode()) for group in rows.sources[:, 0]])
    parts = {"rows": Result({"labels": rows.labels, "trained": grid.trained, "groups": groups})}
    ensemble = Ensemble(fitted.with_variants(fitted.method), grid, fold.projection, device)
    known = keep_factors(rows.labels, grid.known_factors)
    # A fine-tuned method's fold has that encoder's features as its inputs.
    for name, scores in ensemble.scores(rows.inputs, finetuned=rows.inputs).items():
        parts[name] = with_shortlist(scores, grid, known).stored()
    return pack_results(parts)


def fold_calls(context: FitContext, name: str, options: Options) -> list[Call]:
    method = get_method(name)
    options = method.fold_options(options, context)
    return [
        Call(score_fold, (name, options, fold), method.is_network, method.is_thread_safe)
        for fold in context.folds
    ]


def tune_methods(
    context: FitContext, names: Iterable[str], backend: Backend, progress: Progress
) -> dict[str, Tuning]:
    """Tunes those of the named methods that apply to this data."""
    target, level_counts = context.planner.target, context.training.rows.schema.level_counts
    methods = {name: get_method(name) for name in names}
    return {
        name: method.tune([context], backend, phase_progress(progress, number, len(methods)))[0]
        for number, (name, method) in enumerate(methods.items())
        if method.applies_to(target, level_counts)
    }


def cross_validate(
    context: FitContext,
    candidates: Mapping[str, list[Options]],
    backend: Backend,
    progress: Progress,
    fit_only: Mapping[str, FitRequest] | None = None,
) -> dict[str, FittedCandidate]:
    """Chooses each method's best options over the folds, and fits it on all the training rows.

    The `fit_only` requests run beside the folds, and get no validation score.
    """
    fit_only = fit_only or {}
    # The long fits go first, so that the short folds fill the cores beside them.
    calls = [request.call() for request in fit_only.values()]
    for name, option_list in candidates.items():
        for options in option_list:
            calls += fold_calls(context, name, options)
    results = iter(backend.run(calls, phase_progress(progress, 0, 2)))
    fitted = {
        name: FittedCandidate(request.method, request.options, next(results))
        for name, request in fit_only.items()
    }

    best = {}
    for name, option_list in candidates.items():
        folds = [list(islice(results, len(context.folds))) for _ in option_list]
        index = best_index(context.training.rows.schema, name, folds)
        best[name] = option_list[index], folds[index]
    calls = [FitRequest(name, best[name][0], context.training).call() for name in best]
    fits = backend.run(calls, phase_progress(progress, 1, 2))
    for (name, (options, fold_results)), fit in zip(best.items(), fits, strict=True):
        fitted[name] = FittedCandidate(name, options, fit, fold_results)
    return fitted


def best_index(schema: Schema, name: str, results: list[list[Result]]) -> int:
    """Which of a method's candidates does best, given `results[candidate][fold]`."""
    if len(results) == 1:
        return 0
    is_gated = get_method(name).is_gated
    scores = [validation_scores([name], fold_predictions(schema, [r]), is_gated) for r in results]
    return int(np.argmax([balanced_accuracy(**accuracies) for accuracies in scores]))


def validate_staged(
    context: FitContext,
    name: str,
    fit: Result,
    trial_fit: Result | None,
    backend: Backend,
    progress: Progress,
) -> tuple[FittedCandidate, InferenceChoice]:
    """`fit` is of all the training rows, and `trial_fit` is the best tuning trial's."""
    method = staged_methods()[name]
    choice = method.tune_inference(context, fit, trial_fit, backend)
    folds = []
    if is_cross_validated(context.settings):
        options = method.inference_options(fit.notes, choice)
        folds = backend.run(fold_calls(context, name, options), progress)
        # One tuning split may favour a choice by luck, so the folds must confirm it.
        if simpler := method.simpler_inference(context, choice):
            variant, simpler_choice = simpler
            if _score(context, variant, folds) >= _score(context, name, folds):
                choice = simpler_choice
                parts = map(unpack_results, folds)
                folds = [pack_results(part | {name: part[variant]}) for part in parts]
    elif trial_fit and context.planner.target.uses_labels:
        # The one fold is the tuning split, on which the best trial was fitted already.
        trial_fit = replace(trial_fit, notes=method.inference_options(trial_fit.notes, choice))
        folds = [score_validation_rows(FittedMethod(name, trial_fit), context.tuning_split, "cpu")]
    fit = method.with_inference(context, fit, choice)
    return FittedCandidate(name, fit.notes, fit, folds), choice


def _score(context: FitContext, name: str, results: list[Result]) -> float:
    folds = fold_predictions(context.training.rows.schema, [results])
    return balanced_accuracy(**validation_scores([name], folds, is_gated=True))
