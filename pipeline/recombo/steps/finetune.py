"""finetune: trains the pretrained encoder as the body of g, if the settings and the cost allow.

Each of the first few folds gets an encoder of its own, so no validation row has trained the
encoder that scores it. The other methods' scores on the same folds let them all be joined.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd

from recombo.core.errors import RecomboError
from recombo.core.files import PACKAGE, code_hash, content_hash, write_json
from recombo.core.progress import (
    Progress,
    Record,
    no_progress,
    phase_progress,
    span_progress,
    status,
)
from recombo.core.serialization import Storable
from recombo.core.settings import Settings
from recombo.core.space import Values
from recombo.data.pretrained import ENCODERS
from recombo.data.pretrained.store import DESCRIPTION_FILE, FeatureStore, write_features
from recombo.data.pretrained.weights import EncoderSpec
from recombo.data.schema import Dataset, InputSpec, Samples, evenly_spaced
from recombo.data.splitting.folds import HoldoutSplit
from recombo.data.study import Study
from recombo.methods import FINETUNED_METHODS, study_methods
from recombo.methods.base import Fits, TrainingContext, TrainingSet
from recombo.methods.networks import FINETUNED, Finetuned
from recombo.steps.calibrating import FoldPredictions
from recombo.steps.context import all_splits, final_splits, has_refit, load_context, subsample
from recombo.steps.trial_scores import EncoderValidation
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
    Budget,
    EncoderProfile,
    FinetuneJob,
    FinetunePlanner,
    epoch_count,
    fold_count,
    profile_encoder,
)
from recombo.training.finetuning.loop import FinetuneConfig, LabelledRows, split_weights
from recombo.training.jobs import SearchJob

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
class FinetuneDecision(Storable):
    """How many top layers are trained, and a sentence about that for the user."""

    description: str
    # 0 leaves the encoder frozen.
    layers: int = 0
    profile: EncoderProfile | None = None
    # Each repeat's tuned settings.
    values: Sequence[Values] = ()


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
    study: Study, decision: FinetuneDecision, backend: Backend, progress: Progress
) -> FinetuningInputs:
    """Decodes every input once, and runs the frozen layers on it if they can be cached."""
    settings, schema = study.settings, study.splits.schema()
    store, dataset = FeatureStore(study.outputs / "embed"), study.dataset(schema.input)
    encoder, layers, profile = store.encoder, decision.layers, decision.profile
    originals, ids = dataset.originals, dataset.all_ids
    assert encoder is not None and originals is not None and profile is not None
    is_cached = profile.caches(layers, settings)
    planner = FinetunePlanner(settings, schema, encoder, layers, profile.width, is_cached)
    # The embed stage's key identifies the inputs and the encoder, so a complete file is reused.
    code = code_hash([PACKAGE / "training/finetuning"])
    key = content_hash(store.description["key"], code, layers, is_cached)
    (study.storage / "finetune-inputs").keep_only({key})
    folder = study.storage / "finetune-inputs" / key

    def arrays() -> Iterator[np.ndarray]:
        arguments = (FinetunedEncoder(encoder, layers, {}), is_cached, planner.micro_batch_size)
        chunks, done = split_into_chunks(encoder, originals), 0
        for chunk in backend.map(Call(make_row_converter, arguments), chunks):
            done += len(chunk)
            progress(done, len(ids))
            yield from chunk

    return FinetuningInputs(planner, RowFile.find(folder) or RowFile.write(folder, arrays()), ids)


def _labelled(study: Study, repeat: int, splits: Sequence[str]) -> Samples:
    return Samples.concatenate([study.splits.labelled(repeat, split) for split in splits])


def encoder_searches(
    study: Study, contexts: Sequence[TrainingContext], backend: Backend
) -> tuple[FinetuneDecision, dict[int, SearchJob]]:
    """Resolves `model.finetune`, and returns the search of each repeat that can have one."""
    settings, encoder = study.settings, FeatureStore(study.outputs / "embed").encoder
    is_wanted = study.is_evaluated or settings.methods.choose not in study_methods(settings)
    if not (may_finetune(settings, encoder) and encoder and is_wanted):
        return FinetuneDecision(""), {}
    # Only the training rows are read. The others are counted.
    training = _labelled(study, 0, final_splits(study))
    ids, dataset = training.ids, study.dataset(training.schema.input)
    refit_rows = len(dataset.samples) if has_refit(study) else 0
    has_gpu = backend.trains_on_gpu()
    decision = decide_finetuning(settings, encoder, dataset, ids, refit_rows, has_gpu)
    if not (decision.layers and settings.tune.trials):
        return decision, {}
    with status("preparing the encoder's inputs"):
        inputs = prepare_inputs(study, decision, backend, no_progress)
    return decision, {r: _search(c, r, inputs) for r, c in enumerate(contexts) if c.can_tune}


def _search(context: TrainingContext, repeat: int, inputs: FinetuningInputs) -> SearchJob:
    split, planner, tune = context.tuning_split, inputs.planner, context.settings.tune
    parts = [rows.sample().subsample(_TRIAL_ROWS) for rows in (split.val_unseen, split.val_seen)]
    train, rows = map(inputs.labelled, (split.train.sample(), Samples.concatenate(parts)))
    validation = EncoderValidation(tune.metric, train, rows, planner.schema)
    if "finetune.epochs" in tune.space:
        # Resolve `auto`, so that trial 0 has a number of epochs as the other trials do.
        planner = planner.with_values(
            {"finetune.epochs": epoch_count(context.settings, len(train))}
        )

    def job(tuned: FinetunePlanner) -> FinetuneJob:
        plan = tuned.trial_plan(context.seed, len(train))
        return FinetuneJob(plan, train, validation, micro_batch_size=planner.micro_batch_size)

    return SearchJob(f"finetune trial {repeat}", context.seed, tune.trials, planner, job)


def finetune(study: Study, backend: Backend, progress: Progress) -> Record:
    decision, choices = study.load("tune/encoder"), []
    record = Record("nothing to fine-tune")
    if decision.layers:
        inputs = prepare_inputs(study, decision, backend, span_progress(progress, 0, _INPUTS_SHARE))
        fitting = span_progress(progress, _INPUTS_SHARE, 1)
        for repeat, values in enumerate(decision.values):
            tuned = replace(inputs, planner=inputs.planner.with_values(values))
            part = phase_progress(fitting, repeat, len(study.repeats))
            choices.append(_finetune_repeat(study, repeat, tuned, backend, part))
        searches = [choice["search"] for choice in choices]
        record = Record("; ".join([f"{decision.layers} layer(s)", *searches]))
        record.params = {key: value for key, value in choices[0].items() if key != "curve"}
    elif decision.description:
        record = Record("the encoder stays frozen", [decision.description])
    study.save("finetune/choices.json", choices)
    # These cached inputs were needed only to resume an interrupted run.
    (study.storage / "finetune-inputs").remove()
    return record


def _finetune_repeat(
    study: Study, repeat: int, inputs: FinetuningInputs, backend: Backend, progress: Progress
) -> dict[str, Any]:
    """Trains an encoder for the model, any refit, and each fold. Returns its choices."""
    context, planner = load_context(study, repeat), inputs.planner
    folds = context.folds[: fold_count(study.settings)]
    models = {"model": _labelled(study, repeat, final_splits(study))}
    if repeat == 0 and has_refit(study):
        models["deploy"] = _labelled(study, 0, all_splits(study))
    # The longest fits go first, so that the others fill the workers beside them.
    row_sets = [*models.values(), *(fold.train.sample() for fold in folds)]
    names = [f"repeat{repeat}", *list(models)[1:]]
    names += [f"repeat{repeat}.fold{number}" for number in range(len(folds))]
    plans = [planner.plan(context.seed, len(rows)) for rows in row_sets]
    jobs = [
        FinetuneJob(plan, inputs.labelled(rows), None, name, planner.micro_batch_size)
        for plan, rows, name in zip(plans, row_sets, names, strict=True)
    ]
    results = backend.train(jobs, progress)
    trained = [
        fit_methods(inputs, plan, result.weights, rows, backend)
        for plan, result, rows in zip(plans, results, row_sets, strict=True)
    ]
    searches = candidate_searches(plans[0].head)
    search, scores = _validate(inputs, folds, trained[len(models) :], searches, backend)
    for name, (encoder, fits) in zip(models, trained, strict=False):
        fits[FINETUNED] = replace(cast(Finetuned, fits[FINETUNED]), search=search)
        path = f"finetune/{repeat}/{name}"
        study.save(f"{path}/encoder", encoder)
        study.save(f"{path}/candidates", {n: Candidate(fit, scores[n]) for n, fit in fits.items()})
        if study.is_evaluated:
            _save_features(study.outputs / path, inputs, encoder, backend)
    choice = planner.resolved() | {"layers": plans[0].layers, "steps": plans[0].steps}
    return choice | {"search": str(search), "curve": results[0].curve}


def _save_features(
    folder: Path, inputs: FinetuningInputs, encoder: FinetunedEncoder, backend: Backend
) -> None:
    """Writes a `FeatureStore` of every row."""
    chunks = inputs.features(encoder, inputs.ids, backend)
    layers = write_features(folder, inputs.ids, ({FEATURE_LAYER: chunk} for chunk in chunks))
    write_json(folder / DESCRIPTION_FILE, {"layers": layers, "weights": encoder.digest})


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
