"""Decides what each column of a table holds, and converts the columns to a numeric matrix."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from recombo.core.errors import RecomboError, format_names
from recombo.data.levels import note_similar_levels
from recombo.data.readers import cells as cell
from recombo.data.readers.cells import BOTH_MARKS, MARK_NAMES, MIXED, OTHER_MARK, parse_number
from recombo.data.readers.non_data import find_index_columns
from recombo.data.readers.table import Table, match_globs
from recombo.data.schema import InputSpec, sorted_levels

FLOAT32_MAX = float(np.finfo(np.float32).max)
# The name of the only column of an array without feature names.
UNNAMED_COLUMN = "x"
# The most categories of a column that is chosen automatically, and of one in data.features.
_MAX_CATEGORIES, _MAX_NAMED_CATEGORIES = 50, 1000
# 2024-03-10, 10/03/24, 10 Mar 2024 or March 10, 2024.
_DATE = re.compile(
    r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}"
    r"|\d{1,2}\W+[^\W\d]{3,9}\W+\d{2,4}\b"
    r"|[^\W\d]{3,9}\W+\d{1,2}\W+\d{4}\b"
)
# A measurement that is no single number, such as <5 or 12 ± 3.
_INEXACT = re.compile(r"[<>≤≥~≈]=? *-?\d|-?[\d.,]+ *(±|\+/-)")
# Only its name shows that a number is a date: date, sample_date or SampleDate.
_DATE_NAME = re.compile(r"((?<![A-Za-z])(date|DATE)|Date)(?![a-z])")


@dataclass(frozen=True)
class Column:
    """A column of numbers, of lists of `width` numbers, or of categories, which are one-hot."""

    name: str
    width: int = 1
    categories: tuple[str, ...] = ()
    # What may be written beside each number, such as % or $.
    unit: str = ""

    @property
    def is_scalar(self) -> bool:
        return self.width == 1 and not self.categories

    @property
    def feature_names(self) -> list[str]:
        if self.categories:
            return [f"{self.name}={category}" for category in self.categories]
        return [self.name] if self.is_scalar else [f"{self.name}_{i}" for i in range(self.width)]

    def to_json(self) -> dict[str, Any]:
        fields = {**vars(self), "categories": list(self.categories)}
        return {key: value for key, value in fields.items() if value or key == "name"}


def columns_of(spec: InputSpec) -> list[Column]:
    """Return the columns of a table model, in the order of its features."""
    stored = spec.options.get("columns") or [
        Column(UNNAMED_COLUMN, math.prod(spec.shape)).to_json()
    ]
    return [Column(**{**c, "categories": tuple(c.get("categories", ()))}) for c in stored]


def has_named_columns(spec: InputSpec) -> bool:
    return [column.name for column in columns_of(spec)] != [UNNAMED_COLUMN]


def feature_names(spec: InputSpec) -> list[str]:
    return [name for column in columns_of(spec) for name in column.feature_names]


def select_features(
    table: Table, globs: Sequence[str] | None, excluded: Sequence[str], notes: list[str]
) -> list[Column]:
    """Select the columns that match `globs`, or else all that hold numbers, lists or categories.

    `excluded` names the label, group and split columns. Others that are left out go in `notes`.
    """
    excluded_columns = set(map(table.find, excluded))
    names = [name for name in table.names if name not in excluded_columns]
    if globs:
        names = match_globs(names, globs, table.name)
    else:
        dates = list(filter(_DATE_NAME.search, names))
        for what, found in (("Row names", find_index_columns(table, names)), ("Dates", dates)):
            if found:
                notes.append(f"{what}, so not features: {format_names(found)}.")
                names = [name for name in names if name not in found]
    inferred = infer_columns(table, names, bool(globs))
    unused = [name for name in names if name not in inferred]
    if globs:
        # Reading the others will say which cell is not a number.
        inferred = {name: inferred.get(name, Column(name)) for name in names}
    elif unused and all(column.categories for column in inferred.values()):
        # The input is more likely a column of free text than the categories beside it.
        return []
    elif unused:
        notes.append(f"Not numeric, so not features: {format_names(unused)}.")
    table.check_not_repeated(inferred)
    for column in inferred.values():
        note_similar_levels(column.name, column.categories, notes)
    return list(inferred.values())


def infer_columns(table: Table, names: Sequence[str], are_named: bool = False) -> dict[str, Column]:
    """Describe those of the columns `names` that hold numbers, lists or categories.

    Every row counts, so a few odd cells cannot hide a column. Reading it will name the first.
    """
    has_numbers, has_others = set[str](), set[str]()
    for _, batch in table.iter_batches(names):
        if strings := [n for n in names if batch[n].type == pa.string() and n not in has_others]:
            joined = pa.concat_arrays([batch[name] for name in strings])
            is_empty = cell.to_mask(pc.is_in(joined, pa.array(["", "NA", None])))
            owners = np.array(strings, object).repeat(len(joined) // len(strings))
            has_numbers.update(owners[~is_empty])
            has_others.update(owners[~cell.is_plain(joined, BOTH_MARKS)])
        for name, cells in batch.items():
            if cells.type != pa.string() and cells.null_count < len(cells):
                (has_numbers if cell.is_numeric(cells) else has_others).add(name)
    columns: dict[str, Column | None] = {name: Column(name) for name in has_numbers - has_others}
    counts = {name: Counter[str]() for name in names if name in has_others}
    for _, batch in table.iter_batches(list(counts)):
        for name in [name for name in counts if len(counts[name]) <= _MAX_NAMED_CATEGORIES]:
            if not columns.get(name):
                columns[name] = _list_column(name, batch[name])
            if not columns[name] and (cell.is_text(batch[name]) or cell.is_numeric(batch[name])):
                counts[name].update(filter(None, cell.map_cells(batch[name], cell.label_text)))
        if all(columns[name] or len(counts[name]) > _MAX_NAMED_CATEGORIES for name in counts):
            break
    for name, found in counts.items():
        columns[name] = columns[name] or _text_column(table, name, found, are_named)
    return {name: column for name in names if (column := columns.get(name))}


def _list_column(name: str, cells: pa.Array) -> Column | None:
    """Describe a column if nine in ten of its cells are lists of numbers of one length."""
    cells = cells.drop_null()[:_MAX_NAMED_CATEGORIES]
    lengths = pc.list_value_length(cell.to_lists(cells)).drop_null().to_numpy()
    if not (width := int(np.median(lengths)) if len(lengths) else 0):
        return None
    vectors = cell.parse_vectors(cells, width)
    n_lists = (np.isfinite(vectors).any(axis=1) & ~np.isinf(vectors).any(axis=1)).sum()
    return Column(name, width) if n_lists >= 0.9 * (~np.isnan(vectors)).any(1).sum() > 0 else None


def _text_column(table: Table, name: str, counts: Counter[str], are_named: bool) -> Column | None:
    """Describe a column by the `counts` of its texts. None if it holds names, remarks or dates."""
    unit = shared_unit(table, name, counts)
    values = {text: parse_number(text, BOTH_MARKS, unit) for text in counts}
    numbers = [text for text, value in values.items() if math.isfinite(value)]
    n_words = sum(counts[text] for text, value in values.items() if math.isinf(value))
    n_bare = sum(counts[text] for text in numbers if not cell.unit_of(text))
    if numbers and n_bare >= n_words:
        return Column(name, unit=unit)
    repeats = sum(n > 1 for n in counts.values()) >= 2 and counts.total() >= 2 * len(counts)
    is_categorical = repeats and not (name in table.repeated or all(map(_DATE.match, counts)))
    limit = _MAX_NAMED_CATEGORIES if are_named else _MAX_CATEGORIES * is_categorical
    if 0 < len(counts) <= limit and len(numbers) <= _MAX_CATEGORIES:
        return Column(name, len(counts), sorted_levels(counts))
    n_measured = len(numbers) + sum(bool(_INEXACT.match(text)) for text in counts)
    return Column(name, unit=unit) if n_measured >= max(3, len(counts) / 4) else None


def shared_unit(table: Table, name: str, counts: Counter[str]) -> str:
    """Return the unit of most numbers in a column. People write % or $ only now and then."""
    units = {text: unit for text in counts if (unit := cell.unit_of(text)) is not None}
    totals = Counter[str]()
    for text, unit in units.items():
        totals[unit] += counts[text]
    signs = (unit for unit in totals if re.fullmatch(f"%|{cell.CURRENCY}", unit))
    shared = max(totals, key=totals.__getitem__, default="") or next(signs, "")
    if shared == "%":
        # Spreadsheets store 85% as 0.85, so a column that mixes the two forms is ambiguous.
        sizes = {text: abs(parse_number(text, BOTH_MARKS, "%")) for text in units}
        bare = [text for text in units if not units[text] and sizes[text]]
        large = [text for text in units if units[text] == "%" and sizes[text] > 1]
        if large and bare and max(map(sizes.__getitem__, bare)) <= 1:
            rows = map(list(table.texts(name)).index, (large[0], bare[0]))
            raise RecomboError(
                "{} has percentages ({}) and what may be fractions ({}). Write them all one "
                "way.".format(name, *map(table.where, rows))
            )
    return shared


def decimal_mark(table: Table, columns: Sequence[Column], default: str | None = None) -> str | None:
    """Return the decimal mark of the first cell that is a number with only one of the two marks.

    If there is none, it is `default`. Without a default, an ambiguous cell is then an error:
    "1,234" in any table, and "1.234" in a table that is separated by semicolons.
    """
    ambiguous: dict[str, str] = {}
    for start, batch in table.iter_batches([c.name for c in columns if c.is_scalar]):
        texts = {
            name: pc.if_else(cells.field("number").is_null(), cells.field("text"), None)
            if cells.type == MIXED
            else cells
            for name, cells in batch.items()
            if cell.is_text(cells)
        }
        joined = pa.concat_arrays([pa.array([], pa.string()), *texts.values()])
        for index in np.flatnonzero(cell.to_mask(pc.match_substring_regex(joined, "[.,．，]"))):
            number = cell.split_unit(text := joined[index].as_py())[0]
            marks = [mark for mark in BOTH_MARKS if math.isfinite(parse_number(number, mark))]
            if len(marks) == 1:
                return marks[0]
            for mark in set(number).intersection(marks).difference(ambiguous):
                column, row = divmod(int(index), len(joined) // len(texts))
                ambiguous[mark] = f"{text!r} ({table.where(start + row)}, {list(texts)[column]})"
    example = ambiguous.get(",") or (table.reading.get("separator") == ";" and ambiguous.get("."))
    if example and not default:
        raise RecomboError(
            f"{example} could have a decimal mark or a thousands separator, and no other cell "
            "shows which. Set data.decimal (--decimal) to '.' or ',', or save it without "
            "separators."
        )
    return default


def read_numbers(table: Table, columns: Sequence[Column], decimal: str) -> np.ndarray:
    """Read whole columns as float64, (n_rows, sum of widths). `decimal` is a mark, or "auto"."""
    mark = decimal_mark(table, columns) if decimal == "auto" else decimal
    # Larger values overflow when they are squared.
    return np.concatenate(list(feature_blocks(table, columns, mark or ".", [], limit=1e100)))


def read_number_column(table: Table, name: str, decimal: str) -> np.ndarray:
    """Read a column that must hold numbers as float64, (n_rows,)."""
    cells = table.column(name)
    is_plain = cell.is_numeric(cells) or (
        cells.type == pa.string() and cell.is_plain(cells, ".,").all()
    )
    counts = Counter(() if is_plain else filter(None, table.texts(name)))
    return read_numbers(table, [Column(name, unit=shared_unit(table, name, counts))], decimal)[:, 0]


def feature_blocks(
    table: Table, columns: Sequence[Column], mark: str, notes: list[str], limit: float = FLOAT32_MAX
) -> Iterator[np.ndarray]:
    """Yield the features in float64 blocks, (n_rows, sum of widths), with NaN where missing.

    `mark` is the decimal mark. A cell that is not a number, or is larger than `limit`, is an error.
    A column that the table lacks, and a new category, count as missing.
    """
    available = set(table.names)
    names = [column.name for column in columns if column.name in available]
    widths = np.array([column.width for column in columns])
    starts, owners = widths.cumsum() - widths, np.arange(len(columns)).repeat(widths)
    bare = [index for index, column in enumerate(columns) if column.is_scalar and not column.unit]
    unknown: set[str] = set()
    for first_row, batch in table.iter_batches(names):
        block = np.full((len(batch[names[0]]), len(owners)), np.inf)
        if bare:
            scalars = [batch[columns[index].name] for index in bare]
            block[:, starts[bare]] = cell.parse_columns(scalars, mark)
        # What is still infinite has a unit, or is a category, a list or an invalid cell.
        for index in np.unique(owners[np.isinf(block).any(axis=0)]):
            column = columns[index]
            view = block[:, starts[index] : starts[index] + column.width]
            if column.name not in batch:
                view[:] = np.nan
            elif column.categories:
                view[:] = _one_hot(batch[column.name], column, unknown)
            elif column.unit:
                view[:, 0] = cell.parse_column(batch[column.name], mark, column.unit)
            else:
                vectors = cell.parse_vectors(batch[column.name], column.width)
                np.copyto(view, vectors, where=np.isinf(view))
        for row, feature in np.argwhere(np.abs(block) > limit)[:1].tolist():
            column = columns[owners[feature]]
            problem = _describe_invalid_cell(batch[column.name][row : row + 1], column, mark)
            raise RecomboError(f"{table.where(first_row + row)}: {column.name} {problem}")
        yield block
    if unknown:
        notes.append(
            f"{table.name} has categories that training lacked, which count as empty cells: "
            f"{format_names(sorted(unknown), 10)}."
        )


def _one_hot(cells: pa.Array, column: Column, unknown: set[str]) -> np.ndarray:
    """Encode cells as (n_rows, n_categories). A new category is NaN, and is added to `unknown`."""
    texts = cell.map_cells(cells, cell.label_text, column.name)
    codes = pd.Index(column.categories, dtype=object).get_indexer(texts)
    unknown.update(f"{column.name}={text}" for text in texts[codes < 0] if text is not None)
    return np.where(codes[:, None] < 0, np.nan, codes[:, None] == np.arange(column.width))


def _describe_invalid_cell(cells: pa.Array, column: Column, mark: str) -> str:
    if column.width > 1:
        return f"should be a flat list of {column.width} finite numbers, as it is in other rows."
    text, other = cell.map_cells(cells, cell.cell_text, column.name)[0], OTHER_MARK[mark]
    if abs(parse_number(text, other, column.unit)) <= FLOAT32_MAX:
        return (
            f"is {text!r}, with a {MARK_NAMES[other]}, but the table is read with a "
            f"{MARK_NAMES[mark]}. Use one, or see data.decimal."
        )
    if cell.unit_of(text) not in (None, "", column.unit):
        return f"is {text!r:.40}, and the column has {column.unit or 'no unit'}. Use one unit."
    return (
        f"is {text!r:.40}, which is not a finite number. Correct it, empty the cell, or leave the "
        "column out."
    )
