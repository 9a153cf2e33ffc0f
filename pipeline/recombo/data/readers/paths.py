"""Opens a file or a folder of inputs, for both training and prediction."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from recombo.core.errors import RecomboError
from recombo.data.readers import annotated, arrays
from recombo.data.readers.czsl import is_czsl_folder, open_czsl_folder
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
    """Open a folder, an array file, a single image or recording, or a table.

    `pattern` extracts labels from the file names in a folder. `labels` is a separate file of
    labels for a folder or an array file.
    """
    suffix = path.suffix.lower()
    if not os.path.exists(path):
        raise RecomboError(f"{str(path)[:300]} does not exist. Check the path.")
    is_zarr = path.is_dir() and suffix == annotated.ZARR_SUFFIX
    if not (pattern or labels or request.for_prediction) and is_czsl_folder(path):
        return open_czsl_folder(path, request)
    if path.is_dir() and not is_zarr:
        return open_folder(path, request, pattern, labels)
    if pattern:
        raise RecomboError(f"data.pattern reads file names, but {path} is not a folder.")
    if is_zarr or suffix in arrays.ARRAY_SUFFIXES:
        if is_zarr or (suffix in arrays.HDF5_SUFFIXES and annotated.is_anndata_file(path)):
            source = annotated.open_anndata_file(path, request)
        else:
            array_request = (
                replace(request, columns=()) if labels or request.for_prediction else request
            )
            source = arrays.open_arrays(path, array_request, factors)
        return _attach_labels(source, labels, request, factors) if labels else source
    if labels:
        raise RecomboError(f"data.labels is for folders and arrays; {path} must hold its labels.")
    if suffix in request.suffixes:
        return Source(str(path), items=[path], ids=[str(path)], folder=Path())
    return Source.from_table(read_table(path, request), path.parent)


def _attach_labels(
    source: Source, labels: Path, request: Request, factors: Sequence[str]
) -> Source:
    if labels.suffix.lower() in arrays.ARRAY_SUFFIXES:
        table = arrays.read_label_arrays(labels, len(source), request, factors)
    else:
        table = read_table(labels, request)
        if len(table) < len(source):
            # A row that lacks every label is blank, so it may have been skipped.
            with_blank_rows = read_table(labels, replace(request, keeps_blank_rows=True))
            if len(with_blank_rows) == len(source):
                table = with_blank_rows
    if table is None or len(table) != len(source):
        raise RecomboError(
            f"{source.name} has {len(source)} rows, but {labels} has {len(table or ())} rows of "
            "labels. Give data.labels (--labels) a table with one row for each."
        )
    return replace(source, table=table, notes=[*source.notes, *table.notes])
