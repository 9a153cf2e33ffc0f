"""Writes the models that a user takes away: outputs/model and outputs/deploy."""

import shutil
from dataclasses import replace
from pathlib import Path

from recombo.core.files import replacing, write_text
from recombo.experiment.study import Study
from recombo.search.objective import SearchSpec
from recombo.serving.bundle import load_bundle, save_bundle


def hand_over(study: Study, search: SearchSpec) -> None:
    """The first repeat's model, never the best one."""
    _export(study, "model", search)
    if study.settings.train.refit:
        _export(study, "deploy", search)
    else:
        with replacing(study.outputs / "deploy") as folder:
            write_text(
                folder / "README.txt", "Set train.refit: true to fit a model on all the data.\n"
            )


def _export(study: Study, name: str, search: SearchSpec) -> None:
    with replacing(study.outputs / name) as folder:
        save_bundle(folder, replace(load_bundle(study.outputs / "train/0" / name), search=search))
        for source in study.plugin_sources():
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
