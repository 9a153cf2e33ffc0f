"""`recombo init`: creates a study's folder, with its git and DVC set-up."""

import math
import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

from recombo.core.errors import RecomboError
from recombo.core.files import write_text
from recombo.core.params import (
    flatten_params,
    load_settings,
    parse_assignments,
    read_params,
    save_settings,
    settings_from,
)
from recombo.data.readers.folders import czsl_settings
from recombo.data.study import Study
from recombo_stages.graph import data_paths, portable_path, possible_dependencies, refresh_graph

_FLAGS_WITHOUT_DATA = ("task", "source", "train", "test", "possible", "decimal", "encoding")
_DVC_CONFIG = "[core]\n    analytics = false\n    check_update = false\n"
# Where `dvc exp run` copies the study, for --queue and for --temp.
_EXPERIMENT_FOLDERS = (".dvc/tmp/exps", ".dvc/tmp/exps/standalone")
_IGNORE_PATTERNS = {
    ".gitignore": [
        "/data/splits",
        "/data/repeats",
        "/data/audit.json",
        "/outputs",
        "/.recombo",
        "/mlflow.db",
        "/mlruns",
        "/dvc_plots",
        "__pycache__",
    ],
    ".dvcignore": ["__pycache__", ".DS_Store"],
    ".dvc/.gitignore": ["/config.local", "/tmp", "/cache"],
}


def parse_flags(flags: dict[str, Any], assignments: list[str]) -> dict[str, Any]:
    """Turn the options of `recombo init` into settings by dotted key."""
    given = {name: value for name, value in flags.items() if value not in (None, [])}
    if sum(map(bool, (flags["task"], flags["data"], flags["train"] or flags["test"]))) > 1:
        raise RecomboError("Give only one of --task, --data, or --train with --test.")
    if bool(flags["train"]) != bool(flags["test"]):
        raise RecomboError("--train and --test go together. Give both files.")
    parsers = {"bins": parse_bins, "bounds": _parse_bounds, "descriptors": _parse_descriptors}
    options = {}
    for name, value in given.items():
        if not flags["data"] and name not in _FLAGS_WITHOUT_DATA:
            raise RecomboError(f"--{name} needs --data.")
        key = {"data": "data.path", "possible": "predict.possible"}.get(name, f"data.{name}")
        options[key] = parsers.get(name, ",".join)(value) if isinstance(value, list) else value
    options = czsl_settings(options | parse_assignments(assignments), Path())
    if flags["data"] and not options.get("data.factors"):
        raise RecomboError("--data needs --factors, as in --factors digit,speaker.")
    return options


def parse_bins(flags: list[str]) -> dict[str, Any]:
    """Parse --bins flags. `dose=4` is a bin count; `dose=1,10` and `dose=[5]` are bin edges."""
    return _parse_numbers("--bins", flags, "dose=4, or dose=1,10 for the edges")


def _parse_bounds(flags: list[str]) -> dict[str, Any]:
    return _parse_numbers("--bounds", flags, "yield=0,100, or rate=0,inf")


def _parse_numbers(option: str, flags: list[str], example: str) -> dict[str, Any]:
    """NAME=INTEGER or NAME=NUMBER,NUMBER..., in which an infinite number becomes None."""
    values: dict[str, Any] = {}
    for flag in flags:
        name, _, text = (part.strip() for part in flag.rpartition("="))
        try:
            numbers = [float(number) for number in text.strip("[],").split(",")]
        except ValueError:
            numbers = []
        if not name or not numbers or name in values:
            raise RecomboError(f"{option} {flag} should be as in {example}, once for a column.")
        finite = [None if math.isinf(number) else number for number in numbers]
        values[name] = int(text) if text.isdigit() else finite
    return values


def _parse_descriptors(flags: list[str]) -> dict[str, str] | str:
    """Parse --descriptors flags: FACTOR=FILE any number of times, or one folder."""
    if len(flags) == 1 and ("=" not in flags[0] or Path(flags[0]).is_dir()):
        return flags[0]
    files = {}
    for flag in flags:
        factor, _, path = flag.partition("=")
        if not (factor and path) or factor in files:
            raise RecomboError(f"--descriptors {flag} should be FACTOR=FILE, once for a factor.")
        files[factor] = path
    return files


def _tuned_options(source: Path, changes: dict[str, Any]) -> dict[str, Any]:
    """Read the params.yaml in `source`, apply its best.yaml, and make file paths absolute."""
    best = source / "outputs/tune/best.yaml"
    if not best.is_file():
        raise RecomboError(f"{best} is missing. Run `recombo tune` in {source} first.")
    settings = load_settings(source / "params.yaml", flatten_params(read_params(best)))
    paths = settings.files
    if (source / settings.embed.model / "config.json").is_file():
        paths["embed.model"] = settings.embed.model
    options = flatten_params(settings.to_params())
    options |= {key: os.path.abspath(source / Path(p).expanduser()) for key, p in paths.items()}
    # Another data set has its own factors, split and files.
    has_own_data = any(changes.get(f"data.{key}") for key in ("path", "train", "task"))
    dropped = ("data.", "split.", "predict.possible") if has_own_data else ()
    return {key: value for key, value in options.items() if not key.startswith(dropped)}


def _copy_plugins(source: Path, folder: Path) -> None:
    for path in Study(source, load_settings(source / "params.yaml")).plugin_sources():
        if path.parent == source and not (folder / path.name).exists():
            (shutil.copytree if path.is_dir() else shutil.copy)(path, folder / path.name)


def create_study(folder: Path, options: dict[str, Any], source: Path | None = None) -> None:
    """Write params.yaml from `options`, which has dotted keys, and set up git and DVC.

    The options change the tuned settings of the study in `source`, if there is one.
    """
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
    if source:
        options = _tuned_options(source, options) | options
    for key, path in settings_from(options).files.items():
        options[key] = _path_for_params(Path(path), folder)
    study = Study(folder, settings_from(options))
    save_settings(folder / "params.yaml", study.settings)
    if source:
        _copy_plugins(source, folder)
    prepare_repository(study)


def prepare_repository(study: Study) -> None:
    """Create any missing git and DVC files. A copied or archived study may have lost its .git."""
    folder = study.folder
    refresh_graph(study)
    _link_sibling_data(study)
    if not (folder / ".dvc/config").exists():
        for name, patterns in _IGNORE_PATTERNS.items():
            _append_missing_lines(folder / name, patterns)
        write_text(folder / ".dvc/config", _DVC_CONFIG)
    if not shutil.which("git"):
        if not (folder / ".dvc/config.local").exists():
            write_text(folder / ".dvc/config.local", "[core]\n    no_scm = true\n")
    # Exit status 1 means that the folder is inside a repository that does not ignore it.
    elif (
        not (folder / ".git").exists()
        and _run_git(folder, "check-ignore", "-q", "params.yaml") != 1
    ):
        # `dvc exp run` needs a first commit, even where git has no identity yet.
        _run_git(folder, "init")
        tracked = ["params.yaml", "dvc.yaml", ".dvc/config", *_IGNORE_PATTERNS]
        _run_git(folder, "add", *(name for name in tracked if (folder / name).exists()))
        identity = []
        if _run_git(folder, "config", "user.email") != 0:
            identity = ["-c", "user.name=recombo", "-c", "user.email=recombo@localhost"]
        _run_git(folder, *identity, "commit", "-m", "Start a recombo study")


def _link_sibling_data(study: Study) -> None:
    """Add symlinks so that a path like ../rows.csv also works in DVC's copies of the study."""
    for path in [*data_paths(study), *possible_dependencies(study)]:
        parts = Path(path).parts
        if len(parts) > 1 and parts[0] == ".." and parts[1] != "..":
            for experiment_folder in _EXPERIMENT_FOLDERS:
                link = study.folder / experiment_folder / parts[1]
                if not os.path.lexists(link):
                    link.parent.mkdir(parents=True, exist_ok=True)
                    up_to_study = [".."] * len(Path(experiment_folder).parts)
                    link.symlink_to(Path(*up_to_study, "..", parts[1]))


def _append_missing_lines(path: Path, patterns: list[str]) -> None:
    existing_lines = path.read_bytes().splitlines() if path.exists() else []
    path.parent.mkdir(exist_ok=True)
    with path.open("a") as file:
        if existing_lines:
            file.write("\n")
        for pattern in patterns:
            if pattern.encode() not in existing_lines:
                file.write(f"{pattern}\n")


def _run_git(folder: Path, *arguments: str) -> int:
    return subprocess.run(["git", *arguments], cwd=folder, capture_output=True).returncode


def _path_for_params(path: Path, folder: Path) -> str:
    """Check that a path from the command line exists, and return it as params.yaml stores it."""
    path = Path(os.path.abspath(path.expanduser()))
    if not path.exists():
        raise RecomboError(f"{path} does not exist. Check the path.")
    return portable_path(folder, path)
