"""Converts new, unlabelled inputs exactly as the training data was converted."""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from recombo.core.errors import RecomboError
from recombo.data import parquet
from recombo.data.dataset import Inputs
from recombo.data.kinds import KINDS, Kind
from recombo.data.readers.arrays import ARRAY_SUFFIXES
from recombo.data.readers.media import refusal_of_paths
from recombo.data.readers.objects import open_object
from recombo.data.readers.paths import open_path
from recombo.data.readers.request import Request
from recombo.data.readers.table_files import TABLE_READERS
from recombo.data.readers.text_files import suffix_of
from recombo.data.schema import InputSpec


def convert_inputs(given: Any, spec: InputSpec, reads_paths: bool = True) -> Inputs:
    """`given` is a path, a frame, an array, an AnnData, a list of items, or one item."""
    kind, reading = KINDS[spec.kind], spec.options.get("reading", {})
    request = Request(
        kind.expected_columns(spec),
        [reading[key] for key in ("array", "column") if key in reading],
        reading.get("sheet"),
        reading.get("encoding"),
        kind.suffixes,
        kind.recognises,
        is_new=True,
        keeps_blank_rows=kind.keeps_blank_rows,
    )
    given = given.item() if isinstance(given, np.ndarray) and not given.ndim else given
    if not _is_path(given, kind, reads_paths):
        source = open_object(given, request, Path() if reads_paths else None)
    elif not reads_paths:
        raise refusal_of_paths("The input is a path")
    else:
        path = Path(os.path.expanduser(given))
        is_file = os.path.isfile(path)
        if is_file and path.suffix.lower() == ".parquet" and parquet.is_split_file(path):
            return _of_split(path, spec)
        own = kind.open_own(path, request, spec) if is_file else None
        source = open_path(path, request) if own is None else own
    source = kind.select(source, request, spec)
    stored = kind.convert(source, spec)
    # Ids are kept as they are, repeats and all, so that predictions join back to their rows.
    ids = source.own_ids() or source.ids or source.numbered_ids()
    return Inputs(ids, stored, kind.originals(source, spec), source.index)


def _is_path(given: Any, kind: Kind, reads_paths: bool) -> bool:
    if isinstance(given, str) and not given:
        return False
    if not (isinstance(given, str) and kind.is_written):
        return isinstance(given, str | os.PathLike)
    if not reads_paths or "\0" in given:
        return False
    is_named = re.fullmatch(r"\S+", given) and suffix_of(Path(given)) in {
        *TABLE_READERS,
        *ARRAY_SUFFIXES,
    }
    has_shards = os.path.isdir(given) and any(Path(given).glob("*.parquet"))
    return bool(is_named or has_shards or os.path.isfile(given))


def _of_split(path: Path, spec: InputSpec) -> Inputs:
    def conversion(own: InputSpec) -> tuple[Any, ...]:
        return own.kind, own.shape, {**own.options, "reading": None}

    theirs = parquet.read_schema(path).input
    if conversion(theirs) != conversion(spec):
        raise RecomboError(
            f"{path} holds {theirs.kind} inputs of shape {theirs.shape}, converted for another "
            f"study. This model takes {spec.kind} of shape {spec.shape}: give it the raw files."
        )
    return Inputs(list(parquet.read_ids(path)), parquet.read_inputs(path))
