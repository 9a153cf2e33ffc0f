"""A Parquet file, or a folder of shards or partitions, as one table."""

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
from recombo.data.limits import check_room
from recombo.data.parquet import opened
from recombo.data.readers import table
from recombo.data.readers.cells import plain
from recombo.data.readers.request import Request
from recombo.data.readers.table import Part, Table, folded, told_apart

PARQUET_SUFFIXES = {".parquet", ".pq"}
_PART_BYTES = 8 << 20


@dataclass(frozen=True)
class _Shard:
    path: Path
    layout: pa.Schema
    # From the folders that it lies in, such as site=dry.
    partition: dict[str, str | None]
    rows: int
    cells: int
    size: int

    @classmethod
    def at(cls, path: Path, root: Path) -> "_Shard":
        pairs = (unquote(part).partition("=") for part in path.relative_to(root).parts[:-1])
        partition = {
            k: None if v == "__HIVE_DEFAULT_PARTITION__" else v
            for k, is_pair, v in pairs
            if is_pair
        }
        with opened(path) as file:
            groups = list(map(file.metadata.row_group, range(file.num_row_groups)))
            cells = sum(g.column(c).num_values for g in groups for c in range(g.num_columns))
            size = sum(group.total_byte_size for group in groups)
            return cls(path, file.schema_arrow, partition, file.metadata.num_rows, cells, size)

    @property
    def titles(self) -> list[str]:
        own = [name.strip() for name in self.layout.names]
        own = [name for name in own if not re.fullmatch(r"__index_level_\d+__", name)]
        return own + [key for key in self.partition if key not in own]

    def metadata(self, *keys: str) -> Any:
        with suppress(KeyError, ValueError, TypeError, RecursionError):
            found = json.loads((self.layout.metadata or {})[keys[0].encode()])
            for key in keys[1:]:
                found = found[key]
            return found
        return {}

    def parts(self, names: Sequence[str]) -> Iterator[Part]:
        stored = {name.strip(): name for name in self.layout.names}
        count = max(1, self.size / _PART_BYTES, self.cells / (4 * table.PART_CELLS))
        features = self.metadata("huggingface", "info", "features")
        with opened(self.path) as file:
            columns = [stored[name] for name in names if name in stored] or self.layout.names[:1]
            for batch in file.iter_batches(max(1, int(self.rows / count)), columns=columns):
                found = dict(zip(batch.schema.names, batch.columns, strict=True))
                yield {
                    name: _class_names(plain(found[stored[name]]), features.get(name))
                    if name in stored
                    else pa.repeat(pa.scalar(self.partition.get(name), pa.string()), len(batch))
                    for name in names
                }


def _class_names(cells: pa.Array, feature: Any) -> pa.Array:
    """Hugging Face stores a class as its number, and -1 for none."""
    names = feature.get("names") if isinstance(feature, dict) else None
    if not names or not pa.types.is_integer(cells.type):
        return cells
    return pa.array(names).take(pc.index_in(cells.cast(pa.int64()), pa.array(range(len(names)))))


def read_parquet(paths: Sequence[Path], root: Path, request: Request, name: str) -> Table:
    """Shards may differ in their types, and in columns that are not asked for."""
    shards, notes = [_Shard.at(path, root) for path in paths], []
    wanted = set(map(folded, request.columns))
    strays = [shard for shard in shards if wanted.isdisjoint(map(folded, shard.titles))]
    if 0 < len(strays) < len(shards):
        notes.append(f"Left out {len(strays)} file(s) of other columns, such as {strays[0].path}.")
        shards = [shard for shard in shards if not wanted.isdisjoint(map(folded, shard.titles))]
    shards = [shard for shard in shards if shard.rows]
    if not shards:
        raise RecomboError(f"{name} has no rows of data.")
    check_room(sum(max(shard.size, 4 * shard.cells) for shard in shards), name)
    titles = [set(shard.titles) for shard in shards]
    names = list(dict.fromkeys(title for shard in shards for title in shard.titles))
    for shard, own in zip(shards, titles, strict=True):
        if lacking := [title for title in names if title not in own]:
            notes.append(f"{shard.path} lacks {table.listed(lacking, 5)}, so its cells are empty.")
            break
    indices = [n for n in shards[0].metadata("pandas", "index_columns") if isinstance(n, str)]

    def read(chosen: Sequence[str]) -> Iterator[Part]:
        parts = (part for shard in shards for part in shard.parts(chosen))
        return islice(parts, 1 if request.peeks else None)

    numbers = range(1, sum(shard.rows for shard in shards) + 1)
    repeated = told_apart(shards[0].titles)[1]
    return Table(name, names, read, numbers, repeated=repeated, indices=indices, notes=notes)
