"""Converts new, unlabelled inputs exactly as the training data was converted."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from recombo.data import parquet
from recombo.data.readers import arrays, images, media
from recombo.data.readers.cells import label_text
from recombo.data.readers.features import apply_features
from recombo.data.readers.tables import TABLE_SUFFIXES, Table, read_table
from recombo.data.schema import InputSpec
from recombo.data.text import one_hot
from recombo.errors import RecomboError
from recombo.textfile import decode_text

Converted = tuple[list[str], np.ndarray]


def convert_inputs(given: Any, spec: InputSpec) -> Converted:
    """Ids and stored-form inputs for a path, a data frame, an array, or a list of items."""
    if isinstance(given, os.PathLike) or (isinstance(given, str) and not _is_word(given, spec)):
        return _from_path(Path(given).expanduser(), spec)
    if hasattr(given, "to_pandas"):
        given = given.to_pandas()
    if hasattr(given, "columns") or isinstance(given, dict):
        return _from_table(_frame_table(given), spec, Path())
    if isinstance(given, str | bytes | Image.Image):
        given = [given]
    if not hasattr(given, "__len__") or not len(given):
        raise RecomboError("There are no inputs. Give a path, a data frame, an array or a list.")
    if isinstance(given[0], dict):
        return convert_inputs({key: [row.get(key) for row in given] for key in given[0]}, spec)
    if isinstance(given[0], str | bytes | os.PathLike | Image.Image):
        return _from_items(list(given), spec, Path())
    try:
        array = np.asarray(given)
    except ValueError:
        raise RecomboError("The rows differ in shape. Give an array, or a list of files.") from None
    return _numbered(arrays.apply_array(array, spec, "The array"))


def _is_word(text: str, spec: InputSpec) -> bool:
    return spec.kind == "text" and text.isalpha()


def _numbered(inputs: np.ndarray) -> Converted:
    return [f"row-{row + 1}" for row in range(len(inputs))], inputs


def _frame_table(frame: Any) -> Table:
    def cells(column: Any) -> list[Any]:
        if hasattr(column, "isna"):
            return list(column.astype(object).where(column.notna(), None))
        values = column if isinstance(column, list | tuple | np.ndarray) else [column]
        return [cell.item() if isinstance(cell, np.generic) else cell for cell in values]

    columns = {str(name).strip(): cells(frame[name]) for name in frame}
    lengths = set(map(len, columns.values()))
    if len(lengths) != 1 or lengths == {0}:
        raise RecomboError("The table needs columns of one length, and at least one row.")
    return Table("The table", columns, range(1, lengths.pop() + 1), "row")


def _from_path(path: Path, spec: InputSpec) -> Converted:
    suffix = path.suffix.lower()
    if not path.exists():
        raise RecomboError(f"{path} does not exist. Check the path.")
    if path.is_dir():
        paths = [file for file in media.files_under(path) if media.kind_of(file) == spec.kind]
        if not paths:
            raise RecomboError(
                f"The model takes {spec.kind} inputs, and {path} holds no such files."
            )
        return [file.relative_to(path).as_posix() for file in paths], _from_items(
            paths, spec, Path()
        )[1]
    if suffix == ".parquet" and parquet.is_split_file(path):
        theirs = parquet.read_schema(path).input
        if theirs != spec:
            raise RecomboError(
                f"{path} holds {theirs.kind} inputs of shape {theirs.shape}, converted for another "
                f"study. This model takes {spec.kind} of shape {spec.shape}: give it the raw files."
            )
        ids, inputs = parquet.read_inputs(path)
        return list(ids), inputs
    if suffix in arrays.ARRAY_SUFFIXES:
        stored = arrays.read_arrays(path)
        return _numbered(
            arrays.apply_array(stored[arrays.input_name(stored, None, path)], spec, str(path))
        )
    if suffix == ".txt" and spec.kind == "text":
        return _from_items(decode_text(path.read_bytes(), path).split(), spec, Path())
    if suffix in TABLE_SUFFIXES or not media.kind_of(path):
        expected = [column["name"] for column in spec.options.get("columns", [])]
        return _from_table(read_table(path, expected or ["file_name", "text"]), spec, path.parent)
    return _from_items([path], spec, Path())


def _from_table(table: Table, spec: InputSpec, folder: Path) -> Converted:
    if spec.kind == "table":
        ids, inputs = _numbered(apply_features(table, spec))
    elif embedded := media.embedded_columns(table):
        ids, inputs = _numbered(
            media.convert(media.embedded_items(table, embedded[0], folder), spec)
        )
    else:
        wanted = "text" if spec.kind == "text" else "file_name"
        only = next(iter(table.columns)) if len(table.columns) == 1 else None
        cells = table.columns[only or table.require(wanted, f"the model's {spec.kind} inputs")]
        ids, inputs = _from_items(cells, spec, folder)
    own_ids = table.find("id")
    return [label_text(cell) or "" for cell in table.columns[own_ids]] if own_ids else ids, inputs


def _from_items(items: list[Any], spec: InputSpec, folder: Path) -> Converted:
    if spec.kind == "text":
        words = [str(item) for item in items]
        return words, one_hot(words, spec)
    if spec.kind == "table":
        raise RecomboError(
            f"The model takes a table of {spec.shape[0]} features, not {str(items[0])[:60]}."
        )
    ids, rows = [], []
    for row, item in enumerate(items):
        ids.append(str(item) if isinstance(item, str | os.PathLike) else f"row-{row + 1}")
        if isinstance(item, Image.Image) and spec.kind == "image":
            rows.append(images.from_picture(item, spec))
            continue
        content = item if isinstance(item, bytes) else folder / str(item).strip()
        if isinstance(content, Path) and not content.is_file():
            raise RecomboError(f"{str(content)[:200]} is not a file. Check the path.")
        rows.append(media.convert([media.Item(ids[-1], content)], spec)[0])
    return ids, np.array(rows, spec.dtype).reshape(-1, *spec.shape)
