"""Reads and checks a table's labels, groups, sessions and splits, before any input is converted."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from recombo.core.errors import RecomboError, did_you_mean, format_names
from recombo.core.sections import Data
from recombo.data.grid import Unordered
from recombo.data.levels import bin_values, note_similar_levels
from recombo.data.parquet import SESSION_COLUMN
from recombo.data.readers.cells import unit_of
from recombo.data.readers.features import read_number_column
from recombo.data.readers.table import Table, normalize_name
from recombo.data.schema import MAX_LEVELS, sorted_levels

MAX_FACTORS = 16
_RESERVED_COLUMNS = ("id", "sources", "input", "split", "repeat", "seen_combination")
_UNMATCHED_GROUP = "(unmatched)"
_SPLITS = {"train": "train(ing)?", "val": "val|valid|validation|dev", "test": "test(ing)?"}
# A numeric factor with more levels than this, and few rows per level, is probably continuous.
_MAX_NUMERIC_LEVELS = 30
# Such a factor gets a note below the first number of rows per level, and an error below the second.
_WARNING_ROWS_PER_LEVEL, _MIN_ROWS_PER_LEVEL = 10, 2


def check_factor_names(factors: Sequence[str]) -> None:
    """Raise an error if there are too many factors, or one is named like an output column."""
    if len(factors) > MAX_FACTORS:
        raise RecomboError(f"data.factors names {len(factors)}, and the limit is {MAX_FACTORS}.")
    derived = {f"{factor}_{suffix}" for factor in factors for suffix in ("pred", "confidence")}
    for factor in filter({*_RESERVED_COLUMNS, SESSION_COLUMN, *derived}.__contains__, factors):
        raise RecomboError(
            f"data.factors: {factor} is the name of a column in recombo's outputs. Write it "
            f"as {factor.capitalize()} (headers match in any letter case), or rename it."
        )


def factor_name(name: Any, factors: Sequence[str], argument: str) -> str:
    """The factor that `name` means, in any letter case."""
    matches = [factor for factor in factors if normalize_name(factor) == normalize_name(str(name))]
    if not matches:
        raise RecomboError(
            f"{argument}: {name!r:.60} is not a factor.{did_you_mean(str(name), factors)} "
            f"The factors are {format_names(factors)}."
        )
    return name if name in matches else matches[0]


def read_labels(
    table: Table, data: Data, min_levels: int, notes: list[str]
) -> tuple[dict[str, tuple[str, ...]], np.ndarray]:
    """Return each factor's levels, and the labels as level indices, (n_rows, n_factors).

    Levels come from the fully labelled rows only. A missing label, or any other level, is -1.
    """
    texts, is_complete = read_level_columns(table, data, notes)
    factors = {}
    for factor in texts:
        sharing = data.unordered if factor in data.unordered else [factor]
        listed = np.concatenate([texts[name][is_complete] for name in sharing])
        factors[factor] = _find_levels(factor, listed, min_levels, notes)
    indices = {factor: pd.Index(levels, dtype=object) for factor, levels in factors.items()}
    labels = [indices[k].get_indexer(pd.Index(texts[k], dtype=object)) for k in factors]
    return factors, np.stack(labels, axis=1)


def find_unordered(
    factors: dict[str, tuple[str, ...]], labels: np.ndarray, data: Data
) -> Unordered:
    """Describe `data.unordered`, given each factor's levels and the complete rows' labels."""
    indices = [index for index, name in enumerate(factors) if name in data.unordered]
    return (
        Unordered.of(indices, labels, len(factors[data.unordered[0]])) if indices else Unordered()
    )


def read_level_columns(
    table: Table, data: Data, notes: list[str]
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return each factor's (n_rows,) of level names, and a mask of the rows that have them all."""
    texts = {}
    for factor in data.all_factor_names:
        key = next(key for key in ("known", "nuisance", "factors") if factor in getattr(data, key))
        column = table.require(factor, f"named in data.{key}")
        if bins := data.bins.get(factor):
            texts[factor] = bin_values(read_number_column(table, column, data.decimal), bins)
        else:
            texts[factor] = table.texts(column)
    is_missing = np.stack([pd.isna(column) for column in texts.values()], axis=1)
    rows = np.flatnonzero(is_missing.any(axis=1))
    examples = "; ".join(
        f"{table.where(row)} ({list(texts)[is_missing[row].argmax()]})" for row in rows[:3]
    )
    if len(rows) == len(is_missing):
        raise RecomboError(f"No row has a label for every factor: {examples}. Check data.factors.")
    if len(rows) and data.unlabelled == "refuse":
        raise RecomboError(
            f"{len(rows)} row(s) lack a label: {examples}. Label them, or set "
            "data.unlabelled: skip."
        )
    if len(rows):
        advice = "Partly labelled rows are still used when a model is fitted on all the data."
        if data.outcome or data.unordered:
            advice = "If an empty cell means that nothing was added, write a level such as none."
        notes.append(f"Skipped {len(rows)} row(s) that lack a label, such as {examples}. {advice}")
    return texts, np.asarray(~is_missing.any(axis=1))


def _find_levels(
    factor: str, labels: np.ndarray, min_levels: int, notes: list[str]
) -> tuple[str, ...]:
    """Return a factor's sorted levels, after checking that it looks categorical."""
    distinct = set(labels)
    count = len(distinct)
    is_sparse = count > _MAX_NUMERIC_LEVELS and len(labels) < _WARNING_ROWS_PER_LEVEL * count
    is_continuous = is_sparse and all(unit_of(level) == "" for level in distinct)
    binning = f"Bin it, as in data.bins: {{{factor}: 4}} (--bins {factor}=4)."
    if not min_levels <= count <= MAX_LEVELS:
        remedy = binning if is_continuous else "Choose a column of categories."
        raise RecomboError(
            f"The factor {factor} has {count} level(s), such as {labels[0]!r}, and needs "
            f"{min_levels} to {MAX_LEVELS}. {remedy}"
        )
    if is_continuous:
        summary = f"The factor {factor} has {count:,} different numbers in {len(labels):,} rows"
        if len(labels) < _MIN_ROWS_PER_LEVEL * count:
            raise RecomboError(f"{summary}, too many to learn as levels. {binning}")
        notes.append(f"{summary}, and each counts as a level. Is it a measurement? {binning}")
    note_similar_levels(factor, levels := sorted_levels(distinct), notes)
    return levels


def read_filled(
    table: Table, column: str, purpose: str, rows: np.ndarray | None = None
) -> np.ndarray:
    """Return a column's texts, (n_rows,). Each of `rows`, by default every row, needs one."""
    texts = table.texts(table.require(column, purpose))
    rows = np.arange(len(table)) if rows is None else rows
    for row in rows[pd.isna(texts[rows])][:1]:
        raise RecomboError(f"{table.where(row)}: {column} is empty. It is {purpose}, so fill it.")
    return texts


def read_groups(table: Table, setting: str, rows: np.ndarray, notes: list[str]) -> np.ndarray:
    """Return each row's group, (n_rows,). Only rows outside `rows` may have None.

    `setting` is COLUMN or COLUMN:REGEX. The group is the first capture, or else the whole match.
    """
    column, _, expression = setting.partition(":")
    try:
        pattern = re.compile(expression or ".+")
    except re.error as error:
        raise RecomboError(
            f"data.group: {expression} is no regular expression ({error})."
        ) from None
    texts = read_filled(table, column, "named in data.group", rows)
    matches = {text: pattern.search(text) for text in set(texts) - {None}}
    groups = {k: (m and m[min(pattern.groups, 1)]) or _UNMATCHED_GROUP for k, m in matches.items()}
    unmatched = [text for text in texts[rows] if groups[text] == _UNMATCHED_GROUP]
    if len(unmatched) == len(rows):
        raise RecomboError(
            f"data.group: {expression} matches no {column}, such as {unmatched[0]!r}. Correct it."
        )
    if unmatched:
        notes.append(
            f"data.group: {expression} does not match {column} in {len(unmatched)} row(s), such "
            f"as {unmatched[0]!r}. They form one group, so that no subject can cross splits."
        )
    return np.array(list(map(groups.get, texts)), object)


def read_splits(table: Table, column: str, rows: np.ndarray) -> np.ndarray:
    """Return each row's split, (n_rows,): "train", "val" or "test". Checks only `rows`."""
    texts = table.texts(table.require(column, "named in split.column"))
    splits = np.full(len(texts), None)
    for split, words in _SPLITS.items():
        matches = [text for text in set(texts) if re.match(f"(?i)({words})(_|$)", text or "")]
        splits[pd.Series(texts).isin(matches)] = split
    for row in rows[pd.isna(splits[rows])][:1]:
        raise RecomboError(
            f"{table.where(row)}: {column} is {texts[row] or ''!r}. Write train, val or test."
        )
    return splits
