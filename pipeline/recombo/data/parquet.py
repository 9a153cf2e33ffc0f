"""The split format: plain Arrow columns, with the schema and format version in the metadata."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from recombo.core.errors import RecomboError
from recombo.core.files import replacing
from recombo.core.storage import Storage
from recombo.data.lazy import AnyRows, collect
from recombo.data.schema import PARTLY_LABELLED, InputSpec, Samples, Schema

# Version 2 adds the column `target`. A split without one is still written as version 1.
FORMAT_VERSION = 2
_METADATA_KEY = b"recombo"
# Only data with `data.session` has this column.
SESSION_COLUMN = "recombo_session"
# Small row groups let a streaming reader shuffle many of them in little memory.
_MAX_GROUP_VALUES = 1 << 20
_MAX_GROUP_ROWS = 4096

Source = Path | Storage


def write_parts(path: Path, parts: Iterator[Samples]) -> None:
    """Writes one or more chunks of a split to a single file, atomically."""
    first = next(parts)
    schema = first.schema
    group_rows = min(_MAX_GROUP_ROWS, max(1, _MAX_GROUP_VALUES // math.prod(schema.input.shape)))
    version = FORMAT_VERSION if schema.target else 1
    metadata = {_METADATA_KEY: json.dumps({"format_version": version, "schema": schema.to_json()})}
    layout = _to_table(first.take(slice(0))).schema.with_metadata(metadata)
    options = {"compression": "zstd", "write_page_checksum": True}
    # Dictionary encoding makes floats larger, and several times slower to write.
    options["use_dictionary"] = schema.input.dtype != np.float32
    with replacing(path) as partial, pq.ParquetWriter(partial, layout, **options) as writer:
        for samples in chain([first], parts):
            for start in range(0, max(len(samples), 1), group_rows):
                writer.write_table(_to_table(samples.take(slice(start, start + group_rows))))


def _to_table(samples: Samples) -> pa.Table:
    def list_column(rows: AnyRows, arrow_type: Any = None) -> pa.Array:
        values = pa.array(np.asarray(rows).ravel(), arrow_type)
        return pa.FixedSizeListArray.from_arrays(values, math.prod(rows.shape[1:]))

    columns = {"id": pa.array(samples.ids, pa.string())}
    columns["sources"] = list_column(samples.sources, pa.string())
    for k, (factor, levels) in enumerate(samples.schema.factors.items()):
        labels = samples.labels[:, k]
        columns[factor] = pa.array(levels, pa.string()).take(pa.array(labels, mask=labels < 0))
    if samples.sessions is not None:
        columns[SESSION_COLUMN] = pa.array(samples.sessions, pa.string())
    columns["input"] = list_column(samples.inputs)
    target = samples.schema.target
    if target and target.kind == "sequence":
        columns["target"] = pa.array(samples.targets, pa.string())
    elif target:
        columns["target"] = list_column(samples.targets)
    return pa.table(columns)


@contextmanager
def open_parquet(path: Source) -> Iterator[pq.ParquetFile]:
    """Opens any Parquet file. Read errors inside the `with` block are raised as RecomboError."""
    if not path.exists():
        raise RecomboError(f"{path} is missing. If it is a split, `recombo run` makes it.")
    with ExitStack() as stack:
        filesystem: Any = None
        location: Source | str = path
        if isinstance(path, Storage):
            filesystem, location = stack.enter_context(path.open_filesystem())
        try:
            with pq.ParquetFile(
                location, filesystem=filesystem, page_checksum_verification=True
            ) as file:
                yield file
        except (pa.ArrowException, OSError, ValueError, KeyError, TypeError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise RecomboError(
                f"{path} is damaged or not a Parquet file ({cause}). "
                "Restore it; if it is a split, `recombo run` does that."
            ) from error


def is_split_file(path: Path) -> bool:
    with open_parquet(path) as file:
        return _METADATA_KEY in (file.schema_arrow.metadata or {})


def read_schema(path: Source) -> Schema:
    with open_parquet(path) as file:
        return _parse_schema(file, path)


def _parse_schema(file: pq.ParquetFile, path: Source) -> Schema:
    text = (file.schema_arrow.metadata or {}).get(_METADATA_KEY)
    if text is None:
        raise RecomboError(f"{path} lacks recombo's metadata. `recombo run` makes the splits.")
    metadata = json.loads(text)
    if metadata["format_version"] > FORMAT_VERSION:
        raise RecomboError(
            f"{path} has split format {metadata['format_version']}, and this recombo reads up to "
            f"{FORMAT_VERSION}. Upgrade recombo."
        )
    return Schema.from_json(metadata["schema"])


def group_sizes(path: Source) -> list[int]:
    """The number of rows in each row group."""
    with open_parquet(path) as file:
        return [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]


def read_inputs(path: Source, groups: Sequence[int] | None = None) -> AnyRows:
    """Reads the inputs of the given row groups (default: all). The labels may be absent."""
    with open_parquet(path) as file:
        spec = _parse_schema(file, path).input
        tables = _read_groups(file, ["input"], groups)
        return collect(_decode_arrays(table["input"], spec) for table in tables)


def read_ids(path: Source, groups: Sequence[int] | None = None) -> np.ndarray:
    with open_parquet(path) as file:
        return np.concatenate([t["id"].to_numpy() for t in _read_groups(file, ["id"], groups)])


def read_samples(
    path: Source, groups: Sequence[int] | None = None, with_inputs: bool = True
) -> Samples:
    """Reads the given row groups (default: all). Skipped inputs have the shape (rows, 0)."""
    return Samples.concatenate(list(read_parts(path, groups, with_inputs)))


def read_parts(
    path: Source, groups: Sequence[int] | None = None, with_inputs: bool = True
) -> Iterator[Samples]:
    """Like `read_samples`, but yields one row group at a time."""
    with open_parquet(path) as file:
        schema = _parse_schema(file, path)
        names = [name for name in file.schema_arrow.names if with_inputs or name != "input"]
        for table in _read_groups(file, names, groups):
            rows = table.num_rows
            sources = pc.list_flatten(table["sources"]).to_numpy().reshape(rows, -1 if rows else 1)
            inputs = np.zeros((rows, 0))
            if with_inputs:
                inputs = _decode_arrays(table["input"], schema.input)
            targets = _decode_arrays(table["target"], schema.target) if schema.target else None
            sessions = table[SESSION_COLUMN].to_numpy() if SESSION_COLUMN in names else None
            labels = _decode_labels(table, schema, path)
            yield Samples(
                schema, table["id"].to_numpy(), sources, labels, inputs, targets, sessions
            )


def _decode_labels(table: pa.Table, schema: Schema, path: Source) -> np.ndarray:
    """Level indices, shape (rows, factors). Only the partly labelled split may have nulls (-1)."""
    labels = np.zeros((table.num_rows, len(schema.factors)), np.int64)
    for k, (name, levels) in enumerate(schema.factors.items()):
        column = pc.index_in(table[name], pa.array(levels))
        max_nulls = table[name].null_count if path.name == f"{PARTLY_LABELLED}.parquet" else 0
        if column.null_count > max_nulls:
            raise RecomboError(f"{path} is damaged: {name} holds a level that its schema lacks.")
        labels[:, k] = column.fill_null(-1).to_numpy()
    return labels


def _decode_arrays(column: pa.ChunkedArray, spec: InputSpec) -> np.ndarray:
    """Converts a column to (rows, *spec.shape). A sequence's target stays text, shape (rows,)."""
    if column.type == pa.string():
        return np.asarray(column.to_numpy())
    values = pc.list_flatten(column).to_numpy()
    return np.array(values.reshape(len(column), *spec.shape), spec.dtype)


def _read_groups(
    file: pq.ParquetFile, names: list[str], groups: Sequence[int] | None
) -> Iterator[pa.Table]:
    """Yields each row group, or one empty table. Decoding takes many times a group's size."""
    indices = range(file.num_row_groups) if groups is None else groups
    for group in [[index] for index in indices] or [[]]:
        yield file.read_row_groups(group, names, use_threads=False)
