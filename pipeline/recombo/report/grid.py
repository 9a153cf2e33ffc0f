"""Arranges the combinations of any number of factors as a two-way table."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from recombo.data.schema import Schema

_Key = tuple[int, ...]


@dataclass(frozen=True)
class GridView:
    """A two-way table with a cell for each combination."""

    # The top left cell, which names the factors of the rows and of the columns.
    corner: str
    columns: list[str]
    # Each row's title and cells. A cell is the data audit's record of a combination, or None if
    # the data lacks that combination.
    rows: list[tuple[str, list[dict[str, Any] | None]]]
    # What was left out, if anything.
    note: str


class GridLayout:
    """Puts the first factors on the rows and the others on the columns, as compactly as it can.

    `cells` are records with the `levels` of a combination.
    """

    def __init__(self, schema: Schema, cells: list[dict[str, Any]]) -> None:
        self._cells = {tuple(cell["levels"]): cell for cell in cells}
        self._levels = list(schema.factors.values())
        names = list(schema.factors)

        def longer_side(split: int) -> int:
            rows, columns = self._count_keys(split)
            # A column takes about as much space as three rows.
            return max(len(rows), 3 * len(columns))

        self._split = min(range(len(names) - 1, 0, -1), key=longer_side)
        self._rows, self._columns = self._count_keys(self._split)
        self._corner = f"{' / '.join(names[: self._split])} ↓  {' / '.join(names[self._split :])} →"

    def _count_keys(self, split: int) -> tuple[Counter[_Key], Counter[_Key]]:
        return Counter(k[:split] for k in self._cells), Counter(k[split:] for k in self._cells)

    def _title(self, key: _Key, first_factor: int) -> str:
        return " / ".join(self._levels[k][level] for k, level in enumerate(key, first_factor))

    def fits(self, max_rows: int, max_columns: int) -> bool:
        return len(self._rows) <= max_rows and len(self._columns) <= max_columns

    def view(self, max_rows: int, max_columns: int) -> GridView:
        """The table, or its fullest rows and columns if it is larger than this."""
        rows = sorted(key for key, _ in self._rows.most_common(max_rows))
        columns = sorted(key for key, _ in self._columns.most_common(max_columns))
        shape = f"{len(self._rows):,} × {len(self._columns):,}"
        note = f"These are the fullest rows and columns of the {shape} table."
        return GridView(
            corner=self._corner,
            columns=[self._title(column, self._split) for column in columns],
            rows=[
                (self._title(row, 0), [self._cells.get(row + c) for c in columns]) for row in rows
            ],
            note="" if self.fits(max_rows, max_columns) else note,
        )
