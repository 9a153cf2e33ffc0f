"""Reads a table from delimited text, a workbook or JSON, by its file's suffix."""

import csv
import json
import re
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from recombo.core.errors import RecomboError, wrap_parse_errors
from recombo.core.text import unescape_formula
from recombo.data.limits import MAX_LINE, check_size
from recombo.data.readers import table
from recombo.data.readers.cells import to_arrow
from recombo.data.readers.headers import (
    NumberedRow,
    all_blank,
    find_header,
    read_head,
    table_from_rows,
)
from recombo.data.readers.parquet_tables import PARQUET_SUFFIXES, read_parquet
from recombo.data.readers.table import NumberedBatch, Request, Table, normalize_name
from recombo.data.readers.text_files import TextFile, suffix_of

_SEPARATORS = ",;\t| "
_MERGED_RANGE = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)""")
# Sets the batch size. It is low because parsed JSON takes many times the memory of its text.
_CHARACTERS_PER_CELL = 5
# The length to assume for a record of a JSON array, where it is not measured.
_ARRAY_RECORD_CHARACTERS = 100


def read_delimited(path: Path, request: Request) -> Table:
    """Read a table whose separator is detected, or declared by a first line such as "sep=;"."""
    file = TextFile(path, request)
    csv.field_size_limit(MAX_LINE)
    declaration = re.fullmatch(r"sep=(.)\n", next(iter(file), ""), re.IGNORECASE)

    def read_lines() -> Iterator[str]:
        # The declaration becomes an empty line, so that the other lines keep their numbers.
        return ("" if declaration and index == 0 else line for index, line in enumerate(file))

    def score_separator(separator: str) -> tuple[int, bool, int, int]:
        """Prefer a header with the expected columns, and then rows as wide as the header."""
        head = read_head(_parse_rows(read_lines(), separator, path, check_quotes=False))
        if not head:
            return 0, False, 0, 0
        header_index, n_matches = find_header(head, request)
        width = len(head[header_index][1])
        n_consistent = sum(len(row) == width for _, row in head[header_index:]) if width > 1 else 0
        # Spaces also separate words, so they must match more columns than any other separator.
        return n_matches, separator != " ", n_consistent, min(width, 999)

    separator = declaration[1] if declaration else max(_SEPARATORS, key=score_separator)
    return table_from_rows(
        str(path),
        lambda: _parse_rows(read_lines(), separator, path),
        request,
        is_text=True,
        reading={**file.reading, "separator": separator},
        notes=file.notes,
    )


def _parse_rows(
    lines: Iterable[str], separator: str, path: Path, check_quotes: bool = True
) -> Iterator[NumberedRow]:
    """Yield each row with the number of its first line. A quoted cell may span several lines."""
    line_number = 1
    row_lines: list[str] = []

    def record_lines() -> Iterator[str]:
        for line in lines:
            row_lines.append(line)
            yield line

    try:
        for row in csv.reader(record_lines(), delimiter=separator, skipinitialspace=True):
            # An unclosed quote swallows the lines that follow. Strict parsing detects that.
            if check_quotes and (len(row_lines) > 1 or (row and row[-1].endswith("\n"))):
                list(csv.reader(row_lines, delimiter=separator, skipinitialspace=True, strict=True))
            if any("'" in line for line in row_lines):
                row = list(map(unescape_formula, row))
            yield line_number, row
            line_number += len(row_lines)
            row_lines.clear()
    except csv.Error as error:
        if check_quotes:
            raise RecomboError(f"{path}, line {line_number}: broken quoting ({error}).") from None


def read_workbook(path: Path, request: Request) -> Table:
    import openpyxl

    with (
        wrap_parse_errors(path, "xlsx file"),
        zipfile.ZipFile(path) as archive,
        path.open("rb") as file,
        warnings.catch_warnings(action="ignore"),
    ):
        check_size(sum(entry.file_size for entry in archive.infolist()), path)
        workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
        sheet = _select_sheet({sheet.title: sheet for sheet in workbook.worksheets}, path, request)
        rows = list(_iter_rows(sheet))
        # Search the XML, since openpyxl must load every cell into memory to list merged cells.
        _fill_merged_cells(rows, _MERGED_RANGE.findall(archive.read(sheet._worksheet_path)))
    while rows and all_blank(rows[-1][1]):
        rows.pop()
    reading = {"sheet": sheet.title}
    return table_from_rows(str(path), lambda: rows, request, is_text=False, reading=reading)


def _iter_rows(sheet: Any) -> Iterator[tuple[int, list[Any]]]:
    sheet.reset_dimensions()
    return enumerate(map(list, sheet.iter_rows(values_only=True)), 1)


def _select_sheet(sheets: dict[str, Any], path: Path, request: Request) -> Any:
    """Return the requested sheet, or else the one whose header has the most expected columns."""
    if request.sheet in sheets:
        return sheets[str(request.sheet)]
    if request.sheet is not None and not request.for_prediction:
        raise RecomboError(
            f"{path} has no sheet {request.sheet}. Its sheets are {', '.join(sheets)}."
        )
    heads = {title: read_head(_iter_rows(sheet)) for title, sheet in sheets.items()}
    scores = {title: find_header(head, request)[1] for title, head in heads.items() if head}
    best = [title for title, score in scores.items() if score == max(scores.values())]
    if len(best) > 1:
        raise RecomboError(
            f"{path}: the sheets {', '.join(best)} could each be the data. "
            "Name one in data.sheet, or save it as a file of its own."
        )
    if not best:
        raise RecomboError(f"{path} is empty.")
    return sheets[best[0]]


def _fill_merged_cells(rows: list[tuple[int, list[Any]]], merged_ranges: list[bytes]) -> None:
    """Copy the value of each cell that is merged over several rows into all of them, in place."""
    from openpyxl.utils import range_boundaries

    for merged_range in merged_ranges:
        column, top, _, bottom = range_boundaries(merged_range.decode())
        if top <= len(rows) and column <= len(rows[top - 1][1]):
            for _, row in rows[top:bottom]:
                row += [None] * (column - len(row))
                row[column - 1] = rows[top - 1][1][column - 1]


def read_json_table(path: Path, request: Request) -> Table:
    file = TextFile(path, request)
    is_array = next((line for line in file if line.strip()), "").lstrip().startswith("[")
    unit = "row" if is_array else "line"
    first_spellings: dict[str, str] = {}

    def parse(text: str, first_line: int) -> Any:
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            raise RecomboError(
                f"{path}, line {first_line + error.lineno - 1}: not a whole JSON object "
                f"({error.msg}). Write one object a line, or one array of them."
            ) from None

    def read_records() -> Iterator[tuple[int, Any, int]]:
        """Yield each record's number in the file, the record, and its length in characters."""
        if is_array:
            for number, record in enumerate(parse("".join(file), first_line=1), 1):
                yield number, record, _ARRAY_RECORD_CHARACTERS
        else:
            for number, line in enumerate(map(str.rstrip, file), 1):
                if line:
                    yield number, parse(line, first_line=number), len(line)

    @cache
    def column_name(key: str) -> str:
        """Give keys that differ only in case or whitespace the same column."""
        return first_spellings.setdefault(normalize_name(key), key.strip())

    def stream() -> Iterator[NumberedBatch]:
        numbers: list[int] = []
        rows: list[dict[str, Any]] = []
        n_characters = 0
        with wrap_parse_errors(path, "JSON file"):
            for position, (number, record, length) in enumerate(read_records(), 1):
                if not isinstance(record, dict):
                    raise RecomboError(
                        f"{path}, {unit} {number}: expected an object of named values."
                    )
                row = {column_name(key): value for key, value in record.items()}
                if len(row) < len(record):
                    raise RecomboError(f"{path}, {unit} {number}: a name occurs twice. Rename one.")
                rows.append(row)
                numbers.append(number)
                n_characters += length
                if n_characters > _CHARACTERS_PER_CELL * table.BATCH_CELLS:
                    yield _make_batch(numbers, rows, position)
                    numbers = []
                    rows = []
                    n_characters = 0
            if rows:
                yield _make_batch(numbers, rows, position)

    return Table.from_stream(
        str(path), stream, request, unit=unit, reading=file.reading, notes=file.notes
    )


def _make_batch(
    numbers: list[int], rows: list[dict[str, Any]], last_position: int
) -> NumberedBatch:
    names = dict.fromkeys(name for row in rows for name in row)
    batch = {name: to_arrow([row.get(name) for row in rows]) for name in names}
    return numbers, range(last_position - len(rows) + 1, last_position + 1), batch


def _read_parquet_file(path: Path, request: Request) -> Table:
    return read_parquet([path], path.parent, request, str(path))


# The order matters: of several metadata.* files in a folder, the earliest format is the manifest.
TABLE_READERS: dict[str, Callable[[Path, Request], Table]] = {
    **dict.fromkeys([".csv", ".tsv", ".tab"], read_delimited),
    **dict.fromkeys([".jsonl", ".ndjson"], read_json_table),
    **dict.fromkeys(sorted(PARQUET_SUFFIXES), _read_parquet_file),
    **dict.fromkeys([".xlsx", ".xlsm"], read_workbook),
    ".json": read_json_table,
    ".txt": read_delimited,
}


def read_table(path: Path, request: Request) -> Table:
    if not path.is_file():
        raise RecomboError(f"{path} is not a file. Check the path.")
    if suffix_of(path) not in TABLE_READERS:
        raise RecomboError(
            f"{path} is of a kind that recombo cannot read. Save it as CSV, TSV, Parquet, "
            "JSON Lines, xlsx, .npy, .npz, HDF5 or .h5ad."
        )
    return TABLE_READERS[suffix_of(path)](path, request)
