"""Named columns from any kind of file, as Arrow arrays, a part at a time."""

import difflib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from recombo.core.errors import RecomboError
from recombo.data.readers.cells import label_text, texts_of
from recombo.data.readers.request import Request

# Some rows of some columns. A column's type may differ from part to part.
Part = dict[str, pa.Array]
# A part, with the number that a person would look each row up by, and each row's position.
NumberedPart = tuple[Sequence[int], Sequence[int], Part]
PART_CELLS = 400_000
# A larger table is read again when its features are needed.
HELD_BYTES = 48 << 20


def folded(name: str) -> str:
    """Headers match whatever their letter case and stray spaces."""
    return " ".join(name.split()).casefold()


def matching(names: Sequence[str], globs: Sequence[str], where: object) -> list[str]:
    chosen: set[str] = set()
    for glob in globs:
        wanted = folded(glob)
        found = {n for n in names if folded(n) == wanted or fnmatchcase(folded(n), wanted)}
        if not found:
            raise RecomboError(
                f"data.features: {glob} matches nothing in {where}, apart from labels. "
                f"There is {listed(names)}."
            )
        chosen |= found
    return [name for name in names if name in chosen]


def listed(names: Sequence[str], most: int = 30) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)


def told_apart(titles: Iterable[str]) -> tuple[list[str], dict[str, str]]:
    """Unique names, and the title of each that was repeated. A repeat matters only if used."""
    titles = list(titles)
    totals, seen = Counter(titles), Counter[str]()
    names = []
    for title in titles:
        seen[title] += 1
        names.append(f"{title} ({seen[title]})" if title and seen[title] > 1 else title)
    return names, {n: t for n, t in zip(names, titles, strict=True) if t and totals[t] > 1}


@dataclass(frozen=True)
class Table:
    name: str
    names: list[str]
    read: Callable[[Sequence[str]], Iterator[Part]]
    # The number that a person would look each row up by, and the word for it.
    numbers: Any
    unit: str = "row"
    # From 1. A blank row that was skipped still counts, so that no later id moves.
    positions: Any = None
    repeated: dict[str, str] = field(default_factory=dict)
    # Columns that the file itself marks as its index.
    indices: Sequence[str] = ()
    # The separator, encoding and sheet that it was read with.
    reading: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, name: str, columns: Part, **facts: Any) -> "Table":
        rows = len(next(iter(columns.values()), ()))

        def read(names: Sequence[str]) -> Iterator[Part]:
            size = max(1, PART_CELLS // max(1, len(names)))
            return ({n: columns[n][at : at + size] for n in names} for at in range(0, rows, size))

        return cls(name, list(columns), read, **{"numbers": range(1, rows + 1), **facts})

    @classmethod
    def streamed(
        cls, name: str, stream: Callable[[], Iterator[NumberedPart]], request: Request, **facts: Any
    ) -> "Table":
        """Goes through the file once, and holds it if it is small, or else only its labels."""
        wanted = {"id", *map(folded, request.columns)}
        names: dict[str, None] = {}
        numbers, positions, held, size = [], [], list[Part](), 0
        for own_numbers, own_positions, part in islice(stream(), 1 if request.peeks else None):
            numbers.append(np.array(own_numbers))
            positions.append(np.array(own_positions))
            names |= dict.fromkeys(part)
            held.append(part)
            size += sum(cells.get_total_buffer_size() + 200 for cells in part.values())
            if size > HELD_BYTES:
                held = [{n: c for n, c in own.items() if folded(n) in wanted} for own in held]
        if not numbers:
            raise RecomboError(f"{name} has no rows of data.")

        def read(chosen: Sequence[str]) -> Iterator[Part]:
            is_held = size <= HELD_BYTES or wanted.issuperset(map(folded, chosen))
            parts = held if is_held else (part for *_, part in stream())
            for rows, part in zip(numbers, parts, strict=False):
                yield {n: part[n] if n in part else pa.nulls(len(rows)) for n in chosen}

        facts["positions"] = np.concatenate(positions)
        return cls(name, list(names), read, np.concatenate(numbers), **facts)

    def __len__(self) -> int:
        return len(self.numbers)

    def parts(self, names: Sequence[str]) -> Iterator[tuple[int, Part]]:
        """Each with the number of rows before it."""
        before = 0
        for part in self.read(names) if names else ():
            yield before, part
            before += len(part[names[0]])

    def head(self) -> Part:
        return {name: cells[:20] for name, cells in next(self.read(self.names)).items()}

    def texts(self, name: str, spell: Callable[[Any], str | None] = label_text) -> np.ndarray:
        """A whole column, with None for each gap."""
        where, encoding = f"{self.name}, column {name},", self.reading.get("encoding")
        return np.concatenate(
            [texts_of(p[name], spell, where, encoding) for p in self.read([name])]
        )

    def where(self, row: int) -> str:
        return f"{self.name}, {self.unit} {self.numbers[row]}"

    def find(self, wanted: str) -> str | None:
        if wanted in self.names:
            return wanted
        matches = [name for name in self.names if folded(name) == folded(wanted)]
        if len(matches) > 1:
            raise RecomboError(f"{self.name}: {wanted} could be {' or '.join(matches)}. Say which.")
        return matches[0] if matches else None

    def require(self, wanted: str, purpose: str) -> str:
        found = self.find(wanted)
        if found is None:
            close = difflib.get_close_matches(wanted, self.names, 1)
            hint = f"Did you mean {close[0]}?" if close else f"It has {listed(self.names)}."
            raise RecomboError(f"{self.name} has no column {wanted} ({purpose}). {hint}")
        self.refuse_repeats([found])
        return found

    def refuse_repeats(self, names: Iterable[str]) -> None:
        if title := next((self.repeated[name] for name in names if name in self.repeated), None):
            raise RecomboError(f"{self.name}: the column {title} occurs twice. Rename one.")
