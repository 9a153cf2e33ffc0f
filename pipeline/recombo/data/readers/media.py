"""Finds the files or the texts that are a source's inputs."""

import io
import os
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
from PIL import Image

from recombo.core.errors import RecomboError
from recombo.core.text import decode_text
from recombo.data.lazy import collect_contents
from recombo.data.readers.cells import MIXED, cell_text, is_binary, map_cells
from recombo.data.readers.source import Source
from recombo.data.readers.table import Request, Table, match_globs, normalize_name
from recombo.data.readers.text_files import TextFile

# Conventional names of a column of file names, in order of preference.
FILE_COLUMNS = ("file_name", "file name", "filename", "file", "path", "image", "audio")
# Columns that describe a file, and so are unlikely to be features.
_METADATA = {"width", "height", "size", "channels", "duration", "length", "sample_rate", "bytes"}


def as_file(item: Path | bytes) -> Path | BinaryIO:
    """Wrap bytes in a file object, and return a path unchanged."""
    return item if isinstance(item, Path) else io.BytesIO(item)


def _has_embedded_files(cells: pa.Array, is_supported: Callable[[bytes], bool] = bool) -> bool:
    """Return whether cells hold file contents, as bytes or Hugging Face {bytes, path} records."""
    if is_binary(cells):
        return any(map(is_supported, cells.drop_null().to_pylist()))
    return pa.types.is_struct(cells.type) and cells.type.get_field_index("bytes") >= 0


def _has_file_names(cells: pa.Array, suffixes: frozenset[str]) -> bool:
    if cells.type not in (pa.string(), MIXED):
        return False
    return are_file_names([name for name in map_cells(cells, cell_text) if name], suffixes)


def are_file_names(names: Sequence[str], suffixes: frozenset[str]) -> bool:
    """Return whether more than half of the names end in one of the suffixes."""
    n_matches = sum(os.path.splitext(name.strip())[1].lower() in suffixes for name in names)
    return 2 * n_matches > len(names)


def _find_file_columns(table: Table, request: Request) -> list[str]:
    """Return the columns that embed or name files.

    Prefers those in `request.features`, then embedded files, then a conventional column name.
    """
    head = table.head()
    embedding = [name for name in head if _has_embedded_files(head[name], request.recognises)]
    naming = [name for name in head if _has_file_names(head[name], request.suffixes)]
    candidates = embedding + naming
    if request.features and candidates and not request.for_prediction:
        selected = match_globs(table.names, request.features, table.name)
        return [name for name in candidates if name in selected]
    used_in_training = [name for name in candidates if name in (request.features or ())]
    conventional = [
        name for title in FILE_COLUMNS for name in naming if normalize_name(name) == title
    ]
    return used_in_training or embedding or conventional[:1] or naming


def _single_column(columns: list[str], table: Table) -> str | None:
    if len(columns) > 1:
        raise RecomboError(
            f"{table.name} has files in {', '.join(columns)}. Name one in data.features."
        )
    return columns[0] if columns else None


def file_column(table: Table, request: Request) -> str | None:
    """Return the column that embeds or names files, or None. More than one is an error."""
    return _single_column(_find_file_columns(table, request), table)


def paths_forbidden_error(cause: str) -> RecomboError:
    """Build the error for an input that names a file when the model may not open files."""
    return RecomboError(
        f"{cause}, and this model opens none (serving.read_paths is false). Send the contents."
    )


def _resolve_file(name: object, folder: Path | None, location: str) -> Path:
    """Return the path of an existing file, relative to `folder`.

    Every file name in the inputs goes through here, so that `folder=None` forbids them all.
    """
    if folder is None:
        raise paths_forbidden_error(f"{location} names a file")
    text = str(name or "").strip()
    # A manifest from Windows has backslashes, and macOS stores é as two characters (NFD).
    posix = text.replace("\\", "/")
    unicode_forms = [unicodedata.normalize(form, posix) for form in ("NFC", "NFD")]
    for spelling in (text, posix, *unicode_forms):
        path = folder / os.path.expanduser(spelling)
        if os.path.isfile(path):
            return _normalize_path(path)
    raise RecomboError(
        f"{location}: {str(folder / text)[:300]} is not a file. "
        "Correct the name, or remove the row."
    )


def _normalize_path(path: Path) -> Path:
    normalized = Path(os.path.normpath(path))
    # Collapsing ".." after a symbolic link may lead to a different file.
    if ".." in path.parts and not (normalized.exists() and normalized.samefile(path)):
        return path.resolve()
    return normalized


def resolve_file_column(table: Table, column: str, folder: Path | None) -> list[Path]:
    """Return the path of the file that each row names. Every file must exist."""
    names = table.texts(column, cell_text)
    return [_resolve_file(name, folder, table.where(row)) for row, name in enumerate(names)]


def path_ids(paths: Sequence[Path], folder: Path) -> list[str]:
    """Return an id for each file: its POSIX path, relative to `folder` if it is inside it."""
    folder = Path(os.path.normpath(folder))
    ids = []
    for path in paths:
        path = Path(os.path.normpath(path))
        if path.is_relative_to(folder):
            path = path.relative_to(folder)
        ids.append(path.as_posix().encode(errors="backslashreplace").decode())
    return ids


def _iter_embedded_files(table: Table, column: str, folder: Path | None) -> Iterator[bytes | Path]:
    for start, batch in table.iter_batches([column]):
        for row, cell in enumerate(batch[column].to_pylist(), start):
            if isinstance(cell, dict):
                if cell.get("bytes"):
                    cell = cell["bytes"]
                else:
                    path = cell.get("path")
                    cell = path and _resolve_file(path, folder, table.where(row))
            if not isinstance(cell, bytes | Path):
                raise RecomboError(f"{table.where(row)}: {column} holds no file. Remove the row.")
            yield cell


def with_files(source: Source, column: str) -> Source:
    """Return a source whose items are the files that a column embeds or names."""
    table = source.table
    assert table is not None
    source = replace(source, reading={**source.reading, "column": column})
    if _has_embedded_files(table.head()[column]):
        contents = _iter_embedded_files(table, column, source.folder)
        return replace(source, items=collect_contents(contents))
    paths = resolve_file_column(table, column, source.folder)
    return replace(
        source,
        items=paths,
        ids=path_ids(paths, source.folder or Path()),
        locations=[table.where(row) for row in range(len(paths))],
    )


def with_resolved_paths(source: Source) -> Source:
    """Resolve the items that are file names to paths, and use those names as their ids."""
    is_resolved = source.ids is not None or (source.table and "column" in source.reading)
    if is_resolved or source.items is None:
        return source
    items = list(source.items)
    ids = source.numbered_ids()
    for row, item in enumerate(items):
        if isinstance(item, str | os.PathLike):
            items[row] = _resolve_file(item, source.folder, source.where(row))
            ids[row] = str(item)
        elif not isinstance(item, bytes | Image.Image):
            raise RecomboError(f"{source.where(row)} is a {type(item).__name__}, and not a file.")
    return replace(source, items=items, ids=ids)


def item_name(item: Any, source: Source, row: int) -> str:
    """Name an item for messages: by its path if it has one, and otherwise by its row."""
    return str(item) if isinstance(item, Path) else source.where(row)


def named_items(source: Source) -> Iterator[tuple[Any, str]]:
    """Yield each item with its name for messages."""
    return ((item, item_name(item, source, row)) for row, item in enumerate(source.items or ()))


def with_files_if_present(source: Source, request: Request) -> Source:
    """Use the files that a table embeds or names as its inputs, if those files exist.

    Otherwise the names only record where the table's features came from.
    """
    table = source.feature_table
    if table is None:
        return source
    columns = _find_file_columns(table, request)
    if not columns:
        return source
    head = table.head()
    errors = []

    def exists(name: str | None) -> bool:
        try:
            _resolve_file(name, source.folder, table.where(0))
        except RecomboError as error:
            errors.append(error)
            return False
        return True

    def has_files(cells: pa.Array) -> bool:
        return _has_embedded_files(cells) or any(map(exists, map_cells(cells, cell_text)))

    usable = [name for name in columns if request.features or has_files(head[name])]
    if column := _single_column(usable, table):
        return with_files(source, column)
    non_features = set(map(normalize_name, [*columns, "id", *request.columns]))
    remaining = set(map(normalize_name, table.names)) - non_features
    if normalize_name(columns[0]) == "file_name" or remaining <= _METADATA:
        raise RecomboError(f"{errors[0]} If columns hold the inputs, name them in data.features.")
    note = f"The files in {columns[0]} are not beside {table.name}, so its columns are the inputs."
    return replace(source, notes=[*source.notes, note])


def with_texts(source: Source, column: str, purpose: str) -> Source:
    """Return a source whose items are strings, from `column` or from the existing items.

    A table with a single column is used whatever that column's name. `purpose` is for messages.
    """
    if table := source.feature_table:
        column = table.names[0] if len(table.names) == 1 else table.require(column, purpose)
        texts = [text or "" for text in table.texts(column, cell_text)]
        return replace(source, items=texts, reading={**source.reading, "column": column})
    if source.items is None:
        raise RecomboError(f"{source.name} holds numbers, and {purpose} should be text.")
    texts = []
    for row, item in enumerate(source.items):
        if isinstance(item, bytes):
            item = decode_text(item, source.where(row))
        if not isinstance(item, str | int | float | None):
            raise RecomboError(f"{source.where(row)} is a {type(item).__name__}, and not a text.")
        texts.append(cell_text(item) or "")
    return replace(source, items=texts)


def open_lines(path: Path, request: Request) -> Source:
    """Read one text per line, skipping empty lines. Each id holds the text's line number."""
    lines = enumerate(TextFile(path, request), 1)
    texts = {f"row-{number}": line.rstrip("\n") for number, line in lines if line.strip()}
    if not texts:
        raise RecomboError(f"{path} is empty.")
    return Source(str(path), items=list(texts.values()), ids=list(texts))
