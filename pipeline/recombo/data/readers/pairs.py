"""Reads sequence pairs: `IN: … OUT: …` lines, or an input and an output with a tab between."""

import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

from recombo.core.errors import RecomboError
from recombo.data.limits import MAX_WORDS
from recombo.data.readers.table import Request
from recombo.data.readers.text_files import TextFile

_IN_OUT_LINE = re.compile(r"IN\s*:(.*?)(?:(?<!\S)OUT\s*:(.*))?", re.IGNORECASE)
_INPUT_TITLES = {"in", "input", "inputs", "source", "src", "text", "command", "commands"}
_OUTPUT_TITLES = {"out", "output", "outputs", "target", "tgt", "action", "actions"}


@dataclass(frozen=True)
class Pair:
    """One sequence-to-sequence example. Both sequences are words separated by single spaces."""

    text: str
    target: str
    # The file and line, for messages.
    location: str


def read_pairs(path: Path, needs_targets: bool = True, encoding: str | None = None) -> list[Pair]:
    """Read one pair per line. An optional header says which columns are the input and output."""
    rows = [
        (f"{path}, line {number}", _split_line(line.rstrip("\n")))
        for number, line in enumerate(TextFile(path, Request(encoding=encoding)), 1)
        if line.strip()
    ]
    # Title lines, which have only one cell, may come before the header.
    start = next((index for index, (_, cells) in enumerate(rows) if len(cells) > 1), None)
    header = [] if start is None else rows[start][1]
    if columns := _parse_header(header):
        rows = [(location, cells) for location, cells in rows[start:] if cells != header]
        width = len(header)
    else:
        width = 3 if _has_category_column([cells for _, cells in rows]) else 2
    input_column, output_column = columns or (0, 1)
    pairs = []
    for location, cells in rows:
        if len(cells) > width:
            raise RecomboError(
                f"{location} has too many cells. Keep an input and an output with one tab between, "
                "or name every column in a header that has `input` and `output`."
            )
        cells = cells + [""] * (width - len(cells))
        text = cells[input_column]
        target = cells[output_column]
        if not text or (needs_targets and not target):
            raise RecomboError(
                f"{location} lacks its {'output' if text else 'input'}. Write `IN: jump twice OUT: "
                "JUMP JUMP`, or the input and the output with a tab between."
            )
        if max(text.count(" "), target.count(" ")) >= MAX_WORDS:
            raise RecomboError(
                f"{location} has more than the limit of {MAX_WORDS} words. Remove it."
            )
        pairs.append(Pair(text, target, location))
    if not pairs:
        raise RecomboError(f"{path} holds no sequences.")
    return pairs


def _has_category_column(rows: list[list[str]]) -> bool:
    """Detect the COGS layout, whose third column is one word that names the kind of example."""
    if not all(len(cells) == 3 and " " not in cells[2] for cells in rows):
        return False
    # If the first column is always one word too, it may be an id.
    return any(" " in cells[0] for cells in rows)


def parse_input(line: str) -> str:
    """Return a line's input sequence, whether or not the line also has an output."""
    return _split_line(line)[0]


def _split_line(line: str) -> list[str]:
    # Concatenated files keep their byte order marks, so any line may have one.
    line = unicodedata.normalize("NFC", line.replace("\ufeff", "").replace("\u200b", ""))
    match = _IN_OUT_LINE.fullmatch(_unquote(line))
    cells = match.groups(default="") if match else line.rstrip().split("\t")
    return [" ".join(_unquote(cell).split()) for cell in cells]


def _unquote(cell: str) -> str:
    """Undo a spreadsheet's quoting of a whole cell, and leave any other quotation marks alone."""
    match = re.fullmatch(r'"((?:[^"]|"")*)"', cell.strip())
    return match[1].replace('""', '"') if match else cell.strip()


def _parse_header(cells: list[str]) -> tuple[int, int] | None:
    """Return the indices of the input and output columns, or None if this is not a header."""
    inputs = [index for index, cell in enumerate(cells) if cell.lower() in _INPUT_TITLES]
    outputs = [index for index, cell in enumerate(cells) if cell.lower() in _OUTPUT_TITLES]
    return (inputs[0], outputs[0]) if inputs and outputs else None
