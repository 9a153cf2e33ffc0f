"""Writes the models that a user takes away: outputs/model and outputs/deploy."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from recombo.core.files import replacing, write_text
from recombo.core.record import quietly
from recombo.data.pretrained.store import FeatureStore
from recombo.data.schema import PARTLY_LABELLED
from recombo.experiment.backend import Backend
from recombo.experiment.contest import fit_call
from recombo.experiment.partly_labelled import taught
from recombo.experiment.study import Study
from recombo.experiment.study_data import (
    every_split,
    final_splits,
    is_refitted,
    projection_of,
    training_of,
)
from recombo.experiment.view_choice import projected, source_of
from recombo.methods.committee import Fitted
from recombo.models.plugins import is_plugin
from recombo.serving.adapting import adaptable
from recombo.serving.assembly import completed, needed_fits, recogniser
from recombo.serving.bundle import Bundle, load_bundle, save_bundle
from recombo.steps.infer.choice import Decided
from recombo.steps.infer.searches import search_for


def model_of(study: Study, decided: Decided) -> Bundle:
    fits = {name: entry.fitted for name, entry in decided.entries.items()}
    if study.settings.split.holdout == "none":
        fits = _with_partly_labelled(study, decided, fits)
    return _assembled(study, decided, decided.networks, fits)


def hand_over(study: Study, decided: Decided, backend: Backend) -> None:
    """The first repeat's model, never the best one."""
    _export(study, "model", model_of(study, decided), final_splits(study))
    if is_refitted(study):
        _export(study, "deploy", _refitted(study, decided, backend), every_split(study))
    else:
        with replacing(study.outputs / "deploy") as folder:
            write_text(
                folder / "README.txt", "Set train.refit: true to fit a model on all the data.\n"
            )


def _assembled(study: Study, decided: Decided, networks: Bundle, fits: dict[str, Fitted]) -> Bundle:
    encoder = FeatureStore(study.outputs / "embed").encoder
    projection = projection_of(study, decided.repeat)
    bundle = recogniser(networks, fits, decided.choice, study.splits.schema(), encoder, projection)
    if decided.adaptation is None:
        return bundle
    return adaptable(bundle, fits["mixed_effects"].result, decided.adaptation)


def _refitted(study: Study, decided: Decided, backend: Backend) -> Bundle:
    """The same choices, and every row."""
    networks = load_bundle(study.outputs / "train/0/deploy")
    search = search_for(study, 0, networks, decided.searches["model"])
    training = training_of(study, 0, every_split(study))
    names = [*needed_fits(decided.choice), *["mixed_effects"] * bool(decided.adaptation)]
    entries = {name: decided.entries[name] for name in names}
    calls = [fit_call(entry.method, entry.options, training) for entry in entries.values()]
    found = zip(entries.items(), backend.run(calls, quietly), strict=True)
    fits = {name: Fitted(entry.method, fit) for (name, entry), fit in found}
    networks = replace(networks, search=search)
    fits = _with_partly_labelled(study, decided, networks.every_fit | fits)
    return _assembled(study, decided, networks, fits)


def _with_partly_labelled(
    study: Study, decided: Decided, fits: dict[str, Fitted]
) -> dict[str, Fitted]:
    path, calibration = (
        study.splits.path(0, PARTLY_LABELLED),
        decided.choice.calibrations.get(decided.choice.name),
    )
    if not path.exists() or calibration is None:
        return fits
    partly, training = (
        study.splits.read(0, [PARTLY_LABELLED]),
        training_of(study, 0, every_split(study)),
    )
    if training.projection is None and (projection := projection_of(study, 0)):
        partly = projected(partly, source_of(FeatureStore(study.outputs / "embed")), projection)
    return taught(fits, decided.entries, calibration, training, partly)


def _export(study: Study, name: str, bundle: Bundle, splits: Sequence[str]) -> None:
    raw = study.splits.shards(0, splits, study.settings.train.memory_mib)
    bundle = completed(bundle, raw, FeatureStore(study.outputs / "embed"))
    with replacing(study.outputs / name) as folder:
        save_bundle(folder, bundle)
        # A user's own method is stored without its code, and loading it must run none.
        has_code = is_plugin(bundle.plan.model.encoder) or is_plugin(bundle.plan.model.composition)
        for source in study.plugin_sources() if has_code else ():
            if source.parent == study.folder:
                _copy_code(
                    source, folder / "plugins" / ("" if source.name == "plugins" else source.name)
                )


def _copy_code(source: Path, target: Path) -> None:
    target.parent.mkdir(exist_ok=True)
    if source.is_dir():
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(source, target, ignore=ignore, dirs_exist_ok=True)
    else:
        shutil.copyfile(source, target)
