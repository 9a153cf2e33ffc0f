"""`recombo init`: makes a study's folder, with its git and DVC set-up."""

import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

from recombo.core.errors import RecomboError
from recombo.core.files import write_text
from recombo.core.params import save_settings, settings_from
from recombo.experiment.study import Study
from recombo_stages.graph import LINKED_CODE, refresh_graph

_DVC_CONFIG = "[core]\n    analytics = false\n    check_update = false\n"
_IGNORED = {
    ".gitignore": [
        *("/data/splits", "/data/repeats", "/data/audit.json", "/outputs"),
        *("/.recombo/*", f"!/{LINKED_CODE}", "/mlflow.db", "/mlruns", "/dvc_plots", "__pycache__"),
    ],
    ".dvcignore": ["__pycache__", ".DS_Store"],
    ".dvc/.gitignore": ["/config.local", "/tmp", "/cache"],
}


def create_study(folder: Path, options: dict[str, Any]) -> None:
    folder = folder.absolute()
    if folder.is_file() or any((folder / name).exists() for name in ("params.yaml", "dvc.yaml")):
        raise RecomboError(
            f"{folder} is a file, or already holds a pipeline. Choose another folder."
        )
    for name in ("outputs", "data/splits", "data/repeats"):
        if (folder / name).exists():
            raise RecomboError(
                f"{folder / name} exists, and a run would write there. Move it first."
            )
    for key, given in settings_from(options).data.files.items():
        options[f"data.{key}"] = _located(Path(given), folder)
    study = Study(folder, settings_from(options))
    save_settings(folder / "params.yaml", study.settings)
    prepare_repository(study)


def prepare_repository(study: Study) -> None:
    """Adds whatever DVC needs and the folder lacks. A copy or an archive may have lost its .git."""
    folder = study.folder
    refresh_graph(study)
    if not (folder / ".dvc/config").exists():
        for name, patterns in _IGNORED.items():
            _append_missing(folder / name, patterns)
        write_text(folder / ".dvc/config", _DVC_CONFIG)
    if not shutil.which("git"):
        if not (folder / ".dvc/config.local").exists():
            write_text(folder / ".dvc/config.local", "[core]\n    no_scm = true\n")
    # Status 1 means that a repository holds the folder and does not ignore it.
    elif not (folder / ".git").exists() and _git(folder, "check-ignore", "-q", "params.yaml") != 1:
        # `dvc exp run` needs a first commit, even where git has no identity yet.
        _git(folder, "init")
        tracked = ["params.yaml", "dvc.yaml", ".dvc/config", LINKED_CODE, *_IGNORED]
        _git(folder, "add", *(name for name in tracked if (folder / name).exists()))
        nameless = ("-c", "user.name=recombo", "-c", "user.email=recombo@localhost")
        identity = nameless if _git(folder, "config", "user.email") else ()
        _git(folder, *identity, "commit", "-m", "Start a recombo study")


def _append_missing(path: Path, patterns: list[str]) -> None:
    present = path.read_bytes().splitlines() if path.exists() else []
    path.parent.mkdir(exist_ok=True)
    with path.open("a") as file:
        file.write("\n" * bool(present))
        file.writelines(f"{pattern}\n" for pattern in patterns if pattern.encode() not in present)


def _git(folder: Path, *arguments: str) -> int:
    return subprocess.run(["git", *arguments], cwd=folder, capture_output=True).returncode


def _located(path: Path, folder: Path) -> str:
    """Relative for data inside the study, so that the two can move together."""
    path = Path(os.path.abspath(path.expanduser()))
    if not path.exists():
        raise RecomboError(f"{path} does not exist. Check the path.")
    return str(path.relative_to(folder) if path.is_relative_to(folder) else path)
