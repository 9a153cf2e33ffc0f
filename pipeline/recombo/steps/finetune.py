"""finetune: trains the pretrained encoder as the body of g, if the settings and the cost allow.

Each of the first few folds gets an encoder of its own, so no validation row has trained the
encoder that scores it. The other methods' scores on the same folds let them all be joined.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd

from recombo.core.errors import RecomboError
from recombo.core.files import PACKAGE, code_hash, content_hash, write_json
from recombo.core.progress import Progress, Record, phase_progress, span_progress
from recombo.core.settings import Settings
from recombo.core.storage import Storage
from recombo.data.grid import combinations_of
from recombo.data.pretrained import ENCODERS
from recombo.data.pretrained.store import DESCRIPTION_FILE, FeatureStore, write_features
from recombo.data.pretrained.weights import EncoderSpec
from recombo.data.schema import Dataset, InputSpec, Samples, Schema, evenly_spaced
from recombo.data.splitting.folds import HoldoutSplit
from recombo.data.study import Study
from recombo.methods import FINETUNED_METHODS, study_methods
from recombo.methods.base import Fits, TrainingContext, TrainingSet
from recombo.methods.grid import Grid
from recombo.methods.networks import FINETUNED, Finetuned
from recombo.methods.scores import Scores
from recombo.model.calibration import softmax_of
from recombo.model.distribution import keep_factors
from recombo.steps.calibrating import FoldPredictions
from recombo.steps.context import all_splits, final_splits, has_refit, load_context, subsample
from recombo.steps.validation import Candidate, score_validation_rows, validation_score
from recombo.training.architectures import Weights
from recombo.training.backend import Backend, Call
from recombo.training.config import SearchSpec, TrainConfig
from recombo.training.embedding import split_into_chunks
from recombo.training.finetuning.features import (
    FEATURE_LAYER,
    FinetunedEncoder,
    RowFile,
    make_feature_function,
    make_row_converter,
)
from recombo.training.finetuning.jobs import (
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
from recombo.training.finetuning.loop import FinetuneConfig, LabelledRows, split_weights
from recombo.training.jobs import Trial, best_trial
from recombo.training.search_tuning import balanced_accuracy

# The methods on top of a trained encoder are fitted on at most this many rows.
_MAX_FEATURE_ROWS = 4000
_TRIAL_ROWS = 400
_SEARCH_STEPS = 10
_SEARCH_STRIDES = (0.5, 1.0)
# The weight of the memory term, relative to that of the reconstruction error.
_MEMORY_WEIGHT = 1.0
# The share of the progress bar for writing the inputs.
_INPUTS_SHARE = 0.05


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
    is_usual_study = settings.is_cross_validated and not settings.needs_raw_inputs
    return settings.requires_finetuning or is_usual_study


@dataclass(frozen=True)
class FinetuneDecision:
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
) -> FinetuneDecision:
    """Resolves `model.finetune`. It looks at no input but those of `training_ids`."""
    assert dataset.originals is not None
    ids = training_ids[evenly_spaced(len(training_ids), SAMPLE_ROWS)]
    sample = [dataset.originals[row] for row in pd.Index(dataset.samples.ids).get_indexer(ids)]
    try:
        profile = profile_encoder(encoder, sample)
    except RecomboError as error:
        if settings.requires_finetuning:
            raise
        return FinetuneDecision(
            f"The encoder stays frozen, because it cannot be fine-tuned. {error}"
        )
    budget = Budget(profile, settings, len(training_ids), refit_rows)
    return FinetuneDecision(budget.describe(has_gpu), budget.layers(has_gpu), profile)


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
    decision: FinetuneDecision,
    encoder: EncoderSpec,
    dataset: Dataset,
    schema: Schema,
    folder: Storage,
    backend: Backend,
    progress: Progress,
) -> FinetuningInputs:
    """Decodes every input once, and runs the frozen layers on it if they can be cached.

    A complete file in `folder` is used as it is, so the folder's name must identify the inputs.
    """
    layers, profile, originals = decision.layers, decision.profile, dataset.originals
    assert originals is not None and profile is not None
    ids = dataset.all_ids
    is_cached = profile.caches(layers, settings)
    planner = FinetunePlanner(settings, schema, encoder, layers, profile.width, is_cached)

    def arrays() -> Iterator[np.ndarray]:
        arguments = (FinetunedEncoder(encoder, layers, {}), is_cached, planner.micro_batch_size)
        chunks, done = split_into_chunks(encoder, originals), 0
        for chunk in backend.map(Call(make_row_converter, arguments), chunks):
            done += len(chunk)
            progress(done, len(ids))
            yield from chunk

    return FinetuningInputs(planner, RowFile.find(folder) or RowFile.write(folder, arrays()), ids)


def finetune(study: Study, backend: Backend, progress: Progress) -> Record:
    record, choices = _finetune_repeats(study, backend, progress)
    study.save("finetune/choices.json", choices)
    # A stopped run would have found its inputs there.
    (study.storage / "finetune-inputs").remove()
    return record


def _finetune_repeats(
    study: Study, backend: Backend, progress: Progress
) -> tuple[Record, list[dict[str, Any]]]:
    settings, store = study.settings, FeatureStore(study.outputs / "embed")
    is_wanted = study.is_evaluated or settings.methods.choose not in study_methods(settings)
    if not (may_finetune(settings, encoder := store.encoder) and encoder and is_wanted):
        return Record("nothing to fine-tune"), []
    dataset, read_split = study.dataset(), cache(study.splits.labelled)

    def labelled(repeat: int, splits: Sequence[str]) -> Samples:
        return Samples.concatenate([read_split(repeat, split) for split in splits])

    refit = {"deploy": labelled(0, all_splits(study))} if has_refit(study) else {}
    ids, refit_count = labelled(0, final_splits(study)).ids, sum(map(len, refit.values()))
    has_gpu = backend.trains_on_gpu()
    decision = decide_finetuning(settings, encoder, dataset, ids, refit_count, has_gpu)
    if not (layers := decision.layers):
        return Record("the encoder stays frozen", [decision.description]), []

    # The embed stage's key identifies the inputs and the encoder.
    code = code_hash([PACKAGE / "training/finetuning"])
    key = content_hash(store.description["key"], code, layers, settings.finetune.augment)
    (folder := study.storage / "finetune-inputs").keep_only({key})
    part = span_progress(progress, 0, _INPUTS_SHARE)
    schema = study.splits.schema()
    inputs = prepare_inputs(
        settings, decision, encoder, dataset, schema, folder / key, backend, part
    )
    record, choices = Record(params={"layers": layers}), []
    for repeat in study.repeats:
        models = {"model": labelled(repeat, final_splits(study))} | (refit if repeat == 0 else {})
        part = phase_progress(span_progress(progress, _INPUTS_SHARE, 1), repeat, len(study.repeats))
        choices.append(_finetune_repeat(study, repeat, inputs, models, record, backend, part))
    summaries = [
        f"{choice['variant']}, learning rate {choice['learning_rate']:.2g}, {choice['search']}"
        for choice in choices
    ]
    record.summary = "; ".join([f"{layers} layer(s)", *summaries])
    return record, choices


def _finetune_repeat(
    study: Study,
    repeat: int,
    inputs: FinetuningInputs,
    models: dict[str, Samples],
    record: Record,
    backend: Backend,
    progress: Progress,
) -> dict[str, Any]:
    """Tunes, and trains an encoder for each of `models` and each fold. Returns its choices."""
    context, planner = load_context(study, repeat), inputs.planner
    folds = context.folds[: fold_count(study.settings)]
    # The longest fits go first, so that the others fill the workers beside them.
    row_sets = [*models.values(), *(fold.train.sample() for fold in folds)]
    trial_fits = TRIAL_SHARE * study.settings.tune.trials
    tuning_share = trial_fits / (trial_fits + len(row_sets))
    trials = _tune(context, inputs, backend, span_progress(progress, 0, tuning_share))
    best = best_trial(trials, "fine-tuning") if trials else None
    variant = best.variant if best else planner.variants()[0]
    values = best.plan.hyperparameters if best else planner.initial_values(variant)
    plans = [planner.plan(variant, values, context.seed, len(rows)) for rows in row_sets]
    jobs = [
        FinetuneJob(plan, inputs.labelled(rows), micro_batch_size=planner.micro_batch_size)
        for plan, rows in zip(plans, row_sets, strict=True)
    ]
    results = backend.train(jobs, span_progress(progress, tuning_share, 1))
    trained = [
        fit_methods(inputs, plan, result.weights, rows, backend)
        for plan, result, rows in zip(plans, results, row_sets, strict=True)
    ]
    searches = candidate_searches(plans[0].head)
    search, scores = _validate(inputs, folds, trained[len(models) :], searches, backend)
    for name, (encoder, fits), result in zip(models, trained, results, strict=False):
        fits[FINETUNED] = replace(cast(Finetuned, fits[FINETUNED]), search=search)
        path = f"finetune/{repeat}/{name}"
        study.save(f"{path}/encoder", encoder)
        study.save(f"{path}/candidates", {n: Candidate(fit, scores[n]) for n, fit in fits.items()})
        if study.is_evaluated:
            _save_features(study.outputs / path, inputs, encoder, backend)
        record.curves[f"repeat{repeat}." if name == "model" else f"{name}."] = result.curve
    choice = {"variant": variant, **plans[0].hyperparameters, "search": str(search)}
    choice |= {"layers": plans[0].layers, "steps": plans[0].steps}
    record.params |= {f"repeat{repeat}.{key}": value for key, value in choice.items()}
    described = []
    for number, trial in enumerate(trials):
        params = {"variant": trial.variant, **trial.plan.hyperparameters, "outcome": trial.outcome}
        record.trials[f"finetune trial {repeat}.{number}"] = Record(
            params=params, curves={"": trial.curve}
        )
        described.append({**params, "curve": trial.curve})
    return {**choice, "curve": results[0].curve, "trials": described}


def _save_features(
    folder: Path, inputs: FinetuningInputs, encoder: FinetunedEncoder, backend: Backend
) -> None:
    """Writes a `FeatureStore` of every row."""
    chunks = inputs.features(encoder, inputs.ids, backend)
    layers = write_features(folder, inputs.ids, ({FEATURE_LAYER: chunk} for chunk in chunks))
    write_json(folder / DESCRIPTION_FILE, {"layers": layers, "weights": encoder.digest})


def _tune(
    context: TrainingContext, inputs: FinetuningInputs, backend: Backend, progress: Progress
) -> list[Trial]:
    split, count = context.tuning_split, context.settings.tune.trials
    if not (count and context.can_tune):
        return []
    parts = [rows.sample().subsample(_TRIAL_ROWS) for rows in (split.val_unseen, split.val_seen)]
    train, validation = map(inputs.labelled, (split.train.sample(), Samples.concatenate(parts)))
    data = TrialData(train, validation, inputs.planner.schema, _score_trial)
    return backend.tune([FinetuneSearch(inputs.planner, context.seed, data, count)], progress)[0]


def _score_trial(
    schema: Schema, trained: np.ndarray, labels: np.ndarray, logits: np.ndarray
) -> dict[str, float]:
    """The accuracy among combinations of a row's own kind, seen or unseen.

    Calibration later decides between the two kinds, so a trial's own bias does not matter.
    """
    grid = Grid.of_schema(schema, combinations_of(trained))
    scores = Scores(grid.from_level_logits(logits))
    distribution = softmax_of(scores, grid, keep_factors(labels, grid.known_factors))
    is_seen, predicted = grid.has_seen(labels), distribution.most_probable()
    if grid.crossed.hole_count:
        best_seen, best_hole, _ = distribution.best_seen_and_hole()
        predicted = np.where(is_seen[:, None], best_seen, best_hole)
    is_correct = grid.is_correct(predicted, labels)
    unseen, seen = (
        float(is_correct[mask].mean()) if mask.any() else None for mask in (~is_seen, is_seen)
    )
    score = balanced_accuracy(unseen, seen)
    return {"val_unseen": unseen or 0.0, "val_seen": seen or 0.0, "score": score}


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
    plan: FinetuneConfig,
    weights: Weights,
    rows: Samples,
    backend: Backend,
) -> tuple[FinetunedEncoder, Fits]:
    """A finished job's encoder, and the fit of each method on that encoder's features."""
    encoder_weights, head_weights = split_weights(weights)
    encoder = FinetunedEncoder(plan.encoder, plan.layers, encoder_weights)
    sample = rows.take(subsample(rows.labels, _MAX_FEATURE_ROWS))
    sample = with_features(inputs, encoder, sample, backend)
    head = Finetuned(plan.head, weights=head_weights).network()
    if head.h is not None:
        head.fill_memory(sample.subsample(plan.head.memory).inputs)
    others = {
        n: m.fit(TrainingSet(sample), "cpu") for n, m in FINETUNED_METHODS.items() if n != FINETUNED
    }
    return encoder, {FINETUNED: Finetuned(plan.head, weights=head.weights()), **others}


def candidate_searches(head: TrainConfig) -> list[SearchSpec]:
    """The latent searches for the folds to compare. The first is none at all."""
    if head.model.composition is None:
        return [SearchSpec()]
    search = SearchSpec(_SEARCH_STEPS, weight=_MEMORY_WEIGHT, learning_rate=1.0, optimizer="newton")
    return [SearchSpec(), *(replace(search, stride=stride) for stride in _SEARCH_STRIDES)]


def _validate(
    inputs: FinetuningInputs,
    folds: Sequence[HoldoutSplit],
    trained: Sequence[tuple[FinetunedEncoder, Fits]],
    searches: list[SearchSpec],
    backend: Backend,
) -> tuple[SearchSpec, dict[str, list[FoldPredictions]]]:
    """The best search, and each method's scores in each fold."""
    scores: dict[Any, list[FoldPredictions]] = defaultdict(list)
    for fold, (encoder, fits) in zip(folds, trained, strict=True):
        parts = (fold.val_unseen.sample(), fold.val_seen.sample())
        unseen, seen = (with_features(inputs, encoder, rows, backend) for rows in parts)
        split = HoldoutSplit(fold.train, unseen, seen)
        for search in searches:
            searched = replace(cast(Finetuned, fits[FINETUNED]), search=search)
            scores[search].append(score_validation_rows(searched, FINETUNED, split, "cpu"))
        for name in fits.keys() - {FINETUNED}:
            scores[name].append(score_validation_rows(fits[name], name, split, "cpu"))
    best = max(searches, key=lambda search: validation_score(FINETUNED, scores[search], True))
    return best, {name: scores[best if name == FINETUNED else name] for name in FINETUNED_METHODS}
