"""Cells of any type as Arrow arrays, and those as text."""

import datetime
import math
import numbers
from collections.abc import Callable, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from recombo.core.errors import damage_explained
from recombo.core.text import decode_text, encoding_of
from recombo.data.levels import tidy

# "None" and "na" are not here: they are real levels, such as no treatment, or sodium.
GAPS = {"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "null", "NULL", "<NA>"}
_SPREADSHEET_ERRORS = {"#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!"}
# A column that mixes types. A number keeps its value, whatever the decimal mark of the text.
MIXED = pa.struct([("text", pa.string()), ("number", pa.float64())])


def cell_text(cell: Any) -> str | None:
    """The same from every file format. None if the cell is empty."""
    if isinstance(cell, float | np.floating):
        cell = None if math.isnan(cell) else int(cell) if float(cell).is_integer() else cell
    if isinstance(cell, datetime.datetime) and cell.time() == datetime.time():
        cell = cell.date()
    return None if cell is None else str(cell)


def label_text(cell: Any) -> str | None:
    """The level that a cell names. None if the label is missing."""
    text = tidy(cell_text(cell) or "")
    return None if text in GAPS or text in _SPREADSHEET_ERRORS else text


def cells_of(values: Sequence[Any]) -> pa.Array:
    """Never fails, since nothing may come of the column."""
    types = set(map(type, values)) - {type(None)}
    if len(types) <= 1 or types <= {int, float} or types <= {list, tuple, np.ndarray}:
        with suppress(pa.ArrowException, ValueError, TypeError, OverflowError):
            return plain(pa.array(values))
    texts = (cell_text(value) for value in values)
    fields = [[t and t.encode(errors="backslashreplace") for t in texts], map(_number, values)]
    columns = [pa.array(own, field.type) for own, field in zip(fields, MIXED, strict=True)]
    return pa.StructArray.from_arrays(columns, fields=list(MIXED))


def _number(value: Any) -> float | None:
    try:
        return float(value) if isinstance(value, numbers.Real | Decimal) else None
    except OverflowError:
        return math.inf


def plain(cells: Any) -> pa.Array:
    """One array, without the encodings that only save space."""
    if isinstance(cells, pa.ChunkedArray):
        cells = cells.combine_chunks()
    # A tensor is a list, but a period is no number.
    if isinstance(cells, pa.ExtensionArray) and not pa.types.is_integer(cells.storage.type):
        cells = cells.storage
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    return cells.cast(pa.string()) if cells.type in (pa.large_string(), pa.string_view()) else cells


def is_binary(cells: pa.Array) -> bool:
    return cells.type in (pa.binary(), pa.large_binary(), pa.binary_view())


def texts_of(
    cells: pa.Array, spell: Callable[[Any], Any], where: str = "", encoding: str | None = None
) -> np.ndarray:
    """`spell` of each cell, as an array of objects. It is called once for each distinct value."""
    cells = cells.field("text") if cells.type == MIXED else cells
    distinct: Any
    with damage_explained(where, "column of labels or text"):
        if pa.types.is_floating(cells.type):
            # NumPy spells a float32 0.1 as 0.1, and Python as 0.10000000149011612.
            distinct, which = np.unique(cells.to_numpy(zero_copy_only=False), return_inverse=True)
        elif isinstance(cells, pa.ExtensionArray):
            values = cells.to_pandas().astype(object)
            distinct, which = values.where(values.notna(), None), np.arange(len(cells))
        elif pa.types.is_nested(cells.type) or pa.types.is_null(cells.type):
            distinct, which = cells.to_pylist(), np.arange(len(cells))
        else:
            encoded = cells.dictionary_encode(null_encoding="encode")
            distinct, which = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
    if is_binary(cells):
        encoding = encoding or encoding_of(b"\n".join(filter(None, distinct)), where)
        distinct = [(value and decode_text(value, where, encoding)) or None for value in distinct]
    return np.array([spell(value) for value in distinct], object)[which]
