"""One sheet of an xlsx file."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from recombo.core.errors import RecomboError, damage_explained
from recombo.data.limits import check_size
from recombo.data.readers.headers import find_header, head_of, is_blank, table_of_rows
from recombo.data.readers.request import Request
from recombo.data.readers.table import Table

_MERGED = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)""")


def read_workbook(path: Path, request: Request) -> Table:
    import openpyxl

    with (
        damage_explained(path, "xlsx file"),
        zipfile.ZipFile(path) as archive,
        path.open("rb") as file,
        warnings.catch_warnings(action="ignore"),
    ):
        check_size(sum(entry.file_size for entry in archive.infolist()), path)
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        page = _chosen({page.title: page for page in book.worksheets}, path, request)
        rows = list(_rows(page))
        # openpyxl's own list of merged cells needs every cell in memory as an object.
        _fill_down(rows, _MERGED.findall(archive.read(page._worksheet_path)))
    while rows and all(map(is_blank, rows[-1][1])):
        rows.pop()
    return table_of_rows(str(path), lambda: rows, request, False, reading={"sheet": page.title})


def _rows(page: Any) -> Iterator[tuple[int, list[Any]]]:
    page.reset_dimensions()
    return ((number, list(row)) for number, row in enumerate(page.iter_rows(values_only=True), 1))


def _chosen(pages: dict[str, Any], path: Path, request: Request) -> Any:
    if request.sheet in pages:
        return pages[str(request.sheet)]
    if request.sheet is not None and not request.is_new:
        raise RecomboError(
            f"{path} has no sheet {request.sheet}. Its sheets are {', '.join(pages)}."
        )
    heads = {title: head_of(_rows(page)) for title, page in pages.items()}
    scores = {title: find_header(head, request)[1] for title, head in heads.items() if head}
    best = [title for title, score in scores.items() if score == max(scores.values())]
    if len(best) > 1:
        raise RecomboError(
            f"{path}: the sheets {', '.join(best)} could each be the data. "
            "Name one in data.sheet, or save it as a file of its own."
        )
    if not best:
        raise RecomboError(f"{path} is empty.")
    return pages[best[0]]


def _fill_down(rows: list[tuple[int, list[Any]]], merged: list[bytes]) -> None:
    """A cell that is merged over several rows belongs to each."""
    from openpyxl.utils import range_boundaries

    for column, top, _, bottom in (range_boundaries(area.decode()) for area in merged):
        if top <= len(rows) and column <= len(rows[top - 1][1]):
            for _, row in rows[top:bottom]:
                row += [None] * (column - len(row))
                row[column - 1] = rows[top - 1][1][column - 1]
