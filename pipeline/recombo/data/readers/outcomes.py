"""Reads columns of measured outcomes. A word is a gap, and never zero."""

import re
from collections import Counter
from dataclasses import replace
from itertools import compress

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
# The sign before a result that lies beyond the range of the measurement, as in <5.
_CENSORED = re.compile(r"^\s*[<>≤≥＜＞]=?\s*")
# A result that was measured to be low, and so is no gap, but has no number.
_LOW_RESULT = re.compile(r"(?i)below\b|trace|no reaction|not detect|undetect|(bdl|blq|lo[dq])$")


def read_outcome(table: Table, name: str, data: Data, notes: list[str]) -> np.ndarray:
    """Returns (rows,) of float64, with NaN where nothing was measured."""
    column = table.require(name, "named as an outcome")
    cells, has_percent, is_censored = _plain_numbers(table.column(column))
    plain = replace(table, read=lambda names: iter([{column: cells}]))
    mark = decimal_mark(plain, [column]) if data.decimal == "auto" else data.decimal
    values = parse_column(cells, mark or ".").copy()
    unreadable = np.flatnonzero(np.abs(values) > _MAX_MAGNITUDE)
    values[unreadable] = np.nan
    if len(unreadable):
        texts = table.texts(column, cell_text)
        is_result = [
            is_censored[row] or _LOW_RESULT.match(texts[row].strip()) for row in unreadable
        ]
        if any(is_result):
            unreadable = np.array(list(compress(unreadable, is_result)))
        examples = [
            f"{texts[row]!r:.40} ({table.where(row)})" for row in unreadable[:_MAX_EXAMPLES]
        ]
        problem = f"{len(unreadable):,} cell(s) of {name} are not numbers: {'; '.join(examples)}"
        remedy = "Write the number that each stands for, such as 0 or half the detection limit"
        if any(is_result):
            raise RecomboError(f"{problem}. They are results, so they must count. {remedy}.")
        if data.unlabelled == "refuse" or len(unreadable) > np.isfinite(values).sum():
            raise RecomboError(f"{problem}. {remedy}, or leave the cell empty.")
        notes.append(f"{problem}. They count as not measured. {remedy}, to have it used.")
    if count := is_censored.sum():
        notes.append(f"{count:,} result(s) of {name} lie beyond a limit, and count as that limit.")
    _check_percentages(table, name, values, has_percent)
    low, high = data.bounds.get(name, (None, None))
    for row in np.flatnonzero((values < np.float64(low)) | (values > np.float64(high)))[:1]:
        raise RecomboError(
            f"{table.where(row)}: {name} is {values[row]:g}, which is outside its bounds. Correct "
            "it, or widen them."
        )
    return values


def _plain_numbers(cells: pa.Array) -> tuple[pa.Array, np.ndarray, np.ndarray]:
    """Strips %, < and any unit that most cells have. Also returns masks of those with % and <."""
    if cells.type not in (pa.string(), MIXED):
        return cells, np.zeros(len(cells), bool), np.zeros(len(cells), bool)
    written = map_cells(cells, cell_text)
    texts = [text and (_CENSORED.sub("", text) or text) for text in written]
    parts = [split_unit(text or "") for text in texts]
    counts = Counter(unit for number, unit in parts if number)
    units = {"%", *(unit for unit, count in counts.items() if 2 * count > counts.total())} - {""}
    stripped = [n if unit in units else text for text, (n, unit) in zip(texts, parts, strict=True)]
    result = pa.array(stripped, pa.string())
    if cells.type == MIXED:
        result = pa.StructArray.from_arrays([result, cells.field("number")], fields=list(MIXED))
    return result, np.array([unit == "%" for _, unit in parts]), written != np.array(texts, object)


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
