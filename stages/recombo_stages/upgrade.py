"""Fits a study that another version of recombo made to this one, so that `dvc repro` works."""

from pathlib import Path

from rich.console import Console

from recombo.core.errors import RecomboError, explained
from recombo.core.params import load_settings, save_settings
from recombo.experiment.study import Study
from recombo_stages.graph import refresh_graph


def bring_up_to_date(folder: Path, console: Console) -> None:
    """Adds the keys that params.yaml lacks, with the values that their absence meant."""
    params, pipeline = folder / "params.yaml", folder / "dvc.yaml"
    if not pipeline.exists():
        return
    before = {path: path.read_bytes() for path in (params, pipeline)}
    try:
        study = Study(folder, load_settings(params))
        with study.locked():
            save_settings(params, study.settings)
            refresh_graph(study)
    except (RecomboError, OSError) as error:
        console.print(f"Note: dvc.yaml may be out of date. {explained(error)}")
    if changed := [path.name for path, content in before.items() if path.read_bytes() != content]:
        console.print(f"Brought {' and '.join(changed)} up to date.")
