"""Find the data files that DVC must track in addition to those named in the settings."""

import os
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from recombo.core.errors import RecomboError
from recombo.core.settings import Data
from recombo.data.loading.files import build_request, open_source
from recombo.data.readers.annotated import ZARR_SUFFIX
from recombo.data.readers.arrays import ARRAY_SUFFIXES
from recombo.data.readers.folders import files_under
from recombo.data.readers.request import Request


def extra_dependencies(data: Data, study: Path) -> list[Path]:
    """Return the data files that DVC would miss by tracking only `data.path`.

    These are files that a manifest lists outside `data.path`, and files in symlinked folders,
    which DVC does not follow. A folder is returned in place of its files if it holds little else.
    """
    if data.path is None or data.outcome:
        return []
    if Path(data.path).suffix.lower() in {*ARRAY_SUFFIXES, ZARR_SUFFIX}:
        return []
    root = Path(os.path.normpath(study / Path(data.path).expanduser()))
    request = build_request(data)
    files = files_under(root) if root.is_dir() else []
    if not (data.text or data.pattern):
        # The `generate` stage reports any problem with the data.
        with suppress(RecomboError):
            # Read the whole table only if its first rows name files.
            if _input_paths(data, replace(request, first_batch_only=True), study):
                files += _input_paths(data, request, study)
    files_by_folder = defaultdict(set)
    for file in files:
        files_by_folder[file.parent].add(file)
    dependencies = []
    for folder, data_files in sorted(files_by_folder.items()):
        if _is_inside_without_symlinks(folder, root):
            continue
        entries = list(folder.iterdir())
        is_mostly_data = 2 * len(data_files) >= len(entries) and not any(map(Path.is_dir, entries))
        if is_mostly_data and folder.resolve() != study.resolve():
            dependencies.append(folder)
        else:
            dependencies += sorted(data_files)
    return dependencies


def _is_inside_without_symlinks(folder: Path, root: Path) -> bool:
    if not folder.is_relative_to(root):
        return False
    return folder.resolve() == root.resolve() / folder.relative_to(root)


def _input_paths(data: Data, request: Request, study: Path) -> list[Path]:
    items = open_source(data, request, study).items or ()
    return [item for item in items if isinstance(item, Path)]
