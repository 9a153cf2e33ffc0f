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
from recombo_stages.user_files import as_seen_from, data_paths

_DVC_CONFIG = "[core]\n    analytics = false\n    check_update = false\n"
# Where DVC makes its copies, for --queue and for --temp.
_EXPERIMENT_FOLDERS = (".dvc/tmp/exps", ".dvc/tmp/exps/standalone")
_IGNORED = {
    ".gitignore": [
        *("/data/splits", "/data/repeats", "/data/audit.json", "/outputs"),
        *("/.recombo/*", f"!/{LINKED_CODE}", "/mlflow.db", "/mlruns", "/dvc_plots", "__pycache__"),
    ],
    ".dvcignore": ["__pycache__", ".DS_Store"],
    ".dvc/.gitignore": ["/config.local", "/tmp", "/cache"],
}


def parse_bins(flags: list[str]) -> dict[str, Any]:
    """dose=4 is a count, and dose=1,10 or dose=[5] are edges."""
    bins: dict[str, Any] = {}
    for flag in flags:
        name, _, text = (part.strip() for part in flag.rpartition("="))
        try:
            edges = [float(edge) for edge in text.strip("[],").split(",")]
        except ValueError:
            edges = []
        if not name or not edges:
            raise RecomboError(f"--bins {flag} should be as in dose=4, or dose=1,10 for the edges.")
        bins[name] = int(text) if text.isdigit() else edges
    return bins


def create_study(folder: Path, options: dict[str, Any]) -> None:
    folder = Path(os.path.abspath(folder))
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
    _link_neighbours(study)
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


def _link_neighbours(study: Study) -> None:
    """An experiment runs in a copy of the study, where ../rows.csv must lead to the data too."""
    for parts in (Path(given).parts for given in data_paths(study)):
        if len(parts) > 1 and parts[0] == ".." != parts[1]:
            for place in _EXPERIMENT_FOLDERS:
                link = study.folder / place / parts[1]
                if not os.path.lexists(link):
                    link.parent.mkdir(parents=True, exist_ok=True)
                    link.symlink_to(Path(*[".."] * len(Path(place).parts), *parts[:2]))


def _append_missing(path: Path, patterns: list[str]) -> None:
    present = path.read_bytes().splitlines() if path.exists() else []
    path.parent.mkdir(exist_ok=True)
    with path.open("a") as file:
        file.write("\n" * bool(present))
        file.writelines(f"{pattern}\n" for pattern in patterns if pattern.encode() not in present)


def _git(folder: Path, *arguments: str) -> int:
    return subprocess.run(["git", *arguments], cwd=folder, capture_output=True).returncode


def _located(path: Path, folder: Path) -> str:
    path = Path(os.path.abspath(path.expanduser()))
    if not path.exists():
        raise RecomboError(f"{path} does not exist. Check the path.")
    return as_seen_from(folder, path)
