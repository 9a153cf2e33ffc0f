"""Opens a file or a folder. Training and prediction both come this way."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from recombo.core.errors import RecomboError
from recombo.data.readers import annotated, arrays
from recombo.data.readers.folders import open_folder
from recombo.data.readers.request import Request
from recombo.data.readers.source import Source
from recombo.data.readers.table_files import read_table


def open_path(
    path: Path,
    request: Request,
    factors: Sequence[str] = (),
    pattern: str | None = None,
    labels: Path | None = None,
) -> Source:
    suffix = path.suffix.lower()
    if not os.path.exists(path):
        raise RecomboError(f"{str(path)[:300]} does not exist. Check the path.")
    if path.is_dir():
        return open_folder(path, request, pattern, labels)
    if pattern:
        raise RecomboError(f"data.pattern reads file names, but {path} is not a folder.")
    if suffix in arrays.ARRAY_SUFFIXES:
        if suffix in arrays.HDF5_SUFFIXES and annotated.is_anndata_file(path):
            source = annotated.open_anndata_file(path, request)
        else:
            own = replace(request, columns=()) if labels or request.is_new else request
            source = arrays.open_arrays(path, own, factors)
        return _labelled(source, labels, request, factors) if labels else source
    if labels:
        raise RecomboError(f"data.labels is for folders and arrays; {path} must hold its labels.")
    if suffix in request.suffixes:
        return Source(str(path), items=[path], ids=[str(path)], folder=Path())
    return Source.of_table(read_table(path, request), path.parent)


def _labelled(source: Source, labels: Path, request: Request, factors: Sequence[str]) -> Source:
    if labels.suffix.lower() in arrays.ARRAY_SUFFIXES:
        table = arrays.read_label_arrays(labels, len(source), request, factors)
    elif len(table := read_table(labels, request)) < len(source):
        # A row that lacks every label is blank.
        whole = read_table(labels, replace(request, keeps_blank_rows=True))
        table = whole if len(whole) == len(source) else table
    if table is None or len(table) != len(source):
        raise RecomboError(
            f"{source.name} has {len(source)} rows, but {labels} has {len(table or ())} rows of "
            "labels. Give data.labels (--labels) a table with one row for each."
        )
    return replace(source, table=table, notes=[*source.notes, *table.notes])
