"""Opens inputs that are in memory: a DataFrame, an array, an AnnData, a list or a single item."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from recombo.core.errors import RecomboError
from recombo.data.readers.arrays import open_anndata, require_numbers, to_lazy_rows
from recombo.data.readers.non_data import without_non_data
from recombo.data.readers.table import Request, Source, frame_table, normalize_name

# Types whose instances are one input each.
_ITEM_TYPES = (str, bytes, os.PathLike, Image.Image)


def open_object(inputs: Any, request: Request, folder: Path | None) -> Source:
    """Wrap Python inputs as a Source. File names are relative to `folder`; None forbids them."""
    if hasattr(inputs, "obs") and hasattr(inputs, "obsm"):
        return open_anndata(inputs, request)
    if hasattr(inputs, "tocsr"):
        return Source("The matrix", array=to_lazy_rows(inputs.tocsr(), "The matrix"))
    inputs = inputs.to_pandas() if hasattr(inputs, "to_pandas") else inputs
    inputs = inputs.detach().cpu().numpy() if hasattr(inputs, "detach") else inputs
    if isinstance(inputs, pd.Series):
        # A Series that is indexed by column names is one row. Any other is one column.
        if {*map(normalize_name, request.columns)} & {normalize_name(str(k)) for k in inputs.index}:
            return _open_frame(inputs.to_frame().T.infer_objects(), folder)
        values = inputs.astype(object).where(inputs.notna(), None).tolist()
        return replace(open_object(values, request, folder), index=inputs.index)
    if isinstance(inputs, Mapping | pd.DataFrame):
        return _open_frame(as_frame(inputs, "The table"), folder)
    if isinstance(inputs, np.ndarray):
        if inputs.dtype.names:
            return _open_frame(pd.DataFrame(inputs), folder)
        if inputs.dtype.kind not in "OUST":
            require_numbers(inputs, "The array")
            if np.ma.is_masked(inputs):
                inputs = np.ma.filled(inputs.astype(float), np.nan)
            return Source("The array", array=np.asarray(inputs))
        inputs = (inputs.ravel() if inputs.shape[1:] == (1,) else inputs).tolist()
    inputs = [inputs] if isinstance(inputs, _ITEM_TYPES) else inputs
    rows = list(inputs) if isinstance(inputs, Iterable) else []
    if any(isinstance(row, _ITEM_TYPES) for row in rows):
        return Source("The list", items=rows, folder=folder)
    if rows and all(isinstance(row, Mapping) for row in rows):
        return _open_frame(as_frame(rows, "The table"), folder)
    with suppress(ValueError, TypeError, OverflowError):
        array = np.asarray(rows or object())
        return Source("The array", array=array.astype(float) if array.dtype.kind in "OU" else array)
    # Rows with words, as of a column of categories, are a table.
    if all(isinstance(row, list | tuple) for row in rows) and len(set(map(len, rows))) == 1:
        return _open_frame(pd.DataFrame(rows, dtype=object), folder)
    raise RecomboError(
        f"There are no inputs of one shape in this {type(inputs).__name__}. Give a path, a data "
        "frame, an array, or a list of texts, files or PIL images."
    )


def _open_frame(frame: pd.DataFrame, folder: Path | None) -> Source:
    table = without_non_data(frame_table(frame, "The table"), may_drop=False)
    source = Source.from_table(table, folder, index=frame.index)
    # Arrow cannot hold PIL images, so the first column of them becomes the items.
    for _, column in frame.loc[:, (frame.dtypes == np.dtype(object)).to_numpy()].items():
        if isinstance(column.iloc[0], Image.Image):
            return replace(source, items=list(column))
    return source


def as_frame(rows: Any, name: str) -> pd.DataFrame:
    """Converts a frame, a dict of columns, a list of rows or a 2-D array to a frame."""
    rows = rows.to_pandas() if hasattr(rows, "to_pandas") else rows
    if isinstance(rows, pd.DataFrame | pd.Series):
        return pd.DataFrame(rows)
    if isinstance(rows, Mapping):
        # Columns are aligned by position, and the first Series provides the index.
        columns = {key: _to_column(values) for key, values in rows.items()}
        if len(set(map(len, columns.values()))) != 1:
            raise RecomboError(f"{name} needs columns of one length, and at least one row.")
        indices = [values.index for values in rows.values() if isinstance(values, pd.Series)]
        return pd.DataFrame(columns).set_axis(indices[0]) if indices else pd.DataFrame(columns)
    if isinstance(rows, list | tuple) and rows and all(isinstance(row, Mapping) for row in rows):
        return pd.DataFrame(list(map(dict, rows)), dtype=object)
    array = np.asarray(rows) if hasattr(rows, "__array__") else np.array(rows, object)
    if array.ndim != 2:
        raise RecomboError(
            f"{name} should be a table with a column for each factor, and is a "
            f"{type(rows).__name__} of shape {array.shape}. Reshape your data, or give a frame."
        )
    return pd.DataFrame(array)


def has_column_names(frame: pd.DataFrame) -> bool:
    return list(frame.columns) != list(range(frame.shape[1]))


def _to_column(values: Any) -> pd.Series:
    """Convert a mapping's value to a column. A scalar or a single item becomes one row."""
    if isinstance(values, pd.Series | np.ndarray) and values.ndim == 1:
        return pd.Series(values).reset_index(drop=True)
    is_single = isinstance(values, (*_ITEM_TYPES, Mapping)) or not np.iterable(values)
    return pd.Series([values] if is_single else list(values), dtype=object)
