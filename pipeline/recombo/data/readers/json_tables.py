"""JSON Lines, or one JSON array of objects."""

import json
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from recombo.core.errors import RecomboError, damage_explained
from recombo.data.readers import table
from recombo.data.readers.cells import cells_of
from recombo.data.readers.request import Request
from recombo.data.readers.table import NumberedPart, Table, folded
from recombo.data.readers.text_files import TextFile

# As Python objects, a part takes many times its text.
_CHARACTERS_A_CELL = 5


def read_json_table(path: Path, request: Request) -> Table:
    file = TextFile(path, request)
    is_array = next((line for line in file if line.strip()), "").lstrip().startswith("[")
    unit, spellings = "row" if is_array else "line", dict[str, str]()

    def parsed(text: str, line: int) -> Any:
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            raise RecomboError(
                f"{path}, line {line + error.lineno - 1}: not a whole JSON object ({error.msg}). "
                "Write one object a line, or one array of them."
            ) from None

    def records() -> Iterator[tuple[int, Any, int]]:
        if is_array:
            return ((n, record, 100) for n, record in enumerate(parsed("".join(file), 1), 1))
        lines = ((n, line.rstrip()) for n, line in enumerate(file, 1))
        return ((n, parsed(line, n), len(line)) for n, line in lines if line)

    @cache
    def name_of(key: str) -> str:
        return spellings.setdefault(folded(key), key.strip())

    def part_of(numbers: list[int], rows: list[dict[str, Any]], last: int) -> NumberedPart:
        names = dict.fromkeys(name for row in rows for name in row)
        part = {name: cells_of([row.get(name) for row in rows]) for name in names}
        return numbers, range(last - len(rows) + 1, last + 1), part

    def stream() -> Iterator[NumberedPart]:
        numbers, rows, size = list[int](), list[dict[str, Any]](), 0
        with damage_explained(path, "JSON file"):
            for position, (number, record, length) in enumerate(records(), 1):
                if not isinstance(record, dict):
                    raise RecomboError(
                        f"{path}, {unit} {number}: expected an object of named values."
                    )
                rows.append({name_of(key): value for key, value in record.items()})
                if len(rows[-1]) < len(record):
                    raise RecomboError(f"{path}, {unit} {number}: a name occurs twice. Rename one.")
                numbers.append(number)
                if (size := size + length) > _CHARACTERS_A_CELL * table.PART_CELLS:
                    yield part_of(numbers, rows, position)
                    numbers, rows, size = [], [], 0
            if rows:
                yield part_of(numbers, rows, position)

    return Table.streamed(
        str(path), stream, request, unit=unit, reading=file.reading, notes=file.notes
    )
