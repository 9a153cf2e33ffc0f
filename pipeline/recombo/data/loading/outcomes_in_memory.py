"""Turns the scikit-learn arguments X, y and groups into the table of an outcome study."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from recombo.core.errors import RecomboError, wrap_parse_errors
from recombo.core.files import replacing
from recombo.core.settings import Data
from recombo.core.settings.data import NO_GROUP
from recombo.data.loading.in_memory import as_column_names, read_extra_column
from recombo.data.loading.saving import OPENING_SETTINGS, SAVED_DATA_FOLDER
from recombo.data.readers.cells import MIXED
from recombo.data.readers.combinations import as_frame, has_column_names
from recombo.data.readers.frames import frame_table, series_to_arrow
from recombo.data.readers.numeric import BOTH_MARKS, parse_column
from recombo.data.readers.request import Request
from recombo.data.readers.source import Source
from recombo.data.readers.table import Table, normalize_name
from recombo.data.readers.table_files import read_table

_GROUP_COLUMN = "recombo_group"


@dataclass(frozen=True)
class OutcomeTable:
    """One table with all the columns, and the names of those that have each role."""

    table: Table
    factors: list[str]
    outcomes: list[str]
    group: str | None


def named_frame(X: Any) -> pd.DataFrame:
    frame = as_frame(X, "X")
    return frame if has_column_names(frame) else frame.add_prefix("x")


def outcome_table(X: Any, y: Any, groups: Any, default_names: Sequence[str] = ()) -> OutcomeTable:
    """Every column of X is a factor, but for `id` and those that y or groups name.

    Unnamed factors are x0, x1 and so on. Unnamed outcomes take `default_names`, or are y, or y0, y1
    and so on.
    """
    names = as_column_names(y)
    groups = None if isinstance(groups, str) and groups == NO_GROUP else groups
    if isinstance(X, str | os.PathLike):
        table = read_table(Path(X).expanduser(), Request(names, keeps_blank_rows=not names))
    else:
        table = frame_table(named_frame(X), "X")
    columns = table.columns(table.names)
    if names and (len(names) != len(table) or all(map(table.find, names))):
        outcomes = [table.require(name, "named in y") for name in names]
    else:
        outcomes = []
        for name, cells in _outcome_columns(y, len(table), default_names).items():
            # A column of that name is the outcome itself, or a factor that y was computed from.
            while (other := table.find(name)) and not _is_same_column(columns[other], cells):
                name += "_outcome"
            outcomes.append(other or name)
            columns[outcomes[-1]] = cells
    other_columns = {"", "id", *table.index_columns, *outcomes}
    if groups is not None:
        columns[_GROUP_COLUMN], _ = read_extra_column(Source("X", table), groups, "groups")
        other_columns |= {_GROUP_COLUMN, groups if isinstance(groups, str) else ""}
    excluded = set(map(normalize_name, other_columns))
    factors = [name for name in columns if normalize_name(name) not in excluded]
    if not factors:
        raise RecomboError("X has no column but the outcomes. Give it a column for each factor.")
    table.check_not_repeated(factors)
    joined = replace(table, names=list(columns), read=Table.from_columns("X", columns).read)
    return OutcomeTable(joined, factors, outcomes, None if groups is None else _GROUP_COLUMN)


def _is_same_column(first: pa.Array, second: pa.Array) -> bool:
    """Whether they have the same number wherever both have one, as 85 and "85" do."""
    left, right = parse_column(first, BOTH_MARKS), parse_column(second, BOTH_MARKS)
    mask = np.isfinite(left) & np.isfinite(right)
    return first.equals(second) or bool(mask.any() and np.allclose(left[mask], right[mask], atol=0))


def _outcome_columns(y: Any, rows: int, default_names: Sequence[str]) -> dict[str, pa.Array]:
    y = y.to_pandas() if hasattr(y, "to_pandas") else y
    if not isinstance(y, pd.DataFrame | pd.Series | Mapping):
        y = np.asarray(y) if hasattr(y, "__array__") else np.array(y, object)
        if y.ndim not in (1, 2):
            raise RecomboError(
                f"y should be a 1d array, or have a column for each outcome, "
                f"and has shape {y.shape}."
            )
        y = y[:, None] if y.ndim == 1 else y
    frame = as_frame(y, "y")
    if len(frame) != rows:
        raise RecomboError(f"X has {rows} rows, and y has {len(frame)}.")
    names = list(map(str, frame.columns))
    if not has_column_names(frame):
        numbered = ["y"] if len(names) == 1 else [f"y{name}" for name in names]
        names = list(default_names) if len(default_names) == len(names) else numbered
    if not names or len(set(names)) < len(names):
        raise RecomboError("y needs one or more columns, each with a name of its own.")
    return {name: series_to_arrow(frame.iloc[:, k]) for k, name in enumerate(names)}


def save_outcomes_to_study(
    X: Any, y: Any, groups: Any, folder: Path, options: Data, split_column: str | None
) -> dict[str, Any]:
    """Saves the table in a study's folder, and returns the `data.*` settings that read it back."""
    if groups is not None and options.group:
        raise RecomboError("Both groups and data.group are given. Give only one.")
    outcomes = options.outcome
    given = outcome_table(X, y, groups, outcomes)
    table = given.table
    for name in outcomes:
        table.require(name, "named in data.outcome")
    columns = table.columns(table.names)
    plain = {k: v.field("text") if v.type == MIXED else v for k, v in columns.items()}
    with replacing(folder / SAVED_DATA_FOLDER) as target, wrap_parse_errors("X", "table"):
        target.mkdir()
        pq.write_table(pa.table(plain), target / "rows.parquet")
    others = (*outcomes, split_column, (options.grouping or "").partition(":")[0])
    excluded = set(map(table.find, filter(None, others)))
    settings = dict.fromkeys(OPENING_SETTINGS) | {
        "path": f"{SAVED_DATA_FOLDER}/rows.parquet",
        "factors": [name for name in given.factors if name not in excluded],
        "group": given.group or options.group,
    }
    return {f"data.{key}": value for key, value in settings.items()}
