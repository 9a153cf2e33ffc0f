"""Cross-validates and fits methods on any backend. baselines does so for all but g, h and f."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np

from recombo.core.progress import Progress, Record, phase_progress, span_progress
from recombo.core.serialization import Storable
from recombo.data.pretrained.store import FeatureStore
from recombo.data.projection import JOINT_LAYER
from recombo.data.schema import FINAL_FIT
from recombo.data.splitting.folds import HoldoutSplit
from recombo.data.study import Study
from recombo.methods import JOINED, check_methods
from recombo.methods.base import (
    ClassificationMethod,
    Ensemble,
    Method,
    TrainingContext,
    TrainingSet,
)
from recombo.methods.grid import Grid
from recombo.methods.networks import SLOTS, NetworkMethod, Plain
from recombo.methods.scores import with_shortlist
from recombo.methods.zero_shot import ZERO_SHOT, ZeroShot
from recombo.model.distribution import keep_factors
from recombo.steps.calibrating import FoldPredictions, validation_scores
from recombo.steps.context import load_context, methods_to_fit, training_set
from recombo.steps.trial_scores import NetworkValidation
from recombo.training.backend import Backend, Call, side_by_side
from recombo.training.config import LossSpec
from recombo.training.embedding import embed_prompts
from recombo.training.jobs import TrainJob
from recombo.training.loop import DivergedError
from recombo.training.planner import active_ablations
from recombo.training.search_tuning import DIVERGED_SCORE, balanced_accuracy

_SHOWN_SETTINGS = ("steps", "learning_rate", "weight_decay", "augment")
# The share of the progress bar for the folds.
_FOLDS_SHARE = 0.9


@dataclass(frozen=True)
class Candidate(Storable):
    """A method's fit on all the training rows, and its out-of-fold scores, if it has any."""

    fit: ClassificationMethod
    folds: Sequence[FoldPredictions] = ()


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
    candidates: Mapping[str, Sequence[Any]],
    calls_of_folds: Callable[[str, Any], list[Call]],
    training: Any,
    backend: Backend,
    progress: Progress,
    fit_only: Mapping[str, Call] | None = None,
) -> dict[str, tuple[Any, list[Any]]]:
    """Returns each method's fit on `training` and its folds' results, for labels or outcomes.

    Of several candidates, the one with the best accuracy over the folds is fitted. The fits of
    `fit_only` run beside the folds, and have no folds of their own.
    """
    final = dict(fit_only or {})
    for name, (method, *others) in candidates.items():
        if not others:
            final[name] = method.call(fit_method, training, name=name)
    by_candidate = {
        (name, number): calls_of_folds(name, method)
        for name, methods in candidates.items()
        for number, method in enumerate(methods)
    }
    # The long fits go first, so that the short folds fill the cores beside them.
    calls = [*final.values(), *chain.from_iterable(by_candidate.values())]
    results = iter(backend.run(calls, span_progress(progress, 0, _FOLDS_SHARE)))
    fits = {name: next(results) for name in final}
    folds = {key: list(islice(results, len(own))) for key, own in by_candidate.items()}

    scoring = {
        (name, number): partial(validation_score, name, found, candidates[name][number].is_gated)
        for (name, number), found in folds.items()
        if name not in fits
    }
    scores = side_by_side(backend, scoring)
    best = {
        name: int(np.argmax([scores.get((name, number), 0) for number in range(len(methods))]))
        for name, methods in candidates.items()
    }
    chosen = {name: candidates[name][best[name]] for name in candidates if name not in fits}
    fits |= fit_all(chosen, training, backend, span_progress(progress, _FOLDS_SHARE, 1))
    return {name: (fit, folds.get((name, best.get(name, 0)), [])) for name, fit in fits.items()}


def baselines(study: Study, backend: Backend, progress: Progress) -> Record:
    check_methods(study.settings)
    choices = []
    for repeat in study.repeats:
        repeat_progress = phase_progress(progress, repeat, len(study.repeats))
        candidates = _fit_baselines(study, repeat, backend, repeat_progress)
        study.save(f"baselines/candidates-{repeat}", candidates)
        choices.append(_chosen_hyperparameters(candidates))
    study.save("baselines/choices.json", choices)
    return Record(
        summary=", ".join(candidates),
        params={f"repeat{r}.{k}": v for r, choice in enumerate(choices) for k, v in choice.items()},
    )


def _fit_baselines(
    study: Study, repeat: int, backend: Backend, progress: Progress
) -> dict[str, Candidate]:
    context, settings = load_context(study, repeat), study.settings
    methods = {name: method for name, method in methods_to_fit(study).items() if name != SLOTS}
    prompted = {}
    if methods.pop(ZERO_SHOT, None):
        prompted[ZERO_SHOT] = _zero_shot(study, context, backend)
    candidates = {name: method.candidates(context) for name, method in methods.items()}
    ceiling = None
    if "plain" in candidates:
        part = phase_progress(progress, 0, 2)
        best, ceiling = _tune_plain(context, candidates["plain"], backend, part)
        candidates["plain"] = [best]
    to_validate, fit_only = {}, {}
    for name, compared in candidates.items():
        may_be_selected = settings.is_cross_validated or settings.methods.choose in (name, JOINED)
        if may_be_selected or len(compared) > 1:
            to_validate[name] = compared
        else:
            fit_only[name] = compared[0].call(fit_method, context.training, name=name)
    if study.is_evaluated and ceiling:
        fit_only |= _further_plain_fits(study, repeat, context, best, ceiling)
    part = phase_progress(progress, 1, 2)
    calls = partial(fold_calls, context)
    fitted = cross_validate(to_validate, calls, context.training, backend, part, fit_only)
    return {name: Candidate(*fitted[name]) for name in [*candidates, *fit_only]} | prompted


def score_trial(plain: Plain, validation: NetworkValidation, device: str) -> dict[str, float]:
    fit = TrainJob(plain.config, validation.split.train).start(device)
    try:
        fit.run_until(plain.config.steps)
    except DivergedError:
        return dict.fromkeys(["val_seen", "score"], DIVERGED_SCORE)
    return validation(fit).summary()


def _tune_plain(
    context: TrainingContext, candidates: list[Plain], backend: Backend, progress: Progress
) -> tuple[Plain, Plain]:
    """The best by `tune.metric` and the best on seen rows, by one validation split."""
    if len(candidates) == 1 or not context.can_tune:
        return candidates[0], candidates[0]
    validation = NetworkValidation(context.settings.tune.metric, context.tuning_split, False)
    calls = [
        plain.for_folds(context).call(score_trial, validation, name=f"plain {number}")
        for number, plain in enumerate(candidates)
    ]
    scores = backend.run(calls, progress)
    best, on_seen = (np.argmax([s[key] for s in scores]) for key in ("score", "val_seen"))
    return candidates[best], candidates[on_seen]


def _zero_shot(study: Study, context: TrainingContext, backend: Backend) -> Candidate:
    """It is fitted on nothing, but the folds show how far to trust it."""
    store, folds = FeatureStore(study.outputs / "embed"), []
    assert store.encoder is not None
    embed = partial(embed_prompts, store.encoder, backend=backend)
    fit = ZeroShot().with_prompts(context.training.rows.schema, embed)
    for fold in context.folds:
        parts = (fold.val_unseen.sample(), fold.val_seen.sample())
        unseen, seen = (replace(r, inputs=store.rows(r.ids, [JOINT_LAYER])) for r in parts)
        folds.append(
            score_validation_rows(fit, ZERO_SHOT, HoldoutSplit(fold.train, unseen, seen), "cpu")
        )
    return Candidate(fit, folds)


def _further_plain_fits(
    study: Study, repeat: int, context: TrainingContext, plain: Plain, ceiling: Plain
) -> dict[str, Call]:
    """Two fits of the plain network that are only compared, and never selected."""
    calls = {}
    # A linear layer makes little of raw pixels, so there this is the strongest rival.
    reads_raw = context.training.projection is not None and study.settings.target == "labels"
    if reads_raw or "plain_seen_softmax" in active_ablations(study.settings):
        network = Plain(replace(plain.config, loss=LossSpec(seen_softmax=True)))
        calls["plain_seen_softmax"] = network.call(fit_method, context.training, name="plain")
    if len(study.splits.shards(repeat, ["ceiling"])):
        training = training_set(study, repeat, (*FINAL_FIT, "ceiling"))
        calls["ceiling"] = ceiling.call(fit_method, training, name="ceiling")
    return calls


def _chosen_hyperparameters(candidates: dict[str, Candidate]) -> dict[str, Any]:
    chosen: dict[str, Any] = {}
    for name, candidate in candidates.items():
        fit = candidate.fit
        values = {f.name: getattr(fit, f.name) for f in fields(fit) if f.repr}
        if isinstance(fit, NetworkMethod):
            values = {key: getattr(fit.config, key) for key in _SHOWN_SETTINGS}
        chosen |= {f"{name}.{key}": value for key, value in values.items()}
    return chosen
