"""Reads measured outcomes, and the descriptors of levels. A word is a gap, and never zero."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
import pyarrow as pa

from recombo.core.errors import RecomboError
from recombo.core.sections import Data
from recombo.data.readers.cells import MIXED, cell_text, map_cells
from recombo.data.readers.numeric import decimal_mark, parse_column, parse_columns, split_unit
from recombo.data.readers.table import Table, format_names
from recombo.data.summary_rows import find_summary_rows

_MAX_EXAMPLES = 10
# Larger values overflow when they are squared.
_MAX_MAGNITUDE = 1e100
# The sign before a result that lies beyond the range of the measurement, as in <5.
_CENSORED = re.compile(r"^\s*[<>≤≥＜＞]=?\s*")
# A result that was measured to be low, and so is no gap, but has no number.
_LOW_RESULT = re.compile(r"(?i)below\b|trace|no reaction|not detect|undetect|(bdl|blq|lo[dq])$")
# A table with more columns than this is reduced to its first principal components.
_MAX_COLUMNS = 32
_COMPONENTS = 16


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


@dataclass(frozen=True)
class Descriptors:
    """A row of numbers for each level, with NaN for a gap."""

    name: str
    levels: list[str]
    values: np.ndarray  # (levels, columns)
    # Where each row is, for messages.
    locations: list[str]


def read_descriptors(
    table: Table, factors: Sequence[str], data: Data, notes: list[str]
) -> Descriptors:
    """Reads a table with a row per level, named in a column of `factors` or else the first."""
    key = next(filter(None, map(table.find, factors)), table.names[0])
    names = [name for name in table.names if name and name not in (key, *table.index_columns)]
    mark = decimal_mark(table, names) if data.decimal == "auto" else data.decimal
    values = np.empty((len(table), len(names)))
    if names:
        values = parse_columns(list(table.columns(names).values()), mark or ".")
    is_numeric = np.isfinite(values).sum(0) > np.isinf(values).sum(0)
    if not is_numeric.any():
        raise RecomboError(
            f"{table.name} has no column of numbers beside {key}. Give a row for each level of "
            f"{factors[0]}: its name, and then its descriptors."
        )
    for row, column in np.argwhere(np.isinf(values) & is_numeric)[:1]:
        text = table.texts(names[column], cell_text)[row]
        raise RecomboError(
            f"{table.where(row)}: {names[column]} is {text!r:.40}, which is not a number. "
            "Correct it, or leave the cell empty."
        )
    if skipped := [name for name, keep in zip(names, is_numeric, strict=True) if not keep]:
        notes.append(f"{table.name}: skipped columns without numbers: {format_names(skipped, 5)}.")
    levels = table.texts(key)
    for row, level in enumerate(levels):
        if level is None:
            raise RecomboError(f"{table.where(row)}: {key} is empty. Name the level of each row.")
    locations, values = list(map(table.where, range(len(table)))), values[:, is_numeric]
    notes += [
        f"{locations[row]} equals the total or the mean of the rows above it. If {levels[row]} is "
        "no level, remove it."
        for row in find_summary_rows(values, np.asarray)
    ]
    return Descriptors(table.name, list(levels), values, locations)


def standardise(values: np.ndarray) -> np.ndarray:
    """Z-scores each column, imputes NaN with the mean, and drops constant columns."""
    values = values[:, np.isfinite(values).any(0)]
    values = values[:, np.nanmax(values, 0) > np.nanmin(values, 0)]
    values = values / np.nanmax(np.abs(values), 0)
    scaled = np.nan_to_num((values - np.nanmean(values, 0)) / np.nanstd(values, 0))
    if scaled.shape[1] <= _MAX_COLUMNS:
        return scaled
    left, singular_values, _ = np.linalg.svd(scaled, full_matrices=False)
    components = (left * singular_values)[:, : min(_COMPONENTS, len(scaled) - 1)]
    return components / components.std()
