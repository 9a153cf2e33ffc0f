"""CSV and its like. The csv module splits the lines, and no cell is retyped."""

import csv
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from recombo.core.errors import RecomboError
from recombo.data.limits import MAX_LINE
from recombo.data.readers.headers import NumberedRow, find_header, head_of, table_of_rows
from recombo.data.readers.request import Request
from recombo.data.readers.table import Table
from recombo.data.readers.text_files import TextFile

_SEPARATORS = ",;\t| "


def read_delimited(path: Path, request: Request) -> Table:
    file = TextFile(path, request)
    csv.field_size_limit(MAX_LINE)
    hint = re.fullmatch(r"sep=(.)\n", next(iter(file), ""), re.IGNORECASE)

    def lines() -> Iterator[str]:
        return ("" if hint and not at else line for at, line in enumerate(file))

    def fitness(separator: str) -> tuple[int, bool, int]:
        """The header names the expected columns, and the rows are as wide as it."""
        head = head_of(_rows(lines(), separator, path, checks_quotes=False))
        if not head:
            return 0, False, 0
        at, matches = find_header(head, request)
        width = len(head[at][1])
        agreeing = sum(len(row) == width for _, row in head[at:])
        # Spaces part words too, so they must name more columns than any other separator.
        return matches, separator != " ", (width > 1) * agreeing * 1000 + min(width, 999)

    separator = hint[1] if hint else max(_SEPARATORS, key=fitness)
    facts = {"reading": {**file.reading, "separator": separator}, "notes": file.notes}
    return table_of_rows(str(path), lambda: _rows(lines(), separator, path), request, True, **facts)


def _rows(
    lines: Iterable[str], separator: str, path: Path, checks_quotes: bool = True
) -> Iterator[NumberedRow]:
    number, used = 1, list[str]()

    def recorded() -> Iterator[str]:
        for line in lines:
            used.append(line)
            yield line

    try:
        for row in csv.reader(recorded(), delimiter=separator, skipinitialspace=True):
            # An unclosed quote swallows the lines that follow.
            if checks_quotes and (len(used) > 1 or (row and row[-1].endswith("\n"))):
                list(csv.reader(used, delimiter=separator, skipinitialspace=True, strict=True))
            yield number, row
            number += len(used)
            used.clear()
    except csv.Error as error:
        if checks_quotes:
            raise RecomboError(f"{path}, line {number}: broken quoting ({error}).") from None
