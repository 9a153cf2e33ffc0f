"""A table from any file format: named columns, read as batches of Arrow arrays."""

import difflib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from recombo.core.errors import RecomboError
from recombo.data.readers.cells import cell_text, label_text, map_cells, simplify_array, to_arrow

# Consecutive rows of some columns. A column's type may differ from batch to batch.
Batch = dict[str, pa.Array]
# The `row_numbers` and `positions` (see Table) of a batch's rows, and the batch.
NumberedBatch = tuple[Sequence[int], Sequence[int], Batch]
# The target number of cells in a batch.
BATCH_CELLS = 400_000
# Each batch has a cost for every column, so shorter batches of a wide table take quadratic time.
_MIN_BATCH_ROWS = 512
# A larger table is not cached, and is read again when its features are needed.
MAX_CACHED_BYTES = 48 << 20
_ARRAY_OVERHEAD_BYTES = 200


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
    # True at prediction time. `features`, `sheet` and `encoding` then come from the training
    # data, and are only preferences.
    for_prediction: bool = False
    keeps_blank_rows: bool = False
    # Whether to read only the first batch of a table's rows.
    first_batch_only: bool = False


def normalize_name(name: str) -> str:
    """Normalize a column name, so that comparisons ignore letter case and extra whitespace."""
    return " ".join(name.split()).casefold()


def match_globs(names: Sequence[str], globs: Sequence[str], location: object) -> list[str]:
    """Return the names that match any glob, in their original order. Every glob must match."""
    normalized = [normalize_name(name) for name in names]
    known = set(normalized)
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
    return [name for name, key in zip(names, normalized, strict=True) if key in selected]


def format_names(names: Sequence[str], limit: int = 30) -> str:
    """Join the first `limit` names with commas for a message, and count the rest."""
    text = ", ".join(names[:limit])
    return f"{text} and {len(names) - limit:,} more" if len(names) > limit else text


def deduplicate_names(titles: Iterable[str]) -> tuple[list[str], dict[str, str]]:
    """Make column titles unique by numbering repeats: "a", "a (2)".

    Also returns the original title of each column whose title repeats, because a repeat is an
    error only if the column is used.
    """
    titles = list(titles)
    totals = Counter(titles)
    seen = Counter[str]()
    names = []
    repeated = {}
    for title in titles:
        seen[title] += 1
        name = f"{title} ({seen[title]})" if title and seen[title] > 1 else title
        names.append(name)
        if title and totals[title] > 1:
            repeated[name] = title
    return names, repeated


@dataclass(frozen=True)
class Table:
    """Named columns that are read on demand, a batch of rows at a time."""

    name: str
    # The column names.
    names: list[str]
    # Reads the given columns.
    read: Callable[[Sequence[str]], Iterator[Batch]]
    # For messages: each row's number in its file, and what it counts ("row", "line" or "file").
    row_numbers: Any
    unit: str = "row"
    # Each row's position among the data rows, from 1. Skipped blank rows count, so that they do
    # not shift later ids.
    positions: Any = None
    # The original title of each column whose title occurs more than once.
    repeated: dict[str, str] = field(default_factory=dict)
    # Columns that the file itself marks as its index.
    index_columns: Sequence[str] = ()
    # The separator, encoding and sheet that the table was read with.
    reading: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @classmethod
    def from_columns(cls, name: str, columns: Batch, **fields: Any) -> "Table":
        n_rows = len(next(iter(columns.values()), ()))

        def read(names: Sequence[str]) -> Iterator[Batch]:
            batch_size = max(_MIN_BATCH_ROWS, BATCH_CELLS // max(1, len(names)))
            for start in range(0, n_rows, batch_size):
                yield {column: columns[column][start : start + batch_size] for column in names}

        return cls(name, list(columns), read, row_numbers=range(1, n_rows + 1), **fields)

    @classmethod
    def from_stream(
        cls,
        name: str,
        stream: Callable[[], Iterator[NumberedBatch]],
        request: Request,
        **fields: Any,
    ) -> "Table":
        """Scan a file once. Cache all of a small table, and only the labels of a large one."""
        label_columns = {"id", *map(normalize_name, request.columns)}
        names: dict[str, None] = {}  # An ordered set.
        row_numbers = []
        positions = []
        cached: list[Batch] = []
        n_bytes = 0
        for batch_numbers, batch_positions, batch in islice(
            stream(), 1 if request.first_batch_only else None
        ):
            row_numbers.append(np.array(batch_numbers))
            positions.append(np.array(batch_positions))
            names |= dict.fromkeys(batch)
            cached.append(batch)
            for cells in batch.values():
                n_bytes += cells.get_total_buffer_size() + _ARRAY_OVERHEAD_BYTES
            if n_bytes > MAX_CACHED_BYTES:
                cached = [_select_columns(batch, label_columns) for batch in cached]
        if not row_numbers:
            raise RecomboError(f"{name} has no rows of data.")

        def read(columns: Sequence[str]) -> Iterator[Batch]:
            is_cached = n_bytes <= MAX_CACHED_BYTES or label_columns.issuperset(
                map(normalize_name, columns)
            )
            batches = cached if is_cached else (batch for _, _, batch in stream())
            for rows, batch in zip(row_numbers, batches, strict=False):
                yield {
                    column: batch[column] if column in batch else pa.nulls(len(rows))
                    for column in columns
                }

        fields["positions"] = np.concatenate(positions)
        return cls(name, list(names), read, np.concatenate(row_numbers), **fields)

    def __len__(self) -> int:
        return len(self.row_numbers)

    def iter_batches(self, names: Sequence[str]) -> Iterator[tuple[int, Batch]]:
        """Yield each batch of the named columns, with the index of its first row."""
        if not names:
            return
        start = 0
        for batch in self.read(names):
            yield start, batch
            start += len(batch[names[0]])

    def head(self) -> Batch:
        return {name: cells[:20] for name, cells in next(self.read(self.names)).items()}

    def columns(self, names: Sequence[str]) -> Batch:
        """Read whole columns. One whose type differs from batch to batch becomes text."""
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
        location = f"{self.name}, column {name},"
        encoding = self.reading.get("encoding")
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
        column = self.find(name)
        if column is None:
            similar = difflib.get_close_matches(name, self.names, n=1)
            hint = (
                f"Did you mean {similar[0]}?" if similar else f"It has {format_names(self.names)}."
            )
            raise RecomboError(f"{self.name} has no column {name} ({purpose}). {hint}")
        self.check_not_repeated([column])
        return column

    def check_not_repeated(self, names: Iterable[str]) -> None:
        for name in names:
            if title := self.repeated.get(name):
                raise RecomboError(f"{self.name}: the column {title} occurs twice. Rename one.")


def _select_columns(batch: Batch, normalized_names: set[str]) -> Batch:
    return {
        name: cells for name, cells in batch.items() if normalize_name(name) in normalized_names
    }


def frame_table(frame: pd.DataFrame, name: str) -> Table:
    """Convert a DataFrame to a Table, which messages will call `name`."""
    if not frame.size:
        raise RecomboError(f"{name} needs at least one row and one column.")
    names, repeated = deduplicate_names(str(title).strip() for title in frame.columns)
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
