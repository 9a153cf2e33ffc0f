"""Tunes, cross-validates and fits the methods that need a fine-tuned encoder.

Each of the first few folds gets an encoder of its own, so no validation row has trained the
encoder that scores it. The other methods' scores on the same folds let them all be joined.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from recombo.core.errors import RecomboError
from recombo.core.journal import Result
from recombo.core.record import Progress, span_progress
from recombo.data.schema import InputSpec, Samples
from recombo.data.splitting.holdout_split import HoldoutSplit
from recombo.execution.backend import Backend
from recombo.finetuning.budget import TRIAL_SHARE, fold_count
from recombo.finetuning.encoder import FinetunedEncoder
from recombo.finetuning.jobs import FinetuneJob, FinetuneSearch, TrialData
from recombo.finetuning.loop import split_weights
from recombo.finetuning.plan import FinetunePlan
from recombo.methods import FINETUNED_METHODS
from recombo.methods.base import FitContext, TrainingSet
from recombo.methods.ensemble import FittedMethod
from recombo.methods.finetuned import FINETUNED
from recombo.methods.network import network_options, plan_of
from recombo.models.build import frozen
from recombo.models.slot_model import SlotModel
from recombo.search.objective import SearchSpec
from recombo.selection.cross_validation import FittedCandidate, best_index, score_validation_rows
from recombo.selection.features import PARTS, subsample
from recombo.selection.finetuning_inputs import FinetuningInputs
from recombo.training.plan import FitPlan
from recombo.tuning.trials import Curve, Trial

# The methods on top of a trained encoder are fitted on at most so many rows.
_MAX_FEATURE_ROWS = 4000
_TRIAL_ROWS = 400
_SEARCH_STEPS = 10
_SEARCH_STRIDES = (0.5, 1.0)
# The weight of the memory term, relative to that of the reconstruction error.
_MEMORY_WEIGHT = 1.0


@dataclass(frozen=True)
class FinetunedModel:
    """A trained encoder, the methods that read its features, and its loss curve."""

    encoder: FinetunedEncoder
    candidates: dict[str, FittedCandidate]
    curve: Curve


@dataclass(frozen=True)
class Finetuning:
    """All that fine-tuning gives for one repeat."""

    variant: str
    plan: FinetunePlan
    trials: Sequence[Trial]
    model: FinetunedModel
    # With the same choices, on the rows of the refit.
    refitted: FinetunedModel | None


@dataclass(frozen=True)
class TrainedJob:
    """A finished job: its encoder, and the fit of each method on that encoder's features."""

    encoder: FinetunedEncoder
    fits: dict[str, Result]
    curve: Curve


def finetune(
    context: FitContext,
    inputs: FinetuningInputs,
    training: Samples,
    refit_rows: Samples | None,
    backend: Backend,
    progress: Progress,
) -> Finetuning:
    """`training` and `refit_rows` are whole, but only their ids and labels are read."""
    planner, folds = inputs.planner, context.folds[: fold_count(context.settings)]
    final_rows = [training] if refit_rows is None else [training, refit_rows]
    # The longest fits go first, so that the others fill the workers beside them.
    row_sets = [*final_rows, *(fold.train.sample() for fold in folds)]
    trial_fits = TRIAL_SHARE * context.settings.tune.trials
    tuning_share = trial_fits / (trial_fits + len(row_sets))
    trials = _tune(context, inputs, backend, span_progress(progress, 0, tuning_share))
    variant, values = _best_hyperparameters(inputs, trials)
    jobs = [
        FinetuneJob(
            planner.plan(variant, values, context.seed, len(rows)),
            inputs.labelled(rows),
            micro_batch_size=planner.micro_batch_size,
        )
        for rows in row_sets
    ]
    results = backend.train(jobs, span_progress(progress, tuning_share, 1))
    trained = [
        fit_methods(inputs, job.plan, result, rows, backend)
        for job, result, rows in zip(jobs, results, row_sets, strict=True)
    ]
    searches = candidate_searches(jobs[0].plan.head)
    fold_fits = trained[len(final_rows) :]
    search, scores = _validate(inputs, folds, fold_fits, searches, backend)
    model, *refitted = (_with_scores(fit, search, scores) for fit in trained[: len(final_rows)])
    return Finetuning(variant, jobs[0].plan, trials, model, refitted[0] if refitted else None)


def _tune(
    context: FitContext, inputs: FinetuningInputs, backend: Backend, progress: Progress
) -> list[Trial]:
    split, count = context.tuning_split, context.settings.tune.trials
    if not (count and context.can_tune):
        return []
    parts = [rows.sample().subsample(_TRIAL_ROWS) for rows in (split.val_unseen, split.val_seen)]
    train, validation = map(inputs.labelled, (split.train.sample(), Samples.concatenate(parts)))
    data = TrialData(train, validation, inputs.planner.schema)
    return backend.tune([FinetuneSearch(inputs.planner, context.seed, data, count)], progress)[0]


def _best_hyperparameters(
    inputs: FinetuningInputs, trials: list[Trial]
) -> tuple[str, dict[str, float]]:
    """The variant and the values of the best finished trial, or else the defaults."""
    if not trials:
        variant = inputs.planner.variants()[0]
        return variant, inputs.planner.initial_values(variant)
    finished = [trial for trial in trials if trial.weights is not None]
    if not finished:
        raise RecomboError(f"No fine-tuning trial finished. {trials[0].failure}")
    best = max(finished, key=lambda trial: trial.score)
    return best.variant, best.plan.hyperparameters


def with_features(
    inputs: FinetuningInputs, encoder: FinetunedEncoder, rows: Samples, backend: Backend
) -> Samples:
    """The rows, with the encoder's features as their inputs."""
    shape = (inputs.planner.width,)
    chunks = [np.zeros((0, *shape), np.float32), *inputs.features(encoder, rows.ids, backend)]
    schema = replace(rows.schema, input=InputSpec("features", shape))
    return replace(rows, schema=schema, inputs=np.concatenate(chunks))


def fit_methods(
    inputs: FinetuningInputs,
    plan: FinetunePlan,
    result: Result,
    rows: Samples,
    backend: Backend,
) -> TrainedJob:
    encoder_weights, head_weights = split_weights(result.arrays)
    encoder = FinetunedEncoder(plan.encoder, plan.layers, encoder_weights)
    sample = rows.take(subsample(rows.labels, _MAX_FEATURE_ROWS))
    sample = with_features(inputs, encoder, sample, backend)
    head = frozen(plan.head.model, head_weights)
    assert isinstance(head, SlotModel)
    if head.h is not None:
        head.remember(sample.subsample(plan.head.memory).inputs)
    fits = {FINETUNED: Result(head.weights(), network_options(plan.head))}
    for name, method in FINETUNED_METHODS.items():
        if name not in fits and method.applies_to(head.target, rows.schema.level_counts):
            fits[name] = method.fit({}, TrainingSet(sample), "cpu")
    return TrainedJob(encoder, fits, result.notes)


def candidate_searches(head: FitPlan) -> list[SearchSpec]:
    """The latent searches for the folds to compare. The first is none at all."""
    if head.model.composition is None:
        return [SearchSpec()]
    search = SearchSpec(_SEARCH_STEPS, weight=_MEMORY_WEIGHT, learning_rate=1.0, optimizer="newton")
    return [SearchSpec(), *(replace(search, stride=stride) for stride in _SEARCH_STRIDES)]


def with_search(fit: Result, search: SearchSpec) -> Result:
    return Result(fit.arrays, network_options(plan_of(fit.notes), search))


def _validate(
    inputs: FinetuningInputs,
    folds: Sequence[HoldoutSplit],
    trained: Sequence[TrainedJob],
    searches: list[SearchSpec],
    backend: Backend,
) -> tuple[SearchSpec, dict[str, list[Result]]]:
    """The best search, and each method's scores in each fold."""
    scores: dict[str, list[Result]] = {}
    by_search: list[list[Result]] = [[] for _ in searches]
    for fold, fit in zip(folds, trained, strict=True):
        validation = {
            part: with_features(inputs, fit.encoder, getattr(fold, part).sample(), backend)
            for part in PARTS[1:]
        }
        split = HoldoutSplit(fold.train, validation["val_unseen"], validation["val_seen"])
        for name, result in fit.fits.items():
            if name != FINETUNED:
                fold_scores = score_validation_rows(FittedMethod(name, result), split, "cpu")
                scores.setdefault(name, []).append(fold_scores)
        for search, results in zip(searches, by_search, strict=True):
            fitted = FittedMethod(FINETUNED, with_search(fit.fits[FINETUNED], search))
            results.append(score_validation_rows(fitted, split, "cpu"))
    best = best_index(inputs.planner.schema, FINETUNED, by_search)
    return searches[best], {FINETUNED: by_search[best], **scores}


def _with_scores(
    trained: TrainedJob, search: SearchSpec, scores: dict[str, list[Result]]
) -> FinetunedModel:
    fits = trained.fits | {FINETUNED: with_search(trained.fits[FINETUNED], search)}
    candidates = {
        name: FittedCandidate(name, {}, fit, scores.get(name, ())) for name, fit in fits.items()
    }
    return FinetunedModel(trained.encoder, candidates, trained.curve)
