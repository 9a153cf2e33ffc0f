"""Reads columns of measured outcomes. A cell that is no plain number is a gap, and never zero."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa

from recombo.core.errors import RecomboError
from recombo.core.settings import Data
from recombo.data.readers.cells import MIXED, cell_text, map_cells
from recombo.data.readers.numeric import decimal_mark, parse_column, split_unit
from recombo.data.readers.table import Table

_MAX_EXAMPLES = 10
# Larger values overflow when they are squared.
_MAX_MAGNITUDE = 1e100


def read_outcome(table: Table, name: str, data: Data, notes: list[str]) -> np.ndarray:
    """Returns (rows,) of float64, with NaN where nothing was measured."""
    column = table.require(name, "named as an outcome")
    cells, has_percent = _without_unit(table.column(column))
    plain = replace(table, read=lambda names: iter([{column: cells}]))
    mark = decimal_mark(plain, [column]) if data.decimal == "auto" else data.decimal
    values = parse_column(cells, mark or ".").copy()
    unreadable = np.flatnonzero(np.abs(values) > _MAX_MAGNITUDE)
    values[unreadable] = np.nan
    if len(unreadable):
        texts = table.texts(column, cell_text)
        examples = [
            f"{texts[row]!r:.40} ({table.where(row)})" for row in unreadable[:_MAX_EXAMPLES]
        ]
        problem = f"{len(unreadable):,} cell(s) of {name} are not numbers: {'; '.join(examples)}"
        remedy = "Write the number that each stands for, such as 0 or half the detection limit"
        if data.unlabelled == "refuse" or len(unreadable) > np.isfinite(values).sum():
            raise RecomboError(f"{problem}. {remedy}, or leave the cell empty.")
        notes.append(f"{problem}. They count as not measured. {remedy}, to have it used.")
    _check_percentages(table, name, values, has_percent)
    return values


def _without_unit(cells: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Strips % and any unit that most cells have. Also returns a mask of the cells with %."""
    if cells.type not in (pa.string(), MIXED):
        return cells, np.zeros(len(cells), bool)
    texts = map_cells(cells, cell_text)
    parts = [split_unit(text or "") for text in texts]
    counts = Counter(unit for number, unit in parts if number)
    units = {"%", *(unit for unit, count in counts.items() if 2 * count > counts.total())} - {""}
    stripped = [n if unit in units else text for text, (n, unit) in zip(texts, parts, strict=True)]
    result = pa.array(stripped, pa.string())
    if cells.type == MIXED:
        result = pa.StructArray.from_arrays([result, cells.field("number")], fields=list(MIXED))
    return result, np.array([unit == "%" for _, unit in parts])


def _check_percentages(
    table: Table, name: str, values: np.ndarray, has_percent: np.ndarray
) -> None:
    """Refuses 85% beside 0.85, which is how a spreadsheet stores a percentage."""
    bare_rows = np.flatnonzero(~has_percent & (np.abs(values) > 0))
    if (
        len(bare_rows)
        and (values[has_percent] > 1).any()
        and (np.abs(values[bare_rows]) <= 1).all()
    ):
        raise RecomboError(
            f"{name} has percentages ({table.where(int(has_percent.argmax()))}) and what may be "
            f"fractions ({values[bare_rows[0]]:g} in {table.where(bare_rows[0])}). Write them all "
            "one way."
        )
