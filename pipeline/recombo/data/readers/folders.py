"""The files in a folder, labelled by their names or by manifests."""

import os
import re
import unicodedata
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from recombo.core.errors import RecomboError
from recombo.data.readers.media import FILE_COLUMNS, file_column, ids_of, listed_files
from recombo.data.readers.parquet_tables import PARQUET_SUFFIXES, read_parquet
from recombo.data.readers.request import Request
from recombo.data.readers.source import Source
from recombo.data.readers.table import Table
from recombo.data.readers.table_files import TABLE_READERS, read_table
from recombo.data.readers.text_files import suffix_of

_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini"}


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


def open_folder(
    folder: Path, request: Request, pattern: str | None = None, labels: Path | None = None
) -> Source:
    files = files_under(folder)
    found = [path for path in files if path.suffix.lower() in request.suffixes]
    manifests = {labels: folder} if labels else _manifests(files)
    shards = [path for path in files if path.suffix.lower() in PARQUET_SUFFIXES]
    shards = [path for path in shards if not (found and path in manifests)]
    # A picture or two beside shards is a cover or a plot.
    is_of_shards = not found or (len(found) < 5 if request.is_new else not (pattern or manifests))
    if shards and is_of_shards:
        return Source.of_table(read_parquet(shards, folder, request, str(folder)), folder)
    table = None
    if request.is_new and found:
        paths = found
    elif pattern and found:
        table, paths = _pattern_table(pattern, folder, found)
    elif manifests and request.suffixes and not pattern:
        table, paths = _read_manifests(manifests, request)
    elif found:
        raise RecomboError(
            f"Nothing labels the files in {folder}. Give a --pattern such as "
            "'{digit}_{speaker}_{take}.wav', or add a metadata.csv with a file_name column."
        )
    else:
        wanted = (
            "inputs that this model takes" if request.is_new else "images, recordings or Parquet"
        )
        raise RecomboError(f"{folder} holds no {wanted}. Check the path, or name a file in it.")
    notes = list(table.notes) if table else []
    used = {path.resolve() for path in [*paths, *manifests]}
    if others := [path for path in files if path.resolve() not in used]:
        why = "do not match data.pattern" if pattern else "no manifest lists"
        notes.append(f"Left out {len(others)} file(s) that {why}, such as {others[0].name}.")
    reading = table.reading if table else {}
    ids = ids_of(paths, folder)
    return Source(
        str(folder),
        table,
        items=paths,
        ids=ids,
        places=list(map(str, paths)),
        folder=folder,
        reading=reading,
        notes=notes,
    )


def _manifests(files: list[Path]) -> dict[Path, Path]:
    """One a folder: beside metadata.csv, a metadata.json describes the set."""
    order = list(TABLE_READERS)
    named = [p for p in files if p.name.lower().startswith("metadata.") and suffix_of(p) in order]
    named.sort(key=lambda path: (order.index(suffix_of(path)), len(path.name)), reverse=True)
    best = {
        path.parent: path
        for path in named
        if len(path.suffixes) == 1 + (suffix_of(path) != path.suffix.lower())
    }
    if any(suffix_of(path) not in (".json", ".txt") for path in best.values()):
        best = {own: p for own, p in best.items() if suffix_of(p) not in (".json", ".txt")}
    return {path: own for own, path in sorted(best.items())}


def _read_manifests(bases: dict[Path, Path], request: Request) -> tuple[Table, list[Path]]:
    """Hugging Face folders often have a manifest in each of train/ and test/."""
    expecting = replace(request, columns=[*request.columns, *FILE_COLUMNS])
    tables, paths = [read_table(manifest, expecting) for manifest in bases], []
    for table, base in zip(tables, bases.values(), strict=True):
        column = file_column(table, request) or table.require("file_name", "which names the files")
        paths += listed_files(table, column, base)
    if len(tables) == 1:
        return replace(tables[0], reading={**tables[0].reading, "column": column}), paths
    columns = {
        name: pa.array(np.concatenate([t.texts(t.require(name, "a label")) for t in tables]))
        for name in (() if request.is_new else request.columns)
    }
    notes = [note for table in tables for note in table.notes]
    return Table.of(f"The manifests beside {tables[0].name}", columns, notes=notes), paths


def _pattern_table(pattern: str, folder: Path, paths: list[Path]) -> tuple[Table, list[Path]]:
    """A table of the fields in each file's name. A pattern with / reads folder names too."""
    plain = unicodedata.normalize("NFC", pattern.replace("\\", "/"))
    pieces = re.split(r"\{([^{}]*)\}", plain)
    fields = pieces[1::2]
    if not fields or len(set(fields)) < len(fields) or not all(fields):
        raise RecomboError(
            f"data.pattern: {pattern} needs differently named fields, as in {{digit}}_{{take}}.wav."
        )
    literals = [re.escape(piece).replace(r"\*", "[^/]*") for piece in pieces[::2]]
    shortest, longest = (
        re.compile(field.join(literals), re.IGNORECASE) for field in ("([^/]+?)", "([^/]+)")
    )
    suffix = "" if "}" in Path(plain).suffix else Path(plain).suffix
    rows = {}
    for path in paths:
        name = "/".join(path.relative_to(folder).parts[-plain.count("/") - 1 :])
        name = unicodedata.normalize("NFC", name.encode(errors="backslashreplace").decode())
        # A set of mixed formats needs only one pattern.
        stem = name[: -len(path.suffix)]
        text = next((own for own in (stem + suffix, stem, name) if shortest.fullmatch(own)), "")
        if (first := shortest.fullmatch(text)) and (second := longest.fullmatch(text)):
            if first.groups() != second.groups():
                raise RecomboError(
                    f"{path} matches data.pattern {pattern} as {first.groups()} and as "
                    f"{second.groups()}. Rename it, or label the files with a metadata.csv."
                )
            rows[path] = first.groups()
    if 2 * len(rows) < len(paths):
        example = next(path for path in paths if path not in rows)
        raise RecomboError(f"{example} does not match data.pattern {pattern}, nor do most files.")
    columns = dict(zip(fields, map(pa.array, zip(*rows.values(), strict=True)), strict=True))
    return Table.of(f"data.pattern {pattern}", columns, unit="file"), list(rows)
