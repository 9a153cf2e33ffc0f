"""What readers take and return: a `Request`, a `Table` of Arrow columns, and a `Source`."""

import difflib
import io
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from recombo.core.errors import RecomboError, format_names
from recombo.data.lazy import AnyRows, collect_contents
from recombo.data.readers.cells import cell_text, label_text, map_cells, simplify_array, to_arrow

# Consecutive rows of some columns. A column's type may differ from batch to batch.
Batch = dict[str, pa.Array]
# Each row's number in its file, and the batch.
NumberedBatch = tuple[Sequence[int], Batch]
# Calls functions in parallel, perhaps on other nodes, and returns their results by the same keys.
SideBySide = Callable[[dict[Any, Any]], dict[Any, Any]]
# The target number of cells in a batch.
BATCH_CELLS = 400_000
# Each batch has a cost for every column, so shorter batches of a wide table take quadratic time.
_MIN_BATCH_ROWS = 512
# Parsed batches beyond this size are kept in a temporary file.
MAX_CACHED_BYTES = 16 << 20


@dataclass(frozen=True)
class Request:
    """What a reader should look for in a file, and how it should read it."""

    # Expected column names, used to find the header row and to choose a workbook's sheet.
    columns: Sequence[str] = ()
    # Glob patterns for the columns or the array that hold the inputs.
    features: Sequence[str] | None = None
    sheet: str | None = None
    encoding: str | None = None
    # Suffixes of files that hold one input each, such as .png or .wav.
    suffixes: frozenset[str] = frozenset()
    # Tests whether some bytes are the contents of such a file.
    recognises: Callable[[bytes], bool] = bool
    # False for the training rows. In any other table, `features` and `sheet` are only preferences.
    for_prediction: bool = False
    keeps_blank_rows: bool = False
    max_batches: int | None = None
    # Known levels. A row that has one is data, whatever else it looks like.
    levels: Collection[str] = ()
    # Columns that mark a sheet as another table than the wanted one.
    other_columns: Sequence[str] = ()


def normalize_name(name: str) -> str:
    """Normalize a column name, so that comparisons ignore letter case and extra whitespace."""
    return " ".join(name.split()).casefold()


def match_globs(names: Sequence[str], globs: Sequence[str], location: object) -> list[str]:
    """Return the names that match any glob, in their original order. Every glob must match."""
    known = set(map(normalize_name, names))
    selected: set[str] = set()
    for glob in globs:
        pattern = normalize_name(glob)
        matches = {pattern} & known
        # A plain name needs no search, which matters for a list of thousands of genes.
        if set(pattern) & set("*?["):
            matches |= {name for name in known if fnmatchcase(name, pattern)}
        if not matches:
            raise RecomboError(
                f"data.features: {glob} matches nothing in {location}, apart from labels. "
                f"There is {format_names(names)}."
            )
        selected |= matches
    return [name for name in names if normalize_name(name) in selected]


def deduplicate_names(titles: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Number repeated titles: "a", "a (2)". Also returns the title behind each such name."""
    counts = Counter[str]()
    names = []
    for title in titles:
        counts[title] += 1
        names.append(f"{title} ({counts[title]})" if counts[title] > 1 else title)
    return names, {n: title for n, title in zip(names, titles, strict=True) if counts[title] > 1}


@dataclass(frozen=True)
class Table:
    """Named columns that are read on demand, a batch of rows at a time."""

    name: str
    names: list[str]
    read: Callable[[Sequence[str]], Iterator[Batch]]
    # For messages: each row's number in its file, and what it counts ("row", "line" or "file").
    row_numbers: Any
    unit: str = "row"
    # Each row's position from 1, if rows were left out. They count, so that they shift no id.
    positions: Any = None
    # The title behind each column whose title repeats, which is an error only if it is used.
    repeated: dict[str, str] = field(default_factory=dict)
    # Columns that the file itself marks as its index.
    index_columns: Sequence[str] = ()
    # The separator, encoding and sheet that the table was read with.
    reading: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    # A note for each row that was left out because it is not data.
    left_out: Sequence[str] = ()

    @classmethod
    def from_columns(cls, name: str, columns: Batch, **fields: Any) -> "Table":
        n_rows = len(next(iter(columns.values()), ()))

        def read(names: Sequence[str]) -> Iterator[Batch]:
            batch_size = max(_MIN_BATCH_ROWS, BATCH_CELLS // max(1, len(names)))
            for start in range(0, n_rows, batch_size):
                yield {column: columns[column][start : start + batch_size] for column in names}

        return cls(name, list(columns), read, range(1, n_rows + 1), **fields)

    @classmethod
    def from_stream(cls, name: str, batches: Iterable[NumberedBatch], **fields: Any) -> "Table":
        """Parse a file once, and keep its batches. A column that a batch lacks is null there."""
        names: dict[str, None] = {}  # An ordered set.
        row_numbers = []

        def serialized() -> Iterator[bytes]:
            for numbers, batch in batches:
                row_numbers.append(np.array(numbers))
                names.update(dict.fromkeys(batch))
                records, stream = pa.record_batch(batch), io.BytesIO()
                with pa.ipc.new_stream(stream, records.schema) as writer:
                    writer.write(records)
                yield stream.getvalue()

        stored = collect_contents(serialized(), MAX_CACHED_BYTES)
        if not stored:
            raise RecomboError(f"{name} has no rows of data.")

        def read(columns: Sequence[str]) -> Iterator[Batch]:
            for batch in (pa.ipc.open_stream(content).read_next_batch() for content in stored):
                present = set(batch.schema.names)
                yield {k: batch[k] if k in present else pa.nulls(len(batch)) for k in columns}

        return cls(name, list(names), read, np.concatenate(row_numbers), **fields)

    def __len__(self) -> int:
        return len(self.row_numbers)

    def with_columns(self, columns: Batch) -> "Table":
        """Return a table of the same rows, with these whole columns in place of its own."""
        return replace(self, names=list(columns), read=Table.from_columns("", columns).read)

    def without_rows(self, rows: Sequence[int]) -> "Table":
        is_kept = ~np.isin(np.arange(len(self)), rows)
        if is_kept.all():
            return self
        if not is_kept.any():
            raise RecomboError(f"{self.name} has no rows of data.")

        def read(names: Sequence[str]) -> Iterator[Batch]:
            for start, batch in self.iter_batches(names):
                if (mask := is_kept[start : start + len(batch[names[0]])]).any():
                    yield batch if mask.all() else {k: v.filter(mask) for k, v in batch.items()}

        positions = np.arange(1, len(self) + 1) if self.positions is None else self.positions
        numbers = np.asarray(self.row_numbers)[is_kept]
        return replace(self, read=read, row_numbers=numbers, positions=positions[is_kept])

    def iter_batches(self, names: Sequence[str]) -> Iterator[tuple[int, Batch]]:
        """Yield each batch of the named columns, with the index of its first row."""
        start = 0
        for batch in self.read(names) if names else ():
            yield start, batch
            start += len(batch[names[0]])
        # Return freed memory from Arrow's pool to the system, so that NumPy can use it.
        pa.default_memory_pool().release_unused()

    def head(self, n_rows: int = 20) -> Batch:
        """Return the first rows, or as many of them as one batch holds."""
        return {name: cells[:n_rows] for name, cells in next(self.read(self.names)).items()}

    def columns(self, names: Sequence[str]) -> Batch:
        """Read whole columns."""
        batches = [batch for _, batch in self.iter_batches(names)]
        columns = {}
        for name in names:
            parts = [batch[name] for batch in batches]
            if len({part.type for part in parts}) > 1:
                parts = [pa.array(map_cells(part, cell_text, name), pa.string()) for part in parts]
            columns[name] = pa.concat_arrays(parts)
        return columns

    def column(self, name: str) -> pa.Array:
        return self.columns([name])[name]

    def texts(self, name: str, to_text: Callable[[Any], str | None] = label_text) -> np.ndarray:
        """Read a column as an object array of strings, (n_rows,), with None for missing values."""
        location, encoding = f"{self.name}, column {name},", self.reading.get("encoding")
        return np.concatenate(
            [map_cells(batch[name], to_text, location, encoding) for batch in self.read([name])]
        )

    def where(self, row: int) -> str:
        """Describe a row's location for a message, such as "rows.csv, line 3"."""
        return f"{self.name}, {self.unit} {self.row_numbers[row]}"

    @cached_property
    def _names_by_normalized(self) -> dict[str, list[str]]:
        groups: dict[str, list[str]] = {}
        for name in self.names:
            groups.setdefault(normalize_name(name), []).append(name)
        return groups

    def find(self, name: str) -> str | None:
        """Return the column that matches `name`, ignoring case and extra whitespace, or None."""
        matches = self._names_by_normalized.get(normalize_name(name), [])
        if name in matches:
            return name
        if len(matches) > 1:
            raise RecomboError(f"{self.name}: {name} could be {' or '.join(matches)}. Say which.")
        return matches[0] if matches else None

    def require(self, name: str, purpose: str) -> str:
        """Like `find`, but a missing or repeated column is an error."""
        if (column := self.find(name)) is None:
            near = difflib.get_close_matches(name, self.names, n=1)
            hint = f"Did you mean {near[0]}?" if near else f"It has {format_names(self.names)}."
            raise RecomboError(f"{self.name} has no column {name} ({purpose}). {hint}")
        self.check_not_repeated([column])
        return column

    def check_not_repeated(self, names: Iterable[str]) -> None:
        for title in filter(None, map(self.repeated.get, names)):
            raise RecomboError(f"{self.name}: the column {title} occurs twice. Rename one.")


def frame_table(frame: pd.DataFrame, name: str) -> Table:
    """Convert a DataFrame to a Table, which messages will call `name`."""
    if not frame.size:
        raise RecomboError(f"{name} needs at least one row and one column.")
    names, repeated = deduplicate_names([str(title).strip() for title in frame.columns])
    arrays = [series_to_arrow(column) for _, column in frame.items()]
    return Table.from_columns(name, dict(zip(names, arrays, strict=True)), repeated=repeated)


def column_texts(column: Any, name: str) -> np.ndarray:
    """Convert labels to strings as the table readers do. A missing label becomes None."""
    return frame_table(pd.DataFrame({"values": column}), name).texts("values")


def series_to_arrow(column: pd.Series) -> pa.Array:
    if column.dtype != object:
        with suppress(pa.ArrowException, TypeError, ValueError):
            return simplify_array(pa.array(column))
    return to_arrow(column.astype(object).where(column.notna(), None).tolist())


@dataclass(frozen=True)
class Source:
    """Raw inputs, with the table that labels them, if there is one.

    The inputs are `items` if set, otherwise `array`, otherwise some columns of `table`.
    """

    name: str
    table: Table | None = None
    array: AnyRows = None
    # Names of the array's columns, such as genes.
    array_names: list[str] | None = None
    # One item per row: a path, a file's contents, a PIL image or a text.
    items: Sequence[Any] | None = None
    ids: Sequence[str] | None = None
    # The location of each row, for messages. Takes precedence over the table's row numbers.
    locations: Sequence[str] | None = None
    # The base folder of relative file names. None forbids opening any file.
    folder: Path | None = None
    # The label, group and split columns, which are never inputs.
    non_feature_columns: Sequence[str] = ()
    # For training data, the (rows, factors) level indices, with -1 for a missing label.
    labels: Any = None
    # The pandas index of the inputs, if they came with one.
    index: Any = None
    # The array, column, sheet or encoding that the reader chose, and any other names of the
    # array's columns. Prediction reuses them.
    reading: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    # If given, it decodes the files of a large set.
    side_by_side: SideBySide | None = None

    @classmethod
    def from_table(cls, table: Table, folder: Path | None, index: Any = None) -> "Source":
        return cls(table.name, table, folder=folder, index=index, reading=table.reading)

    @property
    def feature_table(self) -> Table | None:
        """The table if its columns are the inputs, otherwise None."""
        return self.table if self.items is None and self.array is None else None

    @property
    def all_notes(self) -> list[str]:
        return [*self.table.notes, *self.table.left_out, *self.notes] if self.table else self.notes

    def __len__(self) -> int:
        return len(next(rows for rows in (self.items, self.array, self.table) if rows is not None))

    def where(self, row: int) -> str:
        """Describe a row's location for a message, such as "rows.csv, line 3"."""
        if self.locations:
            return self.locations[row]
        return self.table.where(row) if self.table else f"{self.name}, row {row + 1}"

    def id_column_values(self) -> list[str] | None:
        """Return the values of the table's `id` column, or None if there is no such column."""
        if not (self.table and (column := self.table.find("id"))):
            return None
        ids = self.table.texts(column, cell_text)
        return [(text or "").strip() for text in ids]

    def given_ids(self) -> Sequence[str] | None:
        """Return an array's own row names, such as barcodes, or the `id` column, or file names."""
        if self.array is not None and self.ids:
            return self.ids
        return self.id_column_values() or self.ids

    def numbered_ids(self) -> list[str]:
        """Return "row-N" for each row, where N counts from 1 and includes any left-out rows."""
        positions = self.table.positions if self.table else None
        return [f"row-{n}" for n in (range(1, len(self) + 1) if positions is None else positions)]
