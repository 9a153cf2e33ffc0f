"""Writes the models that a user takes away: outputs/model and outputs/deploy."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from recombo.bundle import Bundle, save_bundle
from recombo.core.files import replacing, write_text
from recombo.core.plugins import copy_plugins
from recombo.core.results import read_result
from recombo.data.schema import PARTLY_LABELLED
from recombo.execution.backend import Backend
from recombo.finetuning.encoder import FinetunedEncoder
from recombo.methods.ensemble import FittedMethod
from recombo.selection.export import add_imagining_and_novelty, build_bundle, refit, required_fits
from recombo.steps.infer.selection import SelectedRepeat, deploy_fits
from recombo.steps.study_data import (
    all_splits,
    final_splits,
    finetuned_folder,
    has_refit,
    load_features,
    load_possible,
    raw_rows,
    training_set,
)
from recombo.study import Study


def tested_model(study: Study, selected: SelectedRepeat) -> Bundle:
    """The model of the training rows, without what imagining and novelty need."""
    fits = required_fits(selected.selection)
    # Rows that lack a label could be of any combination, so no model that is tested may see them.
    is_untested = study.settings.split.holdout == "none"
    return _build(study, selected, "model", fits, final_splits(study), is_untested)


def export_models(study: Study, selected: SelectedRepeat, backend: Backend) -> None:
    _save(study, "model", tested_model(study, selected), final_splits(study))
    if has_refit(study):
        _save(study, "deploy", _refitted_model(study, selected, backend), all_splits(study))
    else:
        with replacing(study.outputs / "deploy") as folder:
            advice = "Set train.refit: true to fit a model on all the data.\n"
            write_text(folder / "README.txt", advice)


def _refitted_model(study: Study, selected: SelectedRepeat, backend: Backend) -> Bundle:
    """The same choices, fitted on every row."""
    training = training_set(study, 0, all_splits(study))
    fits = refit(selected.selection, deploy_fits(study, selected), training, backend)
    return _build(study, selected, "deploy", fits, all_splits(study), with_partly_labelled=True)


def _build(
    study: Study,
    selected: SelectedRepeat,
    name: str,
    fits: Mapping[str, FittedMethod],
    splits: Sequence[str],
    with_partly_labelled: bool,
) -> Bundle:
    repeat, partly_labelled = selected.repeat, None
    if with_partly_labelled and study.splits.path(repeat, PARTLY_LABELLED).exists():
        partly_labelled = study.splits.read(repeat, [PARTLY_LABELLED])
    finetuned_encoder = None
    if selected.selection.frozen_name:
        stored = read_result(finetuned_folder(study, repeat, name) / "encoder")
        finetuned_encoder = FinetunedEncoder.from_stored(stored)
    return build_bundle(
        selected.selection,
        fits,
        training_set(study, repeat, splits),
        load_features(study, repeat),
        study.splits.schema(),
        partly_labelled,
        finetuned_encoder,
    )


def _save(study: Study, name: str, bundle: Bundle, splits: Sequence[str]) -> None:
    rows = raw_rows(study, 0, splits).sample()
    bundle = add_imagining_and_novelty(bundle, rows, load_features(study, 0).store)
    with replacing(study.outputs / name) as folder:
        bundle = replace(bundle, unseen_share=study.settings.predict.unseen_share)
        save_bundle(folder, bundle.with_possible(load_possible(study)))
        copy_plugins(bundle.plugins, folder / "plugins")
