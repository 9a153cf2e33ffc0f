"""The user's own files that a study reads, as dvc.yaml names them."""

from pathlib import Path

from recombo.experiment.study import Study


def data_dependencies(study: Study) -> list[str]:
    return [str(Path(path).expanduser()) for path in study.settings.data.files.values()]
