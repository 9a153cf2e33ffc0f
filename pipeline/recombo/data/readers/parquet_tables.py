"""Reads a Parquet file, or a folder of shards or Hive partitions, as one table."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc

from recombo.core.errors import RecomboError
from recombo.data.limits import check_disk_space
from recombo.data.parquet import open_parquet
from recombo.data.readers import table
from recombo.data.readers.cells import simplify_array
from recombo.data.readers.table import (
    Batch,
    Request,
    Table,
    deduplicate_names,
    format_names,
    normalize_name,
)

PARQUET_SUFFIXES = {".parquet", ".pq"}
_BATCH_BYTES = 8 << 20


@dataclass(frozen=True)
class _Shard:
    """One Parquet file, described by its footer."""

    path: Path
    schema: pa.Schema
    # The Hive partition values in the names of its parent folders, such as site=dry.
    partition: dict[str, str | None]
    n_rows: int
    n_cells: int
    n_bytes: int

    @classmethod
    def from_path(cls, path: Path, root: Path) -> "_Shard":
        partition = {}
        for folder in path.relative_to(root).parts[:-1]:
            key, equals, value = unquote(folder).partition("=")
            if equals:
                partition[key] = None if value == "__HIVE_DEFAULT_PARTITION__" else value
        with open_parquet(path) as file:
            n_cells = n_bytes = 0
            for group in map(file.metadata.row_group, range(file.num_row_groups)):
                n_cells += sum(group.column(i).num_values for i in range(group.num_columns))
                n_bytes += group.total_byte_size
            return cls(path, file.schema_arrow, partition, file.metadata.num_rows, n_cells, n_bytes)

    @property
    def column_names(self) -> list[str]:
        """The stored columns, without an unnamed pandas index, and then the partition keys."""
        names = [name.strip() for name in self.schema.names]
        names = [name for name in names if not re.fullmatch(r"__index_level_\d+__", name)]
        return names + [key for key in self.partition if key not in names]

    def metadata(self, entry: str, *keys: str) -> Any:
        """Look up nested `keys` in a JSON metadata entry. Returns {} if absent or invalid."""
        with suppress(KeyError, ValueError, TypeError, RecursionError):
            value = json.loads((self.schema.metadata or {})[entry.encode()])
            for key in keys:
                value = value[key]
            return value
        return {}

    def iter_batches(self, names: Sequence[str]) -> Iterator[Batch]:
        """Read the named columns. One that is not stored holds its partition value, or nulls."""
        stored_names = {name.strip(): name for name in self.schema.names}
        n_batches = max(1, self.n_bytes / _BATCH_BYTES, self.n_cells / (4 * table.BATCH_CELLS))
        batch_size = max(1, int(self.n_rows / n_batches))
        features = self.metadata("huggingface", "info", "features")
        columns = [stored_names[name] for name in names if name in stored_names]
        with open_parquet(self.path) as file:
            # Read at least one column, to count the rows.
            for records in file.iter_batches(batch_size, columns=columns or self.schema.names[:1]):
                arrays = dict(zip(records.schema.names, records.columns, strict=True))
                batch = {}
                for name in names:
                    if name in stored_names:
                        cells = simplify_array(arrays[stored_names[name]])
                        batch[name] = _decode_class_labels(cells, features.get(name))
                    else:
                        value = pa.scalar(self.partition.get(name), pa.string())
                        batch[name] = pa.repeat(value, len(records))
                yield batch


def _decode_class_labels(cells: pa.Array, feature: Any) -> pa.Array:
    """Replace the indices of a Hugging Face ClassLabel column by names, and -1 by null."""
    names = feature.get("names") if isinstance(feature, dict) else None
    if not names or not pa.types.is_integer(cells.type):
        return cells
    return pa.array(names).take(pc.index_in(cells.cast(pa.int64()), pa.array(range(len(names)))))


def read_parquet(paths: Sequence[Path], root: Path, request: Request, name: str) -> Table:
    """Read shards as one table. They may differ in types, and in columns that are not requested."""
    shards = [_Shard.from_path(path, root) for path in paths]
    notes = []
    requested = set(map(normalize_name, request.columns))

    def is_unrelated(shard: _Shard) -> bool:
        return requested.isdisjoint(map(normalize_name, shard.column_names))

    unrelated = list(filter(is_unrelated, shards))
    if 0 < len(unrelated) < len(shards):
        example = unrelated[0].path
        notes.append(f"Left out {len(unrelated)} file(s) of other columns, such as {example}.")
        shards = [shard for shard in shards if not is_unrelated(shard)]
    shards = [shard for shard in shards if shard.n_rows]
    if not shards:
        raise RecomboError(f"{name} has no rows of data.")
    check_disk_space(sum(max(shard.n_bytes, 4 * shard.n_cells) for shard in shards), name)
    names = list(dict.fromkeys(column for shard in shards for column in shard.column_names))
    for shard in shards:
        present = set(shard.column_names)
        if missing := [column for column in names if column not in present]:
            notes.append(f"{shard.path} lacks {format_names(missing, 5)}, so its cells are empty.")
            break
    pandas_index = shards[0].metadata("pandas", "index_columns")

    def read(columns: Sequence[str]) -> Iterator[Batch]:
        batches = (batch for shard in shards for batch in shard.iter_batches(columns))
        return islice(batches, 1 if request.first_batch_only else None)

    return Table(
        name,
        names,
        read,
        row_numbers=range(1, sum(shard.n_rows for shard in shards) + 1),
        repeated=deduplicate_names(shards[0].column_names)[1],
        index_columns=[column for column in pandas_index if isinstance(column, str)],
        notes=notes,
    )
