"""Opens a path: a folder of inputs, or any file that holds data.

A manifest is a table, such as metadata.csv, that lists files and their labels.
"""

import os
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from recombo.core.errors import RecomboError
from recombo.data.readers import annotated, arrays
from recombo.data.readers.czsl import is_czsl_folder, open_czsl_folder
from recombo.data.readers.media import FILE_COLUMNS, file_column, path_ids, resolve_file_column
from recombo.data.readers.parquet_tables import PARQUET_SUFFIXES, read_parquet
from recombo.data.readers.source import Source
from recombo.data.readers.table import Request, Table
from recombo.data.readers.table_files import TABLE_READERS, read_table
from recombo.data.readers.text_files import suffix_of

_SYSTEM_FILES = {"__macosx", "thumbs.db", "desktop.ini"}
# This many images beside Parquet shards are taken for covers or plots, and not for inputs.
_MAX_STRAY_MEDIA_FILES = 4


def files_under(folder: Path) -> list[Path]:
    """List a folder's files recursively and sorted, without hidden and system files."""

    def is_visible(name: str) -> bool:
        return not name.startswith((".", "~$")) and name.lower() not in _SYSTEM_FILES

    files: list[Path] = []
    visited = set()
    for parent, subfolders, names in os.walk(folder, followlinks=True):
        real_path = os.path.realpath(parent)
        if real_path in visited:
            # A symbolic link leads to a folder that was already listed.
            subfolders.clear()
            continue
        visited.add(real_path)
        subfolders[:] = sorted(filter(is_visible, subfolders))
        files += [Path(parent, name) for name in names if is_visible(name)]
    return sorted(files)


def open_folder(
    folder: Path, request: Request, pattern: str | None = None, labels: Path | None = None
) -> Source:
    """Open a folder. `labels` is a manifest to use in place of any that the folder holds."""
    files = files_under(folder)
    media_files = [path for path in files if path.suffix.lower() in request.suffixes]
    manifests = {labels: folder} if labels else _find_manifests(files)
    shards = [path for path in files if path.suffix.lower() in PARQUET_SUFFIXES]
    if media_files:
        shards = [path for path in shards if path not in manifests]
    if request.for_prediction:
        prefer_shards = len(media_files) <= _MAX_STRAY_MEDIA_FILES
    else:
        prefer_shards = not media_files or not (pattern or manifests)
    if shards and prefer_shards:
        source = Source.from_table(read_parquet(shards, folder, request, str(folder)), folder)
        if pattern or labels:
            setting = "data.pattern" if pattern else "data.labels"
            source.notes.append(
                f"{setting} is not used: the labels come from the Parquet files in {folder}."
            )
        return source

    table = None
    if request.for_prediction and media_files:
        paths = media_files
    elif pattern and media_files:
        table, paths = _parse_file_names(pattern, folder, media_files)
    elif manifests and request.suffixes and not pattern:
        table, paths = _read_manifests(manifests, request)
    elif media_files:
        raise RecomboError(
            f"Nothing labels the files in {folder}. Give a --pattern such as "
            "'{digit}_{speaker}_{take}.wav', or add a metadata.csv with a file_name column."
        )
    else:
        expected = (
            "inputs that this model takes"
            if request.for_prediction
            else "images, recordings or Parquet"
        )
        raise RecomboError(f"{folder} holds no {expected}. Check the path, or name a file in it.")

    notes = list(table.notes) if table else []
    used = {path.resolve() for path in [*paths, *manifests]}
    if unused := [path for path in files if path.resolve() not in used]:
        reason = "do not match data.pattern" if pattern else "no manifest lists"
        notes.append(f"Left out {len(unused)} file(s) that {reason}, such as {unused[0].name}.")
    return Source(
        str(folder),
        table,
        items=paths,
        ids=path_ids(paths, folder),
        locations=list(map(str, paths)),
        folder=folder,
        reading=table.reading if table else {},
        notes=notes,
    )


def _is_manifest_name(path: Path) -> bool:
    """Accept metadata.csv and metadata.csv.gz, for example, but not metadata.old.csv."""
    is_compressed = suffix_of(path) != path.suffix.lower()
    return (
        path.name.lower().startswith("metadata.")
        and suffix_of(path) in TABLE_READERS
        and len(path.suffixes) == (2 if is_compressed else 1)
    )


def _find_manifests(files: list[Path]) -> dict[Path, Path]:
    """Choose at most one manifest per folder, and return a map from manifest to folder."""
    preference = list(TABLE_READERS)
    candidates = sorted(
        filter(_is_manifest_name, files),
        key=lambda path: (preference.index(suffix_of(path)), len(path.name)),
        reverse=True,
    )
    # A folder's preferred manifest comes last, and overwrites the others.
    by_folder = {path.parent: path for path in candidates}
    manifests = {path: folder for folder, path in sorted(by_folder.items())}
    # If there is a metadata.csv or the like, a .json or .txt file only describes the dataset.
    tabular = {path: path.parent for path in manifests if suffix_of(path) not in (".json", ".txt")}
    return tabular or manifests


def _read_manifests(manifests: dict[Path, Path], request: Request) -> tuple[Table, list[Path]]:
    """Join the manifests into one table, and return it with the files that they list.

    Hugging Face datasets often have a manifest in each of train/ and test/.
    """
    manifest_request = replace(request, columns=[*request.columns, *FILE_COLUMNS])
    tables = [read_table(path, manifest_request) for path in manifests]
    paths = []
    for table, folder in zip(tables, manifests.values(), strict=True):
        column = file_column(table, request) or table.require("file_name", "which names the files")
        paths += resolve_file_column(table, column, folder)
    if len(tables) == 1:
        return replace(tables[0], reading={**tables[0].reading, "column": column}), paths
    columns = {}
    if not request.for_prediction:
        for name in request.columns:
            labels = [table.texts(table.require(name, "a label")) for table in tables]
            columns[name] = pa.array(np.concatenate(labels))
    notes = [note for table in tables for note in table.notes]
    return Table.from_columns(f"The manifests beside {tables[0].name}", columns, notes=notes), paths


def _parse_file_names(pattern: str, folder: Path, paths: list[Path]) -> tuple[Table, list[Path]]:
    """Extract the fields of a pattern, such as "{digit}_{take}.wav", from each file's name.

    Returns a table of the fields, and the files that match. A pattern with / matches folders too.
    """
    normalized = unicodedata.normalize("NFC", pattern.replace("\\", "/"))
    pieces = re.split(r"\{([^{}]*)\}", normalized)
    fields = pieces[1::2]
    if not fields or len(set(fields)) < len(fields) or not all(fields):
        raise RecomboError(
            f"data.pattern: {pattern} needs differently named fields, as in {{digit}}_{{take}}.wav."
        )
    literals = [re.escape(piece).replace(r"\*", "[^/]*") for piece in pieces[::2]]
    # A name is ambiguous if lazy and greedy matching split it differently.
    lazy = re.compile("([^/]+?)".join(literals), re.IGNORECASE)
    greedy = re.compile("([^/]+)".join(literals), re.IGNORECASE)
    suffix = "" if "}" in Path(normalized).suffix else Path(normalized).suffix
    depth = normalized.count("/") + 1
    rows = {}
    for path in paths:
        name = "/".join(path.relative_to(folder).parts[-depth:])
        name = unicodedata.normalize("NFC", name.encode(errors="backslashreplace").decode())
        # Try the pattern's suffix first, so that one pattern serves files of mixed formats.
        stem = name[: -len(path.suffix)]
        matching_name = next(filter(lazy.fullmatch, (stem + suffix, stem, name)), "")
        lazy_match = lazy.fullmatch(matching_name)
        greedy_match = greedy.fullmatch(matching_name)
        if lazy_match and greedy_match:
            if lazy_match.groups() != greedy_match.groups():
                raise RecomboError(
                    f"{path} matches data.pattern {pattern} as {lazy_match.groups()} and as "
                    f"{greedy_match.groups()}. Rename it, or label the files with a metadata.csv."
                )
            rows[path] = lazy_match.groups()
    if 2 * len(rows) < len(paths):
        example = next(path for path in paths if path not in rows)
        raise RecomboError(f"{example} does not match data.pattern {pattern}, nor do most files.")
    columns = {
        field: pa.array([row[index] for row in rows.values()]) for index, field in enumerate(fields)
    }
    return Table.from_columns(f"data.pattern {pattern}", columns, unit="file"), list(rows)


def open_path(
    path: Path,
    request: Request,
    factors: Sequence[str] = (),
    pattern: str | None = None,
    labels: Path | None = None,
) -> Source:
    """Open a folder, an array file, a single image or recording, or a table.

    `pattern` extracts labels from the file names in a folder. `labels` is a separate file of
    labels for a folder or an array file.
    """
    suffix = path.suffix.lower()
    if not os.path.exists(path):
        raise RecomboError(f"{str(path)[:300]} does not exist. Check the path.")
    is_zarr = path.is_dir() and suffix == annotated.ZARR_SUFFIX
    if not (pattern or labels or request.for_prediction) and is_czsl_folder(path):
        return open_czsl_folder(path, request)
    if path.is_dir() and not is_zarr:
        return open_folder(path, request, pattern, labels)
    if pattern:
        raise RecomboError(f"data.pattern reads file names, but {path} is not a folder.")
    if is_zarr or suffix in arrays.ARRAY_SUFFIXES:
        if is_zarr or (suffix in arrays.HDF5_SUFFIXES and annotated.is_anndata_file(path)):
            source = annotated.open_anndata_file(path, request)
        else:
            array_request = (
                replace(request, columns=()) if labels or request.for_prediction else request
            )
            source = arrays.open_arrays(path, array_request, factors)
        return _attach_labels(source, labels, request, factors) if labels else source
    if labels:
        raise RecomboError(f"data.labels is for folders and arrays; {path} must hold its labels.")
    if suffix in request.suffixes:
        return Source(str(path), items=[path], ids=[str(path)], folder=Path())
    return Source.from_table(read_table(path, request), path.parent)


def _attach_labels(
    source: Source, labels: Path, request: Request, factors: Sequence[str]
) -> Source:
    if labels.suffix.lower() in arrays.ARRAY_SUFFIXES:
        table = arrays.read_label_arrays(labels, len(source), request, factors)
    else:
        table = read_table(labels, request)
        if len(table) < len(source):
            # A row that lacks every label is blank, so it may have been skipped.
            with_blank_rows = read_table(labels, replace(request, keeps_blank_rows=True))
            if len(with_blank_rows) == len(source):
                table = with_blank_rows
    if table is None or len(table) != len(source):
        raise RecomboError(
            f"{source.name} has {len(source)} rows, but {labels} has {len(table or ())} rows of "
            "labels. Give data.labels (--labels) a table with one row for each."
        )
    return replace(source, table=table, notes=[*source.notes, *table.notes])
