"""The user's own files that a study reads, as dvc.yaml names them."""

import os
from pathlib import Path

from recombo.data.readers.dependencies import further_files
from recombo.experiment.study import Study


def as_seen_from(study: Path, path: Path) -> str:
    """Relative for data inside the study or beside it, so that the two can move together."""
    is_beside = path.is_relative_to(study.parent) and not study.is_symlink()
    return os.path.relpath(path, study) if is_beside or path.is_relative_to(study) else str(path)


def data_paths(study: Study) -> list[str]:
    data = study.settings.data
    named = [Path(path).expanduser() for path in data.files.values()]
    is_fixed = any(path.is_absolute() for path in named)
    further = further_files(data, study.folder)
    return [
        *map(str, named),
        *(str(p) if is_fixed else as_seen_from(study.folder, p) for p in further),
    ]


def data_dependencies(study: Study) -> list[str]:
    # DVC would fill in ${seed}.
    return [path.replace("${", r"\${") for path in data_paths(study)]
