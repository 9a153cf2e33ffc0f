"""Finds images and recordings, in folders or inside a table, and converts them."""

import io
import math
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from recombo.core.errors import RecomboError
from recombo.data.lazy import AnyRows, collect
from recombo.data.limits import check_room
from recombo.data.readers import audio, images
from recombo.data.readers.table import Table
from recombo.data.schema import InputSpec

SUFFIXES = {"image": images.IMAGE_SUFFIXES, "audio": audio.AUDIO_SUFFIXES}
_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini"}


@dataclass(frozen=True)
class Item:
    name: str
    content: Path | bytes

    def open(self) -> Path | BinaryIO:
        return self.content if isinstance(self.content, Path) else io.BytesIO(self.content)


def kind_of(path: Path) -> str | None:
    return next((kind for kind, known in SUFFIXES.items() if path.suffix.lower() in known), None)


def files_under(folder: Path) -> list[Path]:
    """Every file, sorted, but for hidden ones and the clutter of operating systems."""

    def is_wanted(name: str) -> bool:
        return not name.startswith((".", "~$")) and name.lower() not in _CLUTTER

    found, visited = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        folders[:] = [] if real in visited else sorted(filter(is_wanted, folders))
        found += [Path(parent, name) for name in names if is_wanted(name) and real not in visited]
        visited.add(real)
    return sorted(found)


def single_kind(paths: list[Path], where: object) -> str:
    examples = {kind_of(path): path for path in paths}
    if None in examples:
        raise RecomboError(f"{examples[None]} is not a kind of image or recording that is read.")
    if len(examples) != 1:
        found = " and ".join(str(path) for path in examples.values()) or "none"
        raise RecomboError(f"{where} should hold either images or recordings; found {found}.")
    return str(next(iter(examples)))


def pattern_table(pattern: str, folder: Path, paths: list[Path]) -> Table:
    """A table of the fields in each file's name. A pattern with / reads folder names too."""
    pieces = re.split(r"\{([^{}]*)\}", pattern.replace("\\", "/"))
    fields = pieces[1::2]
    if not fields or len(set(fields)) < len(fields) or not all(fields):
        raise RecomboError(
            f"data.pattern: {pattern} needs differently named fields, as in {{digit}}_{{take}}.wav."
        )
    literals = [re.escape(piece).replace(r"\*", "[^/]*") for piece in pieces[::2]]
    shortest, longest = (
        re.compile(field.join(literals), re.IGNORECASE) for field in ("([^/]+?)", "([^/]+)")
    )
    depth = pattern.replace("\\", "/").count("/") + 1
    rows = []
    for path in paths:
        name = "/".join(path.relative_to(folder).parts[-depth:])
        # A set of mixed formats needs only one pattern.
        spellings = [name[: -len(path.suffix)] + Path(pattern).suffix] * bool(
            kind_of(Path(pattern))
        )
        spellings += [name[: -len(path.suffix)], name]
        text = next((text for text in spellings if shortest.fullmatch(text)), "")
        first, second = shortest.fullmatch(text), longest.fullmatch(text)
        if first is None or second is None:
            raise RecomboError(f"{path} does not match data.pattern {pattern}. Rename or move it.")
        if first.groups() != second.groups():
            raise RecomboError(
                f"{path} matches data.pattern {pattern} as {first.groups()} and as "
                f"{second.groups()}. Rename it, or label the files with a metadata.csv."
            )
        rows.append(first.groups())
    columns: dict[str, list[Any]] = {
        name: [row[i] for row in rows] for i, name in enumerate(fields)
    }
    return Table(f"data.pattern {pattern}", columns, range(1, len(rows) + 1), "file")


def listed_files(table: Table, column: str, folder: Path) -> list[Path]:
    paths = []
    for row, cell in enumerate(table.columns[column]):
        path = folder / str(cell or "").strip().replace("\\", "/")
        if not path.is_file():
            raise RecomboError(
                f"{table.where(row)}: {path} is not a file. Mend the name, or remove the row."
            )
        paths.append(Path(os.path.normpath(path)))
    return paths


def embedded_columns(table: Table) -> list[str]:
    """Columns of encoded files: Hugging Face's {bytes, path} records, or plain bytes."""

    def is_embedded(cell: Any) -> bool:
        is_file = isinstance(cell, bytes) and len(cell) > 40
        return is_file or (isinstance(cell, dict) and "bytes" in cell)

    return [name for name, cells in table.columns.items() if any(map(is_embedded, cells[:20]))]


def embedded_items(table: Table, column: str, folder: Path) -> list[Item]:
    items = []
    for row, cell in enumerate(table.columns[column]):
        content = cell
        if isinstance(cell, dict):
            content = cell.get("bytes") or (folder / cell["path"] if cell.get("path") else None)
        if not isinstance(content, bytes | Path):
            raise RecomboError(f"{table.where(row)}: {column} holds no file. Remove the row.")
        items.append(Item(table.where(row), content))
    return items


def sniff_kind(item: Item) -> str:
    try:
        audio.sample_rate_of(item.open(), item.name)
    except RecomboError:
        return "image"
    return "audio"


def learn_media(kind: str, items: list[Item], side: int | str) -> tuple[InputSpec, AnyRows]:
    spec = media_spec(kind, items, side)
    return narrowed(spec, convert(items, spec))


def media_spec(kind: str, items: Iterable[Item], side: int | str) -> InputSpec:
    if kind == "audio":
        return audio.audio_spec([audio.sample_rate_of(item.open(), item.name) for item in items])
    return images.image_spec([images.upright_size(item.open(), item.name) for item in items], side)


def narrowed(spec: InputSpec, inputs: AnyRows) -> tuple[InputSpec, AnyRows]:
    return images.without_idle_color(spec, inputs) if spec.kind == "image" else (spec, inputs)


def convert(items: list[Item], spec: InputSpec) -> AnyRows:
    size = len(items) * math.prod(spec.shape) * np.dtype(spec.dtype).itemsize
    check_room(size, f"A set of {len(items)} files")
    read = audio.read_audio if spec.kind == "audio" else images.read_image
    return collect(read(item.open(), item.name, spec).astype(spec.dtype)[None] for item in items)
