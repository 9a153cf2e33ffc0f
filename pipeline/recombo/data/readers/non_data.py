"""The rule for what is not data: further header lines, totals, and columns that number the rows."""

import math
import re
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np
import pandas as pd

from recombo.core.errors import RecomboError
from recombo.data.readers.cells import (
    BOTH_MARKS,
    cell_text,
    is_numeric,
    is_text,
    map_cells,
    parse_column,
    parse_columns,
    parse_number,
    unit_of,
)
from recombo.data.readers.table import Batch, Table, normalize_name

TOTAL = re.compile(r"(?i)((grand|sub|overall)[ -]?)?(totals?|sum)\W*")
_STATISTIC = re.compile(r"(?i)(mean|average|avg|median|std|sd|stdev|min|max|count|all|overall)\W*")
_NOT_MEASURED = re.compile(r"(?i)pending|planned|running|failed|tbd|todo|n\.?d\.?")
# The names that pandas, R and people give to an index.
_INDEX = re.compile(r"id|index|row_?id|rownames|level_0|unnamed: \d+(\.\d+)?|\.\.\.\d+")
# The names of a column that numbers the rows, if no value in it repeats.
_NUMBERING = re.compile(
    r"(run|exp|experiment|entry|trial|row|sample|std)[ _.]?(id|no\.?|nr|number|order|#)?"
    r"|no\.?|nr\.?|#|.+[ _]id"
)
# The rows at each end to search for headers and totals, and the rows to compare them with.
_END_ROWS, _COMPARED_ROWS, _COMPARED_COLUMNS = 5, 500, 30
# Totals are made in spreadsheets. No longer table is added up to look for one.
_MAX_SUMMED_ROWS = 100_000
# In fewer rows, a sum or a sequence may be chance.
_MIN_ROWS, _MIN_COUNTED_ROWS = 5, 10


def without_non_data(table: Table, levels: Collection[str] = (), may_drop: bool = True) -> Table:
    """Leave out the rows that are plainly further header lines or totals, and refuse doubtful ones.

    Such a row shares no word with the other rows, or with the known `levels`. Where rows are
    matched by position, none may be dropped, so all are refused.
    """
    head = table.head(_COMPARED_ROWS)
    names = [name for name, cells in head.items() if is_text(cells) or is_numeric(cells)]
    names = names[:_COMPARED_COLUMNS] + names[_COMPARED_COLUMNS:][-_COMPARED_COLUMNS:]
    if len(names) < 2 or len(table) < 2:
        return table
    first = _texts({name: head[name] for name in names})
    (tail,) = deque(table.read(names), maxlen=1)
    last = _texts({name: tail[name][-_COMPARED_ROWS:] for name in names})
    last.index += len(table) - len(last)
    sample = first.combine_first(last)[names]
    found = [*_header_lines(sample, levels), *_totals(table, sample, levels)]
    for row, what, is_plain in found:
        if not (is_plain and may_drop):
            raise RecomboError(
                f"{table.where(row)} looks like {what}. Remove it. If it is data, move it to the "
                "middle of the table."
            )
    notes = [f"Left out {table.where(row)}, which is {what}." for row, what, _ in found]
    return replace(
        table.without_rows([row for row, _, _ in found]), left_out=[*table.left_out, *notes]
    )


def _texts(batch: Batch) -> pd.DataFrame:
    columns = {name: map_cells(cells, cell_text) for name, cells in batch.items()}
    return pd.DataFrame(columns, dtype=object).map(lambda text: (text or "").strip())


def _is_word(text: str) -> bool:
    return math.isinf(parse_number(text, BOTH_MARKS)) and unit_of(text) is None


def _new_words(sample: pd.DataFrame, row: int, levels: Collection[str]) -> dict[str, str] | None:
    """A row's cells that are not numbers, by column. None if one is known, or is in another row."""
    words = {name: text for name, text in sample.loc[row].items() if _is_word(text)}
    is_data = any(
        word in levels or (sample[name] == word).sum() > 1 for name, word in words.items()
    )
    return None if is_data else words


def _header_lines(sample: pd.DataFrame, levels: Collection[str]) -> Iterator[tuple[int, str, bool]]:
    """Yield the first rows that have words above numbers: the index, what it is, and if plainly."""
    for row in sample.index[:-1][:_END_ROWS]:
        words, cells = _new_words(sample, row, levels) or {}, sample.loc[row]
        below = {name: set(sample[name].loc[row + 1 :]) - {""} for name in words}
        units = [
            name
            for name, texts in below.items()
            if 2 * sum(unit_of(text) is not None for text in texts) > len(texts)
            and not _NOT_MEASURED.fullmatch(words[name])
        ]
        n_numbers = sum(unit_of(text) is not None for text in cells)
        is_one_word = len(words) > max(1, n_numbers) and len(set(words.values())) == 1
        if len(units) <= n_numbers and not is_one_word:
            return
        name = (units or list(words))[0]
        what = f"a second header or a line of units ({name} is {words[name]!r:.40})"
        yield row, what, is_one_word or len(units) > 1 or len(words) == 1


def _totals(
    table: Table, sample: pd.DataFrame, levels: Collection[str]
) -> Iterator[tuple[int, str, bool]]:
    """Yield the last rows that are called a total or a statistic, or add up the rows above."""
    for row in sample.index[1:][-_END_ROWS:]:
        words, cells = _new_words(sample, row, levels), sample.loc[row]
        numbers = {name: unit for name in sample if (unit := unit_of(cells[name])) is not None}
        if words is None or not numbers:
            continue
        is_total = any(map(TOTAL.fullmatch, words.values()))
        if is_total or any(map(_STATISTIC.fullmatch, words.values())):
            is_plain = is_total or len(words) > 1 or "" in cells.values
            yield row, f"a total or a summary ({next(iter(words.values()))!r:.40})", is_plain
        elif len(table) <= _MAX_SUMMED_ROWS and _is_sum(table, row, numbers):
            yield row, "the total of the rows above it", "" in cells.values


def _is_sum(table: Table, row: int, units: dict[str, str]) -> bool:
    """Whether a row is the sum of those above, in each of the columns that `units` names."""
    is_telling = False
    for name, unit in units.items():
        values = parse_column(table.column(name), BOTH_MARKS, unit)
        terms = values[:row][np.isfinite(values[:row])]
        if not math.isclose(values[row], terms.sum(), rel_tol=1e-4):
            return False
        is_telling |= bool(values[row]) and len(np.unique(terms)) >= _MIN_ROWS
    return is_telling


def find_index_columns(table: Table, names: Sequence[str], are_factors: bool = False) -> list[str]:
    """Return those of `names` that are a saved index, row names, ids or run numbers.

    A measurement may count up from 0 or 1 by chance, so that needs more rows than among factors.
    """
    if not names:
        return []
    head = table.head(_MIN_COUNTED_ROWS)
    starts = parse_columns([head[name] for name in names], ".")
    steps = starts - np.arange(len(starts))[:, None]
    is_counter = (steps == steps[0]).all(0) & (np.isin(steps[0], (0, 1)) | are_factors)
    counters = set(compress(names, is_counter & np.isfinite(steps[0])))

    def is_index(name: str) -> bool:
        if name in table.index_columns or _INDEX.fullmatch(normalize_name(name)):
            return True
        is_first = name == table.names[0]
        min_rows = _MIN_ROWS + 1 if are_factors else _MIN_COUNTED_ROWS * (1 if is_first else 2)
        if name in counters and len(table) >= min_rows:
            values = parse_column(table.column(name), ".")
            return bool((values == values[0] + np.arange(len(values))).all())
        # R's read.csv calls the row names X.
        is_named = _NUMBERING.fullmatch(normalize_name(name)) or (is_first and name == "X")
        if not is_named or len(table) < _MIN_ROWS:
            return False
        texts = pd.Series(table.texts(name), dtype=object).dropna()
        return texts.is_unique and not texts.str.contains(r"\d[.,]\d").any()

    return list(filter(is_index, names))
