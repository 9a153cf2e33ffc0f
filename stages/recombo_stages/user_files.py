"""The paths of the user's data files, in the form that params.yaml and dvc.yaml store."""

import os
from pathlib import Path

from recombo.data.loading.dependencies import extra_dependencies
from recombo.study import Study


def portable_path(study_folder: Path, path: Path) -> str:
    """Make a path relative if it is in or beside the study, so that both can move together."""
    is_beside = path.is_relative_to(study_folder.parent) and not study_folder.is_symlink()
    if is_beside or path.is_relative_to(study_folder):
        return os.path.relpath(path, study_folder)
    return str(path)


def data_paths(study: Study) -> list[str]:
    """List the data files that the settings name, and those reached by a manifest or symlink."""
    data = study.settings.data
    named_paths = [Path(path).expanduser() for path in data.files.values()]
    keep_absolute = any(path.is_absolute() for path in named_paths)
    paths = [str(path) for path in named_paths]
    for path in extra_dependencies(data, study.folder):
        paths.append(str(path) if keep_absolute else portable_path(study.folder, path))
    return paths


def data_dependencies(study: Study) -> list[str]:
    """Return `data_paths`, escaped so that DVC does not interpolate text such as ${seed}."""
    return list(map(_escape, data_paths(study)))


def possible_dependencies(study: Study) -> list[str]:
    """Return the path of `predict.possible`, escaped in the same way, or nothing."""
    path = study.settings.predict.possible
    return [_escape(str(Path(path).expanduser()))] if path else []


def _escape(path: str) -> str:
    return path.replace("${", r"\${")
