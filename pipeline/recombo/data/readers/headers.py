"""Makes a table of the rows of a CSV file or a sheet: finds the header, and checks each row."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import pyarrow as pa

from recombo.core.errors import RecomboError
from recombo.data.readers import table
from recombo.data.readers.cells import cells_of
from recombo.data.readers.request import Request
from recombo.data.readers.table import NumberedPart, Table, folded, told_apart

NumberedRow = tuple[int, Sequence[Any]]
HEAD_ROWS = 100
_PART_CHARACTERS = 8 << 20


def is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def head_of(rows: Iterable[NumberedRow]) -> list[NumberedRow]:
    """The first rows that are not blank; fewer, if they are very wide."""
    head, cells = list[NumberedRow](), 0
    for number, row in rows:
        if not all(map(is_blank, row)):
            head.append((number, row))
            cells += len(row)
        if len(head) == HEAD_ROWS or (cells > 200_000 and len(head) > 5):
            break
    return head


def _title(cell: Any) -> str:
    return "" if cell is None else " ".join(str(cell).split())


def _titles(row: Sequence[Any], wanted: set[str]) -> list[str]:
    titles = list(map(_title, row))
    # NumPy's savetxt puts a # before its header.
    if folded(titles[0]) not in wanted and folded(titles[0].removeprefix("# ")) in wanted:
        titles[0] = titles[0].removeprefix("# ")
    return titles


def find_header(head: list[NumberedRow], request: Request) -> tuple[int, int]:
    """The first row that names the most expected columns, or else the first full one; and
    how many it names."""
    wanted, rows = set(map(folded, request.columns)), [row for _, row in head[: HEAD_ROWS // 2]]
    matches = [len(wanted.intersection(map(folded, _titles(row, wanted)))) for row in rows]
    widths = [sum(not is_blank(cell) for cell in row) for row in rows]
    at = max(range(len(rows)), key=lambda at: (matches[at], 2 * widths[at] > max(widths), -at))
    return at, matches[at]


def _has_row_names(titles: list[str], body: list[Sequence[Any]]) -> bool:
    """R's write.table gives its header no cell for them."""
    return (
        all(len(row) == len(titles) + 1 for row in body)
        and not all(is_blank(row[-1]) for row in body)
        and len({row[0] for row in body}) == len(body)
    )


def table_of_rows(
    name: str,
    rows: Callable[[], Iterable[NumberedRow]],
    request: Request,
    is_text: bool,
    **facts: Any,
) -> Table:
    """In a text file a stray separator shifts the cells, so each row must be as wide as the
    header."""
    unit, head = "line" if is_text else "row", head_of(rows())
    if not head:
        raise RecomboError(f"{name} is empty.")
    at, _ = find_header(head, request)
    start, header = head[at]
    titles = _titles(header, set(map(folded, request.columns)))
    if is_text and _has_row_names(titles, [row for _, row in head[at + 1 :] if row != header]):
        titles.insert(0, "rownames" if "id" in map(folded, titles) else "id")
    elif facts["reading"].get("separator") == " " and titles[0] == "#":
        del titles[0]
    width = max(i for i, title in enumerate(titles) if title) + 1
    names, repeated = told_apart(titles[:width])
    remarks = {f"took {unit} {start} as the header, below {at} title row(s)": None} if at else {}

    def body() -> Iterator[tuple[int, int, Sequence[Any]]]:
        position = 0
        for number, row in rows():
            if number <= start:
                continue
            if all(map(is_blank, row)):
                # An empty line is no row, but a line of separators is.
                position += (is_row := len(row) >= width or not is_text)
                if is_row and request.keeps_blank_rows:
                    yield number, position, [None] * width
                continue
            if row == header:
                remarks["skipped repeats of the header"] = None
                continue
            if len(row) != width:
                has_more = not all(map(is_blank, row[width:]))
                if is_text and (has_more or len(row) < width):
                    raise RecomboError(
                        f"{name}, line {number}: {len(row)} cells under a header of {width}. Give "
                        "each column a name and each row a cell for it, quote a cell that holds "
                        "the separator, and remove notes and totals."
                    )
                if has_more:
                    remarks["left out cells to the right of the header"] = None
                row = [*row[:width], *[None] * (width - len(row))]
            position += 1
            yield number, position, row

    longest = max(sum(len(str(cell)) for cell in row) for _, row in head)
    # A row costs as much as several cells.
    size = max(1, min(table.PART_CELLS // (width + 8), _PART_CHARACTERS // longest))

    def stream() -> Iterator[NumberedPart]:
        numbered = body()
        while block := list(islice(numbered, size)):
            numbers, positions, cells = zip(*block, strict=True)
            part = {}
            for i, (title, column) in enumerate(zip(names, zip(*cells, strict=True), strict=True)):
                if title:
                    part[title] = pa.array(column, pa.string()) if is_text else cells_of(column)
                elif not all(map(is_blank, column)):
                    remarks[f"left out column {i + 1}, which has no name"] = None
            del block, cells
            yield numbers, positions, part

    found = Table.streamed(name, stream, request, unit=unit, repeated=repeated, **facts)
    found.notes.extend(f"{name}: {remark}." for remark in remarks)
    return found
