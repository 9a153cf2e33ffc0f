"""Reads a table of numbers about a factor's levels, such as the properties of each ligand."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from recombo.core.errors import RecomboError
from recombo.core.settings import Data
from recombo.data.readers.cells import cell_text
from recombo.data.readers.numeric import decimal_mark, parse_columns
from recombo.data.readers.table import Table, format_names
from recombo.data.summary_rows import find_summary_rows

# A table with more columns than this is reduced to its first principal components.
_MAX_COLUMNS = 32
_COMPONENTS = 16


@dataclass(frozen=True)
class Descriptors:
    """A row of numbers for each level, with NaN for a gap."""

    name: str
    levels: list[str]
    values: np.ndarray  # (levels, columns)
    # Where each row is, for messages.
    locations: list[str]


def read_descriptors(
    table: Table, factors: Sequence[str], data: Data, notes: list[str]
) -> Descriptors:
    """Reads a table with a row per level, named in a column of `factors` or else the first."""
    key = next(filter(None, map(table.find, factors)), table.names[0])
    names = [name for name in table.names if name and name not in (key, *table.index_columns)]
    mark = decimal_mark(table, names) if data.decimal == "auto" else data.decimal
    values = np.empty((len(table), len(names)))
    if names:
        values = parse_columns(list(table.columns(names).values()), mark or ".")
    is_numeric = np.isfinite(values).sum(0) > np.isinf(values).sum(0)
    if not is_numeric.any():
        raise RecomboError(
            f"{table.name} has no column of numbers beside {key}. Give a row for each level of "
            f"{factors[0]}: its name, and then its descriptors."
        )
    for row, column in np.argwhere(np.isinf(values) & is_numeric)[:1]:
        text = table.texts(names[column], cell_text)[row]
        raise RecomboError(
            f"{table.where(row)}: {names[column]} is {text!r:.40}, which is not a number. "
            "Correct it, or leave the cell empty."
        )
    if skipped := [name for name, keep in zip(names, is_numeric, strict=True) if not keep]:
        notes.append(f"{table.name}: skipped columns without numbers: {format_names(skipped, 5)}.")
    levels = table.texts(key)
    for row, level in enumerate(levels):
        if level is None:
            raise RecomboError(f"{table.where(row)}: {key} is empty. Name the level of each row.")
    locations, values = list(map(table.where, range(len(table)))), values[:, is_numeric]
    notes += [
        f"{locations[row]} equals the total or the mean of the rows above it. If {levels[row]} is "
        "no level, remove it."
        for row in find_summary_rows(values, np.asarray)
    ]
    return Descriptors(table.name, list(levels), values, locations)


def standardise(values: np.ndarray) -> np.ndarray:
    """Z-scores each column, imputes NaN with the mean, and drops constant columns."""
    values = values[:, np.isfinite(values).any(0)]
    values = values[:, np.nanmax(values, 0) > np.nanmin(values, 0)]
    values = values / np.nanmax(np.abs(values), 0)
    scaled = np.nan_to_num((values - np.nanmean(values, 0)) / np.nanstd(values, 0))
    if scaled.shape[1] <= _MAX_COLUMNS:
        return scaled
    left, singular_values, _ = np.linalg.svd(scaled, full_matrices=False)
    components = (left * singular_values)[:, : min(_COMPONENTS, len(scaled) - 1)]
    return components / components.std()
