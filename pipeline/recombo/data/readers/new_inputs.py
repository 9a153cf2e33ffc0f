"""Converts new, unlabelled inputs exactly as the training data was converted."""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from recombo.core.errors import RecomboError
from recombo.core.text import decode_text
from recombo.data import parquet
from recombo.data.dataset import Inputs
from recombo.data.kinds.document import hashed
from recombo.data.lazy import AnyRows, collect
from recombo.data.letters import one_hot
from recombo.data.readers import arrays, images, media, originals
from recombo.data.readers.cells import label_text, numbered_ids
from recombo.data.readers.features import apply_features
from recombo.data.readers.pairs import input_of, read_pairs
from recombo.data.readers.parquet_tables import PARQUET_SUFFIXES, ParquetTables
from recombo.data.readers.table import Table
from recombo.data.readers.table_files import TABLE_SUFFIXES, read_table
from recombo.data.schema import InputSpec
from recombo.data.tokens import encode_inputs

Converted = tuple[Any, ...]


def convert_inputs(given: Any, spec: InputSpec, reads_paths: bool = True) -> Inputs:
    return Inputs(*_converted(given, spec))


def _converted(given: Any, spec: InputSpec) -> Converted:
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
        return _converted({key: [row.get(key) for row in given] for key in given[0]}, spec)
    if isinstance(given[0], str | bytes | os.PathLike | Image.Image):
        return _from_items(list(given), spec, Path())
    try:
        array = np.asarray(given)
    except ValueError:
        raise RecomboError("The rows differ in shape. Give an array, or a list of files.") from None
    return *_numbered(arrays.apply_array(array, spec, "The array")), originals.of_array(array, spec)


def _is_word(text: str, spec: InputSpec) -> bool:
    if spec.kind in ("sequence", "document"):
        return not os.path.isfile(text) and not re.fullmatch(r"\S+\.[a-z]{3,7}", text)
    return spec.kind == "text" and text.isalpha()


def _numbered(inputs: AnyRows) -> Converted:
    return numbered_ids(len(inputs)), inputs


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
        return [file.relative_to(path).as_posix() for file in paths], *_from_items(
            paths, spec, Path()
        )[1:]
    if suffix == ".parquet" and parquet.is_split_file(path):
        theirs = parquet.read_schema(path).input
        if theirs != spec:
            raise RecomboError(
                f"{path} holds {theirs.kind} inputs of shape {theirs.shape}, converted for another "
                f"study. This model takes {spec.kind} of shape {spec.shape}: give it the raw files."
            )
        return list(parquet.read_ids(path)), parquet.read_inputs(path)
    if (
        spec.kind == "table"
        and suffix in PARQUET_SUFFIXES
        and (files := ParquetTables([path], str(path))).is_large
    ):
        inputs = collect(np.asarray(_from_table(p, spec, path.parent)[1]) for p in files.parts())
        return _own_ids(files.whole(["id"])) or numbered_ids(len(inputs)), inputs
    if spec.kind == "sequence" and suffix not in TABLE_SUFFIXES - {".txt", ".tsv", ".tab"}:
        pairs = read_pairs(path, needs_targets=False)
        if pairs[0].text == "text" and "text" not in spec.options["words"]:
            pairs = pairs[1:]
        texts = [pair.text for pair in pairs]
        return texts, encode_inputs(texts, [pair.place for pair in pairs], spec)
    if suffix in arrays.ARRAY_SUFFIXES:
        stored = arrays.read_arrays(path)
        array = stored[arrays.input_name(stored, None, path)]
        return *_numbered(arrays.apply_array(array, spec, str(path))), originals.of_array(
            array, spec
        )
    if suffix == ".txt" and spec.kind == "document":
        return _from_items(decode_text(path.read_bytes(), path).splitlines(), spec, Path())
    if suffix == ".txt" and spec.kind == "text":
        return _from_items(decode_text(path.read_bytes(), path).split(), spec, Path())
    if suffix in TABLE_SUFFIXES or not media.kind_of(path):
        expected = [column["name"] for column in spec.options.get("columns", [])]
        return _from_table(read_table(path, expected or ["file_name", "text"]), spec, path.parent)
    return _from_items([path], spec, Path())


def _from_table(table: Table, spec: InputSpec, folder: Path) -> Converted:
    whole: Any = []
    if spec.kind == "table":
        ids, inputs = _numbered(apply_features(table, spec))
    elif embedded := media.embedded_columns(table):
        items = media.embedded_items(table, embedded[0], folder)
        ids, inputs = _numbered(media.convert(items, spec))
        whole = [originals.of_items([item.content for item in items], ids, spec)]
    else:
        if len(table.columns) == 1:
            (column,) = table.columns
        elif spec.kind in ("text", "sequence", "document"):
            column = table.require(spec.options.get("column", "text"), "the model's inputs")
        else:
            column = table.file_column()
        ids, inputs, *whole = _from_items(table.columns[column], spec, folder)
    return _own_ids(table) or ids, inputs, *whole


def _own_ids(table: Table) -> list[str]:
    """Kept as they are, repeats and all, so that predictions join back to their rows."""
    column = table.find("id")
    return [label_text(cell) or "" for cell in table.columns[column]] if column else []


def _from_items(items: list[Any], spec: InputSpec, folder: Path) -> Converted:
    if spec.kind == "document":
        texts = [str(item or "") for item in items]
        return *_numbered(hashed(texts, spec)), originals.of_texts(texts)
    if spec.kind == "text":
        words = [str(item) for item in items]
        return words, one_hot(words, spec)
    if spec.kind == "sequence":
        texts = [input_of(str(item)) for item in items]
        return texts, encode_inputs(texts, [f"Input {n + 1}" for n in range(len(texts))], spec)
    if spec.kind == "table":
        raise RecomboError(
            f"The model takes a table of {spec.shape[0]} features, not {str(items[0])[:60]}."
        )
    ids = [
        str(item) if isinstance(item, str | os.PathLike) else number
        for item, number in zip(items, numbered_ids(len(items)), strict=True)
    ]
    stored = collect(_from_item(*entry, spec, folder) for entry in zip(items, ids, strict=True))
    contents = [folder / str(i).strip() if isinstance(i, str | os.PathLike) else i for i in items]
    return ids, stored, originals.of_items(contents, ids, spec)


def _from_item(item: Any, name: str, spec: InputSpec, folder: Path) -> np.ndarray:
    if isinstance(item, Image.Image) and spec.kind == "image":
        return images.from_picture(item, spec)[None]
    content = item if isinstance(item, bytes) else folder / str(item).strip()
    if isinstance(content, Path) and not content.is_file():
        raise RecomboError(f"{str(content)[:200]} is not a file. Check the path.")
    return np.asarray(media.convert([media.Item(name, content)], spec))
