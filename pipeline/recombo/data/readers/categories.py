"""Finds the columns of categories in a table, and one-hot encodes them."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from recombo.data.columns import Column
from recombo.data.levels import note_similar_levels
from recombo.data.readers.cells import MIXED, label_text, map_cells
from recombo.data.readers.table import Table
from recombo.data.schema import sorted_levels

# The most categories of a column that is chosen automatically, and of one in data.features.
_MAX_CATEGORIES = 50
_MAX_NAMED_CATEGORIES = 1000
# 2024-03-10, 10/03/24, 10 Mar 2024 or March 10, 2024.
_DATE = re.compile(
    r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}"
    r"|\d{1,2}\W+[^\W\d]{3,9}\W+\d{2,4}\b"
    r"|[^\W\d]{3,9}\W+\d{1,2}\W+\d{4}\b"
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
