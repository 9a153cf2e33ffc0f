"""The rule for a cell: its text, the level that it names, and the number that it stands for.

Among parsed numbers, NaN marks an empty cell, and infinity a cell that is not a number.
"""

import datetime
import math
import numbers
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recombo.core.errors import wrap_parse_errors
from recombo.core.text import decode_text
from recombo.data.levels import normalize_text

# "None" and "na" are not here, because they can be real levels: no treatment, or sodium.
_MISSING = {"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "null", "NULL", "<NA>"}
_MISSING_NUMBERS = {*map(str.lower, _MISSING), "none", "-", "–", "—", "?", ".", "n.a."}
_SPREADSHEET_ERRORS = {"#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!"}
_BOOLEANS = {"false": 0.0, "true": 1.0}
# The Arrow type of a column that mixes types. Every cell has its text, and a number also keeps
# its value, so that it does not depend on the decimal mark of the text cells.
MIXED = pa.struct([("text", pa.string()), ("number", pa.float64())])

# A `marks` argument lists the decimal marks to accept, in order of preference.
BOTH_MARKS = ".,"
OTHER_MARK = {".": ",", ",": "."}
MARK_NAMES = {".": "decimal point", ",": "decimal comma"}
CURRENCY = r"[A-Z]{0,2}[$€£¥₹₩₽]|USD|EUR|GBP|CHF|JPY|CNY"
_TO_ASCII = str.maketrans(
    "\u2212－＋．，％０１２３４５６７８９\u00a0\u202f\u2009", "--+.,%0123456789   "
)
# Digits, in groups that a mark, a space or an apostrophe may separate. Then perhaps a unit, which
# has no symbols such as < or ±, and no digit but an exponent.
_NUMBER_AND_UNIT = re.compile(
    r"([-+]?[.,]?\d(?:[\d.,]|[ '’]\d{3}(?!\d))*(?:[eE][-+]?\d+)?) *"
    r"((?:[%‰°℃/]|[^\W\d_])[^\d<>≤≥±~=+?*-]*(?:(?<=[msL])\^?-?[1-3])?)?"
)
# For each decimal mark. The other mark may separate thousands.
_NUMBERS = {
    mark: re.compile(
        rf"[-+]?((\d+|[1-9]\d{{0,2}}([{other}]\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?"
    )
    for mark, other in OTHER_MARK.items()
}


def cell_text(cell: Any) -> str | None:
    """Format a cell identically for every file format (3.0 as "3"). None if the cell is empty."""
    if isinstance(cell, float | np.floating):
        if math.isnan(cell):
            return None
        if float(cell).is_integer():
            cell = int(cell)
    if isinstance(cell, datetime.datetime) and cell.time() == datetime.time():
        cell = cell.date()
    return None if cell is None else str(cell)


def label_text(cell: Any) -> str | None:
    """Return the factor level that a cell names, or None if the label is missing."""
    text = normalize_text(cell_text(cell) or "")
    return None if text in _MISSING or text in _SPREADSHEET_ERRORS else text


def to_arrow(values: Sequence[Any]) -> pa.Array:
    """Convert Python values to an Arrow array, of type MIXED if no single type fits them all."""
    types = set(map(type, values)) - {type(None)}
    if len(types) <= 1 or types <= {int, float} or types <= {list, tuple, np.ndarray}:
        with suppress(pa.ArrowException, ValueError, TypeError, OverflowError):
            return simplify_array(pa.array(values))
    texts = [text and text.encode(errors="backslashreplace") for text in map(cell_text, values)]
    floats = [float(cell_text(v) or "nan") if _is_number(v) else None for v in values]
    children = [pa.array(texts, pa.string()), pa.array(floats, pa.float64())]
    return pa.StructArray.from_arrays(children, fields=list(MIXED))


def with_text(cells: pa.Array, texts: np.ndarray) -> pa.Array:
    """Replace the text of each cell. A cell that is stored as a finite number keeps its value."""
    if cells.type == pa.string():
        return pa.array(texts, pa.string())
    values = parse_column(cells.field("number") if cells.type == MIXED else cells, ".")
    children = [pa.array(texts, pa.string()), pa.array(values, mask=~np.isfinite(values))]
    return pa.StructArray.from_arrays(children, fields=list(MIXED))


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Integral | float | Decimal) and not isinstance(value, bool)


def simplify_array(cells: Any) -> pa.Array:
    """Remove Arrow's chunking, extension types, dictionary encoding and string variants."""
    if isinstance(cells, pa.ChunkedArray):
        cells = cells.combine_chunks()
    # A tensor may become its list, but a pandas period must not become the integer it is stored as.
    if isinstance(cells, pa.ExtensionArray) and not pa.types.is_integer(cells.storage.type):
        cells = cells.storage
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    return cells.cast(pa.string()) if cells.type in (pa.large_string(), pa.string_view()) else cells


def is_text(cells: pa.Array) -> bool:
    return cells.type in (pa.string(), MIXED)


def is_numeric(cells: pa.Array) -> bool:
    checks = (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean, pa.types.is_decimal)
    return any(check(cells.type) for check in checks)


def is_binary(cells: pa.Array) -> bool:
    return cells.type in (pa.binary(), pa.large_binary(), pa.binary_view())


def map_cells(
    cells: pa.Array, convert: Callable[[Any], Any], location: str = "", encoding: str | None = None
) -> np.ndarray:
    """Apply `convert` to each distinct cell, bytes as text. Returns an object array, (n_rows,)."""
    cells = cells.field("text") if cells.type == MIXED else cells
    if cells.type == pa.string() and convert is cell_text:
        return np.array(cells.to_numpy(zero_copy_only=False))
    values: Any
    indices = np.arange(len(cells))
    with wrap_parse_errors(location, "column of labels or text"):
        if pa.types.is_floating(cells.type):
            # NumPy formats a float32 0.1 as 0.1, and Python as 0.10000000149011612.
            values, indices = np.unique(cells.to_numpy(zero_copy_only=False), return_inverse=True)
        elif isinstance(cells, pa.ExtensionArray):
            series = cells.to_pandas().astype(object)
            values = series.where(series.notna(), None)
        elif pa.types.is_nested(cells.type) or pa.types.is_null(cells.type):
            values = cells.to_pylist()
        else:
            encoded = cells.dictionary_encode(null_encoding="encode")
            values, indices = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
    if is_binary(cells):
        values = [decode_text(v, location, encoding or "utf-8") if v else None for v in values]
    return np.array([convert(value) for value in values], object)[indices]


def split_unit(text: str) -> tuple[str, str]:
    """Split "105 °C" into ("105", "°C"), or "($2.50)" into ("-2.50", "$"). Else both are empty."""
    text = text.strip().translate(_TO_ASCII)
    currency = re.search(rf"(?<![\w$])({CURRENCY}) *|(?<=\d)({CURRENCY})(?!\d)", text)
    if currency:
        text = text.replace(currency[0], "", 1).strip()
    if negative := re.fullmatch(r"\((.+)\)|(.+)-", text):
        text = "-" + (negative[1] or negative[2]).strip()
    if not (match := _NUMBER_AND_UNIT.fullmatch(text)):
        return "", ""
    return re.sub("[ '’]", "", match[1]), (currency[0].strip() if currency else "") + (
        match[2] or ""
    )


def unit_of(text: str) -> str | None:
    """Return a number's unit, which may be "". None if the text is a word or a name such as 1a."""
    number, unit = split_unit(text)
    is_name = re.fullmatch(r"\d+([abcefi-knopqrtu-wyz]|st|nd|rd|th)", text.strip())
    return unit if math.isfinite(parse_number(number, BOTH_MARKS)) and not is_name else None


def parse_number(text: str | None, marks: str, unit: str = "") -> float:
    """Parse a number as people write it. It may have the given `unit`, and no other."""
    number, written_unit = split_unit(text or "")
    for mark in marks if written_unit in ("", unit) else "":
        if _NUMBERS[mark].fullmatch(number):
            return float(number.replace(OTHER_MARK[mark], "").replace(mark, "."))
    word = (text or "").strip().lower()
    return math.nan if word in _MISSING_NUMBERS else _BOOLEANS.get(word, math.inf)


def is_plain(cells: pa.Array, marks: str) -> np.ndarray:
    """Mark the strings that are empty, or bare numbers, which Arrow converts faster than Python.

    A leading zero or a very long run of digits is not plain, since it may be a string of bits.
    """
    number = rf"-?(0|[1-9][0-9]{{0,14}})([{marks}][0-9]+)?([eE][-+]?[0-9]+)?"
    return to_mask(pc.match_substring_regex(cells, f"^({number}|NA|)$").fill_null(True))


def parse_column(cells: pa.Array, marks: str, unit: str = "") -> np.ndarray:
    """Convert a column of any type to float64, (n_rows,)."""
    if is_numeric(cells):
        return np.asarray(cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))
    if cells.type == MIXED:
        stored, parsed = cells.field("number"), parse_column(cells.field("text"), marks, unit)
        return np.where(to_mask(stored.is_valid()), parse_column(stored, marks), parsed)
    if cells.type != pa.string():
        return np.where(to_mask(cells.is_null()), np.nan, np.inf)
    mask = is_plain(cells, marks)
    plain = pc.if_else(mask & ~to_mask(pc.is_in(cells, pa.array(["", "NA"]))), cells, None)
    plain = pc.replace_substring(plain, ",", ".") if "," in marks else plain
    values = np.array(plain.cast(pa.float64()).to_numpy(zero_copy_only=False))
    values[~mask] = map_cells(cells.filter(~mask), lambda text: parse_number(text, marks, unit))
    return values


def parse_columns(columns: Sequence[pa.Array], marks: str) -> np.ndarray:
    """Convert columns without a unit to float64, (n_rows, n_columns)."""
    values = np.empty((len(columns), len(columns[0])))
    # All the strings are converted in one call, since a table may be very wide.
    if strings := [index for index, cells in enumerate(columns) if cells.type == pa.string()]:
        joined = pa.concat_arrays([columns[index] for index in strings])
        values[strings] = parse_column(joined, marks).reshape(len(strings), -1)
    for index in set(range(len(columns))).difference(strings):
        values[index] = parse_column(columns[index], marks)
    return values.T


def to_lists(cells: pa.Array) -> pa.Array:
    """Convert cells to lists, or to null. Text may be "[1, 2]", "[1 2]" or bits such as "0110"."""
    cells = cells.field("text") if cells.type == MIXED else cells
    if hasattr(cells.type, "value_field"):
        return cells
    if cells.type != pa.string():
        return pa.nulls(len(cells), pa.list_(pa.float64()))
    inner = pc.struct_field(pc.extract_regex(cells, r"(?s)^\s*\[(?P<inner>.*)\]\s*$"), "inner")
    bits = pc.struct_field(pc.extract_regex(cells, r"^\s*(?P<bits>[01]{4,})\s*$"), "bits")
    spaced = pc.coalesce(inner, pc.replace_substring_regex(bits, "(.)", r"\1 "))
    spaced = pc.replace_substring(pc.replace_substring(spaced, ",", " "), '"', " ")
    return pc.ascii_split_whitespace(pc.ascii_trim_whitespace(spaced))


def parse_vectors(cells: pa.Array, width: int) -> np.ndarray:
    """Convert a column of lists to float64, (n_rows, width). Any other length is not a number."""
    lists = to_lists(cells)
    has_width = to_mask(pc.equal(pc.list_value_length(lists), width))
    values = np.empty((len(cells), width))
    values[has_width] = parse_column(lists.filter(has_width).flatten(), ".").reshape(-1, width)
    is_missing = np.isnan(parse_column(cells.filter(~has_width), "."))
    values[~has_width] = np.where(is_missing, np.nan, np.inf)[:, None]
    return values


def to_mask(flags: pa.Array) -> np.ndarray:
    return np.asarray(flags.fill_null(False).to_numpy(zero_copy_only=False))
