"""A user's Parquet files as one table, or as a run of small ones if they are large."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa

from recombo.core.errors import RecomboError
from recombo.data.limits import check_room, check_size
from recombo.data.parquet import opened
from recombo.data.readers.table import Table, folded, refuse_repeated_names

PARQUET_SUFFIXES = {".parquet", ".pq"}
# As Python objects, cells take many times their stored size.
LARGE_BYTES, LARGE_CELLS = 64 << 20, 4_000_000
_PARTS_OF_LARGE = 8


class ParquetTables:
    def __init__(self, paths: list[Path], name: str) -> None:
        self._paths, self._name = paths, name
        self._bytes = self._rows = self._cells = 0
        layouts = []
        for path in paths:
            with opened(path) as file:
                refuse_repeated_names(file.schema_arrow.names, str(path))
                layouts.append(file.schema_arrow)
                for group in map(file.metadata.row_group, range(file.num_row_groups)):
                    self._bytes += group.total_byte_size
                    self._rows += group.num_rows
                    self._cells += sum(group.column(c).num_values for c in range(group.num_columns))
        if any(layout != layouts[0] for layout in layouts):
            raise RecomboError(f"The Parquet files in {name} differ in their columns.")
        self._layout = layouts[0]
        check_room(max(self._bytes, 4 * self._cells), name)

    @property
    def is_large(self) -> bool:
        return self._bytes > LARGE_BYTES or self._cells > LARGE_CELLS

    def whole(self, only: Iterable[str] | None = None) -> Table:
        """With `only`, just the columns of those names, as far as they exist."""
        names = self._layout.names
        if only is None:
            check_size(self._bytes, self._name)
        else:
            names = [name for name in names if folded(name) in set(map(folded, only))]
        parts = []
        for path in self._paths:
            with opened(path) as file:
                parts.append(file.read(names))
        return self._table(pa.concat_tables(parts), 0, False)

    def parts(self) -> Iterator[Table]:
        count = _PARTS_OF_LARGE * max(self._bytes / LARGE_BYTES, self._cells / LARGE_CELLS)
        before = 0
        for path in self._paths:
            with opened(path) as file:
                for batch in file.iter_batches(max(1, int(self._rows / count))):
                    yield self._table(pa.Table.from_batches([batch]), before, before > 0)
                    before += batch.num_rows

    def _table(self, table: pa.Table, before: int, keeps_numbers: bool) -> Table:
        columns = {}
        for field, column in zip(table.schema, table.columns, strict=True):
            is_number = pa.types.is_floating(field.type) or pa.types.is_integer(field.type)
            if hasattr(field.type, "value_field"):
                # Arrays keep a list column as compact as it is on disk.
                columns[field.name.strip()] = list(column.to_numpy())
            else:
                is_array = keeps_numbers and is_number
                columns[field.name.strip()] = column.to_numpy() if is_array else column.to_pylist()
        columns.pop("__index_level_0__", None)
        for label, names in _hugging_face_class_names(self._layout.metadata or {}).items():
            if label in columns:
                columns[label] = [names.get(value) for value in columns[label]]
        return Table(self._name, columns, range(before + 1, before + table.num_rows + 1), "row")


def _hugging_face_class_names(metadata: dict[bytes, bytes]) -> dict[str, dict[int, str]]:
    try:
        features = json.loads(metadata[b"huggingface"])["info"]["features"]
    except (KeyError, ValueError, TypeError):
        return {}
    return {
        name: dict(enumerate(feature["names"]))
        for name, feature in features.items()
        if isinstance(feature, dict) and feature.get("names")
    }
