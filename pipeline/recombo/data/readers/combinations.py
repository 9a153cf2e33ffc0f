"""Reads tables whose rows name combinations: the rows to predict, and `possible`."""

import math
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from recombo.core.errors import RecomboError, did_you_mean
from recombo.data.levels import find_level
from recombo.data.limits import MAX_LEVELS
from recombo.data.quantities import Quantities
from recombo.data.readers.objects import mapping_to_frame
from recombo.data.readers.table import Request, Table, format_names, frame_table
from recombo.data.readers.table_files import read_table


def as_frame(rows: Any, name: str) -> pd.DataFrame:
    """Converts a frame, a dict of columns, a list of rows or a 2-D array to a frame."""
    if hasattr(rows, "to_pandas"):
        rows = rows.to_pandas()
    if isinstance(rows, Mapping):
        return mapping_to_frame(rows)
    if isinstance(rows, pd.DataFrame | pd.Series):
        return pd.DataFrame(rows)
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


def open_table(rows: Any, name: str, request: Request) -> Table:
    """Opens a path, or what `as_frame` takes. Unnamed columns are those of the request."""
    if isinstance(rows, str | os.PathLike):
        return read_table(Path(rows).expanduser(), request)
    if isinstance(rows, pd.Series) and set(request.columns) <= set(rows.index):
        rows = [rows.to_dict()]
    frame = as_frame(rows, name)
    if not has_column_names(frame):
        if frame.shape[1] != len(request.columns):
            raise RecomboError(
                f"{name} has {frame.shape[1]} unnamed column(s), and should have "
                f"{len(request.columns)}: {format_names(request.columns)}."
            )
        frame = frame.set_axis(list(request.columns), axis=1)
    return frame_table(frame, name)


def factor_columns(table: Table, factors: Sequence[str], ignored: Sequence[str]) -> list[int]:
    """The indices of the factors that a `possible` table has. Any other column is an error."""
    expected = {*map(table.find, (*factors, *ignored, "id")), *table.index_columns, ""}
    for column in table.names:
        if column not in expected:
            raise RecomboError(
                f"{table.name} has a column {column}, which is not a factor."
                f"{did_you_mean(column, factors)} The factors are {format_names(factors)}."
            )
    indices = [index for index, factor in enumerate(factors) if table.find(factor)]
    if not indices:
        raise RecomboError(f"{table.name} needs columns of factors: {format_names(factors)}.")
    return indices


def read_level_names(table: Table, factor: str) -> np.ndarray:
    """A factor's (rows,) of level names, of which none may be missing."""
    names = table.texts(table.require(factor, "a factor"))
    for row in np.flatnonzero(pd.isna(names))[:1]:
        raise RecomboError(f"{table.where(row)}: {factor} is empty. Give each row a level.")
    return names


def match_levels(
    names: Collection[str], levels: Sequence[str], quantities: Quantities | None
) -> tuple[np.ndarray, list[str]]:
    """The index of each name, and the unknown names, which are numbered after `levels`.

    Numeric levels match by value, so that 105, 105.0 and 105C are one level.
    """
    index_of_name = {level: index for index, level in enumerate(levels)}
    index_of_value = {} if quantities is None else {v: i for i, v in enumerate(quantities.values)}
    unknown: list[str] = []
    for name in dict.fromkeys(names):
        if name in index_of_name:
            continue
        value = quantities.value_of(name) if quantities else math.nan
        index = None if math.isnan(value) else index_of_value.get(value)
        # `find_level` is slow, so skip it once the unknown names exceed the limit anyway.
        if math.isnan(value) and len(unknown) <= MAX_LEVELS:
            index = find_level(name, levels)
        if index is None:
            index = index_of_value[value] = len(levels) + len(unknown)
            unknown.append(name)
        index_of_name[name] = index
    return np.array([index_of_name[name] for name in names], np.int64), unknown
