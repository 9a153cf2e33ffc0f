"""Updates a study that another version of recombo created, so that `dvc repro` works."""

from pathlib import Path

from rich.console import Console

from recombo.core.errors import RecomboError, error_message
from recombo.core.params import load_settings, save_settings
from recombo.study import Study
from recombo_stages.graph import refresh_graph


def upgrade_study(folder: Path, console: Console) -> None:
    """Regenerate dvc.yaml, and add missing keys to params.yaml with their defaults."""
    params = folder / "params.yaml"
    pipeline = folder / "dvc.yaml"
    if not pipeline.exists():
        return
    old_contents = {path: path.read_bytes() for path in (params, pipeline)}
    try:
        study = Study(folder, load_settings(params))
        with study.locked():
            save_settings(params, study.settings)
            refresh_graph(study)
    except (RecomboError, OSError) as error:
        console.print(f"Note: dvc.yaml may be out of date. {error_message(error)}")
    changed = [path.name for path, content in old_contents.items() if path.read_bytes() != content]
    if changed:
        console.print(f"Brought {' and '.join(changed)} up to date.")
