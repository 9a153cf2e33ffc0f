"""The split format: plain Arrow columns, with the schema and format version in the metadata."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from recombo.data.schema import Samples, Schema
from recombo.errors import RecomboError
from recombo.files import replacing

FORMAT_VERSION = 1
_METADATA_KEY = b"recombo"
_ROW_GROUP_VALUES = 1 << 23


def write_samples(path: Path, samples: Samples) -> None:
    schema = samples.schema
    width = math.prod(schema.input.shape)
    sources = pa.FixedSizeListArray.from_arrays(
        pa.array(samples.sources.ravel(), pa.string()), samples.sources.shape[1]
    )
    columns = {"id": pa.array(samples.ids, pa.string()), "sources": sources}
    for k, (factor, levels) in enumerate(schema.factors.items()):
        columns[factor] = pa.array(levels, pa.string()).take(samples.labels[:, k])
    columns["input"] = pa.FixedSizeListArray.from_arrays(pa.array(samples.inputs.ravel()), width)
    metadata = json.dumps({"format_version": FORMAT_VERSION, "schema": schema.to_json()})
    with replacing(path) as partial:
        pq.write_table(
            pa.table(columns, metadata={_METADATA_KEY: metadata}),
            partial,
            row_group_size=max(1, _ROW_GROUP_VALUES // width),
            compression="zstd",
            write_page_checksum=True,
        )


@contextmanager
def opened(path: Path) -> Iterator[pq.ParquetFile]:
    """Any Parquet file. Damage met while it is open becomes a clear error."""
    if not path.is_file():
        raise RecomboError(f"{path} is missing. If it is a split, `recombo run` makes it.")
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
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


def read_schema(path: Path) -> Schema:
    with opened(path) as file:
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


def read_inputs(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """The ids and inputs of a split, whether or not it still has its labels."""
    spec = read_schema(path).input
    with opened(path) as file:
        _require(file, ["id", "input"], path)
        inputs = np.empty((file.metadata.num_rows, *spec.shape), spec.dtype)
        filled = 0
        # A row group at a time: Arrow's decoding needs many times the size of the values.
        for group in range(file.num_row_groups):
            column = file.read_row_group(group, ["input"])["input"]
            values = pc.list_flatten(column).to_numpy()
            if values.size != len(column) * math.prod(spec.shape):
                raise RecomboError(f"{path} is damaged: its inputs are not of shape {spec.shape}.")
            inputs[filled : filled + len(column)] = values.reshape(-1, *spec.shape)
            filled += len(column)
        return file.read(["id"])["id"].to_numpy(), inputs


def read_labels(path: Path) -> np.ndarray:
    factors = read_schema(path).factors
    with opened(path) as file:
        _require(file, list(factors), path)
        table = file.read(list(factors))
        columns = [pc.index_in(table[name], pa.array(factors[name])) for name in factors]
    for name, column in zip(factors, columns, strict=True):
        if column.null_count:
            raise RecomboError(f"{path} is damaged: {name} holds a level that its schema lacks.")
    return np.stack([column.to_numpy() for column in columns], 1).astype(np.int64)


def read_samples(path: Path) -> Samples:
    ids, inputs = read_inputs(path)
    with opened(path) as file:
        _require(file, ["sources"], path)
        flat = pc.list_flatten(file.read(["sources"])["sources"]).to_numpy()
    sources = flat.reshape(len(ids), -1 if len(ids) else 1)
    return Samples(read_schema(path), ids, sources, read_labels(path), inputs)


def _require(file: pq.ParquetFile, columns: list[str], path: Path) -> None:
    missing = [name for name in columns if name not in file.schema_arrow.names]
    if missing:
        raise RecomboError(f"{path} is damaged: it lacks the column {', '.join(missing)}.")
