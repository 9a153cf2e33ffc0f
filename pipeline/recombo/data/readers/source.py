"""The raw inputs that a reader returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from recombo.data.lazy import AnyRows
from recombo.data.readers.cells import cell_text
from recombo.data.readers.table import Table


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

    @classmethod
    def from_table(cls, table: Table, folder: Path | None, index: Any = None) -> "Source":
        return cls(
            table.name, table, folder=folder, index=index, reading=table.reading, notes=table.notes
        )

    @property
    def feature_table(self) -> Table | None:
        """The table if its columns are the inputs, otherwise None."""
        return self.table if self.items is None and self.array is None else None

    def __len__(self) -> int:
        return len(next(rows for rows in (self.items, self.array, self.table) if rows is not None))

    def where(self, row: int) -> str:
        """Describe a row's location for a message, such as "rows.csv, line 3"."""
        if self.locations:
            return self.locations[row]
        return self.table.where(row) if self.table else f"{self.name}, row {row + 1}"

    def id_column_values(self) -> list[str] | None:
        """Return the values of the table's `id` column, or None if there is no such column."""
        column = self.table.find("id") if self.table else None
        if self.table is None or column is None:
            return None
        return list(self.table.texts(column, lambda cell: (cell_text(cell) or "").strip()))

    def given_ids(self) -> Sequence[str] | None:
        """Return an array's own row names, such as barcodes, or the `id` column, or file names."""
        if self.array is not None and self.ids:
            return self.ids
        return self.id_column_values() or self.ids

    def numbered_ids(self) -> list[str]:
        """Return "row-N" for each row, where N counts from 1 and includes skipped blank rows."""
        positions = self.table.positions if self.table else None
        if positions is None:
            positions = range(1, len(self) + 1)
        return [f"row-{position}" for position in positions]
