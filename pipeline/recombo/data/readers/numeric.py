"""Parses cells as numbers. NaN marks a missing value, and infinity marks an invalid one."""

import math
import re
from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recombo.core.errors import RecomboError
from recombo.data.readers.cells import MISSING_MARKERS, MIXED, map_cells
from recombo.data.readers.table import Table

# A `marks` argument lists the decimal marks to accept, in order of preference.
BOTH_MARKS = ".,"
OTHER_MARK = {".": ",", ",": "."}
MARK_NAMES = {".": "decimal point", ",": "decimal comma"}
_MISSING_NUMBERS = {*map(str.lower, MISSING_MARKERS), "none", "-", "–", "—", "?", ".", "n.a."}
_BOOLEANS = {"false": 0.0, "true": 1.0}
_TO_ASCII = str.maketrans("\u2212－＋．，％０１２３４５６７８９", "--+.,%0123456789")
# Spaces and apostrophes that separate thousands, as in 1 000 or 1'000.
_THOUSANDS_SPACES = re.compile(r"(?<=\d)[ \u00a0\u202f\u2009'’](?=\d{3}(?!\d))")
# For each decimal mark. The other mark may separate thousands.
_NUMBER_PATTERNS = {
    mark: re.compile(
        rf"[-+]?((\d+|[1-9]\d{{0,2}}([{other}]\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?"
    )
    for mark, other in OTHER_MARK.items()
}
# A number and an optional unit. The unit has no digits, and no symbols such as <, ± or -.
_NUMBER_AND_UNIT = re.compile(
    r"(?P<number>[-+]?[.,]?\d(?:[\d.,'’ ]*\d)?(?:[eE][-+]?\d+)?)\s*"
    r"(?P<unit>(?:[%‰°℃]|[^\W\d_])[^\d<>≤≥±~=+?*-]*)?"
)


def split_unit(text: str) -> tuple[str, str]:
    """Split "105 °C" into ("105", "°C"). Both are empty if the text is not of that form."""
    match = _NUMBER_AND_UNIT.fullmatch(text.strip().translate(_TO_ASCII))
    return (match["number"], match["unit"] or "") if match else ("", "")


def parse_number(text: str | None, marks: str) -> float:
    """Parse one number. Accepts thousands separators, a Unicode minus and words such as "n.a."."""
    text = _THOUSANDS_SPACES.sub("", (text or "").strip().translate(_TO_ASCII))
    for mark in marks:
        if _NUMBER_PATTERNS[mark].fullmatch(text):
            return float(text.replace(OTHER_MARK[mark], "").replace(mark, "."))
    return math.nan if text.lower() in _MISSING_NUMBERS else _BOOLEANS.get(text.lower(), math.inf)


def parse_column(cells: pa.Array, marks: str) -> np.ndarray:
    """Convert a column of any type to float64, (n_rows,)."""
    if pa.types.is_floating(cells.type):
        return np.asarray(cells.to_numpy(zero_copy_only=False), np.float64)
    if cells.type == MIXED:
        numbers = cells.field("number")
        parsed = parse_column(cells.field("text"), marks)
        return np.where(_to_mask(numbers.is_valid()), parse_column(numbers, marks), parsed)
    if cells.type == pa.string():
        # Nearly all cells are simple numbers, which Arrow converts much faster than Python.
        simple_number = rf"^-?[0-9]+([{marks}][0-9]+)?([eE][-+]?[0-9]+)?$"
        is_simple = _to_mask(pc.match_substring_regex(cells, simple_number))
        simple_cells = cells if is_simple.all() else cells.filter(is_simple)
        if "," in marks:
            simple_cells = pc.replace_substring(simple_cells, ",", ".")
        values = np.empty(len(cells))
        values[is_simple] = simple_cells.cast(pa.float64()).to_numpy()
        values[~is_simple] = map_cells(cells.filter(~is_simple), partial(parse_number, marks=marks))
        return values
    checks = (pa.types.is_integer, pa.types.is_boolean, pa.types.is_decimal)
    if any(check(cells.type) for check in checks):
        return np.asarray(cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))
    return np.where(_to_mask(cells.is_null()), np.nan, np.inf)


def parse_columns(
    columns: Sequence[pa.Array], marks: str, rows: np.ndarray | None = None
) -> np.ndarray:
    """Convert columns, or only the given `rows` of them, to float64, (n_rows, n_columns)."""
    length = len(columns[0])
    values = np.empty((len(columns), length if rows is None else len(rows)))
    is_text = np.array([cells.type == pa.string() for cells in columns])
    if is_text.any():
        # Convert all text columns in one call, since a table may be very wide.
        joined = pa.concat_arrays([columns[index] for index in np.flatnonzero(is_text).tolist()])
        if rows is not None:
            joined = joined.take((length * np.arange(is_text.sum())[:, None] + rows).ravel())
        values[is_text] = parse_column(joined, marks).reshape(is_text.sum(), -1)
    for index in np.flatnonzero(~is_text).tolist():
        cells = columns[index] if rows is None else columns[index].take(rows)
        values[index] = parse_column(cells, marks)
    return values.T


def _to_lists(cells: pa.Array) -> pa.Array:
    """Convert cells to lists, or null if a cell is not one. Text may be "[1, 2]" or "[1 2]"."""
    if cells.type == MIXED:
        cells = cells.field("text")
    if hasattr(cells.type, "value_field"):
        return cells
    if cells.type != pa.string():
        return pa.nulls(len(cells), pa.list_(pa.float64()))
    inner = pc.struct_field(pc.extract_regex(cells, r"(?s)^\s*\[(?P<inner>.*)\]\s*$"), "inner")
    spaced = pc.replace_substring(pc.replace_substring(inner, ",", " "), '"', " ")
    return pc.ascii_split_whitespace(pc.ascii_trim_whitespace(spaced))


def median_list_length(cells: pa.Array) -> int:
    lengths = pc.list_value_length(_to_lists(cells)).drop_null().to_numpy()
    return int(np.median(lengths)) if len(lengths) else 0


def parse_vectors(cells: pa.Array, width: int) -> np.ndarray:
    """Convert a column of lists to float64, (n_rows, width).

    A missing cell becomes a row of NaN. Any other cell that is not a list of `width` values
    becomes a row of infinities.
    """
    lists = _to_lists(cells)
    has_width = _to_mask(pc.equal(pc.list_value_length(lists), width))
    values = np.empty((len(cells), width))
    values[has_width] = parse_column(lists.filter(has_width).flatten(), ".").reshape(-1, width)
    is_missing = np.isnan(parse_column(cells.filter(~has_width), "."))
    values[~has_width] = np.where(is_missing, np.nan, np.inf)[:, None]
    return values


def _to_mask(flags: pa.Array) -> np.ndarray:
    return np.asarray(flags.fill_null(False).to_numpy(zero_copy_only=False))


def _text_cells(cells: pa.Array) -> pa.Array:
    """Return the text of a string or MIXED column, with null for cells stored as numbers."""
    if cells.type == MIXED:
        return pc.if_else(cells.field("number").is_null(), cells.field("text"), None)
    return cells


def decimal_mark(table: Table, names: Sequence[str], default: str | None = None) -> str | None:
    """Infer the decimal mark from the first cell that is a number with only one of the two marks.

    Returns `default` if there is no such cell. Without a default, an ambiguous cell is an error:
    "1,234" in any table, and "1.234" in a table that is separated by semicolons.
    """
    ambiguous_cells: dict[str, str] = {}
    for start, batch in table.iter_batches(names):
        columns = [name for name, cells in batch.items() if cells.type in (pa.string(), MIXED)]
        if not columns:
            continue
        joined = pa.concat_arrays([_text_cells(batch[name]) for name in columns])
        indices = np.flatnonzero(_to_mask(pc.match_substring_regex(joined, "[.,]")))
        texts = joined.take(indices).to_numpy(zero_copy_only=False)
        for index, text in zip(indices, texts, strict=True):
            valid_marks = [mark for mark in BOTH_MARKS if math.isfinite(parse_number(text, mark))]
            if len(valid_marks) == 1:
                return valid_marks[0]
            mark = "," if "," in text else "."
            if valid_marks and mark not in ambiguous_cells:
                column, row = divmod(int(index), len(joined) // len(columns))
                location = f"{table.where(start + row)}, column {columns[column]}"
                ambiguous_cells[mark] = f"{text!r} ({location})"
    example = ambiguous_cells.get(",")
    if not example and table.reading.get("separator") == ";":
        example = ambiguous_cells.get(".")
    if example and not default:
        raise RecomboError(
            f"{example} could have a decimal mark or a thousands separator, and no other cell "
            "shows which. Set data.decimal (--decimal) to '.' or ',', or save it without "
            "separators."
        )
    return default
