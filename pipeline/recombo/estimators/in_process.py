"""`recombo.run`: every stage in one process, published only once all have finished."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from warnings import warn

from recombo.backends.local import InProcessBackend, isolated_torch_state
from recombo.core.errors import RecomboError
from recombo.core.files import read_json, remove, replacing
from recombo.core.params import load_settings, save_settings, settings_from
from recombo.core.plugins import importable_from
from recombo.core.progress import progress_bar, shows_bar
from recombo.core.settings import Settings
from recombo.data.loading.in_memory import (
    OPENING_SETTINGS,
    SAVED_DATA_FOLDER,
    SAVED_FILES,
    save_data_to_study,
)
from recombo.data.loading.outcomes import save_outcomes_to_study
from recombo.data.readers.folders import czsl_settings
from recombo.data.shards import SplitStore
from recombo.data.study import Study
from recombo.methods import check_methods
from recombo.steps import load_step, stage_names
from recombo.steps.context import load_possible

_FEATURES = "outputs/embed"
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


@dataclass(frozen=True)
class DraftStudy(Study):
    """A study whose stages write under `workspace` instead of the study's folder."""

    workspace: Path

    @property
    def outputs(self) -> Path:
        return self.workspace / "outputs"

    @property
    def splits(self) -> SplitStore:
        return SplitStore(self.workspace / "data")

    @property
    def data_root(self) -> Path:
        return self.workspace if (self.workspace / SAVED_DATA_FOLDER).exists() else self.folder

    def publish(self) -> None:
        """Moves the finished results into the study's folder. Other files there stay."""
        # metrics.json marks a finished study, so it leaves first and arrives last.
        metrics = self.outputs / "metrics.json"
        remove(self.folder / "outputs" / metrics.name)
        results = [
            *self.workspace.glob(SAVED_DATA_FOLDER),
            *self.splits.folder.iterdir(),
            *(path for path in self.outputs.iterdir() if path != metrics),
            metrics,
        ]
        for path in results:
            # A link stands for the study's own features, which were still up to date.
            if not path.is_symlink():
                with replacing(self.folder / path.relative_to(self.workspace)) as partial:
                    shutil.move(path, partial)


@contextmanager
def draft_folder(study: Study) -> Iterator[Path]:
    """Yields a workspace that holds only the newest features, which `embed` reuses if it can."""
    workspace = study.scratch / "draft"
    _clear(workspace)
    features = workspace / _FEATURES
    features.parent.mkdir(parents=True, exist_ok=True)
    if not features.exists() and (study.folder / _FEATURES).is_dir():
        features.symlink_to((study.folder / _FEATURES).absolute())
    try:
        yield workspace
    finally:
        _clear(workspace)


def _clear(workspace: Path) -> None:
    """Removes all but the features that a failed run computed, since those took minutes."""
    features = workspace / _FEATURES
    if features.is_symlink() or not any(features.glob("*.npy")):
        remove(workspace)
        return
    for path in [*workspace.iterdir(), *features.parent.iterdir()]:
        if not features.is_relative_to(path):
            remove(path)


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
    backend = InProcessBackend(study)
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
            backend.journal.storage.remove()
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
    names = stage_names(study.settings)
    for number, name in enumerate(names, 1):
        with progress_bar(f"{number}/{len(names)} {name}", shows_bar("auto", False)) as progress:
            record = load_step(name, study.settings)(study, backend, progress)
        for note in record.notes:
            warn(note, stacklevel=4)
        if name == "generate" and not study.settings.data.outcome:
            # A failure discards the whole run, so a bad table must show before the training.
            load_possible(study)
