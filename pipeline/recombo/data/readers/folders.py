"""Opens a path: any file that holds data, or a folder of inputs.

The files in a folder are labelled by their names, by a manifest such as metadata.csv, or by the
split files of compositional zero-shot learning (CZSL): MIT-States, UT-Zappos and C-GQA.
"""

import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from recombo.core.errors import RecomboError
from recombo.data.readers import arrays, media
from recombo.data.readers.non_data import without_non_data
from recombo.data.readers.table import Request, Source, Table, frame_table
from recombo.data.readers.table_files import (
    PARQUET_SUFFIXES,
    TABLE_READERS,
    read_parquet,
    read_table,
    suffix_of,
)

CZSL_LAYOUT = "czsl"
_SYSTEM_FILES = {"__macosx", "thumbs.db", "desktop.ini"}
_PAIR_LISTS = "compositional-split-natural"
_CZSL_METADATA = f"metadata_{_PAIR_LISTS}.t7"
_CZSL_SETS, _CZSL_FACTORS = ("train", "val", "test"), ["attr", "obj"]


def open_path(
    path: Path,
    request: Request,
    factors: Sequence[str] = (),
    pattern: str | None = None,
    labels: Path | None = None,
) -> Source:
    """Open a folder, an array file, a single image or recording, or a table.

    `pattern` finds labels in a folder's file names. `labels` is a separate file of them.
    """
    suffix = path.suffix.lower()
    if not os.path.exists(path):
        raise RecomboError(f"{str(path)[:300]} does not exist. Check the path.")
    if not (pattern or labels or request.for_prediction) and _is_czsl_folder(path):
        return _open_czsl_folder(path, request)
    if path.is_dir() and suffix != ".zarr":
        return _open_folder(path, request, pattern, labels)
    if pattern:
        raise RecomboError(f"data.pattern reads file names, but {path} is not a folder.")
    if suffix in arrays.ARRAY_SUFFIXES:
        wanted = replace(request, columns=()) if labels or request.for_prediction else request
        source = arrays.open_arrays(path, wanted, factors)
        return _with_labels(source, labels, request, factors) if labels else source
    if labels:
        raise RecomboError(f"data.labels is for folders and arrays; {path} must hold its labels.")
    if suffix in request.suffixes:
        return Source(str(path), items=[path], ids=[str(path)], folder=Path())
    return Source.from_table(read_table(path, request), path.parent)


def _with_labels(source: Source, labels: Path, request: Request, factors: Sequence[str]) -> Source:
    if labels.suffix.lower() in arrays.ARRAY_SUFFIXES:
        table = arrays.read_label_arrays(labels, len(source), request, factors)
    elif len(table := read_table(labels, request)) < len(source):
        # A row that lacks every label is blank, so it may have been skipped.
        table = read_table(labels, replace(request, keeps_blank_rows=True))
    if table is None or len(table) != len(source):
        raise RecomboError(
            f"{source.name} has {len(source)} rows, but {labels} has {len(table or ())} rows of "
            "labels. Give data.labels (--labels) a table with one row for each."
        )
    return replace(source, table=table)


def files_under(folder: Path) -> list[Path]:
    """List a folder's files recursively and sorted, without hidden and system files."""

    def is_visible(name: str) -> bool:
        return not name.startswith((".", "~$")) and name.lower() not in _SYSTEM_FILES

    files, visited = list[Path](), set[str]()
    for parent, subfolders, names in os.walk(folder, followlinks=True):
        # A symbolic link may lead to a folder that was already listed.
        is_new = os.path.realpath(parent) not in visited
        visited.add(os.path.realpath(parent))
        subfolders[:] = sorted(name for name in subfolders if is_new and is_visible(name))
        files += [Path(parent, name) for name in names if is_new and is_visible(name)]
    return sorted(files)


def _open_folder(
    folder: Path, request: Request, pattern: str | None, labels: Path | None
) -> Source:
    files = files_under(folder)
    paths = [path for path in files if path.suffix.lower() in request.suffixes]
    manifests = [labels] if labels else _find_manifests(files)
    shards = [path for path in files if path.suffix.lower() in PARQUET_SUFFIXES]
    if shards and not (paths and (pattern or manifests)):
        if pattern or labels:
            key = "data.pattern" if pattern else "data.labels"
            raise RecomboError(f"The Parquet files in {folder} hold their labels. Remove {key}.")
        table = read_parquet(shards, folder, request)
        embeds_files = (media.embeds_files(cells, request) for cells in table.head().values())
        if not (paths and request.for_prediction) or any(embeds_files):
            return Source.from_table(without_non_data(table, request.levels), folder)
    if paths and request.for_prediction:
        return _folder_source(folder, None, paths)
    if paths and pattern:
        table, paths = _parse_file_names(pattern, folder, paths)
    elif manifests and request.suffixes and not pattern:
        table, paths = _read_manifests(manifests, folder if labels else None, request)
    elif paths:
        raise RecomboError(
            f"Nothing labels the files in {folder}. Give a --pattern such as "
            "'{digit}_{speaker}_{take}.wav', or add a metadata.csv with a file_name column."
        )
    else:
        wanted = (
            "inputs of this model" if request.for_prediction else "images, recordings or Parquet"
        )
        raise RecomboError(f"{folder} holds no {wanted}. Check the path, or name a file in it.")
    used = {path.resolve() for path in [*paths, *manifests]}
    if unused := [path for path in files if path.resolve() not in used]:
        reason = "do not match data.pattern" if pattern else "no manifest lists"
        table.notes.append(
            f"Left out {len(unused)} file(s) that {reason}, such as {unused[0].name}."
        )
    return _folder_source(folder, table, paths)


def _folder_source(folder: Path, table: Table | None, paths: list[Path]) -> Source:
    ids, reading = media.path_ids(paths, folder), table.reading if table else {}
    return Source(str(folder), table, items=paths, ids=ids, folder=folder, reading=reading)


def _find_manifests(files: list[Path]) -> list[Path]:
    """Return the metadata.csv, or the like, of each folder that has one."""
    named = [
        path for path in files if re.fullmatch(r"(?i)metadata\.\w+(\.gz|\.bz2|\.xz)?", path.name)
    ]
    named = [path for path in named if suffix_of(path) in TABLE_READERS]
    # Beside any other table, a .json or .txt file only describes the dataset.
    named = [path for path in named if suffix_of(path) not in (".json", ".txt")] or named
    if len({path.parent for path in named}) < len(named):
        listing = ", ".join(map(str, named))
        raise RecomboError(f"{listing} could each hold the labels. Name one in data.labels.")
    return named


def _read_manifests(
    manifests: list[Path], folder: Path | None, request: Request
) -> tuple[Table, list[Path]]:
    """Join the manifests, such as those of train/ and test/, and return the files they list."""
    wanted = replace(request, columns=[*request.columns, *media.FILE_COLUMNS])
    tables, paths = [read_table(path, wanted) for path in manifests], list[Path]()
    for table, path in zip(tables, manifests, strict=True):
        column = media.file_column(table, request) or table.require("file_name", "names of files")
        paths += (
            media.with_files(Source.from_table(table, folder or path.parent), column).items or ()
        )
    if len(tables) == 1:
        return replace(table, reading={**table.reading, "column": column}), paths
    columns = {
        name: pa.array(np.concatenate([t.texts(t.require(name, "a label")) for t in tables]))
        for name in request.columns
    }
    notes = [note for table in tables for note in (*table.notes, *table.left_out)]
    return Table.from_columns(f"The manifests beside {tables[0].name}", columns, notes=notes), paths


def _parse_file_names(pattern: str, folder: Path, paths: list[Path]) -> tuple[Table, list[Path]]:
    """Return the fields of a pattern such as "{digit}/{take}.wav", and the files that match it."""
    normalized = unicodedata.normalize("NFC", pattern.replace("\\", "/"))
    pieces = re.split(r"\{([^{}]*)\}", normalized)
    fields = pieces[1::2]
    if not fields or len(set(fields)) < len(fields) or not all(fields):
        raise RecomboError(
            f"data.pattern: {pattern} needs differently named fields, as in {{digit}}_{{take}}.wav."
        )
    literals = [re.escape(piece).replace(r"\*", "[^/]*") for piece in pieces[::2]]
    # A name is ambiguous if lazy and greedy matching split it differently.
    lazy, greedy = (re.compile(field.join(literals), re.I) for field in ("([^/]+?)", "([^/]+)"))
    suffix = "" if "}" in Path(normalized).suffix else Path(normalized).suffix
    rows = {}
    for path in paths:
        name = "/".join(media.path_ids([path], folder)[0].split("/")[-1 - normalized.count("/") :])
        name = unicodedata.normalize("NFC", name)
        # Try the pattern's suffix first, so that one pattern serves files of mixed formats.
        stem = name[: -len(path.suffix)]
        if match := next(filter(None, map(lazy.fullmatch, (stem + suffix, stem, name))), None):
            rows[path], other = match.groups(), greedy.fullmatch(match[0])
            if other and other.groups() != rows[path]:
                raise RecomboError(
                    f"{path} matches data.pattern {pattern} as {rows[path]} and as "
                    f"{other.groups()}. Rename it, or label the files with a metadata.csv."
                )
    if 2 * len(rows) < len(paths):
        example = next(path for path in paths if path not in rows)
        raise RecomboError(f"{example} does not match data.pattern {pattern}, nor do most files.")
    table = frame_table(pd.DataFrame(rows.values(), columns=fields), f"data.pattern {pattern}")
    return replace(table, unit="file", row_numbers=list(rows)), list(rows)


def _is_czsl_folder(folder: Path) -> bool:
    return any(os.path.exists(folder / name) for name in (_PAIR_LISTS, _CZSL_METADATA))


def czsl_settings(overrides: Mapping[str, Any], base: Path) -> dict[str, Any]:
    """The overrides, with the published factors and split as defaults if `data.path` has them."""
    path, defaults = overrides.get("data.path"), dict[str, Any]()
    if isinstance(path, str) and _is_czsl_folder(
        Path(os.path.normpath(base / Path(path).expanduser()))
    ):
        defaults["data.factors"] = list(_CZSL_FACTORS)
        if not any(key.partition(".")[0] == "split" for key in overrides):
            defaults |= {"split.holdout": "column", "split.column": "set"}
    return defaults | dict(overrides)


def _open_czsl_folder(folder: Path, request: Request) -> Source:
    """The images of the listed pairs. With the published split, only those that it may use."""
    pairs = set()
    for path in (folder / _PAIR_LISTS / f"{name}_pairs.txt" for name in _CZSL_SETS):
        if not path.is_file():
            raise RecomboError(f"{path} is missing. It comes with the compositional split.")
        for number, line in media.read_lines(path, None).items():
            if len(line.split()) != 2:
                raise RecomboError(f"{path}, line {number} should be an attribute and an object.")
            pairs.add(tuple(line.split()))
    rows, notes = _read_czsl_metadata(folder / _CZSL_METADATA), []
    rows = rows[
        pd.MultiIndex.from_frame(rows[_CZSL_FACTORS]).isin(pairs) & rows["set"].isin(_CZSL_SETS)
    ]
    if "set" in request.columns:
        train, val, test = (rows[rows["set"] == name] for name in _CZSL_SETS)
        kept = test[test["attr"].isin(train["attr"]) & test["obj"].isin(train["obj"])]
        rows = pd.concat([train, kept])
        if len(val):
            notes.append(
                f"Left out the {len(val):,} validation image(s). Published results never train on "
                "them, and recombo validates on training pairs."
            )
        if len(kept) < len(test):
            notes.append(
                f"Left out {len(test) - len(kept):,} of {len(test):,} test image(s), whose "
                "attribute or object has no training image. Published results include them."
            )
    if rows.empty:
        raise RecomboError(f"{folder / _CZSL_METADATA} has no image of the pairs in {_PAIR_LISTS}.")
    # The two factors may be given any names.
    names, labels = [*request.columns[:2], "set"], rows[[*_CZSL_FACTORS, "set"]]
    if len(set(names)) == 3 and set(names) != set(labels):
        labels = labels.set_axis(names, axis=1)
    table = frame_table(labels, str(folder / _CZSL_METADATA))
    table = replace(table, unit="image", reading={"layout": CZSL_LAYOUT}, notes=notes)
    return _folder_source(folder, table, [_czsl_image(folder, r) for r in rows.to_dict("records")])


def _read_czsl_metadata(path: Path) -> pd.DataFrame:
    """Read the pickled list that has a dict for each image."""
    import torch

    try:
        # This refuses any pickle that would import or call code.
        rows = pd.DataFrame(list(torch.load(path, weights_only=True)))
        return rows.astype(dict.fromkeys(["image", "set", *_CZSL_FACTORS], str))
    except Exception as error:
        raise RecomboError(
            f"{path} is missing or damaged. It should be a list of dicts with the keys image, "
            "attr, obj and set. Other objects could run code, so they are refused."
        ) from error


def _czsl_image(folder: Path, record: dict[str, Any]) -> Path:
    """The metadata names the files as they are after the field's scripts have renamed them."""
    name = Path(record["image"])
    # MIT-States comes with spaces in its folders' names, and UT-Zappos in its own tree.
    spaced = Path("images", name.parent.as_posix().replace("_", " ", 1), name.name)
    for path in (Path("images", name), spaced, Path("_images", str(record.get("_image", name)))):
        if os.path.isfile(folder / path):
            return folder / path
    raise RecomboError(f"{folder / 'images' / name} is missing, and {_CZSL_METADATA} lists it.")
