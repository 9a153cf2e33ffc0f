"""From training rows to a stored model, in one function.

A study's stages call the same steps in the same order, and store what each returns.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from recombo.bundle import Bundle
from recombo.core.files import write_json
from recombo.core.record import NO_BARS, ProgressBars
from recombo.core.settings import Settings, Split
from recombo.core.storage import Storage
from recombo.data.dataset import Dataset
from recombo.data.pretrained.store import DESCRIPTION_FILE, FeatureStore, write_features
from recombo.data.pretrained.weights import EncoderSpec
from recombo.data.schema import FINAL_FIT, Samples
from recombo.data.splitting.splitter import split_dataset
from recombo.execution.backend import Backend
from recombo.execution.embedding import (
    compute_embeddings,
    configure_encoder,
    find_encoder,
    find_name_encoder,
    resolve_precision,
)
from recombo.methods import FINETUNED_METHODS, staged_methods
from recombo.methods.base import FitContext
from recombo.methods.network import trial_fit
from recombo.selection.checks import method_names
from recombo.selection.choice import JOINED, JOINED_FROZEN, Selection, select_model
from recombo.selection.cross_validation import (
    FitRequest,
    FittedCandidate,
    cross_validate,
    tune_methods,
    validate_staged,
)
from recombo.selection.export import add_imagining_and_novelty, build_bundle, required_fits
from recombo.selection.finetuning import (
    FinetunedModel,
    decide_finetuning,
    finetune,
    may_finetune,
    prepare_inputs,
)
from recombo.selection.plausibility import level_name_vectors
from recombo.selection.views import select_features


@dataclass(frozen=True)
class FitResult:
    """The model, how it was selected, and the notes for the user."""

    bundle: Bundle
    selection: Selection
    notes: list[str]


def fit_model(
    dataset: Dataset, settings: Settings, backend: Backend, bars: ProgressBars = NO_BARS
) -> FitResult:
    """Selects and fits a model on all the rows, as a study with `split.holdout: none` does."""
    seed = settings.seed
    # generate
    no_test = Split.model_validate({"holdout": "none"})
    split = split_dataset(dataset, no_test, np.random.default_rng(seed))
    raw = Samples.concatenate([*(split.splits[name] for name in FINAL_FIT), split.unused])
    # embed
    encoder, notes = find_encoder(settings.embed.model, raw.schema.input.kind, Path())
    is_finetunable = may_finetune(settings, encoder)
    with _embedded(dataset, encoder, settings, backend, bars) as store:
        name_encoder = find_name_encoder(
            settings.embed.level_names, store.encoder if store else None, Path()
        )
        # project
        with bars.step("Choosing features"):
            features, _ = select_features(settings, raw, store, seed)
        context = FitContext(
            settings,
            seed,
            training=features.training_set(raw),
            tuning_split=features.holdout(split.splits),
            folds=features.folds(raw, settings.methods.folds, seed),
            seen_rows=features.training_set(split.splits["val_seen"]).rows,
        )
        # tune, train and baselines
        candidates = _fit_candidates(context, backend, bars)
        # finetune
        finetuned = None
        if is_finetunable and store and _may_choose_finetuned(settings):
            finetuned, finetune_notes = _finetune(context, dataset, raw, store, backend, bars)
            candidates |= finetuned.candidates if finetuned else {}
            notes += finetune_notes
        # infer
        with bars.step("Selecting the model"):
            name_vectors = partial(level_name_vectors, raw.schema, name_encoder, backend)
            selection = select_model(context, candidates, name_vectors)
        fits = required_fits(selection)
        bundle = build_bundle(
            selection,
            fits,
            context.training,
            features,
            raw.schema,
            dataset.partly_labelled,
            finetuned.encoder if finetuned else None,
        )
        bundle = add_imagining_and_novelty(bundle, raw, store)
    return FitResult(bundle, selection, [*dataset.notes, *notes, *selection.notes])


def _may_choose_finetuned(settings: Settings) -> bool:
    return settings.methods.choose in ("auto", JOINED, JOINED_FROZEN, *FINETUNED_METHODS)


def _finetune(
    context: FitContext,
    dataset: Dataset,
    rows: Samples,
    store: FeatureStore,
    backend: Backend,
    bars: ProgressBars,
) -> tuple[FinetunedModel | None, list[str]]:
    """The fine-tuned model, or else a note that says why there is none."""
    settings, encoder = context.settings, store.encoder
    assert encoder is not None
    decision = decide_finetuning(settings, encoder, dataset, rows.ids, 0, backend.trains_on_gpu())
    if not decision.layers:
        return None, [decision.description]
    folder = Storage(str(store.folder)) / "finetune-inputs"
    with bars.step("Preparing to fine-tune", is_long=True) as progress:
        inputs = prepare_inputs(settings, decision, encoder, dataset, folder, backend, progress)
    with bars.step("Fine-tuning", is_long=True) as progress:
        return finetune(context, inputs, rows, None, backend, progress).model, []


def _fit_candidates(
    context: FitContext, backend: Backend, bars: ProgressBars
) -> dict[str, FittedCandidate]:
    """Where `methods.choose` names one method, those that cannot affect it are left out."""
    methods, names = context.settings.methods, method_names(context.settings)
    if not _may_choose_finetuned(context.settings):
        # Every model adapts by mixed effects.
        names = [n for n in names if n in (methods.choose, *methods.compare, "mixed_effects")]
    context.planner.check()
    with bars.step("Tuning") as progress:
        tunings = tune_methods(context, names, backend, progress)
    candidates, fit_only = {}, {}
    for name, method in staged_methods().items():
        if tuning := tunings.pop(name, None):
            job = (tuning.candidates[0], context.training.rows)
            with bars.step(f"Training {name}") as progress:
                (fit,) = method.train([job], backend, progress)
            trial = trial_fit(tuning.best_trial)
            with bars.step(f"Cross-validating {name}") as progress:
                candidates[name], _ = validate_staged(context, name, fit, trial, backend, progress)
        else:
            # It cannot be selected, but every stored model holds it.
            fit_only[name] = FitRequest(name, method.candidates(context)[0], context.training)
    options = {name: tuning.candidates for name, tuning in tunings.items()}
    with bars.step("Cross-validating") as progress:
        return candidates | cross_validate(context, options, backend, progress, fit_only)


@contextmanager
def _embedded(
    dataset: Dataset,
    encoder: EncoderSpec | None,
    settings: Settings,
    backend: Backend,
    bars: ProgressBars,
) -> Iterator[FeatureStore | None]:
    """The encoder's features of every row, in a temporary folder."""
    if encoder is None or dataset.originals is None:
        yield None
        return
    spec = dataset.samples.schema.input
    precision = resolve_precision(settings.embed.precision, backend)
    encoder = configure_encoder(encoder, spec, dataset.originals, precision)
    with TemporaryDirectory(prefix="recombo-") as folder:
        with bars.step("Computing features") as progress:
            chunks = compute_embeddings(encoder, dataset.originals, backend)
            layers = write_features(Path(folder), dataset.all_ids, chunks, progress)
        write_json(Path(folder, DESCRIPTION_FILE), {"encoder": asdict(encoder), "layers": layers})
        yield FeatureStore(Path(folder))
