"""Convert new, unlabelled inputs exactly as the training data was converted."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from recombo.core.errors import RecomboError
from recombo.data import parquet
from recombo.data.dataset import Inputs
from recombo.data.kinds import KINDS
from recombo.data.kinds.base import Kind
from recombo.data.loading.non_data import flag_non_data
from recombo.data.readers.arrays import ARRAY_SUFFIXES
from recombo.data.readers.folders import open_path
from recombo.data.readers.media import paths_forbidden_error
from recombo.data.readers.objects import open_object
from recombo.data.readers.table import Request, Table
from recombo.data.readers.table_files import TABLE_READERS
from recombo.data.readers.text_files import suffix_of
from recombo.data.schema import InputSpec


def convert_inputs(inputs: Any, spec: InputSpec, reads_paths: bool = True) -> Inputs:
    """Convert a path, DataFrame, array, AnnData, list of items or single item to `spec`.

    With `reads_paths=False`, inputs that name a file on this machine are never opened.
    """
    kind = KINDS[spec.kind]
    reading = spec.options.get("reading", {})
    request = Request(
        columns=kind.expected_columns(spec),
        features=[reading[key] for key in ("array", "column") if key in reading],
        sheet=reading.get("sheet"),
        encoding=reading.get("encoding"),
        suffixes=kind.suffixes,
        recognises=kind.recognises,
        for_prediction=True,
        keeps_blank_rows=kind.keeps_blank_rows,
    )
    if isinstance(inputs, np.ndarray) and inputs.ndim == 0:
        inputs = inputs.item()
    if not _is_path(inputs, kind, reads_paths):
        source = open_object(inputs, request, Path() if reads_paths else None)
    elif not reads_paths:
        raise paths_forbidden_error("The input is a path")
    else:
        path = Path(os.path.expanduser(inputs))
        is_file = os.path.isfile(path)
        if is_file and path.suffix.lower() == ".parquet" and parquet.is_split_file(path):
            return _read_split(path, spec)
        kind_source = kind.open_file(path, request, spec) if is_file else None
        source = open_path(path, request) if kind_source is None else kind_source
    # Notes on how a file was read are for `recombo check`. Only those of the conversion are kept.
    source = replace(kind.select_inputs(source, request, spec), notes=[])
    rows = kind.convert(source, spec)
    is_blank = flag_non_data(source, rows, spec, source.notes)
    # Keep the ids unchanged, even duplicates, so that predictions can be joined to their rows.
    ids = source.given_ids() or source.numbered_ids()
    originals = kind.originals(source, spec)
    return Inputs(ids, rows, is_blank, originals, source.index, source.notes, source.table)


def _is_path(inputs: Any, kind: Kind, reads_paths: bool) -> bool:
    """Return whether `inputs` is a path. For text kinds, a string may instead be the input."""
    if isinstance(inputs, str) and not inputs:
        return False
    if not (isinstance(inputs, str) and kind.accepts_text):
        return isinstance(inputs, str | os.PathLike)
    if not reads_paths or "\0" in inputs:
        return False
    data_suffixes = {*TABLE_READERS, *ARRAY_SUFFIXES}
    is_file_name = re.fullmatch(r"\S+", inputs) and suffix_of(Path(inputs)) in data_suffixes
    has_shards = os.path.isdir(inputs) and any(Path(inputs).glob("*.parquet"))
    return bool(is_file_name or has_shards or os.path.isfile(inputs))


def _read_split(path: Path, spec: InputSpec) -> Inputs:
    """Read a split file written by recombo, whose inputs must already match `spec`."""

    def conversion(input_spec: InputSpec) -> tuple[Any, ...]:
        return input_spec.kind, input_spec.shape, {**input_spec.options, "reading": None}

    schema = parquet.read_schema(path)
    file_spec = schema.input
    if conversion(file_spec) != conversion(spec):
        raise RecomboError(
            f"{path} holds {file_spec.kind} inputs of shape {file_spec.shape}, converted for "
            f"another study. This model takes {spec.kind} of shape {spec.shape}: give it the raw "
            "files."
        )
    ids = list(parquet.read_ids(path))
    columns = {"id": "id", **{factor: factor for factor in schema.factors}}
    if schema.session:
        columns[parquet.SESSION_COLUMN] = schema.session
    with parquet.open_parquet(path) as file:
        stored = file.read([name for name in columns if name in file.schema_arrow.names])
    labels = {columns[name]: stored[name].combine_chunks() for name in stored.column_names}
    # The study has scored every row of its splits, so none counts as blank.
    is_blank = np.zeros(len(ids), bool)
    return Inputs(
        ids, parquet.read_inputs(path), is_blank, table=Table.from_columns(str(path), labels)
    )
