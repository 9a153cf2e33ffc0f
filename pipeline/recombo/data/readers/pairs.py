"""Reads sequence pairs: `IN: … OUT: …` lines, or an input and an output with a tab between."""

import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

from recombo.core.errors import RecomboError
from recombo.data.limits import MAX_WORDS
from recombo.data.readers.request import Request
from recombo.data.readers.text_files import TextFile

_MARKED = re.compile(r"IN\s*:(.*?)(?:(?<!\S)OUT\s*:(.*))?", re.IGNORECASE)
_INPUT_TITLES = {"in", "input", "inputs", "source", "src", "text", "command", "commands"}
_OUTPUT_TITLES = {"out", "output", "outputs", "target", "tgt", "action", "actions"}


@dataclass(frozen=True)
class Pair:
    text: str
    target: str
    # The file and line, for messages.
    place: str


def read_pairs(path: Path, needs_targets: bool = True, encoding: str | None = None) -> list[Pair]:
    lines = enumerate(TextFile(path, Request(encoding=encoding)), 1)
    rows = [
        (f"{path}, line {number}", _cells(line.rstrip("\n")))
        for number, line in lines
        if line.strip()
    ]
    # Titles of one cell may stand above a header.
    start = next((at for at, (_, cells) in enumerate(rows) if len(cells) > 1), None)
    header = rows[start][1] if start is not None and _columns(rows[start][1]) else []
    first, second = _columns(header) or (0, 1)
    if header:
        rows = [(place, cells) for place, cells in rows[start:] if cells != header]
    width = len(header) or 2 + _has_categories([cells for _, cells in rows])
    pairs = []
    for place, cells in rows:
        if len(cells) > width:
            raise RecomboError(
                f"{place} has too many cells. Keep an input and an output with one tab between, "
                "or name every column in a header that has `input` and `output`."
            )
        text, target = (cells[at] if at < len(cells) else "" for at in (first, second))
        if not text or (needs_targets and not target):
            raise RecomboError(
                f"{place} lacks its {'output' if text else 'input'}. Write `IN: jump twice OUT: "
                "JUMP JUMP`, or the input and the output with a tab between."
            )
        if max(text.count(" "), target.count(" ")) >= MAX_WORDS:
            raise RecomboError(f"{place} has more than the limit of {MAX_WORDS} words. Remove it.")
        pairs.append(Pair(text, target, place))
    if not pairs:
        raise RecomboError(f"{path} holds no sequences.")
    return pairs


def _has_categories(rows: list[list[str]]) -> bool:
    """COGS adds a word to each line, for the kind of example. An id in front is no such case."""
    if not all(len(cells) == 3 and " " not in cells[2] for cells in rows):
        return False
    return any(" " in cells[0] for cells in rows)


def input_of(line: str) -> str:
    """The input alone, whether or not the line also has an output."""
    return next(iter(_cells(line)), "")


def _cells(line: str) -> list[str]:
    # Files that were joined end to end keep their byte order marks.
    line = unicodedata.normalize("NFC", line.replace("\ufeff", "").replace("\u200b", ""))
    marked = _MARKED.fullmatch(_unquoted(line))
    cells = [cell or "" for cell in marked.groups()] if marked else line.rstrip().split("\t")
    return [" ".join(_unquoted(cell).split()) for cell in cells]


def _unquoted(cell: str) -> str:
    """Undoes a spreadsheet's quoting, and leaves quotation marks that are words alone."""
    quoted = re.fullmatch(r'"((?:[^"]|"")*)"', cell.strip())
    return quoted[1].replace('""', '"') if quoted else cell.strip()


def _columns(cells: list[str]) -> tuple[int, int] | None:
    """Where a header puts the input and the output. None if these cells are no header."""
    inputs, outputs = (
        [at for at, cell in enumerate(cells) if cell.lower() in titles]
        for titles in (_INPUT_TITLES, _OUTPUT_TITLES)
    )
    return (inputs[0], outputs[0]) if inputs and outputs else None
