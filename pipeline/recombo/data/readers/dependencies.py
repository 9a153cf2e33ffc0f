"""The files that a user's data leads to, beyond those that the settings name."""

import os
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from recombo.core.errors import RecomboError
from recombo.core.settings import Data
from recombo.data.readers.arrays import ARRAY_SUFFIXES
from recombo.data.readers.folders import files_under
from recombo.data.readers.load import open_source, request_for
from recombo.data.readers.request import Request


def further_files(data: Data, study: Path) -> list[Path]:
    """Those that a manifest lists outside data.path, and those in a linked folder, into which DVC
    does not look. A folder stands for its files if it holds little else."""
    if data.path is None or Path(data.path).suffix.lower() in ARRAY_SUFFIXES:
        return []
    root, request = Path(os.path.normpath(study / Path(data.path).expanduser())), request_for(data)
    files = files_under(root) if root.is_dir() else []
    # Whatever is wrong with the data, `generate` will say.
    with suppress(RecomboError):
        if not (data.text or data.pattern) and _paths(data, replace(request, peeks=True), study):
            files += _paths(data, request, study)
    by_folder = defaultdict(set)
    for file in files:
        by_folder[file.parent].add(file)
    found = []
    for folder, own in sorted(by_folder.items()):
        if folder.is_relative_to(root) and folder.resolve() == root.resolve() / folder.relative_to(
            root
        ):
            continue
        entries = list(folder.iterdir())
        is_theirs = 2 * len(own) >= len(entries) and not any(map(Path.is_dir, entries))
        found += [folder] if is_theirs and folder.resolve() != study.resolve() else sorted(own)
    return found


def _paths(data: Data, request: Request, study: Path) -> list[Path]:
    return [
        item for item in open_source(data, request, study).items or () if isinstance(item, Path)
    ]
