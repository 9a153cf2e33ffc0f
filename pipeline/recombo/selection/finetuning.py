"""Tunes, cross-validates and fits the methods that need a fine-tuned encoder.

Each of the first few folds gets an encoder of its own, so no validation row has trained the
encoder that scores it. The other methods' scores on the same folds let them all be joined.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from recombo.core.errors import RecomboError
from recombo.core.journal import Result
from recombo.core.record import Progress, span_progress
from recombo.core.settings import Settings
from recombo.core.storage import Storage
from recombo.data.dataset import Dataset
from recombo.data.pretrained import ENCODERS
from recombo.data.pretrained.weights import EncoderSpec
from recombo.data.schema import InputSpec, Samples, evenly_spaced
from recombo.data.splitting.folds import HoldoutSplit
from recombo.execution.backend import Backend, Call
from recombo.execution.embedding import split_into_chunks
from recombo.finetuning.features import FinetunedEncoder, make_feature_function, make_row_converter
from recombo.finetuning.jobs import (
    SAMPLE_ROWS,
    TRIAL_SHARE,
    Budget,
    EncoderProfile,
    FinetuneJob,
    FinetunePlanner,
    FinetuneSearch,
    TrialData,
    fold_count,
    profile_encoder,
)
from recombo.finetuning.loop import split_weights
from recombo.finetuning.plan import FinetunePlan, LabelledRows, RowFile
from recombo.methods import FINETUNED_METHODS
from recombo.methods.base import FitContext, TrainingSet
from recombo.methods.ensemble import FittedMethod
from recombo.methods.finetuned import FINETUNED
from recombo.methods.network import network_options, plan_of
from recombo.models.build import frozen
from recombo.models.slot_model import SlotModel
from recombo.search.objective import SearchSpec
from recombo.selection.cross_validation import FittedCandidate, best_index, score_validation_rows
from recombo.selection.features import PARTS, is_cross_validated, needs_raw_inputs, subsample
from recombo.training.plan import FitPlan
from recombo.tuning.trials import Curve, Trial

# The methods on top of a trained encoder are fitted on at most so many rows.
_MAX_FEATURE_ROWS = 4000
_TRIAL_ROWS = 400
_SEARCH_STEPS = 10
_SEARCH_STRIDES = (0.5, 1.0)
# The weight of the memory term, relative to that of the reconstruction error.
_MEMORY_WEIGHT = 1.0


def may_finetune(settings: Settings, encoder: EncoderSpec | None) -> bool:
    """Whether there is anything to fine-tune. Raises if the settings demand it and there is not."""
    if settings.requires_finetuning and encoder is None:
        raise RecomboError(
            "model.finetune is set, but there is no pretrained encoder to train. It needs your "
            "own photos, recordings or texts, and an embed.model that can be loaded. Otherwise "
            "set model.finetune to auto or false."
        )
    if settings.model.finetune is False or encoder is None:
        return False
    is_usual_study = is_cross_validated(settings) and not needs_raw_inputs(settings)
    return settings.requires_finetuning or is_usual_study


@dataclass(frozen=True)
class Decision:
    """How many top layers are trained, and a sentence about that for the user."""

    description: str
    # 0 leaves the encoder frozen.
    layers: int = 0
    profile: EncoderProfile | None = None


def decide_finetuning(
    settings: Settings,
    encoder: EncoderSpec,
    dataset: Dataset,
    training_ids: np.ndarray,
    refit_rows: int,
    has_gpu: bool,
) -> Decision:
    """Resolves `model.finetune`. It looks at no input but those of `training_ids`."""
    assert dataset.originals is not None
    ids = training_ids[evenly_spaced(len(training_ids), SAMPLE_ROWS)]
    sample = [dataset.originals[row] for row in pd.Index(dataset.samples.ids).get_indexer(ids)]
    try:
        profile = profile_encoder(encoder, sample)
    except RecomboError as error:
        if settings.requires_finetuning:
            raise
        return Decision(f"The encoder stays frozen, because it cannot be fine-tuned. {error}")
    budget = Budget(profile, settings, len(training_ids), refit_rows)
    return Decision(budget.describe(has_gpu), budget.layers(has_gpu), profile)


@dataclass(frozen=True)
class FinetuningInputs:
    """Every row of a data set as the encoder trains on it, and the planner of the fits."""

    planner: FinetunePlanner
    file: RowFile
    # The id of each row of the file.
    ids: Sequence[str]

    @cached_property
    def _index(self) -> pd.Index:
        return pd.Index(self.ids)

    def labelled(self, rows: Samples) -> LabelledRows:
        indices = self._index.get_indexer(rows.ids)
        return LabelledRows(self.file, self.planner.is_cached, indices, rows.labels)

    def features(
        self, encoder: FinetunedEncoder, ids: Sequence[str] | np.ndarray, backend: Backend
    ) -> Iterator[np.ndarray]:
        """Yields the encoder's features of these rows, in order, a chunk at a time."""
        planner, indices = self.planner, self._index.get_indexer(ids)
        arguments = (encoder, self.file, planner.is_cached, planner.micro_batch_size)
        size = ENCODERS[encoder.spec.kind].chunk_rows
        chunks = (indices[start : start + size] for start in range(0, len(indices), size))
        return backend.map(Call(make_feature_function, arguments), chunks)


def prepare_inputs(
    settings: Settings,
    decision: Decision,
    encoder: EncoderSpec,
    dataset: Dataset,
    folder: Storage,
    backend: Backend,
    progress: Progress,
) -> FinetuningInputs:
    """Decodes every input once, and runs the frozen layers on it if they can be cached.

    A complete file in `folder` is used as it is, so the folder's name must identify the inputs.
    """
    layers, profile, originals = decision.layers, decision.profile, dataset.originals
    assert originals is not None and profile is not None
    schema, ids, is_cached = (
        dataset.samples.schema,
        dataset.all_ids,
        profile.caches(layers, settings),
    )
    planner = FinetunePlanner(settings, schema, encoder, layers, profile.width, is_cached)

    def arrays() -> Iterator[np.ndarray]:
        arguments = (FinetunedEncoder(encoder, layers, {}), is_cached, planner.micro_batch_size)
        chunks, done = split_into_chunks(encoder, originals), 0
        for chunk in backend.map(Call(make_row_converter, arguments), chunks):
            done += len(chunk)
            progress(done, len(ids))
            yield from chunk

    return FinetuningInputs(planner, RowFile.find(folder) or RowFile.write(folder, arrays()), ids)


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
