"""A user's inputs as they were found, in a file or in memory, before a kind converts them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from recombo.data.lazy import AnyRows
from recombo.data.readers.cells import cell_text
from recombo.data.readers.table import Table


@dataclass(frozen=True)
class Source:
    """The inputs are the `items`, or else the `array`, or else some columns of the `table`."""

    name: str
    table: Table | None = None
    array: AnyRows = None
    # Of the array's columns, such as genes.
    array_names: list[str] | None = None
    # One a row: a path, a file's contents, a PIL image or a text.
    items: Sequence[Any] | None = None
    ids: Sequence[str] | None = None
    # Where each row stands, for messages, if no table says.
    places: Sequence[str] | None = None
    # Where the names of files start from. None forbids opening any.
    folder: Path | None = None
    # The columns of labels, groups and sides, which are never inputs.
    taken: Sequence[str] = ()
    # Of the data frame that it came in.
    index: Any = None
    # The choices that reading made, which prediction repeats: the array, column, sheet or encoding.
    reading: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of_table(cls, table: Table, folder: Path | None, **facts: Any) -> "Source":
        return cls(
            table.name, table, folder=folder, reading=table.reading, notes=table.notes, **facts
        )

    @property
    def columns(self) -> Table | None:
        """The table, if it holds the inputs."""
        return self.table if self.items is None and self.array is None else None

    def __len__(self) -> int:
        return len(next(own for own in (self.items, self.array, self.table) if own is not None))

    def where(self, row: int) -> str:
        if self.places:
            return self.places[row]
        return self.table.where(row) if self.table else f"{self.name}, row {row + 1}"

    def own_ids(self) -> list[str] | None:
        column = self.table.find("id") if self.table else None
        if self.table is None or column is None:
            return None
        return list(self.table.texts(column, lambda cell: (cell_text(cell) or "").strip()))

    def numbered_ids(self) -> list[str]:
        positions = self.table.positions if self.table else None
        return [f"row-{n}" for n in (range(1, len(self) + 1) if positions is None else positions)]
