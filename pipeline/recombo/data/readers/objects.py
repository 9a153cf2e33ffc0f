"""Opens inputs that are in memory: a DataFrame, an array, an AnnData, a list or a single item."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from recombo.core.errors import RecomboError
from recombo.data.readers.annotated import open_anndata
from recombo.data.readers.arrays import require_numbers, to_lazy_rows
from recombo.data.readers.source import Source
from recombo.data.readers.table import Request, frame_table, normalize_name

# Types whose instances are one input each.
_ITEM_TYPES = (str, bytes, os.PathLike, Image.Image)


def open_object(inputs: Any, request: Request, folder: Path | None) -> Source:
    """Wrap Python inputs as a Source. File names are relative to `folder`; None forbids them."""
    if hasattr(inputs, "obs") and hasattr(inputs, "obsm"):
        return open_anndata(inputs, request)
    if hasattr(inputs, "tocsr"):
        return Source("The matrix", array=to_lazy_rows(inputs.tocsr(), "The matrix"))
    if hasattr(inputs, "to_pandas"):
        inputs = inputs.to_pandas()
    if isinstance(inputs, pd.Series):
        # A Series that is indexed by column names is one row. Any other is one column.
        expected = set(map(normalize_name, request.columns))
        if not expected.isdisjoint(normalize_name(str(name)) for name in inputs.index):
            return open_object(inputs.to_frame().T.infer_objects(), request, folder)
        values = inputs.astype(object).where(inputs.notna(), None).tolist()
        return replace(open_object(values, request, folder), index=inputs.index)
    if isinstance(inputs, Mapping):
        inputs = mapping_to_frame(inputs)
    if isinstance(inputs, pd.DataFrame):
        return _open_frame(inputs, folder)
    if hasattr(inputs, "detach"):
        inputs = inputs.detach().cpu().numpy()
    if isinstance(inputs, np.ndarray):
        if inputs.dtype.names:
            return _open_frame(pd.DataFrame(inputs), folder)
        # Arrays of objects or strings are handled as lists.
        if inputs.dtype.kind not in "OUST":
            require_numbers(inputs, "The array")
            if np.ma.is_masked(inputs):
                return Source("The array", array=np.ma.filled(inputs.astype(float), np.nan))
            return Source("The array", array=np.asarray(inputs))
        inputs = (inputs.ravel() if inputs.shape[1:] == (1,) else inputs).tolist()
    if isinstance(inputs, _ITEM_TYPES):
        inputs = [inputs]
    rows = list(inputs) if isinstance(inputs, Iterable) else []
    if not rows:
        raise RecomboError(
            f"There are no inputs in this {type(inputs).__name__}. "
            "Give a path, a data frame, an array or a list."
        )
    return _open_list(rows, folder)


def _open_list(rows: list[Any], folder: Path | None) -> Source:
    if all(isinstance(row, Mapping) for row in rows):
        return _open_frame(pd.DataFrame(list(map(dict, rows)), dtype=object), folder)
    if any(isinstance(row, _ITEM_TYPES) for row in rows):
        return Source("The list", items=rows, folder=folder)
    # Images of different sizes cannot be stacked into one array.
    if all(map(_is_uint8_image, rows)) and len({row.shape for row in rows}) > 1:
        return Source("The list", items=list(map(Image.fromarray, rows)))
    try:
        array = np.asarray(rows)
        if array.ndim == 2 and array.dtype.kind in "OU" and _has_words(array):
            return _open_frame(pd.DataFrame(rows, dtype=object), folder)
        return Source("The array", array=array.astype(float) if array.dtype.kind in "OU" else array)
    except (ValueError, TypeError, OverflowError) as error:
        raise RecomboError(
            f"The rows should be numbers, and all of one shape ({error}). "
            "Give an array, or a list of files or PIL images."
        ) from None


def _has_words(array: np.ndarray) -> bool:
    """Return whether any cell is a text that is not a number, as in a column of categories."""
    try:
        array.astype(float)
    except ValueError:
        return True
    return False


def _is_uint8_image(row: Any) -> bool:
    is_uint8 = isinstance(row, np.ndarray) and row.dtype == np.uint8
    return is_uint8 and row.ndim > 1 and row.size > 0 and row.shape[2:] in ((), (3,), (4,))


def _to_column(values: Any) -> pd.Series | np.ndarray:
    """Convert a mapping's value to a column. A scalar or a single item becomes one row."""
    if isinstance(values, pd.Series) or (isinstance(values, np.ndarray) and values.ndim == 1):
        return values
    is_sequence = isinstance(values, list | tuple | range) or np.ndim(values) > 0
    if is_sequence and not isinstance(values, _ITEM_TYPES):
        return pd.Series(list(values), dtype=object)
    return pd.Series([values], dtype=object)


def mapping_to_frame(mapping: Mapping[Any, Any]) -> pd.DataFrame:
    """Build a DataFrame, aligning columns by position. The first Series provides the index."""
    columns = {name: _to_column(values) for name, values in mapping.items()}
    if len(set(map(len, columns.values()))) != 1:
        raise RecomboError("The table needs columns of one length, and at least one row.")
    frame = pd.DataFrame(
        {name: pd.Series(column).reset_index(drop=True) for name, column in columns.items()}
    )
    for values in mapping.values():
        if isinstance(values, pd.Series):
            return frame.set_axis(values.index)
    return frame


def _open_frame(frame: pd.DataFrame, folder: Path | None) -> Source:
    source = Source.from_table(frame_table(frame, "The table"), folder, index=frame.index)
    # Arrow cannot hold PIL images, so the first column of them becomes the items.
    for _, column in frame.loc[:, (frame.dtypes == np.dtype(object)).to_numpy()].items():
        if isinstance(column.iloc[0], Image.Image):
            return replace(source, items=list(column))
    return source
