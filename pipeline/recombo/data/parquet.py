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
# Small row groups let a stream mix many of them in little memory.
_GROUP_VALUES, _GROUP_ROWS = 1 << 20, 4096

Source = Path | Storage


def write_samples(path: Path, samples: Samples) -> None:
    write_parts(path, iter([samples]))


def write_parts(path: Path, parts: Iterator[Samples]) -> None:
    first = next(parts)
    schema = first.schema
    size = min(_GROUP_ROWS, max(1, _GROUP_VALUES // math.prod(schema.input.shape)))
    stored = {"format_version": FORMAT_VERSION if schema.target else 1, "schema": schema.to_json()}
    layout = _table(first.take(slice(0))).schema.with_metadata({_METADATA_KEY: json.dumps(stored)})
    with (
        replacing(path) as partial,
        pq.ParquetWriter(partial, layout, compression="zstd", write_page_checksum=True) as writer,
    ):
        for samples in chain([first], parts):
            for at in range(0, max(len(samples), 1), size):
                writer.write_table(_table(samples.take(slice(at, at + size))))


def _table(samples: Samples) -> pa.Table:
    def lists(rows: AnyRows, kind: Any = None) -> pa.Array:
        values = pa.array(np.asarray(rows).ravel(), kind)
        return pa.FixedSizeListArray.from_arrays(values, math.prod(rows.shape[1:]))

    columns = {"id": pa.array(samples.ids, pa.string())}
    columns["sources"] = lists(samples.sources, pa.string())
    for k, (factor, levels) in enumerate(samples.schema.factors.items()):
        own = samples.labels[:, k]
        columns[factor] = pa.array(levels, pa.string()).take(pa.array(own, mask=own < 0))
    columns["input"] = lists(samples.inputs)
    if target := samples.schema.target:
        is_text = target.kind == "sequence"
        columns["target"] = (
            pa.array(samples.targets, pa.string()) if is_text else lists(samples.targets)
        )
    return pa.table(columns)


@contextmanager
def opened(path: Source) -> Iterator[pq.ParquetFile]:
    """Any Parquet file. Damage met while it is open becomes a clear error."""
    if not path.exists():
        raise RecomboError(f"{path} is missing. If it is a split, `recombo run` makes it.")
    with ExitStack() as stack:
        filesystem: Any = None
        place: Source | str = path
        if isinstance(path, Storage):
            filesystem, place = stack.enter_context(path.opened())
        try:
            with pq.ParquetFile(
                place, filesystem=filesystem, page_checksum_verification=True
            ) as file:
                yield file
        except (pa.ArrowException, OSError, UnicodeDecodeError, KeyError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise RecomboError(
                f"{path} is damaged or not a Parquet file ({cause}). "
                "Restore it; if it is a split, `recombo run` does that."
            ) from error


def is_split_file(path: Path) -> bool:
    with opened(path) as file:
        return _METADATA_KEY in (file.schema_arrow.metadata or {})


def read_schema(path: Source) -> Schema:
    with opened(path) as file:
        return _schema(file, path)


def _schema(file: pq.ParquetFile, path: Source) -> Schema:
    text = (file.schema_arrow.metadata or {}).get(_METADATA_KEY)
    if text is None:
        raise RecomboError(f"{path} lacks recombo's metadata. `recombo run` makes the splits.")
    try:
        stored = json.loads(text)
        if stored["format_version"] > FORMAT_VERSION:
            raise RecomboError(
                f"{path} has split format {stored['format_version']}, and this recombo reads "
                f"up to {FORMAT_VERSION}. Upgrade recombo."
            )
        return Schema.from_json(stored["schema"])
    except (ValueError, KeyError, TypeError) as error:
        raise RecomboError(f"{path} has damaged metadata ({error!r}). Restore it.") from error


def group_sizes(path: Source) -> list[int]:
    with opened(path) as file:
        return [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]


def read_inputs(path: Source, groups: Sequence[int] | None = None) -> AnyRows:
    """The inputs of some row groups or all, whether or not the split still has its labels."""
    with opened(path) as file:
        return collect(_arrays(file, "input", _schema(file, path).input, groups, path))


def read_ids(path: Source) -> np.ndarray:
    with opened(path) as file:
        return np.asarray(_columns(file, ["id"], None, path)["id"].to_numpy())


def read_samples(
    path: Source, groups: Sequence[int] | None = None, with_inputs: bool = True
) -> Samples:
    with opened(path) as file:
        schema = _schema(file, path)
        table = _columns(file, ["id", "sources", *schema.factors], groups, path)
        rows = table.num_rows
        sources = pc.list_flatten(table["sources"]).to_numpy().reshape(rows, -1 if rows else 1)
        inputs = np.zeros((rows, 0))
        if with_inputs:
            inputs = np.concatenate([*_arrays(file, "input", schema.input, groups, path)])
        targets = None
        if schema.target and schema.target.kind == "sequence":
            targets = _columns(file, ["target"], groups, path)["target"].to_numpy()
        elif schema.target:
            targets = np.concatenate([*_arrays(file, "target", schema.target, groups, path)])
        labels = _labels(table, schema, path)
        return Samples(schema, table["id"].to_numpy(), sources, labels, inputs, targets)


def label_blocks(path: Source) -> Iterator[np.ndarray]:
    with opened(path) as file:
        schema = _schema(file, path)
        for group in range(file.num_row_groups):
            yield _labels(_columns(file, list(schema.factors), [group], path), schema, path)


def _labels(table: pa.Table, schema: Schema, path: Source) -> np.ndarray:
    labels = np.zeros((table.num_rows, len(schema.factors)), np.int64)
    for k, (name, levels) in enumerate(schema.factors.items()):
        column = pc.index_in(table[name], pa.array(levels))
        may_lack = table[name].null_count if path.name == f"{PARTLY_LABELLED}.parquet" else 0
        if column.null_count > may_lack:
            raise RecomboError(f"{path} is damaged: {name} holds a level that its schema lacks.")
        labels[:, k] = column.fill_null(-1).to_numpy()
    return labels


def _arrays(
    file: pq.ParquetFile, name: str, spec: InputSpec, groups: Sequence[int] | None, path: Source
) -> Iterator[np.ndarray]:
    """A row group at a time: Arrow's decoding needs many times the size of the values."""
    yield np.zeros((0, *spec.shape), spec.dtype)
    for group in range(file.num_row_groups) if groups is None else groups:
        column = _columns(file, [name], [group], path)[name]
        values = pc.list_flatten(column).to_numpy()
        if values.size != len(column) * math.prod(spec.shape):
            raise RecomboError(f"{path} is damaged: its {name}s are not of shape {spec.shape}.")
        yield values.reshape(-1, *spec.shape).astype(spec.dtype)


def _columns(
    file: pq.ParquetFile, names: list[str], groups: Sequence[int] | None, path: Source
) -> pa.Table:
    if missing := [name for name in names if name not in file.schema_arrow.names]:
        raise RecomboError(f"{path} is damaged: it lacks the column {', '.join(missing)}.")
    chosen = range(file.num_row_groups) if groups is None else groups
    return file.read_row_groups(chosen, names, use_threads=False)
