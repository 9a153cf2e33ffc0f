"""Named columns of raw cells, from any kind of file."""

import difflib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from recombo.core.errors import RecomboError

FILE_COLUMNS = ("file_name", "file name", "filename", "file", "path")


def folded(name: str) -> str:
    """Headers match whatever their letter case and stray spaces."""
    return " ".join(name.split()).casefold()


@dataclass(frozen=True)
class Table:
    name: str
    columns: dict[str, Any]
    # The number that a person would look each row up by, and the word for it.
    numbers: Sequence[int]
    unit: str = "line"
    delimiter: str | None = None
    notes: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.numbers)

    def where(self, row: int) -> str:
        return f"{self.name}, {self.unit} {self.numbers[row]}"

    def find(self, wanted: str) -> str | None:
        if wanted in self.columns:
            return wanted
        matches = [name for name in self.columns if folded(name) == folded(wanted)]
        if len(matches) > 1:
            raise RecomboError(f"{self.name}: {wanted} could be {' or '.join(matches)}. Say which.")
        return matches[0] if matches else None

    def require(self, wanted: str, purpose: str) -> str:
        found = self.find(wanted)
        if found is None:
            close = difflib.get_close_matches(wanted, self.columns, 1)
            listed = ", ".join(list(self.columns)[:30]) + ", …" * (len(self.columns) > 30)
            hint = f"Did you mean {close[0]}?" if close else f"Its columns are {listed}."
            raise RecomboError(f"{self.name} has no column {wanted} ({purpose}). {hint}")
        return found

    def file_column(self) -> str:
        found = next(filter(None, map(self.find, FILE_COLUMNS)), None)
        return found or self.require("file_name", "which names each row's file")


def refuse_repeated_names(names: Iterable[str], where: str) -> None:
    repeated = [name for name, count in Counter(names).items() if name and count > 1]
    if repeated:
        raise RecomboError(f"{where}: the column {repeated[0]} occurs twice. Rename one.")
