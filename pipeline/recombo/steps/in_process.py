"""Every stage in one process."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any
from warnings import warn

from recombo.core.errors import RecomboError
from recombo.core.files import read_json, remove
from recombo.core.params import load_settings, save_settings, settings_from
from recombo.core.record import Progress, Record
from recombo.data.readers.in_memory import _SAVED, saved_settings
from recombo.experiment.in_process import InProcessBackend
from recombo.experiment.own_methods import check_methods
from recombo.experiment.study import Study
from recombo.experiment.torch_state import borrowed_torch
from recombo.models.plugins import importable_from
from recombo.steps.baselines import baselines
from recombo.steps.embed import embed
from recombo.steps.evaluate import evaluate
from recombo.steps.generate import generate
from recombo.steps.infer import infer
from recombo.steps.notebook import CellProgress
from recombo.steps.project import project
from recombo.steps.train import train
from recombo.steps.tune import tune

_FITTING = (project, tune, train, baselines, infer)
# `embed` knows by itself whether its features are stale.
_RESULTS = (
    *(step.__name__ for step in _FITTING),
    *("metrics.json", "summary.json", "report.html", "holes.csv", "plots"),
    *("model", "deploy", "predictions.parquet", "method_predictions.parquet"),
)
_OTHER_ORIGINS = dict.fromkeys(["data.task", "data.source", "data.train", "data.test"])
# So that the other settings can be checked before any data is written.
_STAND_IN = {"data.path": "X", "data.factors": ["y0", "y1"]}


def run_in_process(
    folder: Path, overrides: Mapping[str, Any], given: tuple[Any, Any, Any] | None = None
) -> dict[str, Any]:
    """`given` is X, y and groups."""
    if any(place.is_file() for place in (folder, *folder.parents)):
        raise RecomboError(f"{folder} is a file, or lies in one. A study needs a folder.")
    if given:
        _check_given(given, overrides, folder / _SAVED)
    study = _study(folder, {**_OTHER_ORIGINS, **_STAND_IN, **overrides} if given else overrides)
    backend = InProcessBackend(study.settings)
    with borrowed_torch(study.settings.train.threads), importable_from(study.plugin_folders):
        check_methods(study.settings)
        with study.locked():
            try:
                if given:
                    saved = saved_settings(*given, folder)
                    study = _study(folder, {**_OTHER_ORIGINS, **saved, **overrides})
            finally:
                # Or they would pass for this run's, should it fail.
                for name in _RESULTS:
                    remove(study.outputs / name)
            save_settings(folder / "params.yaml", study.settings)
            _run_stages(study, backend)
    return dict(read_json(study.outputs / "metrics.json"))


def _check_given(given: tuple[Any, Any, Any], overrides: Mapping[str, Any], place: Path) -> None:
    if given[0] is None or given[1] is None:
        raise RecomboError("Data in memory needs both X and y.")
    for key in ("data", "data.path", *_OTHER_ORIGINS):
        if key in overrides:
            raise RecomboError(f"The settings have {key}, but the data is X and y. Give only one.")
    if place.is_file() or {path.name for path in place.glob("*")} - {"rows.parquet", "x.npy"}:
        raise RecomboError(f"X and y would be saved as {place}, which has other files. Move them.")


def _study(folder: Path, overrides: Mapping[str, Any]) -> Study:
    params = folder / "params.yaml"
    settings = load_settings(params, overrides) if params.exists() else settings_from(overrides)
    return Study(folder, settings)


def _run_stages(study: Study, backend: InProcessBackend) -> None:
    stages: dict[str, Callable[[Progress], Record]] = {
        "generate": partial(generate, study),
        **{step.__name__: partial(step, study, backend) for step in (embed, *_FITTING)},
        "evaluate": lambda _: evaluate(study, None),
    }
    cell = CellProgress(len(stages))
    for name, stage in stages.items():
        for note in cell.run(name, stage).notes:
            warn(note, stacklevel=4)
