"""Selects a table's feature columns, and converts them to a numeric matrix."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa

from recombo.core.errors import RecomboError
from recombo.data.columns import Column
from recombo.data.levels import note_similar_levels
from recombo.data.readers import numeric
from recombo.data.readers.cells import MIXED, cell_text, label_text, map_cells
from recombo.data.readers.table import Batch, Table, format_names, match_globs, normalize_name
from recombo.data.schema import sorted_levels

FLOAT32_MAX = float(np.finfo(np.float32).max)
# Common names of a saved index column, such as those that pandas and R write.
_INDEX_NAMES = re.compile(r"id|index|row_?id|rownames|level_0|unnamed: \d+(\.\d+)?|\.\.\.\d+")
# About this many rows are sampled to infer the type of a column.
_SAMPLE_ROWS = 1000
# In a shorter table, a column of consecutive integers is not assumed to be an index.
_MIN_ROWS_FOR_INDEX = 20
# The most categories of a column that is chosen automatically, and of one in data.features.
_MAX_CATEGORIES = 50
_MAX_NAMED_CATEGORIES = 1000
# 2024-03-10, 10/03/24, 10 Mar 2024 or March 10, 2024.
_DATE = re.compile(
    r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}"
    r"|\d{1,2}\W+[^\W\d]{3,9}\W+\d{2,4}\b"
    r"|[^\W\d]{3,9}\W+\d{1,2}\W+\d{4}\b"
)
_DATE_WORDS = {"date", "datetime", "datum", "day", "fecha", "time", "timestamp"}
# The years 1990 to 2050, as serial day numbers and as YYYYMMDD.
_SERIAL_RANGE = (32_874, 55_153)
_DIGITS_RANGE = (19_900_101, 20_501_231)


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


def select_category_columns(
    table: Table, names: Sequence[str], are_named: bool, notes: list[str]
) -> list[Column]:
    """Return those of the non-numeric columns `names` that are categorical features.

    Unless the columns `are_named` in data.features, identifiers, remarks and dates are left out.
    """
    limit = _MAX_NAMED_CATEGORIES if are_named else _MAX_CATEGORIES
    columns = []
    for name, texts in _read_short_columns(table, names, limit).items():
        counts = texts.value_counts()
        if not are_named and not _looks_categorical(counts):
            continue
        categories = sorted_levels(counts.index)
        note_similar_levels(name, categories, notes)
        columns.append(Column(name, len(categories), categories))
    return columns


def _read_short_columns(table: Table, names: Sequence[str], limit: int) -> dict[str, pd.Series]:
    """Read, in one pass, the text columns that have from 1 to `limit` different values."""
    parts: dict[str, list[np.ndarray]] = {name: [] for name in names}
    values: dict[str, set[str | None]] = {name: {None} for name in names}
    for _, batch in table.iter_batches(names):
        for name in list(parts):
            is_text = batch[name].type in (pa.string(), pa.null(), MIXED)
            if is_text:
                parts[name].append(map_cells(batch[name], label_text))
                values[name].update(parts[name][-1])
            if not is_text or len(values[name]) - 1 > limit:
                del parts[name]
    return {
        name: pd.Series(np.concatenate(column), dtype=object)
        for name, column in parts.items()
        if len(values[name]) > 1
    }


def _looks_categorical(counts: pd.Series) -> bool:
    """Whether values with these `counts` repeat as categories do, and are not dates."""
    repeats = (counts > 1).sum() >= 2 and counts.sum() >= 2 * len(counts)
    return bool(repeats) and not all(map(_DATE.match, counts.index))


def one_hot(cells: pa.Array, column: Column, unknown: set[str]) -> np.ndarray:
    """Encode cells as (n_rows, n_categories). A missing or new category is a row of NaN.

    New categories are added to `unknown`.
    """
    texts = map_cells(cells, label_text, column.name)
    codes = pd.Index(column.categories, dtype=object).get_indexer(texts)
    unknown.update(f"{column.name}={text}" for text in texts[codes < 0] if text is not None)
    return np.where(codes[:, None] < 0, np.nan, codes[:, None] == np.arange(column.width))


def find_date_columns(
    table: Table, ranges: dict[str, tuple[float, float]], notes: list[str]
) -> list[str]:
    """Return the columns that are dates by both name and values. `ranges` are (minimum, maximum).

    A column that has only the values of one, as incomes may, gets a note and is not returned.
    """
    candidates = [
        name
        for name, (low, high) in ranges.items()
        if any(start <= low <= high <= end for start, end in (_SERIAL_RANGE, _DIGITS_RANGE))
    ]
    dates = [name for name in candidates if not _DATE_WORDS.isdisjoint(_words(name))]
    if dates:
        notes.append(
            f"Dates, so not features: {format_names(dates)}. To use one, name it in data.features."
        )
    if doubtful := _whole_number_columns(table, [name for name in candidates if name not in dates]):
        notes.append(
            f"These features have values like dates: {format_names(doubtful)}. If one is a date, "
            "leave it out of data.features."
        )
    return dates


def _words(name: str) -> list[str]:
    """Split a name such as sample_date or SampleDate into lowercase words."""
    return [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def _whole_number_columns(table: Table, names: list[str]) -> list[str]:
    has_fraction = np.zeros(len(names), bool)
    for _, batch in table.iter_batches(names):
        values = numeric.parse_columns(list(batch.values()), numeric.BOTH_MARKS)
        has_fraction |= (values > np.floor(values)).any(axis=0)
    return [name for name, is_excluded in zip(names, has_fraction, strict=True) if not is_excluded]
