"""Arranges the combinations of any number of factors as a two-way table."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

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


@dataclass(frozen=True)
class GridSummary:
    """A large table, divided into blocks. Its fullest rows and columns come first."""

    corner: str
    # The first title of each block of rows, and of each block of columns.
    row_titles: list[str]
    column_titles: list[str]
    # (row blocks, column blocks): the share of the cells that the data has, and the accuracy on
    # their test rows, which is NaN without any.
    filled: np.ndarray
    accuracy: np.ndarray
    # The size of the whole table.
    shape: tuple[int, int]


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

    def view(self) -> GridView:
        columns = sorted(self._columns)
        return GridView(
            corner=self._corner,
            columns=[self._title(column, self._split) for column in columns],
            rows=[
                (self._title(row, 0), [self._cells.get(row + column) for column in columns])
                for row in sorted(self._rows)
            ],
        )

    def summary(self, max_rows: int, max_columns: int) -> GridSummary:
        """Cells may have a number of `tested` rows and their `accuracy`."""
        row_blocks = _blocks(self._rows, max_rows)
        column_blocks = _blocks(self._columns, max_columns)
        row_of, column_of = (
            {key: number for number, block in enumerate(blocks) for key in block}
            for blocks in (row_blocks, column_blocks)
        )
        totals = np.zeros((len(row_blocks), len(column_blocks), 3))
        for key, cell in self._cells.items():
            tested = cell.get("tested", 0)
            block = row_of[key[: self._split]], column_of[key[self._split :]]
            totals[block] += (1, tested, tested * (cell.get("accuracy") or 0))
        filled, tested, correct = totals.transpose(2, 0, 1)
        return GridSummary(
            corner=self._corner,
            row_titles=[self._title(block[0], 0) for block in row_blocks],
            column_titles=[self._title(block[0], self._split) for block in column_blocks],
            filled=filled / np.outer([*map(len, row_blocks)], [*map(len, column_blocks)]),
            accuracy=correct / np.where(tested > 0, tested, np.nan),
            shape=(len(self._rows), len(self._columns)),
        )


def _blocks(counts: Counter[_Key], limit: int) -> list[list[_Key]]:
    keys = sorted(counts, key=lambda key: (-counts[key], key))
    parts = np.array_split(np.arange(len(keys)), min(limit, len(keys)))
    return [keys[part[0] : part[-1] + 1] for part in parts]
