"""Finds the column of a table that holds files, or that names them."""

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
from recombo.data.lazy import collect_contents
from recombo.data.readers.cells import MIXED, cell_text, is_binary, texts_of
from recombo.data.readers.request import Request
from recombo.data.readers.source import Source
from recombo.data.readers.table import Table, folded, matching

FILE_COLUMNS = ("file_name", "file name", "filename", "file", "path", "image", "audio")
_FILE_FACTS = {"width", "height", "size", "channels", "duration", "length", "sample_rate", "bytes"}


def stream_of(item: Path | bytes) -> Path | BinaryIO:
    return item if isinstance(item, Path) else io.BytesIO(item)


def holds_files(cells: pa.Array, recognises: Callable[[bytes], bool] = bool) -> bool:
    """Hugging Face's {bytes, path} records, or plain bytes."""
    if is_binary(cells):
        return any(map(recognises, cells.drop_null().to_pylist()))
    return pa.types.is_struct(cells.type) and cells.type.get_field_index("bytes") >= 0


def _names_files(cells: pa.Array, suffixes: frozenset[str]) -> bool:
    if cells.type not in (pa.string(), MIXED):
        return False
    return are_file_names([name for name in texts_of(cells, cell_text) if name], suffixes)


def are_file_names(names: Sequence[str], suffixes: frozenset[str]) -> bool:
    return 2 * sum(os.path.splitext(n.strip())[1].lower() in suffixes for n in names) > len(names)


def _file_columns(table: Table, request: Request) -> list[str]:
    """Those that hold files, or else those that name them, as far as the request lets them."""
    head = table.head()
    holding = [name for name, cells in head.items() if holds_files(cells, request.recognises)]
    naming = [name for name, cells in head.items() if _names_files(cells, request.suffixes)]
    found = holding + naming
    if request.features and found and not request.is_new:
        chosen = matching(table.names, request.features, table.name)
        return [name for name in found if name in chosen]
    known = [name for name in found if name in (request.features or ())]
    usual = [name for title in FILE_COLUMNS for name in naming if folded(name) == title]
    return known or holding or usual[:1] or naming


def _only(columns: list[str], table: Table) -> str | None:
    if len(columns) > 1:
        raise RecomboError(
            f"{table.name} has files in {', '.join(columns)}. Name one in data.features."
        )
    return columns[0] if columns else None


def file_column(table: Table, request: Request) -> str | None:
    return _only(_file_columns(table, request), table)


def refusal_of_paths(what: str) -> RecomboError:
    return RecomboError(
        f"{what}, and this model opens none (serving.read_paths is false). Send the contents."
    )


def located(name: object, folder: Path | None, where: str) -> Path:
    """The only way from a name in the inputs to a path."""
    if folder is None:
        raise refusal_of_paths(f"{where} names a file")
    text = str(name or "").strip()
    # A Mac stores é as two characters, and a manifest from Windows has backslashes.
    spellings = (text, text.replace("\\", "/"))
    forms = (unicodedata.normalize(form, spellings[1]) for form in ("NFC", "NFD"))
    for spelling in (*spellings, *forms):
        if os.path.isfile(path := folder / os.path.expanduser(spelling)):
            return Path(os.path.normpath(path)) if ".." not in path.parts else _without_dots(path)
    raise RecomboError(
        f"{where}: {str(folder / text)[:300]} is not a file. Mend the name, or remove the row."
    )


def _without_dots(path: Path) -> Path:
    short = Path(os.path.normpath(path))
    return short if short.exists() and short.samefile(path) else path.resolve()


def listed_files(table: Table, column: str, folder: Path | None) -> list[Path]:
    names = table.texts(column, cell_text)
    return [located(name, folder, table.where(row)) for row, name in enumerate(names)]


def ids_of(paths: Sequence[Path], folder: Path) -> list[str]:
    folder = Path(os.path.normpath(folder))
    names = (Path(os.path.normpath(path)) for path in paths)
    names = (name.relative_to(folder) if name.is_relative_to(folder) else name for name in names)
    return [name.as_posix().encode(errors="backslashreplace").decode() for name in names]


def _embedded(table: Table, column: str, folder: Path | None) -> Iterator[bytes | Path]:
    for before, part in table.parts([column]):
        for row, cell in enumerate(part[column].to_pylist(), before):
            if isinstance(cell, dict):
                path = cell.get("path")
                cell = cell.get("bytes") or (path and located(path, folder, table.where(row)))
            if not isinstance(cell, bytes | Path):
                raise RecomboError(f"{table.where(row)}: {column} holds no file. Remove the row.")
            yield cell


def with_files(source: Source, column: str) -> Source:
    """The files of a column become the items."""
    table, folder = source.table, source.folder
    assert table is not None
    source = replace(source, reading={**source.reading, "column": column})
    if holds_files(table.head()[column]):
        return replace(source, items=collect_contents(_embedded(table, column, folder)))
    paths = listed_files(table, column, folder)
    return replace(
        source,
        items=paths,
        ids=ids_of(paths, folder or Path()),
        places=[table.where(row) for row in range(len(paths))],
    )


def with_located(source: Source) -> Source:
    """Each item that is a name becomes a path, and its own id."""
    if (
        source.ids is not None
        or source.items is None
        or (source.table and "column" in source.reading)
    ):
        return source
    items, ids = list(source.items), source.numbered_ids()
    for row, item in enumerate(items):
        if isinstance(item, str | os.PathLike):
            items[row], ids[row] = located(item, source.folder, source.where(row)), str(item)
        elif not isinstance(item, bytes | Image.Image):
            raise RecomboError(f"{source.where(row)} is a {type(item).__name__}, and not a file.")
    return replace(source, items=items, ids=ids)


def name_of(item: Any, source: Source, row: int) -> str:
    return str(item) if isinstance(item, Path) else source.where(row)


def named_items(source: Source) -> Iterator[tuple[Any, str]]:
    return ((item, name_of(item, source, row)) for row, item in enumerate(source.items or ()))


def with_any_files(source: Source, request: Request) -> Source:
    """A table is a manifest if the files that it names are there. Otherwise they only say
    where its features came from."""
    table = source.columns
    if table is None or not (columns := _file_columns(table, request)):
        return source
    head, complaints = table.head(), []

    def is_there(name: str | None) -> bool:
        try:
            return bool(located(name, source.folder, table.where(0)))
        except RecomboError as error:
            complaints.append(error)
            return False

    def has_files(cells: pa.Array) -> bool:
        return holds_files(cells) or any(map(is_there, texts_of(cells, cell_text)))

    if column := _only([own for own in columns if request.features or has_files(head[own])], table):
        return with_files(source, column)
    others = {*map(folded, table.names)} - {*map(folded, [*columns, "id", *request.columns])}
    if folded(columns[0]) == "file_name" or others <= _FILE_FACTS:
        raise RecomboError(
            f"{complaints[0]} If columns hold the inputs, name them in data.features."
        )
    note = f"The files in {columns[0]} are not beside {table.name}, so its columns are the inputs."
    return replace(source, notes=[*source.notes, note])
