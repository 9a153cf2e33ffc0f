"""Cross-validates and fits every method but g, h and f.

This step is the stage `baselines` of a study of labels, and `train` of a study of outcomes.
"""

from dataclasses import fields, replace
from functools import partial
from typing import Any, Protocol

import numpy as np

from recombo.core.progress import Progress, Record, phase_progress, span_progress
from recombo.data.pretrained.store import FeatureStore
from recombo.data.projection import JOINT_LAYER
from recombo.data.schema import FINAL_FIT
from recombo.data.splitting.folds import HoldoutSplit
from recombo.data.study import Study
from recombo.methods import JOINED, check_methods
from recombo.methods.base import TrainingContext
from recombo.methods.networks import SLOTS, NetworkMethod, Plain
from recombo.methods.zero_shot import ZERO_SHOT, ZeroShot
from recombo.steps.context import load_context, methods_to_fit, training_set
from recombo.steps.outcomes import OutcomeComparison
from recombo.steps.trial_scores import NetworkValidation
from recombo.steps.validation import (
    Candidate,
    Entry,
    Validated,
    cross_validate,
    fold_calls,
    score_validation_rows,
)
from recombo.training.backend import Backend
from recombo.training.config import LossSpec
from recombo.training.embedding import embed_prompts
from recombo.training.jobs import TrainJob
from recombo.training.loop import DivergedError
from recombo.training.planner import active_ablations
from recombo.training.search_tuning import DIVERGED_SCORE

_SHOWN_SETTINGS = ("steps", "learning_rate", "weight_decay", "augment")
# Limits the driver's memory, which holds the folds' results of this many comparisons.
_COMPARISONS_AT_ONCE = 4
# The share of the progress bar for choosing the candidates.
_SETUP_SHARE = 0.2


class Comparison(Protocol):
    """The methods that are compared on one set of training rows."""

    entries: dict[str, Entry]

    def save(self, results: Validated) -> dict[str, Any]:
        """Saves what infer selects from. Returns the hyperparameters that were chosen."""


def fit_methods(study: Study, backend: Backend, progress: Progress) -> Record:
    kind: Any = OutcomeComparison if study.settings.data.outcome else LabelComparison
    keys, record = kind.keys(study), Record()
    starts = range(0, len(keys), _COMPARISONS_AT_ONCE)
    for number, start in enumerate(starts):
        part = phase_progress(progress, number, len(starts))
        setup, fitting = span_progress(part, 0, _SETUP_SHARE), span_progress(part, _SETUP_SHARE, 1)
        batch = keys[start : start + _COMPARISONS_AT_ONCE]
        comparisons: list[Comparison] = [
            kind(study, key, backend, phase_progress(setup, k, len(batch)))
            for k, key in enumerate(batch)
        ]
        entries = [comparison.entries for comparison in comparisons]
        results = cross_validate(entries, backend, fitting)
        for comparison, validated in zip(comparisons, results, strict=True):
            record.params |= comparison.save(validated)
    return replace(record, summary=", ".join(entries[0]))


class LabelComparison:
    """The methods of one repeat of a study of labels, images or sequences."""

    @staticmethod
    def keys(study: Study) -> list[int]:
        return list(study.repeats)

    def __init__(self, study: Study, repeat: int, backend: Backend, progress: Progress) -> None:
        check_methods(settings := study.settings)
        self._study, self._repeat, context = study, repeat, load_context(study, repeat)
        methods = {name: method for name, method in methods_to_fit(study).items() if name != SLOTS}
        self._prompted, self.entries, ceiling = {}, {}, None
        if methods.pop(ZERO_SHOT, None):
            self._prompted[ZERO_SHOT] = _zero_shot(study, context, backend)
        for name, method in methods.items():
            candidates = method.candidates(context)
            if name == "plain":
                best, ceiling = _tune_plain(context, candidates, backend, progress)
                candidates = [best]
            entry = Entry(candidates, context.training)
            may_be_chosen = settings.is_cross_validated or settings.methods.choose in (name, JOINED)
            if may_be_chosen or len(candidates) > 1:
                entry = replace(entry, fold_calls=partial(fold_calls, context))
            self.entries[name] = entry
        if study.is_evaluated and ceiling:
            self.entries |= _further_plain_fits(study, repeat, context, best, ceiling)

    def save(self, results: Validated) -> dict[str, Any]:
        study, repeat = self._study, self._repeat
        candidates = {name: Candidate(*result) for name, result in results.items()} | self._prompted
        study.save(f"baselines/candidates-{repeat}", candidates)
        chosen: dict[str, Any] = {}
        for name, candidate in candidates.items():
            fit = candidate.fit
            values = {f.name: getattr(fit, f.name) for f in fields(fit) if f.repr}
            if isinstance(fit, NetworkMethod):
                values = {key: getattr(fit.config, key) for key in _SHOWN_SETTINGS}
            chosen |= {f"{name}.{key}": value for key, value in values.items()}
        earlier = study.load("baselines/choices.json") if repeat else []
        study.save("baselines/choices.json", [*earlier, chosen])
        return {f"repeat{repeat}.{key}": value for key, value in chosen.items()}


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
) -> dict[str, Entry]:
    """Two fits of the plain network that are only compared, and never selected."""
    entries = {}
    # A linear layer makes little of raw pixels, so there this is the strongest rival.
    reads_raw = context.training.projection is not None and study.settings.target == "labels"
    if reads_raw or "plain_seen_softmax" in active_ablations(study.settings):
        network = Plain(replace(plain.config, loss=LossSpec(seen_softmax=True)))
        entries["plain_seen_softmax"] = Entry([network], context.training)
    if len(study.splits.shards(repeat, ["ceiling"])):
        entries["ceiling"] = Entry([ceiling], training_set(study, repeat, (*FINAL_FIT, "ceiling")))
    return entries
