"""Opens MIT-States, UT-Zappos and C-GQA as compositional zero-shot learning (CZSL) lays them out.

    images/…
    compositional-split-natural/train_pairs.txt, val_pairs.txt, test_pairs.txt
    metadata_compositional-split-natural.t7

A line of a pair list is "attribute object". The metadata is a pickled list with a dict for each
image: `image`, `attr`, `obj`, and `set`, which is train, val, test or NA.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa

from recombo.core.errors import RecomboError
from recombo.core.text import decode_text
from recombo.data.limits import check_size
from recombo.data.readers.media import path_ids
from recombo.data.readers.source import Source
from recombo.data.readers.table import Request, Table

LAYOUT = "czsl"
_PAIR_LISTS = "compositional-split-natural"
_METADATA = f"metadata_{_PAIR_LISTS}.t7"
_SETS = ("train", "val", "test")
_FACTORS = ("attr", "obj")
_SPLIT_COLUMN = "set"
_KEYS = ("image", *_FACTORS, _SPLIT_COLUMN)
Record = dict[str, Any]


def is_czsl_folder(folder: Path) -> bool:
    return os.path.isdir(folder / _PAIR_LISTS) or os.path.isfile(folder / _METADATA)


def czsl_settings(overrides: Mapping[str, Any], base: Path) -> dict[str, Any]:
    """The overrides, with the published factors and split as defaults if `data.path` has them."""
    path = overrides.get("data.path")
    if not (
        isinstance(path, str)
        and is_czsl_folder(Path(os.path.normpath(base / Path(path).expanduser())))
    ):
        return dict(overrides)
    defaults: dict[str, Any] = {"data.factors": list(_FACTORS)}
    if not any(key.partition(".")[0] == "split" for key in overrides):
        defaults |= {"split.holdout": "column", "split.column": _SPLIT_COLUMN}
    return defaults | dict(overrides)


def open_czsl_folder(folder: Path, request: Request) -> Source:
    """The images of the listed pairs. With the published split, only those that it may use."""
    pairs = {
        pair for name in _SETS for pair in _read_pairs(folder / _PAIR_LISTS / f"{name}_pairs.txt")
    }
    records = [
        record
        for record in _read_metadata(folder / _METADATA)
        if (record["attr"], record["obj"]) in pairs and record["set"] in _SETS
    ]
    notes: list[str] = []
    if _SPLIT_COLUMN in request.columns:
        records = _for_published_split(records, notes)
    if not records:
        raise RecomboError(f"{folder / _METADATA} has no image of the pairs in {_PAIR_LISTS}.")
    # The two factors may be given any names.
    names = [*request.columns[:2], _SPLIT_COLUMN]
    if len(set(names)) < 3 or set(names[:2]) == set(_FACTORS):
        names = [*_FACTORS, _SPLIT_COLUMN]
    columns = {
        name: pa.array([record[key] for record in records])
        for name, key in zip(names, _KEYS[1:], strict=True)
    }
    paths = [_image_path(folder, record) for record in records]
    return Source(
        str(folder),
        Table.from_columns(str(folder / _METADATA), columns, unit="image"),
        items=paths,
        ids=path_ids(paths, folder),
        locations=list(map(str, paths)),
        folder=folder,
        reading={"layout": LAYOUT},
        notes=notes,
    )


def _for_published_split(records: list[Record], notes: list[str]) -> list[Record]:
    training = [record for record in records if record["set"] == "train"]
    tested = [record for record in records if record["set"] == "test"]
    if left_out := len(records) - len(training) - len(tested):
        notes.append(
            f"Left out the {left_out:,} validation image(s). Published results never train on "
            "them, and recombo validates on training pairs."
        )
    levels = {key: {record[key] for record in training} for key in _FACTORS}
    kept = [record for record in tested if all(record[key] in levels[key] for key in _FACTORS)]
    if len(kept) < len(tested):
        notes.append(
            f"Left out {len(tested) - len(kept):,} of {len(tested):,} test image(s), whose "
            "attribute or object has no training image. Published results include them."
        )
    return training + kept


def _require(path: Path) -> None:
    if not path.is_file():
        raise RecomboError(f"{path} is missing. It comes with the data set's compositional split.")
    check_size(path.stat().st_size, path)


def _read_pairs(path: Path) -> list[tuple[str, ...]]:
    _require(path)
    lines = [line.split() for line in decode_text(path.read_bytes(), path).splitlines()]
    for number, words in enumerate(lines, 1):
        if len(words) not in (0, 2):
            raise RecomboError(
                f"{path}, line {number} should be an attribute and an object: `old car`."
            )
    return list(map(tuple, lines))


def _read_metadata(path: Path) -> list[Record]:
    import torch

    _require(path)
    try:
        # This refuses any pickle that would import or call code.
        records = torch.load(path, weights_only=True)
    except Exception as error:
        raise RecomboError(
            f"{path} is damaged, or holds objects other than lists, dicts and strings. Loading "
            "those could run code, so they are refused."
        ) from error
    if not isinstance(records, list | tuple) or not all(
        isinstance(record, dict) and all(isinstance(record.get(key), str) for key in _KEYS)
        for record in records
    ):
        raise RecomboError(f"{path} should be a list of dicts with the keys {', '.join(_KEYS)}.")
    return list(records)


def _image_path(folder: Path, record: Record) -> Path:
    """The metadata names the files as they are after the field's scripts have renamed them."""
    name = Path(record["image"])
    candidates = [
        folder / "images" / name,
        # MIT-States comes with spaces in its folders' names, and UT-Zappos in its own tree.
        folder / "images" / name.parent.as_posix().replace("_", " ", 1) / name.name,
        folder / "_images" / str(record.get("_image", name)),
    ]
    for path in candidates:
        if os.path.isfile(path):
            return path
    raise RecomboError(f"{candidates[0]} is missing, and {_METADATA} lists it.")
