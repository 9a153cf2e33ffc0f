"""Builds a table from the rows of a CSV file or a sheet: finds the header, and checks each row."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import pyarrow as pa

from recombo.core.errors import RecomboError
from recombo.data.readers import table
from recombo.data.readers.cells import to_arrow
from recombo.data.readers.table import (
    NumberedBatch,
    Request,
    Table,
    deduplicate_names,
    normalize_name,
)

# A row's number in its file, from 1, and its cells.
NumberedRow = tuple[int, Sequence[Any]]
_MAX_HEAD_ROWS = 100
_MAX_HEAD_CELLS = 200_000
_MAX_BATCH_CHARACTERS = 8 << 20
# Besides its cells, a row takes about as much memory as this many more.
_ROW_OVERHEAD_CELLS = 8


def _is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def all_blank(cells: Iterable[Any]) -> bool:
    return all(map(_is_blank, cells))


def read_head(rows: Iterable[NumberedRow]) -> list[NumberedRow]:
    """Return the first 100 rows that are not blank, or as few as 6 if they are very wide."""
    head = []
    n_cells = 0
    for number, row in rows:
        if not all_blank(row):
            head.append((number, row))
            n_cells += len(row)
        if len(head) == _MAX_HEAD_ROWS or (n_cells > _MAX_HEAD_CELLS and len(head) > 5):
            break
    return head


def _parse_titles(row: Sequence[Any], expected: set[str]) -> list[str]:
    titles = ["" if cell is None else " ".join(str(cell).split()) for cell in row]
    # NumPy's savetxt puts a # before its header.
    if (
        normalize_name(titles[0]) not in expected
        and normalize_name(titles[0].removeprefix("# ")) in expected
    ):
        titles[0] = titles[0].removeprefix("# ")
    return titles


def find_header(head: list[NumberedRow], request: Request) -> tuple[int, int]:
    """Return the index of the header in `head`, and the number of expected columns that it names.

    The header is the row that names the most expected columns. Ties go to the first row that is
    more than half as wide as the widest, which skips title rows.
    """
    expected = set(map(normalize_name, request.columns))
    rows = [row for _, row in head[: _MAX_HEAD_ROWS // 2]]
    n_matches = [
        len(expected & set(map(normalize_name, _parse_titles(row, expected)))) for row in rows
    ]
    widths = [sum(not _is_blank(cell) for cell in row) for row in rows]
    index = max(range(len(rows)), key=lambda i: (n_matches[i], 2 * widths[i] > max(widths), -i))
    return index, n_matches[index]


def _has_row_names(titles: list[str], body: list[Sequence[Any]]) -> bool:
    """Detect the first column of row names that R's write.table writes without a header cell."""
    return (
        all(len(row) == len(titles) + 1 for row in body)
        and not all_blank(row[-1] for row in body)
        and len({row[0] for row in body}) == len(body)
    )


def table_from_rows(
    name: str,
    read_rows: Callable[[], Iterable[NumberedRow]],
    request: Request,
    *,
    is_text: bool,
    reading: dict[str, Any],
    notes: Sequence[str] = (),
) -> Table:
    """Build a table from the rows below the header. `read_rows` may be called several times.

    In a text file (`is_text`), a stray separator shifts the cells, so every row must be as wide
    as the header. The rows of a spreadsheet are padded or truncated instead.
    """
    unit = "line" if is_text else "row"
    head = read_head(read_rows())
    if not head:
        raise RecomboError(f"{name} is empty.")
    header_index, _ = find_header(head, request)
    header_number, header = head[header_index]
    titles = _parse_titles(header, set(map(normalize_name, request.columns)))
    first_rows = [row for _, row in head[header_index + 1 :] if row != header]
    if is_text and _has_row_names(titles, first_rows):
        titles.insert(0, "rownames" if "id" in map(normalize_name, titles) else "id")
    elif reading.get("separator") == " " and titles[0] == "#":
        del titles[0]
    width = max(index for index, title in enumerate(titles) if title) + 1
    names, repeated = deduplicate_names(titles[:width])
    remarks: dict[str, None] = {}  # An ordered set.
    if header_index:
        remark = f"took {unit} {header_number} as the header, below {header_index} title row(s)"
        remarks[remark] = None

    def read_body() -> Iterator[tuple[int, int, Sequence[Any]]]:
        """Yield the number in the file, the position and the cells of each data row."""
        position = 0
        for number, row in read_rows():
            if number <= header_number:
                continue
            if all_blank(row):
                # An empty line does not count as a row, but a line of separators does.
                if len(row) >= width or not is_text:
                    position += 1
                    if request.keeps_blank_rows:
                        yield number, position, [None] * width
                continue
            if row == header:
                remarks["skipped repeats of the header"] = None
                continue
            if len(row) != width:
                has_extra_cells = not all_blank(row[width:])
                if is_text and (has_extra_cells or len(row) < width):
                    raise RecomboError(
                        f"{name}, line {number}: {len(row)} cells under a header of {width}. Give "
                        "each column a name and each row a cell for it, quote a cell that holds "
                        "the separator, and remove notes and totals."
                    )
                if has_extra_cells:
                    remarks["left out cells to the right of the header"] = None
                row = list(row[:width]) + [None] * (width - len(row))
            position += 1
            yield number, position, row

    longest_row = max(sum(len(str(cell)) for cell in row) for _, row in head)
    rows_by_cells = table.BATCH_CELLS // (width + _ROW_OVERHEAD_CELLS)
    batch_size = max(1, min(rows_by_cells, _MAX_BATCH_CHARACTERS // longest_row))

    def stream() -> Iterator[NumberedBatch]:
        body = read_body()
        while block := list(islice(body, batch_size)):
            numbers, positions, rows = zip(*block, strict=True)
            batch = {}
            for index, column in enumerate(zip(*rows, strict=True)):
                if title := names[index]:
                    batch[title] = pa.array(column, pa.string()) if is_text else to_arrow(column)
                elif not all_blank(column):
                    remarks[f"left out column {index + 1}, which has no name"] = None
            # Free the Python objects while the caller works on the batch.
            del block, rows
            yield numbers, positions, batch

    result = Table.from_stream(
        name, stream, request, unit=unit, repeated=repeated, reading=reading, notes=list(notes)
    )
    result.notes.extend(f"{name}: {remark}." for remark in remarks)
    return result
