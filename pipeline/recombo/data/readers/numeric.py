"""Cells as numbers: NaN for a gap, and infinity for whatever is no finite number."""

import math
import re
from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recombo.core.errors import RecomboError
from recombo.data.readers.cells import GAPS, MIXED, texts_of
from recombo.data.readers.table import Table

EITHER_MARK = ".,"
MARK_NAMES = {".": "decimal point", ",": "decimal comma"}
_GAPS = {word.lower() for word in GAPS} | {"none", "-", "–", "—", "?", ".", "n.a."}
_PLAIN = str.maketrans("\u2212－＋．，０１２３４５６７８９", "--+.,0123456789")
_SPACES = re.compile(r"(?<=\d)[ \u00a0\u202f\u2009'’](?=\d{3}(?!\d))")
_NUMBER = {
    mark: re.compile(
        rf"[-+]?((\d+|[1-9]\d{{0,2}}([{other}]\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?"
    )
    for mark, other in (".,", ",.")
}


def number_in(text: str | None, marks: str) -> float:
    """As people write one: with thousands separators, a real minus sign, or a word for a gap."""
    text = _SPACES.sub("", (text or "").strip().translate(_PLAIN))
    for mark in marks:
        if _NUMBER[mark].fullmatch(text):
            return float(text.replace(".,"[mark == "."], "").replace(mark, "."))
    return math.nan if text.lower() in _GAPS else math.inf


def numbers_of(cells: pa.Array, marks: str) -> np.ndarray:
    kind = cells.type
    if kind == MIXED:
        typed = cells.field("number")
        written = numbers_of(cells.field("text"), marks)
        return np.where(_mask(typed.is_valid()), numbers_of(typed, marks), written)
    if kind == pa.string():
        # Arrow converts the plain ones, which are nearly all.
        simple = rf"^-?[0-9]+([{marks}][0-9]+)?([eE][-+]?[0-9]+)?$"
        is_plain = _mask(pc.match_substring_regex(cells, simple))
        digits = cells if is_plain.all() else cells.filter(is_plain)
        digits = pc.replace_substring(digits, ",", ".") if "," in marks else digits
        values = np.empty(len(cells))
        values[is_plain] = digits.cast(pa.float64()).to_numpy()
        values[~is_plain] = texts_of(cells.filter(~is_plain), partial(number_in, marks=marks))
        return values
    tests = (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean, pa.types.is_decimal)
    if any(test(kind) for test in tests):
        return np.asarray(cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))
    return np.where(_mask(cells.is_null()), np.nan, np.inf)


def number_block(
    columns: Sequence[pa.Array], marks: str, rows: np.ndarray | None = None
) -> np.ndarray:
    """(rows, columns). Text is converted in one call, since a table may be very wide."""
    count = len(columns[0])
    block = np.empty((len(columns), count if rows is None else len(rows)))
    is_text = np.array([cells.type == pa.string() for cells in columns])
    if is_text.any():
        joined = pa.concat_arrays([columns[at] for at in np.flatnonzero(is_text).tolist()])
        if rows is not None:
            joined = joined.take((count * np.arange(is_text.sum())[:, None] + rows).ravel())
        block[is_text] = numbers_of(joined, marks).reshape(is_text.sum(), -1)
    for at in np.flatnonzero(~is_text).tolist():
        block[at] = numbers_of(columns[at] if rows is None else columns[at].take(rows), marks)
    return block.T


def _as_lists(cells: pa.Array) -> pa.Array:
    """Null wherever a cell is no list. In text, a list is [1, 2] or [1 2]."""
    cells = cells.field("text") if cells.type == MIXED else cells
    if hasattr(cells.type, "value_field"):
        return cells
    if cells.type != pa.string():
        return pa.nulls(len(cells), pa.list_(pa.float64()))
    inner = pc.struct_field(pc.extract_regex(cells, r"(?s)^\s*\[(?P<inner>.*)\]\s*$"), "inner")
    spaced = pc.replace_substring(pc.replace_substring(inner, ",", " "), '"', " ")
    return pc.ascii_split_whitespace(pc.ascii_trim_whitespace(spaced))


def usual_length(cells: pa.Array) -> int:
    lengths = pc.list_value_length(_as_lists(cells)).drop_null().to_numpy()
    return int(np.median(lengths)) if len(lengths) else 0


def vectors_of(cells: pa.Array, width: int) -> np.ndarray:
    """(rows, width). A missing list is a row of gaps."""
    lists = _as_lists(cells)
    fits = _mask(pc.equal(pc.list_value_length(lists), width))
    values = np.empty((len(cells), width))
    values[fits] = numbers_of(lists.filter(fits).flatten(), ".").reshape(-1, width)
    is_gap = np.isnan(numbers_of(cells.filter(~fits), "."))
    values[~fits] = np.where(is_gap, np.nan, np.inf)[:, None]
    return values


def _mask(flags: pa.Array) -> np.ndarray:
    return np.asarray(flags.fill_null(False).to_numpy(zero_copy_only=False))


def decimal_mark(table: Table, names: Sequence[str], usual: str | None = None) -> str | None:
    """The mark that a cell proves, or else `usual`. 1,234 alone proves nothing."""
    doubts: dict[str, str] = {}
    for before, part in table.parts(names):
        written = {
            name: pc.if_else(cells.field("number").is_null(), cells.field("text"), None)
            if cells.type == MIXED
            else cells
            for name, cells in part.items()
            if cells.type in (pa.string(), MIXED)
        }
        if not written:
            continue
        joined, columns = pa.concat_arrays(list(written.values())), list(written)
        marked = np.flatnonzero(_mask(pc.match_substring_regex(joined, "[.,]")))
        for at, text in zip(marked, joined.take(marked).to_numpy(False), strict=True):
            marks = [mark for mark in EITHER_MARK if math.isfinite(number_in(text, mark))]
            if len(marks) == 1:
                return marks[0]
            if marks and (mark := ".,"["," in text]) not in doubts:
                column, row = divmod(int(at), len(joined) // len(columns))
                doubts[mark] = f"{text!r} ({table.where(before + row)}, column {columns[column]})"
    doubt = doubts.get(",") or (table.reading.get("separator") == ";" and doubts.get("."))
    if doubt and not usual:
        raise RecomboError(
            f"{doubt} could have a decimal mark or a thousands separator, and no other cell "
            "tells. Set data.decimal (--decimal) to '.' or ',', or save it without separators."
        )
    return usual
