"""Finds the files, the texts or the pairs of sequences that are a source's inputs."""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa
from PIL import Image

from recombo.core.errors import RecomboError
from recombo.core.text import decode_text
from recombo.data import lazy
from recombo.data.lazy import collect_contents
from recombo.data.readers.cells import cell_text, is_binary, is_text, map_cells
from recombo.data.readers.table import Request, Source, Table, match_globs, normalize_name
from recombo.data.readers.table_files import TextFile

MAX_WORDS = 500  # of one sequence
# Conventional names of a column of file names, in order of preference.
FILE_COLUMNS = ("file_name", "file name", "filename", "file", "path", "image", "audio")
# Columns that describe a file, and so are no features to use in its place.
_METADATA = {"width", "height", "size", "channels", "duration", "length", "sample_rate", "bytes"}
_IN_OUT_LINE = re.compile(r'(?i)("?)IN\s*:(.*?)(?:(?<!\S)OUT\s*:(.*))?\1')
_INPUT_TITLES = {"in", "input", "inputs", "source", "src", "text", "command", "commands"}
_OUTPUT_TITLES = {"out", "output", "outputs", "target", "tgt", "action", "actions"}


def embeds_files(cells: pa.Array, request: Request) -> bool:
    """Return whether cells hold file contents, as bytes or Hugging Face {bytes, path} records."""
    if is_binary(cells):
        return any(map(request.recognises, cells.drop_null().to_pylist()))
    return pa.types.is_struct(cells.type) and cells.type.get_field_index("bytes") >= 0


def are_file_names(names: Sequence[str], suffixes: frozenset[str]) -> bool:
    """Return whether more than half of the names end in one of the suffixes."""
    return 2 * sum(os.path.splitext(n.strip())[1].lower() in suffixes for n in names) > len(names)


def file_column(table: Table, request: Request, folder: Path | None = None) -> str | None:
    """Return the column that embeds or names files, or None. More than one is an error.

    Prefers those in `request.features`, then embedded files, then a conventional column name.
    Names count only if one of the first is in `folder`, where that is given.
    """
    head = table.head()
    embedding = [name for name in head if embeds_files(head[name], request)]
    texts = {k: [*filter(None, map_cells(v, cell_text))] for k, v in head.items() if is_text(v)}
    naming = [name for name in texts if are_file_names(texts[name], request.suffixes)]
    if folder and not request.features:
        naming = [name for name in naming if any(_find_file(text, folder) for text in texts[name])]
    chosen = request.features or ()
    if chosen and (embedding or naming) and not request.for_prediction:
        chosen = match_globs(table.names, chosen, table.name)
    columns = [name for name in embedding + naming if name in chosen]
    if request.for_prediction or not chosen:
        usual = [name for title in FILE_COLUMNS for name in naming if normalize_name(name) == title]
        columns = columns or embedding or usual[:1] or naming
    if len(columns) > 1:
        raise RecomboError(
            f"{table.name} has files in {', '.join(columns)}. Name one in data.features."
        )
    return columns[0] if columns else None


def paths_forbidden_error(cause: str) -> RecomboError:
    """Build the error for an input that names a file when the model may not open files."""
    return RecomboError(
        f"{cause}, and this model opens none (serving.read_paths is false). Send the contents."
    )


def _find_file(name: str, folder: Path) -> Path | None:
    # A manifest from Windows has backslashes, and macOS stores é as two characters (NFD).
    forms = [
        unicodedata.normalize(form, name.strip().replace("\\", "/")) for form in ("NFC", "NFD")
    ]
    paths = (folder / os.path.expanduser(spelling) for spelling in (name, *forms))
    if (path := next(filter(os.path.isfile, paths), None)) is None:
        return None
    # Collapsing ".." after a symbolic link may lead to a different file.
    normalized = Path(os.path.normpath(path))
    return normalized if normalized.exists() and normalized.samefile(path) else path.resolve()


def resolve_file(name: object, folder: Path | None, location: str) -> Path:
    """Return the path of an existing file. Every name comes here, so `folder=None` forbids all."""
    if folder is None:
        raise paths_forbidden_error(f"{location} names a file")
    if path := _find_file(text := str(name or ""), folder):
        return path
    raise RecomboError(
        f"{location}: {str(folder / text)[:300]} is not a file. Correct the name, or remove the "
        "row. If other columns hold the inputs, name them in data.features."
    )


def path_ids(paths: Sequence[Path], folder: Path) -> list[str]:
    """Return an id for each file: its POSIX path, relative to `folder` if it is inside it."""
    folder = Path(os.path.normpath(folder))
    paths = [Path(os.path.normpath(path)) for path in paths]
    paths = [path.relative_to(folder) if path.is_relative_to(folder) else path for path in paths]
    return [path.as_posix().encode(errors="backslashreplace").decode() for path in paths]


def with_files(source: Source, column: str) -> Source:
    """Return a source whose items are the files that a column embeds or names."""
    table = source.table
    assert table is not None
    source = replace(source, reading={**source.reading, "column": column})
    locations = map(table.where, range(len(table)))

    def to_item(cell: Any, location: str) -> bytes | Path:
        if isinstance(cell, dict):
            cell = cell.get("bytes") or cell.get("path")
        return cell if isinstance(cell, bytes) else resolve_file(cell, source.folder, location)

    if embeds_files(table.head()[column], Request()):
        cells = (cell for batch in table.read([column]) for cell in batch[column].to_pylist())
        return replace(
            source, items=collect_contents(map(to_item, cells, locations), lazy.SPILL_BYTES)
        )
    paths: list[Any] = list(map(to_item, table.texts(column, cell_text), locations))
    return replace(source, items=paths, ids=path_ids(paths, source.folder or Path()))


def with_files_if_present(source: Source, request: Request) -> Source:
    """Use the files that a table embeds or names as its inputs, if those files exist.

    Otherwise the names only record where the table's features came from, if it has any.
    """
    if not (table := source.feature_table):
        return source
    column = file_column(table, request, source.folder)
    others = set(map(normalize_name, table.names)) - {"id", *map(normalize_name, request.columns)}
    if not column and ("file_name" in others or len(others - _METADATA) == 1):
        column = file_column(table, request)
    return with_files(source, column) if column else source


def with_resolved_paths(source: Source) -> Source:
    """Resolve the items that are file names to paths, and use those names as their ids."""
    if source.ids is not None or "column" in source.reading or source.items is None:
        return source
    items, ids = list(source.items), source.numbered_ids()
    for row, item in enumerate(items):
        if isinstance(item, str | os.PathLike):
            items[row], ids[row] = resolve_file(item, source.folder, source.where(row)), str(item)
        elif not isinstance(item, bytes | Image.Image):
            raise RecomboError(f"{source.where(row)} is a {type(item).__name__}, and not a file.")
    return replace(source, items=items, ids=ids)


def item_name(source: Source, row: int) -> str:
    """Name an input for messages: by its path if it has one, and otherwise by its row."""
    item = source.items[row] if source.items and source.ids else None
    return str(item) if isinstance(item, Path) else source.where(row)


def named_items(source: Source) -> Iterator[tuple[Any, str]]:
    return ((item, item_name(source, row)) for row, item in enumerate(source.items or ()))


def with_texts(source: Source, column: str, purpose: str) -> Source:
    """Return a source whose items are strings: from `column`, the only column, or the items."""
    if table := source.feature_table:
        column = table.names[0] if len(table.names) == 1 else table.require(column, purpose)
        texts = [text or "" for text in table.texts(column, cell_text)]
        return replace(source, items=texts, reading={**source.reading, "column": column})
    if source.items is None:
        raise RecomboError(f"{source.name} holds numbers, and {purpose} should be text.")
    texts = []
    for row, item in enumerate(source.items):
        item = decode_text(item, source.where(row)) if isinstance(item, bytes) else item
        if not isinstance(item, str | int | float | None):
            raise RecomboError(f"{source.where(row)} is a {type(item).__name__}, and not a text.")
        texts.append(cell_text(item) or "")
    return replace(source, items=texts)


def read_lines(path: Path, encoding: str | None) -> dict[int, str]:
    """Return the lines of a text file that are not empty, by their numbers."""
    text = "".join(TextFile(path, encoding).blocks())
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    if not lines:
        raise RecomboError(f"{path} is empty.")
    return lines


@dataclass(frozen=True)
class Pair:
    """One sequence-to-sequence example. Both sequences are words separated by single spaces."""

    text: str
    target: str
    # The file and line, for messages.
    location: str


def read_pairs(path: Path, needs_targets: bool = True, encoding: str | None = None) -> list[Pair]:
    """Read one pair per line. An optional header says which columns are the input and output."""
    rows = {number: split_pair(line) for number, line in read_lines(path, encoding).items()}
    # Title lines, which have only one cell, may come before the header.
    start = next((number for number in rows if len(rows[number]) > 1), min(rows))
    header = rows[start]
    inputs = [index for index, cell in enumerate(header) if cell.lower() in _INPUT_TITLES]
    outputs = [index for index, cell in enumerate(header) if cell.lower() in _OUTPUT_TITLES]
    if inputs and outputs:
        rows = {
            number: cells for number, cells in rows.items() if number > start and cells != header
        }
        width = len(header)
    else:
        # COGS has a third column, with one word for the kind of example. A first may be an id.
        has_kinds = all(len(cells) == 3 and " " not in cells[2] for cells in rows.values())
        inputs, outputs = [0], [1]
        width = 3 if has_kinds and any(" " in cells[0] for cells in rows.values()) else 2
    pairs = []
    for number, cells in rows.items():
        padded = cells + [""] * width
        pair = Pair(padded[inputs[0]], padded[outputs[0]], f"{path}, line {number}")
        if len(cells) > width or not pair.text or (needs_targets and not pair.target):
            lack = f"lacks its {'output' if pair.text else 'input'}"
            raise RecomboError(
                f"{pair.location} {'has too many cells' if len(cells) > width else lack}. Write "
                "`IN: jump twice OUT: JUMP JUMP`, or the input and the output with a tab between. "
                "Further columns need a header that has `input` and `output`."
            )
        if max(pair.text.count(" "), pair.target.count(" ")) >= MAX_WORDS:
            raise RecomboError(f"{pair.location} has more than the limit of {MAX_WORDS} words.")
        pairs.append(pair)
    if not pairs:
        raise RecomboError(f"{path} holds no sequences.")
    return pairs


def split_pair(line: str) -> list[str]:
    """Split `IN: … OUT: …`, or a line with tabs, into its sequences."""
    line = unicodedata.normalize("NFC", line.replace("\ufeff", "").replace("\u200b", ""))
    match = _IN_OUT_LINE.fullmatch(line.strip())
    cells = match.groups(default="")[1:] if match else line.rstrip().split("\t")
    # A spreadsheet may quote a whole cell. Any other quotation marks belong to the words.
    quoted = re.compile(r'"((?:[^"]|"")*)"')
    cells = [m[1].replace('""', '"') if (m := quoted.fullmatch(c.strip())) else c for c in cells]
    return [" ".join(cell.split()) for cell in cells]
