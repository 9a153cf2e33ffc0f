"""Opens inputs that are in memory: a frame, an array, an AnnData, a list or a single item."""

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
from recombo.data.readers.arrays import require_numbers, sliced_rows
from recombo.data.readers.frames import frame_table
from recombo.data.readers.request import Request
from recombo.data.readers.source import Source
from recombo.data.readers.table import folded

_ITEMS = (str, bytes, os.PathLike, Image.Image)


def open_object(given: Any, request: Request, folder: Path | None) -> Source:
    if hasattr(given, "obs") and hasattr(given, "obsm"):
        return open_anndata(given, request)
    if hasattr(given, "tocsr"):
        return Source("The matrix", array=sliced_rows(given.tocsr(), "The matrix"))
    if hasattr(given, "to_pandas"):
        given = given.to_pandas()
    if isinstance(given, pd.Series):
        wanted = set(map(folded, request.columns))
        if not wanted.isdisjoint(folded(str(name)) for name in given.index):
            return open_object(given.to_frame().T.infer_objects(), request, folder)
        values = given.astype(object).where(given.notna(), None).tolist()
        source = open_object(values, request, folder)
        return replace(source, index=given.index)
    if isinstance(given, Mapping):
        given = _frame_of(given)
    if isinstance(given, pd.DataFrame):
        return _of_frame(given, folder)
    if hasattr(given, "detach"):
        given = given.detach().cpu().numpy()
    if isinstance(given, np.ndarray):
        if given.dtype.names:
            return _of_frame(pd.DataFrame(given), folder)
        if given.dtype.kind not in "OUST":
            require_numbers(given, "The array")
            gaps = np.ma.is_masked(given)
            return Source(
                "The array",
                array=np.ma.filled(given.astype(float), np.nan) if gaps else np.asarray(given),
            )
        given = (given.ravel() if given.shape[1:] == (1,) else given).tolist()
    if isinstance(given, _ITEMS):
        given = [given]
    if not isinstance(given, Iterable) or not (rows := list(given)):
        raise RecomboError(
            f"There are no inputs in this {type(given).__name__}. "
            "Give a path, a data frame, an array or a list."
        )
    if all(isinstance(row, Mapping) for row in rows):
        return _of_frame(pd.DataFrame(list(map(dict, rows)), dtype=object), folder)
    if any(isinstance(row, _ITEMS) for row in rows):
        return Source("The list", items=rows, folder=folder)
    if all(map(_is_picture, rows)) and len({row.shape for row in rows}) > 1:
        return Source("The list", items=list(map(Image.fromarray, rows)))
    try:
        array = np.asarray(rows)
        return Source("The array", array=array.astype(float) if array.dtype.kind in "OU" else array)
    except (ValueError, TypeError, OverflowError) as error:
        raise RecomboError(
            f"The rows should be numbers, and all of one shape ({error}). "
            "Give an array, or a list of files or PIL images."
        ) from None


def _is_picture(row: Any) -> bool:
    is_bytes = isinstance(row, np.ndarray) and row.dtype == np.uint8 and row.ndim > 1
    return is_bytes and row.size > 0 and row.shape[2:] in ((), (3,), (4,))


def _frame_of(columns: Mapping[Any, Any]) -> pd.DataFrame:
    def cells(own: Any) -> Any:
        if isinstance(own, pd.Series) or (isinstance(own, np.ndarray) and own.ndim == 1):
            return own
        is_many = isinstance(own, list | tuple | range) or np.ndim(own) > 0
        return pd.Series(
            list(own) if is_many and not isinstance(own, _ITEMS) else [own], dtype=object
        )

    given = {name: cells(own) for name, own in columns.items()}
    if len(set(map(len, given.values()))) != 1:
        raise RecomboError("The table needs columns of one length, and at least one row.")
    index = next((own.index for own in columns.values() if isinstance(own, pd.Series)), None)
    frame = pd.DataFrame({n: pd.Series(own).reset_index(drop=True) for n, own in given.items()})
    return frame if index is None else frame.set_axis(index)


def _of_frame(frame: pd.DataFrame, folder: Path | None) -> Source:
    source = Source.of_table(frame_table(frame, "The table"), folder, index=frame.index)
    # Arrow cannot hold these.
    pictures = [
        own
        for _, own in frame.items()
        if own.dtype == object and isinstance(own.iloc[0], Image.Image)
    ]
    return replace(source, items=list(pictures[0])) if pictures else source
