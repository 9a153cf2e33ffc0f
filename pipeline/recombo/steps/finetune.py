"""finetune: trains the pretrained encoder as the body of g, if the settings and the cost allow."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from recombo.core.files import PACKAGE, code_hash, content_hash, replacing, write_json
from recombo.core.journal import write_result
from recombo.core.record import Progress, Record, phase_progress, span_progress
from recombo.data.loading.files import load_dataset
from recombo.data.parquet import read_samples
from recombo.data.pretrained.store import DESCRIPTION_FILE, FeatureStore, write_features
from recombo.data.schema import Samples
from recombo.execution.backend import Backend
from recombo.finetuning.features import FEATURE_LAYER
from recombo.methods.finetuned import FINETUNED
from recombo.search.objective import SearchSpec
from recombo.selection import finetuning
from recombo.selection.finetuning import (
    FinetunedModel,
    Finetuning,
    FinetuningInputs,
    decide_finetuning,
    may_finetune,
    prepare_inputs,
)
from recombo.steps.study_data import (
    all_splits,
    final_splits,
    has_refit,
    load_context,
    save_candidates,
)
from recombo.study import Study
from recombo.tuning.trials import Trial

# The share of the progress bar for writing the inputs.
_INPUTS_SHARE = 0.05


def finetune(study: Study, backend: Backend, progress: Progress) -> Record:
    with replacing(study.outputs / "finetune") as folder:
        record, choices = _finetune_repeats(study, folder, backend, progress)
        write_json(folder / "choices.json", choices)
    # A stopped run would have found its inputs there.
    (study.storage / "finetune-inputs").remove()
    return record


def _finetune_repeats(
    study: Study, folder: Path, backend: Backend, progress: Progress
) -> tuple[Record, list[dict[str, Any]]]:
    settings, store = study.settings, FeatureStore(study.outputs / "embed")
    if not may_finetune(settings, encoder := store.encoder):
        return Record("nothing to fine-tune"), []
    assert encoder is not None
    dataset = load_dataset(settings.data, None, study.data_root)
    read_labels = _label_reader(study)
    refit_rows = read_labels(0, all_splits(study)) if has_refit(study) else None
    training_ids = read_labels(0, final_splits(study)).ids
    refit_count, has_gpu = len(refit_rows or ()), backend.trains_on_gpu()
    decision = decide_finetuning(settings, encoder, dataset, training_ids, refit_count, has_gpu)
    if not (layers := decision.layers):
        return Record("the encoder stays frozen", [decision.description]), []

    # The embed stage's key identifies the inputs and the encoder.
    code = code_hash([PACKAGE / "finetuning"])
    key = content_hash(store.description["key"], code, layers, settings.finetune.augment)
    inputs_folder = study.storage / "finetune-inputs"
    inputs_folder.keep_only({key})
    inputs_progress = span_progress(progress, 0, _INPUTS_SHARE)
    inputs = prepare_inputs(
        settings, decision, encoder, dataset, inputs_folder / key, backend, inputs_progress
    )
    record, choices = Record(params={"layers": layers}), []
    for repeat in study.repeats:
        result = finetuning.finetune(
            load_context(study, repeat),
            inputs,
            read_labels(repeat, final_splits(study)),
            refit_rows if repeat == 0 else None,
            backend,
            phase_progress(span_progress(progress, _INPUTS_SHARE, 1), repeat, len(study.repeats)),
        )
        _save(folder / str(repeat) / "model", result.model, inputs, backend)
        if result.refitted:
            _save(folder / str(repeat) / "deploy", result.refitted, inputs, backend)
            record.curves["deploy."] = result.refitted.curve
        choices.append(_record_repeat(record, repeat, result))
    summaries = [
        f"{choice['variant']}, learning rate {choice['learning_rate']:.2g}, {choice['search']}"
        for choice in choices
    ]
    record.summary = "; ".join([f"{layers} layer(s)", *summaries])
    return record, choices


def _label_reader(study: Study) -> Callable[[int, Sequence[str]], Samples]:
    """Returns a function that gives every row of a repeat's splits, without its input."""
    read_file = cache(partial(read_samples, with_inputs=False))

    def read(repeat: int, splits: Sequence[str]) -> Samples:
        return Samples.concatenate([read_file(study.splits.path(repeat, name)) for name in splits])

    return read


def _save(folder: Path, model: FinetunedModel, inputs: FinetuningInputs, backend: Backend) -> None:
    """Writes the encoder, the methods' fits and a `FeatureStore` of every row."""
    write_result(folder / "encoder", model.encoder.stored())
    save_candidates(folder / "candidates", model.candidates)
    chunks = inputs.features(model.encoder, inputs.ids, backend)
    layers = write_features(folder, inputs.ids, ({FEATURE_LAYER: chunk} for chunk in chunks))
    write_json(folder / DESCRIPTION_FILE, {"layers": layers, "weights": model.encoder.digest})


def _record_repeat(record: Record, repeat: int, result: Finetuning) -> dict[str, Any]:
    """Adds a repeat to what MLflow gets, and returns its entry of choices.json."""
    search = SearchSpec(**result.model.candidates[FINETUNED].fit.notes["search"])
    choice = {"variant": result.variant, **result.plan.hyperparameters, "search": str(search)}
    choice |= {"layers": result.plan.layers, "steps": result.plan.steps}
    record.params |= {f"repeat{repeat}.{key}": value for key, value in choice.items()}
    record.curves[f"repeat{repeat}."] = result.model.curve
    for number, trial in enumerate(result.trials):
        trial_record = Record(params=_describe(trial), curves={"": trial.curve})
        record.trials[f"finetune trial {repeat}.{number}"] = trial_record
    trials = [{**_describe(trial), "curve": trial.curve} for trial in result.trials]
    return {**choice, "curve": result.model.curve, "trials": trials}


def _describe(trial: Trial) -> dict[str, Any]:
    return {"variant": trial.variant, **trial.plan.hyperparameters, "outcome": trial.outcome}
