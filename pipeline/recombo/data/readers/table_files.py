"""Reads a table file into named columns of raw cells. Nothing is typed or dropped here."""

import csv
import io
import json
import zipfile
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from recombo.core.errors import RecomboError
from recombo.core.text import decode_text
from recombo.data.limits import check_size
from recombo.data.readers.parquet_tables import PARQUET_SUFFIXES, ParquetTables
from recombo.data.readers.table import Table, folded, refuse_repeated_names

_TEXT_SUFFIXES = {".csv", ".tsv", ".txt", ".tab"}
_JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
TABLE_SUFFIXES = _TEXT_SUFFIXES | _JSON_SUFFIXES | PARQUET_SUFFIXES | {".xlsx", ".xlsm"}
_DELIMITERS = ",;\t|"
_HEADER_SEARCH_ROWS = 50

NumberedRow = tuple[int, Sequence[Any]]


def read_table(path: Path, expected: Iterable[str] = (), sheet: str | None = None) -> Table:
    """`expected` names columns that help to tell the header from title rows above it."""
    if not path.is_file():
        raise RecomboError(f"{path} is not a file. Check the path.")
    check_size(path.stat().st_size, path)
    wanted, suffix = {folded(name) for name in expected}, path.suffix.lower()
    if suffix in _TEXT_SUFFIXES:
        table = _read_delimited(path, wanted)
    elif suffix in _JSON_SUFFIXES:
        table = _read_json(path)
    elif suffix in (".xlsx", ".xlsm"):
        table = _read_workbook(path, wanted, sheet)
    elif suffix in TABLE_SUFFIXES:
        table = ParquetTables([path], str(path)).whole()
    else:
        raise RecomboError(
            f"{path} is of a kind that recombo cannot read. Save it as CSV, TSV, Parquet, "
            "JSON Lines, xlsx, .npy, .npz or HDF5."
        )
    if not len(table):
        raise RecomboError(f"{path} has no rows of data.")
    return table


def _read_json(path: Path) -> Table:
    text = decode_text(path.read_bytes(), path)
    is_array = text.lstrip().startswith("[")
    pieces = [text] if is_array else text.split("\n")
    records = []
    for number, piece in enumerate(pieces, 1):
        try:
            if piece.strip():
                records.append((number, json.loads(piece)))
        except json.JSONDecodeError as error:
            raise RecomboError(
                f"{path}, line {number + error.lineno - 1}: not valid JSON ({error.msg}). "
                "Write one object a line."
            ) from None
    if is_array:
        records = list(enumerate(records[0][1], 1))
    unit = "row" if is_array else "line"
    names: dict[str, str] = {}
    rows = []
    for number, record in records:
        if not isinstance(record, dict):
            raise RecomboError(f"{path}, {unit} {number}: expected an object of named values.")
        refuse_repeated_names([folded(key) for key in record], f"{path}, {unit} {number}")
        rows.append({names.setdefault(folded(k), k.strip()): v for k, v in record.items()})
    columns = {name: [row.get(name) for row in rows] for name in names.values()}
    return Table(str(path), columns, [number for number, _ in records], unit)


def _read_delimited(path: Path, wanted: set[str]) -> Table:
    text = decode_text(path.read_bytes(), path)
    csv.field_size_limit(1 << 28)
    delimiters = _DELIMITERS
    if text[:4].lower() == "sep=" and text[5:6] == "\n":
        delimiters, text = text[4], text[5:]

    def rows_with(delimiter: str, strict: bool) -> Iterable[NumberedRow]:
        reader = csv.reader(
            io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict
        )
        line = 1
        try:
            for row in reader:
                yield line, row
                line = reader.line_num + 1
        except csv.Error as error:
            raise RecomboError(f"{path}, line {line}: broken quoting ({error}).") from None

    def fitness(delimiter: str) -> tuple[int, int]:
        """The header names the expected columns, and the rows are as wide as it."""
        rows = _filled(islice(rows_with(delimiter, False), 2 * _HEADER_SEARCH_ROWS))
        if not rows:
            return 0, 0
        at = _header_position(rows, wanted)
        width = len(rows[at][1])
        agreeing = sum(len(row) == width for _, row in rows[at:])
        return _matches(rows[at][1], wanted), (width > 1) * agreeing * 1000 + min(width, 999)

    delimiter = max(delimiters, key=fitness)
    rows = _filled(rows_with(delimiter, False))
    # An unclosed quote swallows the rest of the file into one cell.
    if any("\n" in cell for _, row in rows for cell in row):
        rows = _filled(rows_with(delimiter, True))
    return _from_rows(str(path), rows, wanted, "line", delimiter)


def _read_workbook(path: Path, wanted: set[str], sheet: str | None) -> Table:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            check_size(sum(entry.file_size for entry in archive.infolist()), path)
        sheets = {}
        with path.open("rb") as file:
            for page in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
                page.reset_dimensions()
                sheets[page.title] = _filled(enumerate(page.iter_rows(values_only=True), 1))
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError, OSError) as error:
        raise RecomboError(
            f"{path} is not a readable xlsx file ({error}). Save it again."
        ) from error
    if sheet is not None and sheet not in sheets:
        raise RecomboError(f"{path} has no sheet {sheet}. Its sheets are {', '.join(sheets)}.")
    scores = {
        title: _matches(rows[_header_position(rows, wanted)][1], wanted)
        for title, rows in sheets.items()
        if rows and sheet in (None, title)
    }
    best = [title for title, score in scores.items() if score == max(scores.values())]
    if len(best) > 1:
        raise RecomboError(
            f"{path}: the sheets {', '.join(best)} could each be the data. "
            "Name one in data.sheet, or save it as a file of its own."
        )
    return _from_rows(str(path), sheets[best[0]] if best else [], wanted, "row", None)


def _is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def _filled(rows: Iterable[NumberedRow]) -> list[NumberedRow]:
    return [(number, row) for number, row in rows if not all(map(_is_blank, row))]


def _matches(row: Sequence[Any], wanted: set[str]) -> int:
    return len(wanted & {folded(str(cell)) for cell in row})


def _header_position(rows: list[NumberedRow], wanted: set[str]) -> int:
    """The first row that names the most expected columns, or else the first full one."""
    head = [row for _, row in rows[:_HEADER_SEARCH_ROWS]]
    matches = [_matches(row, wanted) for row in head]
    widths = [sum(not _is_blank(cell) for cell in row) for row in head]
    full = [width > max(widths) / 2 for width in widths]
    return max(range(len(head)), key=lambda at: (matches[at], full[at], -at))


def _from_rows(
    name: str, rows: list[NumberedRow], wanted: set[str], unit: str, delimiter: str | None
) -> Table:
    if not rows:
        raise RecomboError(f"{name} is empty.")
    at = _header_position(rows, wanted)
    header = ["" if cell is None else " ".join(str(cell).split()) for cell in rows[at][1]]
    refuse_repeated_names(header, f"{name}, {unit} {rows[at][0]}")
    notes = [f"{name}: took {unit} {rows[at][0]} as the header, below {at} title row(s)."] * (
        at > 0
    )
    body = [(number, row) for number, row in rows[at + 1 :] if list(row) != list(rows[at][1])]
    if repeats := len(rows) - at - 1 - len(body):
        notes.append(f"{name}: skipped {repeats} repeat(s) of the header.")
    named = max(i for i, title in enumerate(header) if title) + 1
    for number, row in body:
        is_short = delimiter is not None and len(row) < named
        if is_short or not all(map(_is_blank, row[named:])):
            raise RecomboError(
                f"{name}, {unit} {number}: {len(row)} cells under a header of {named}. Give each "
                "column a name and each row a cell for it, quote a cell that holds the "
                "separator, and remove notes and totals."
            )
    columns = {}
    for i, title in enumerate(header[:named]):
        cells = [row[i] if i < len(row) else None for _, row in body]
        if title:
            columns[title] = cells
        elif not all(map(_is_blank, cells)):
            notes.append(f"{name}: left out column {i + 1}, which has no name.")
    return Table(name, columns, [number for number, _ in body], unit, delimiter, notes)
