"""Turns raw cells into labels and numbers, and refuses to guess."""

import datetime
import json
import math
import re
import unicodedata
from decimal import Decimal
from typing import Any

import numpy as np

from recombo.core.errors import RecomboError
from recombo.data.readers.table import Table

# "None" and "na" are not here: they are real levels, such as no treatment, or sodium.
_NO_LABEL = {"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "null", "NULL", "<NA>"}
_NO_NUMBER = {word.lower() for word in _NO_LABEL} | {"none", "-", "–", "—", "?", ".", "n.a."}
_SPACES = re.compile(r"(?<=\d)[ \u00a0\u202f\u2009'’](?=\d{3}(?!\d))")
_NUMBER = {
    mark: re.compile(
        rf"[-+]?((\d+|[1-9]\d{{0,2}}([{other}]\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?"
    )
    for mark, other in (".,", ",.")
}
_LARGEST = float(np.finfo(np.float32).max)


def label_text(cell: Any) -> str | None:
    """A label as text, the same from every file format. None if it is missing."""
    if isinstance(cell, bytes):
        cell = cell.decode(errors="replace")
    if isinstance(cell, float | np.floating):
        cell = int(cell) if float(cell).is_integer() else cell
    if isinstance(cell, datetime.datetime) and cell.time() == datetime.time():
        cell = cell.date()
    text = "" if cell is None else unicodedata.normalize("NFC", " ".join(str(cell).split()))
    return None if text in _NO_LABEL else text


def row_ids(table: Table) -> list[str]:
    """The table's own `id` column, if it tells every row apart."""
    column = table.find("id")
    own = list(filter(None, map(label_text, table.columns[column]))) if column else []
    return own if len(set(own)) == len(table) else numbered_ids(len(table))


def numbered_ids(count: int) -> list[str]:
    return [f"row-{row + 1}" for row in range(count)]


def _cleaned(cell: str) -> str:
    return _SPACES.sub("", cell.strip().replace("\u2212", "-"))


def _as_list(cell: Any) -> Any:
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        try:
            return json.loads(cell)
        except ValueError:
            return cell.strip("[] \n").replace(",", " ").split()
    return cell


def is_missing(cell: Any) -> bool:
    if isinstance(cell, str):
        return cell.strip().lower() in _NO_NUMBER
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def is_list_column(cells: list[Any]) -> bool:
    first = next((cell for cell in cells if not is_missing(cell)), None)
    return isinstance(_as_list(first), list | np.ndarray)


def is_numeric_column(cells: list[Any]) -> bool:
    """Mostly numbers. A few stray words are then errors, not a reason to leave the column out."""
    present = [cell for cell in cells if not is_missing(cell)]
    present = present[:: max(1, len(present) // 1000)]
    return sum(map(_looks_numeric, present)) * 2 >= len(present) > 0


def _looks_numeric(cell: Any) -> bool:
    if isinstance(cell, str):
        return any(pattern.fullmatch(_cleaned(cell)) for pattern in _NUMBER.values())
    return isinstance(cell, int | float | Decimal)


def decimal_mark(table: Table, names: list[str], setting: str) -> str:
    """The mark that the cells prove. 1,234 alone proves nothing."""
    if setting != "auto":
        return setting
    proofs: dict[str, str] = {}
    doubts: dict[str, str] = {}
    for name in (name for name in names if not isinstance(table.columns[name], np.ndarray)):
        for row, cell in enumerate(table.columns[name]):
            if not isinstance(cell, str) or not (
                "," in cell or ("." in cell and "." not in proofs)
            ):
                continue
            text = _cleaned(cell)
            marks = [mark for mark, pattern in _NUMBER.items() if pattern.fullmatch(text)]
            found, mark = (proofs, marks[0]) if len(marks) == 1 else (doubts, ".,"["," in text])
            if marks and mark not in found:
                found[mark] = f"{cell!r} ({table.where(row)}, column {name})"
    if len(proofs) == 2:
        raise RecomboError(
            f"{proofs['.']} has a decimal point but {proofs[',']} a decimal comma. Use one."
        )
    if proofs:
        return next(iter(proofs))
    if doubt := doubts.get(",") or (table.delimiter == ";" and doubts.get(".")):
        raise RecomboError(
            f"{doubt} could have a decimal mark or a thousands separator, and no other cell "
            "tells. Set data.decimal (--decimal) to '.' or ',', or save it without separators."
        )
    return "."


def numbers(table: Table, name: str, mark: str) -> np.ndarray:
    """One column as float32, with NaN for each gap."""
    cells = table.columns[name]
    if isinstance(cells, np.ndarray) and not (np.abs(cells) > _LARGEST).any():
        return cells.astype(np.float32)
    values = np.empty(len(table), np.float32)
    pattern, separator = _NUMBER[mark], ".,"[mark == "."]
    for row, cell in enumerate(table.columns[name]):
        value = math.inf
        if is_missing(cell):
            value = math.nan
        elif isinstance(cell, int | float | Decimal):
            value = float(cell)
        elif isinstance(cell, str) and pattern.fullmatch(text := _cleaned(cell)):
            value = float(text.replace(separator, "").replace(mark, "."))
        if abs(value) > _LARGEST:
            raise RecomboError(
                f"{table.where(row)}: {name} is {str(cell)[:40]!r}, which is not a finite number "
                f"with the decimal mark {mark!r}. Mend it, empty the cell, or leave the column "
                "out of data.features."
            )
        values[row] = value
    return values


def vectors(table: Table, name: str) -> np.ndarray:
    """A column of lists as (rows, length) float32. A missing list is a row of gaps."""
    found: dict[int, np.ndarray] = {}
    length = 0
    for row, cell in enumerate(table.columns[name]):
        if is_missing(cell):
            continue
        try:
            with np.errstate(over="ignore"):
                vector = np.asarray(_as_list(cell), np.float32)
        except (ValueError, TypeError):
            vector = np.zeros((), np.float32)
        length = length or vector.size
        if vector.shape != (length,) or not length or np.isinf(vector).any():
            raise RecomboError(
                f"{table.where(row)}: {name} should be a flat list of finite numbers, "
                f"as long in every row as in the first ({length})."
            )
        found[row] = vector
    values = np.full((len(table), length), np.nan, np.float32)
    for row, vector in found.items():
        values[row] = vector
    return values
