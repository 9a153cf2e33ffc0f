"""Training data given as Python objects: X, y and groups, as scikit-learn has them."""

import io
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image, ImageOps

from recombo.core.errors import RecomboError
from recombo.core.files import replacing
from recombo.core.settings import Data
from recombo.data import lazy
from recombo.data.dataset import Dataset
from recombo.data.kinds import KINDS
from recombo.data.readers import media
from recombo.data.readers.features import has_features
from recombo.data.readers.frames import frame_table
from recombo.data.readers.labels import check_factor_names
from recombo.data.readers.load import dataset_from, request_for
from recombo.data.readers.objects import open_object
from recombo.data.readers.paths import open_path
from recombo.data.readers.request import Request
from recombo.data.readers.source import Source
from recombo.data.readers.table import Table, folded
from recombo.data.readers.texts import with_texts

_GROUP, _SAVED = "recombo_group", "given"


def dataset_of(X: Any, y: Any, groups: Any = None) -> Dataset:
    """Rows are matched by position. Unnamed factors are y, or y0, y1 and so on."""
    with lazy.in_memory():
        source, labels, data = _opened(X, y, groups)
        return dataset_from(source, labels, data, least_levels=1)


def saved_settings(X: Any, y: Any, groups: Any, folder: Path) -> dict[str, Any]:
    """Writes the data into a study's folder, and gives the settings that read it back."""
    source, labels, data = _opened(X, y, groups)
    settings = dict.fromkeys(["labels", "pattern", "features", "group", "sheet", "encoding"])
    settings |= {"path": f"{_SAVED}/rows.parquet", "text": data.text, "factors": data.factors}
    named = [*data.factors, *filter(None, [data.group])]
    columns: dict[str, Any] = {
        name: labels.texts(labels.require(name, "a label")) for name in named
    }
    if ids := source.own_ids() or source.ids:
        columns["id"] = list(ids)
    with replacing(folder / _SAVED) as partial:
        partial.mkdir()
        if source.items is not None:
            columns[data.text or "file"] = list(map(_portable, source.items))
            settings["features"] = None if data.text else ["file"]
        elif source.columns or source.array_names:
            kind = next(kind for kind in KINDS.values() if kind.claims(source, data))
            spec, rows = kind.learn(source, data, [])
            columns = {**kind.rendered(rows, spec), **columns}
        else:
            array = source.array
            saved = np.lib.format.open_memmap(partial / "x.npy", "w+", array.dtype, array.shape)
            start = 0
            for block in lazy.blocks(array):
                saved[start : (start := start + len(block))] = block
            saved.flush()
            settings |= {"path": f"{_SAVED}/x.npy", "labels": settings["path"]}
        pd.DataFrame(columns).to_parquet(partial / "rows.parquet")
    settings["group"] = data.group
    return {f"data.{key}": value for key, value in settings.items()}


def _portable(item: Any) -> str | bytes:
    if isinstance(item, Image.Image):
        is_png = item.mode in ("1", "L", "LA", "P", "RGB", "RGBA")
        ImageOps.exif_transpose(item).save(stream := io.BytesIO(), "PNG" if is_png else "TIFF")
        return stream.getvalue()
    return os.path.abspath(item) if isinstance(item, Path) else item


def _opened(X: Any, y: Any, groups: Any) -> tuple[Source, Table, Data]:
    """The inputs, the labels, and the settings that would have named them."""
    names = [y] if isinstance(y, str) else y if isinstance(y, list | tuple) else []
    names = list(names) if all(isinstance(name, str) for name in names) else []
    names = names if len(set(names)) == len(names) else []
    data = Data.model_construct(factors=names, group=groups if isinstance(groups, str) else None)
    request, is_path = request_for(data), isinstance(X, str | os.PathLike)
    if is_path:
        request = replace(request, keeps_blank_rows=not names, is_new=not names)
        source = open_path(Path(X).expanduser(), request, names)
    else:
        source = open_object(X, request, Path())
    table = source.table
    # A short list of different words may be names, or the labels of as many rows.
    if names and (len(names) != len(source) or (table and all(map(table.find, names)))):
        if table is None:
            raise RecomboError(
                f"X has {len(source)} rows and no named columns, and y has {len(names)}."
            )
        columns = {name: table.texts(table.require(name, "named in y")) for name in names}
        taken = names
    else:
        columns, taken = _label_columns(y)
    check_factor_names(factors := list(columns))
    if isinstance(groups, str):
        if table is None:
            raise RecomboError(f"X has no column {groups}. Give groups a value for each row.")
        columns[_GROUP], taken = (
            table.texts(table.require(groups, "named in groups")),
            [*taken, groups],
        )
    elif groups is not None:
        columns[_GROUP] = _flat(groups, "groups")
        taken = [*taken, str(groups.name)] if isinstance(groups, pd.Series) else taken
    for name, column in columns.items():
        if len(column) != len(source):
            what = "groups" if name == _GROUP else "y"
            raise RecomboError(f"X has {len(source)} rows, and {what} has {len(column)}.")
    labels = frame_table(pd.DataFrame(columns), "y")
    source, text = _with_inputs(replace(source, taken=taken), replace(request, columns=taken))
    group = _GROUP if groups is not None else None
    return source, labels, Data.model_construct(factors=factors, group=group, text=text)


def _flat(column: Any, what: str) -> Any:
    if isinstance(column, pd.Series):
        return column.reset_index(drop=True)
    values = column if isinstance(column, np.ndarray) else np.array(column, object)
    if values.ndim != 1:
        raise RecomboError(
            f"{what} should have one value for each row, and has shape {values.shape}."
        )
    return values


def _label_columns(y: Any) -> tuple[dict[str, Any], list[str]]:
    """And the names that the user gave, which are then no features of X."""
    y = y.to_pandas() if hasattr(y, "to_pandas") else y
    if isinstance(y, pd.Series) and y.name is not None:
        y = y.to_frame()
    if isinstance(y, pd.DataFrame | Mapping):
        columns = {str(name): _flat(column, "y") for name, column in y.items()}
        if not columns or len(columns) < len(y.keys()):
            raise RecomboError("y needs one or more columns, each with a name of its own.")
        return columns, [name for name in y if isinstance(name, str)]
    values = np.asarray(y) if hasattr(y, "__array__") else np.array(y, object)
    if values.ndim not in (1, 2) or not values.size:
        raise RecomboError(
            f"y is a {type(y).__name__} of shape {values.shape}. Give a column for each factor, "
            "or the names of columns of X."
        )
    if values.ndim == 1:
        return {"y": values}, []
    return {f"y{k}": column for k, column in enumerate(values.T)}, []


def _with_inputs(source: Source, request: Request) -> tuple[Source, str | None]:
    """And the name of the text, if that is what the inputs are."""
    source = media.with_any_files(source, request)
    if source.items is not None:
        texts = [item for item in source.items if isinstance(item, str)]
        if 2 * len(texts) > len(source) and not media.are_file_names(texts, request.suffixes):
            return with_texts(source, "text", "X"), "text"
        return media.with_located(source), None
    if table := source.columns:
        others = [n for n in table.names if folded(n) not in {"id", *map(folded, source.taken)}]
        if len(others) == 1 and not has_features(table, others):
            return with_texts(source, others[0], "X"), others[0]
    return source, None
