"""`recombo.run`: every stage in one process, published only once all have finished."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any
from warnings import warn

from recombo.core.errors import RecomboError
from recombo.core.files import read_json
from recombo.core.journal import Journal
from recombo.core.params import load_settings, save_settings, settings_from
from recombo.core.plugins import importable_from
from recombo.core.record import Progress, Record
from recombo.core.settings import Settings
from recombo.core.storage import Storage
from recombo.data.loading.outcomes_in_memory import save_outcomes_to_study
from recombo.data.loading.saving import (
    OPENING_SETTINGS,
    SAVED_DATA_FOLDER,
    SAVED_FILES,
    save_data_to_study,
)
from recombo.data.readers.czsl import czsl_settings
from recombo.execution.in_process import InProcessBackend
from recombo.execution.torch_state import isolated_torch_state
from recombo.selection.checks import check_methods
from recombo.steps.draft import DraftStudy, draft_folder
from recombo.steps.registry import load_step, stage_names
from recombo.steps.stage_progress import StageProgress
from recombo.steps.study_data import load_possible
from recombo.study import Study

_NO_OTHER_DATA = dict.fromkeys(["data.task", "data.source", "data.train", "data.test"])
# Lets the other settings be validated before the factors are known and X is written.
_PLACEHOLDER_DATA = {
    "data.path": "X",
    "data.factors": ["y0", "y1"],
    "data.bins": {},
    "data.unordered": [],
}
_KEYS_THAT_NAME_FACTORS = ("data.bins", "data.unordered")
InMemoryData = tuple[Any, Any, Any]


def run_in_process(
    folder: Path, overrides: Mapping[str, Any], data: InMemoryData | None = None
) -> dict[str, Any]:
    """Runs a study and returns its metrics. `data` is (X, y, groups).

    If anything fails, the folder's settings, data and results stay as they were, and the next run
    reuses the trials and fits that had finished.
    """
    if any(path.is_file() for path in (folder, *folder.parents)):
        raise RecomboError(f"{folder} is a file, or is inside one. A study needs a folder.")
    if data:
        _check_data(data, overrides, folder)
        resets = _NO_OTHER_DATA | {f"data.{key}": None for key in OPENING_SETTINGS}
        early = {k: v for k, v in overrides.items() if not k.startswith(_KEYS_THAT_NAME_FACTORS)}
        settings = _settings(folder, resets | _PLACEHOLDER_DATA | early)
    else:
        settings = _settings(folder, czsl_settings(overrides, folder))
    study = Study(folder, settings)
    finished_work = Storage(str(study.scratch / "in-process"))
    backend = InProcessBackend(settings, Journal(finished_work, study.code_hash()))
    with isolated_torch_state(settings.train.threads), importable_from(study.plugin_folders):
        check_methods(settings)
        with study.locked(), draft_folder(study) as workspace:
            if data:
                save = save_outcomes_to_study if settings.data.outcome else save_data_to_study
                saved = save(*data, workspace, settings.data, settings.split.column)
                # The settings that opened X do not apply to the saved copy.
                others = {key: value for key, value in overrides.items() if key not in resets}
                settings = _settings(folder, _NO_OTHER_DATA | saved | others)
            draft = DraftStudy(folder, settings, workspace)
            _run_stages(draft, backend)
            save_settings(folder / "params.yaml", settings)
            draft.publish()
            finished_work.remove()
    return dict(read_json(study.outputs / "metrics.json"))


def _check_data(data: InMemoryData, overrides: Mapping[str, Any], folder: Path) -> None:
    if data[0] is None or data[1] is None:
        raise RecomboError("Data in memory needs both X and y.")
    for key in ("data", "data.path", *_NO_OTHER_DATA):
        if key in overrides:
            raise RecomboError(f"The settings have {key}, but the data is X and y. Give only one.")
    target = folder / SAVED_DATA_FOLDER
    saved_earlier = SAVED_FILES if (folder / "params.yaml").exists() else set()
    if target.is_file() or {path.name for path in target.glob("*")} - saved_earlier:
        raise RecomboError(f"X and y would be saved as {target}, which has other files. Move them.")


def _settings(folder: Path, overrides: Mapping[str, Any]) -> Settings:
    params = folder / "params.yaml"
    return load_settings(params, overrides) if params.exists() else settings_from(overrides)


def _run_stages(study: Study, backend: InProcessBackend) -> None:
    steps = {name: load_step(name, study.settings) for name in stage_names(study.settings)}
    stages: dict[str, Callable[[Progress], Record]] = {
        name: partial(step, study, backend) for name, step in steps.items()
    }
    stages["generate"] = partial(steps["generate"], study)
    stages["evaluate"] = lambda progress: steps["evaluate"](study, None)
    display = StageProgress(len(stages))
    for name, stage in stages.items():
        for note in display.run(name, stage).notes:
            warn(note, stacklevel=4)
        if name == "generate" and not study.settings.data.outcome:
            # A failure discards the whole run, so a bad table must show before the training.
            load_possible(study)
