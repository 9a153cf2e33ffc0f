"""Selects a table's feature columns, and converts them to a numeric matrix."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from recombo.core.errors import RecomboError
from recombo.data.columns import Column
from recombo.data.readers import numeric
from recombo.data.readers.categories import one_hot, select_category_columns
from recombo.data.readers.cells import cell_text, map_cells
from recombo.data.readers.dates import find_date_columns
from recombo.data.readers.table import Batch, Table, format_names, match_globs, normalize_name

FLOAT32_MAX = float(np.finfo(np.float32).max)
# Common names of a saved index column, such as those that pandas and R write.
_INDEX_NAMES = re.compile(r"id|index|row_?id|rownames|level_0|unnamed: \d+(\.\d+)?|\.\.\.\d+")
# About this many rows are sampled to infer the type of a column.
_SAMPLE_ROWS = 1000
# In a shorter table, a column of consecutive integers is not assumed to be an index.
_MIN_ROWS_FOR_INDEX = 20


@dataclass
class _ColumnStats:
    """The types and the range of a column's sampled cells."""

    n_present: int = 0
    n_numbers: int = 0
    n_lists: int = 0
    list_length: int = 0
    low: float = np.inf
    high: float = -np.inf

    @property
    def is_feature(self) -> bool:
        """Whether at least 50% of the cells are numbers, or 90% are lists of numbers.

        A few invalid cells should be reported as errors, and not cause the column to be dropped.
        """
        return 0 < self.n_present <= max(2 * self.n_numbers, self.n_lists / 0.9)

    @property
    def width(self) -> int:
        return self.list_length if self.n_lists > self.n_numbers else 1


def select_features(
    table: Table,
    globs: Sequence[str] | None,
    excluded: Sequence[str],
    notes: list[str],
) -> list[Column]:
    """Select the feature columns, and report in `notes` those that are left out.

    Without `globs`, they are the columns of numbers, lists or categories, but for an index or a
    date. `excluded` names the label, group and split columns.
    """
    excluded_columns = set(map(table.find, excluded))
    names = [name for name in table.names if name not in excluded_columns]
    if globs:
        names = match_globs(names, globs, table.name)
    elif index_columns := _find_index_columns(table, names):
        notes.append(f"Row names, so not features: {format_names(index_columns)}.")
        names = [name for name in names if name not in index_columns]
    stats = _column_stats(table, names, step=max(1, len(table) // _SAMPLE_ROWS))
    if len(table) > _SAMPLE_ROWS:
        # The sample may have missed every value of a sparse column.
        stats |= _column_stats(table, [name for name in names if not stats[name].n_present], step=1)
    if not globs:
        ranges = {name: (column.low, column.high) for name, column in stats.items()}
        for name in find_date_columns(table, ranges, notes):
            del stats[name]
    columns = {
        name: Column(name, column.width) for name, column in stats.items() if column.is_feature
    }
    has_numbers = bool(columns)
    others = [name for name in stats if name not in columns and name not in table.repeated]
    for column in select_category_columns(table, others, bool(globs), notes):
        columns[column.name] = column
    unused = [name for name in stats if name not in columns]
    if globs:
        # Reading them will say which cell is not a number.
        columns |= {name: Column(name, stats[name].width) for name in unused}
    elif not columns or (unused and not has_numbers):
        raise RecomboError(
            f"{table.name} has no numeric or list column to use as a feature. If the input is a "
            "column of text, name it in data.text (--text), or else name columns in data.features."
        )
    elif unused:
        notes.append(f"Not numeric, so not features: {format_names(unused)}.")
    table.check_not_repeated(columns)
    return [columns[name] for name in stats if name in columns]


def has_features(table: Table, names: list[str]) -> bool:
    """Return whether any of the named columns holds numbers or lists of numbers."""
    stats = _column_stats(table, names, step=max(1, len(table) // _SAMPLE_ROWS))
    return any(column.is_feature for column in stats.values())


def _find_index_columns(table: Table, names: list[str]) -> list[str]:
    columns = [
        name
        for name in names
        if name in table.index_columns or _INDEX_NAMES.fullmatch(normalize_name(name))
    ]
    # A saved index may have any name, but it is the first column and it counts the rows.
    first = table.names[0]
    is_candidate = first in names and first not in columns and len(table) >= _MIN_ROWS_FOR_INDEX
    return [first, *columns] if is_candidate and _is_row_counter(table, first) else columns


def _is_row_counter(table: Table, name: str) -> bool:
    """Return whether a column holds consecutive integers that start at 0 or 1."""
    first_value = None
    for start, batch in table.iter_batches([name]):
        offsets = numeric.parse_column(batch[name], ".") - start - np.arange(len(batch[name]))
        if first_value is None:
            first_value = offsets[0]
        if first_value not in (0, 1) or (offsets != first_value).any():
            return False
    return True


def _column_stats(table: Table, names: list[str], step: int) -> dict[str, _ColumnStats]:
    """Count the types of cell in every `step`-th row of the named columns."""
    stats = {name: _ColumnStats() for name in names}
    for start, batch in table.iter_batches(names):
        rows = np.arange(-start % step, len(batch[names[0]]), step)
        if not len(rows):
            continue
        values = numeric.parse_columns(list(batch.values()), numeric.BOTH_MARKS, rows)
        n_present = (~np.isnan(values)).sum(axis=0)
        is_number = np.isfinite(values)
        n_numbers = is_number.sum(axis=0)
        low = values.min(axis=0, where=is_number, initial=np.inf)
        high = values.max(axis=0, where=is_number, initial=-np.inf)
        for index, (name, column) in enumerate(stats.items()):
            column.n_present += n_present[index]
            column.n_numbers += n_numbers[index]
            column.low = min(column.low, low[index])
            column.high = max(column.high, high[index])
            if n_numbers[index] < n_present[index]:
                cells = batch[name].take(rows)
                column.list_length = column.list_length or numeric.median_list_length(cells)
                vectors = numeric.parse_vectors(cells, column.list_length or 1)
                is_list = np.isfinite(vectors).any(axis=1) & ~np.isinf(vectors).any(axis=1)
                column.n_lists += is_list.sum()
    return stats


def feature_blocks(
    table: Table, columns: Sequence[Column], mark: str, notes: list[str]
) -> Iterator[np.ndarray]:
    """Yield the features in float64 blocks, (n_rows, sum of widths), with NaN where missing.

    `mark` is the decimal mark. A cell that is invalid, or too large for float32, is an error. A
    column that the table lacks, and a new category, count as missing.
    """
    available = set(table.names)
    names = [column.name for column in columns if column.name in available]
    widths = np.array([column.width for column in columns])
    starts = widths.cumsum() - widths
    column_of_feature = np.arange(len(columns)).repeat(widths)
    scalar_indices = [index for index, column in enumerate(columns) if column.is_scalar]
    unknown: set[str] = set()
    for first_row, batch in table.iter_batches(names):
        block = np.full((len(batch[names[0]]), len(column_of_feature)), np.inf)
        if scalar_indices:
            scalars = [batch[columns[index].name] for index in scalar_indices]
            block[:, starts[scalar_indices]] = numeric.parse_columns(scalars, mark)
        # What is still infinite is a category, a list or an invalid cell.
        for index in np.unique(column_of_feature[np.isinf(block).any(axis=0)]):
            column = columns[index]
            view = block[:, starts[index] : starts[index] + column.width]
            if column.name not in batch:
                view[:] = np.nan
            elif column.categories:
                view[:] = one_hot(batch[column.name], column, unknown)
            else:
                vectors = numeric.parse_vectors(batch[column.name], column.width)
                np.copyto(view, vectors, where=np.isinf(view))
        invalid = np.argwhere(np.abs(block) > FLOAT32_MAX)
        if len(invalid):
            row, feature = invalid[0].tolist()
            column = columns[column_of_feature[feature]]
            problem = _describe_invalid_cell(batch, column.name, row, column.width, mark)
            if (
                len(scalar_indices) > 1
                and not np.isfinite(block[row, starts[scalar_indices]]).any()
            ):
                problem += " No feature of this row is a number: if it holds units, remove it."
            raise RecomboError(f"{table.where(first_row + row)}: {column.name} {problem}")
        yield block
    if unknown:
        notes.append(
            f"{table.name} has categories that training lacked, which count as empty cells: "
            f"{format_names(sorted(unknown), 10)}."
        )


def _describe_invalid_cell(batch: Batch, name: str, row: int, width: int, mark: str) -> str:
    if width > 1:
        return f"should be a flat list of {width} finite numbers, as it is in other rows."
    text = map_cells(batch[name][row : row + 1], cell_text, name)[0]
    other_mark = numeric.OTHER_MARK[mark]
    if abs(numeric.parse_number(text, other_mark)) <= FLOAT32_MAX:
        return (
            f"is {text!r}, with a {numeric.MARK_NAMES[other_mark]}, but the table is read with a "
            f"{numeric.MARK_NAMES[mark]}. Use one, or see data.decimal."
        )
    return (
        f"is {text[:40]!r}, which is not a finite number. Correct it, empty the cell, or leave the "
        "column out of the settings."
    )
