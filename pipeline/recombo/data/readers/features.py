"""Picks a table's feature columns, and joins them into rows of numbers."""

from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from recombo.core.errors import RecomboError
from recombo.data.readers.cells import (
    decimal_mark,
    is_list_column,
    is_numeric_column,
    numbers,
    vectors,
)
from recombo.data.readers.table import Table, folded
from recombo.data.schema import InputSpec

_ROW_COUNTERS = {"id", "index", "rowid", "row_id", "rownames", "unnamed: 0"}


def matching(names: list[str], globs: list[str], where: str) -> list[str]:
    chosen: set[str] = set()
    for glob in globs:
        wanted = folded(glob)
        found = {n for n in names if folded(n) == wanted or fnmatchcase(folded(n), wanted)}
        if not found:
            raise RecomboError(
                f"data.features: {glob} matches nothing in {where}, apart from labels. "
                f"There is {', '.join(names[:30])}."
            )
        chosen |= found
    return [name for name in names if name in chosen]


def learn_features(
    table: Table, globs: list[str] | None, taken: set[str], decimal: str, notes: list[str]
) -> tuple[InputSpec, np.ndarray]:
    """`taken` holds the columns of labels, groups and splits, which are never features."""
    names = [name for name in table.columns if name not in taken]
    if globs:
        names = matching(names, globs, table.name)
    else:
        if counters := [name for name in names if folded(name) in _ROW_COUNTERS]:
            notes.append(f"Row names, so not features: {', '.join(counters)}.")
        cells, names = table.columns, [name for name in names if name not in counters]
        usable = [n for n in names if is_list_column(cells[n]) or is_numeric_column(cells[n])]
        if others := [name for name in names if name not in set(usable)]:
            notes.append(f"Not numeric, so not features: {', '.join(others)}.")
        names = usable
    if not names:
        raise RecomboError(f"{table.name} has no numeric or list column to use as a feature.")
    blocks = _blocks(table, names, decimal)
    columns: list[dict[str, Any]] = [
        {"name": name, "width": block.shape[1]} for name, block in zip(names, blocks, strict=True)
    ]
    values = np.concatenate(blocks, 1)
    return InputSpec("table", values.shape[1:], {"columns": columns, "decimal": decimal}), values


def apply_features(table: Table, spec: InputSpec) -> np.ndarray:
    """The features that a model was trained on, in its order, whatever else the table has."""
    columns = spec.options["columns"]
    names = [table.require(column["name"], "a feature of the model") for column in columns]
    try:
        blocks = _blocks(table, names, "auto")
    except RecomboError:
        if spec.options["decimal"] == "auto":
            raise
        blocks = _blocks(table, names, spec.options["decimal"])
    for at, column in enumerate(columns):
        if np.isnan(blocks[at]).all():
            blocks[at] = np.full((len(table), column["width"]), np.nan, np.float32)
        if blocks[at].shape[1] != column["width"]:
            raise RecomboError(
                f"{table.name}: {column['name']} has {blocks[at].shape[1]} value(s) a row, "
                f"and the model was trained on {column['width']}."
            )
    return np.concatenate(blocks, 1)


def _blocks(table: Table, names: list[str], decimal: str) -> list[np.ndarray]:
    lists = {name for name in names if is_list_column(table.columns[name])}
    mark = decimal_mark(table, [name for name in names if name not in lists], decimal)
    return [vectors(table, n) if n in lists else numbers(table, n, mark)[:, None] for n in names]
