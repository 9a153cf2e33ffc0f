"""Reads and checks a table's labels, groups, sessions and splits, before any input is converted."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from recombo.core.errors import RecomboError, did_you_mean
from recombo.core.sections import Data
from recombo.data.columns import Column
from recombo.data.levels import bin_values, note_similar_levels
from recombo.data.limits import MAX_FACTORS, MAX_LEVELS
from recombo.data.parquet import SESSION_COLUMN
from recombo.data.readers.features import feature_blocks
from recombo.data.readers.numeric import BOTH_MARKS, decimal_mark, parse_number
from recombo.data.readers.source import Source
from recombo.data.readers.table import Table, format_names, normalize_name
from recombo.data.schema import sorted_levels
from recombo.data.unordered import Unordered

_RESERVED_COLUMNS = {
    "id",
    "sources",
    "input",
    "split",
    "repeat",
    "seen_combination",
    SESSION_COLUMN,
}
_UNMATCHED_GROUP = "(unmatched)"
_SPLIT_ALIASES = {
    "training": "train",
    "valid": "val",
    "validation": "val",
    "dev": "val",
    "testing": "test",
}
# A numeric factor with more levels than this, and few rows per level, is probably continuous.
_MAX_NUMERIC_LEVELS = 30
# Such a factor gets a note below the first number of rows per level, and an error below the second.
_WARNING_ROWS_PER_LEVEL = 10
_MIN_ROWS_PER_LEVEL = 2


def check_factor_names(factors: Sequence[str]) -> None:
    """Raise an error if there are too many factors, or one is named like an output column."""
    if len(factors) > MAX_FACTORS:
        raise RecomboError(f"data.factors names {len(factors)}, and the limit is {MAX_FACTORS}.")
    derived = {f"{factor}_{suffix}" for factor in factors for suffix in ("pred", "confidence")}
    for factor in factors:
        if factor in _RESERVED_COLUMNS | derived:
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
    source: Source, table: Table, data: Data, min_levels: int, notes: list[str]
) -> tuple[dict[str, tuple[str, ...]], np.ndarray]:
    """Return each factor's levels, and the labels as level indices, (n_rows, n_factors).

    Levels come from the fully labelled rows only. A missing label, or any other level, is -1.
    """
    texts, is_complete = read_level_columns(source, table, data, notes)
    factors = {}
    labels = np.empty((len(is_complete), len(texts)), np.int64)
    for index, (factor, column) in enumerate(texts.items()):
        sharing = data.unordered if factor in data.unordered else [factor]
        listed = np.concatenate([texts[name][is_complete] for name in sharing])
        factors[factor] = _find_levels(factor, listed, min_levels, notes)
        codes = {level: code for code, level in enumerate(factors[factor])}
        labels[:, index] = [codes.get(text, -1) for text in column]
    return factors, labels


def find_unordered(
    factors: dict[str, tuple[str, ...]], labels: np.ndarray, data: Data
) -> Unordered:
    """Describe `data.unordered`, given each factor's levels and the complete rows' labels."""
    if not data.unordered:
        return Unordered()
    indices = [index for index, name in enumerate(factors) if name in data.unordered]
    return Unordered.of(indices, labels, len(factors[data.unordered[0]]))


def read_level_columns(
    source: Source, table: Table, data: Data, notes: list[str]
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return each factor's (n_rows,) of level names, and a mask of the rows that have them all."""
    texts = {factor: _read_factor(table, factor, data) for factor in data.all_factor_names}
    is_missing = np.stack([np.equal(column, None) for column in texts.values()], axis=1)  # type: ignore[call-overload]
    is_complete = ~is_missing.any(axis=1)
    incomplete_rows = np.flatnonzero(~is_complete)
    examples = "; ".join(
        f"{source.where(row)} ({data.all_factor_names[is_missing[row].argmax()]})"
        for row in incomplete_rows[:3]
    )
    if not is_complete.any():
        raise RecomboError(f"No row has a label for every factor: {examples}. Check data.factors.")
    if len(incomplete_rows):
        if data.unlabelled == "refuse":
            raise RecomboError(
                f"{len(incomplete_rows)} row(s) lack a label: {examples}. "
                "Label them, or set data.unlabelled: skip."
            )
        advice = "Partly labelled rows are still used when a model is fitted on all the data."
        if data.outcome or data.unordered:
            advice = "If an empty cell means that nothing was added, write a level such as none."
        notes.append(
            f"Skipped {len(incomplete_rows)} row(s) that lack a label, such as {examples}. {advice}"
        )
    return texts, np.asarray(is_complete)


def _read_factor(table: Table, factor: str, data: Data) -> np.ndarray:
    """Read a factor's labels as strings, (n_rows,), binned if data.bins asks for that."""
    setting = next(key for key in ("known", "nuisance", "factors") if factor in getattr(data, key))
    column = table.require(factor, f"named in data.{setting}")
    if factor not in data.bins:
        return table.texts(column)
    mark = decimal_mark(table, [column]) if data.decimal == "auto" else data.decimal
    values = np.concatenate(list(feature_blocks(table, [Column(column)], mark or ".", [])))[:, 0]
    return bin_values(values, data.bins[factor])


def _find_levels(
    factor: str, labels: np.ndarray, min_levels: int, notes: list[str]
) -> tuple[str, ...]:
    """Return a factor's sorted levels, after checking that it looks categorical."""
    distinct = set(labels)
    n_levels = len(distinct)
    looks_continuous = (
        n_levels > _MAX_NUMERIC_LEVELS
        and len(labels) < _WARNING_ROWS_PER_LEVEL * n_levels
        and all(np.isfinite(parse_number(level, BOTH_MARKS)) for level in distinct)
    )
    if looks_continuous:
        remedy = f"Bin it, as in data.bins: {{{factor}: 4}} (--bins {factor}=4)."
    else:
        remedy = "Choose a column of categories."
    if not min_levels <= n_levels <= MAX_LEVELS:
        raise RecomboError(
            f"The factor {factor} has {n_levels} level(s), such as {labels[0]!r}, and needs "
            f"{min_levels} to {MAX_LEVELS}. {remedy}"
        )
    if looks_continuous:
        summary = f"The factor {factor} has {n_levels:,} different numbers in {len(labels):,} rows"
        if len(labels) < _MIN_ROWS_PER_LEVEL * n_levels:
            raise RecomboError(f"{summary}, too many to learn as levels. {remedy}")
        notes.append(f"{summary}, and each counts as a level. Is it a measurement? {remedy}")
    levels = sorted_levels(distinct)
    note_similar_levels(factor, levels, notes)
    return levels


def read_groups(
    source: Source, table: Table, setting: str, used_rows: np.ndarray, notes: list[str]
) -> np.ndarray:
    """Return each row's group, (n_rows,). Only rows outside `used_rows` may have None.

    `setting` is COLUMN or COLUMN:REGEX. The group is the regular expression's first capture
    group, or its whole match if it has none.
    """
    column, _, expression = setting.partition(":")
    try:
        pattern = re.compile(expression or ".+")
    except re.error as error:
        raise RecomboError(
            f"data.group: {expression} is not a regular expression ({error})."
        ) from None
    texts = table.texts(table.require(column, "named in data.group"))
    for row in used_rows:
        if not texts[row]:
            raise RecomboError(f"{source.where(row)}: {column} is empty. Give each row its group.")
    groups = {}
    for text in set(texts) - {None}:
        match = pattern.search(text)
        group = match.group(1 if pattern.groups else 0) if match else None
        groups[text] = group or _UNMATCHED_GROUP
    unmatched = [text for text in texts[used_rows] if groups[text] == _UNMATCHED_GROUP]
    if len(unmatched) == len(used_rows):
        raise RecomboError(
            f"data.group: {expression} matches no {column}, such as {unmatched[0]!r}. Correct it."
        )
    if unmatched:
        notes.append(
            f"data.group: {expression} does not match {column} in {len(unmatched)} row(s), such "
            f"as {unmatched[0]!r}. They form one group, so that no subject can cross splits."
        )
    return np.array(list(map(groups.get, texts)), object)


def read_sessions(source: Source, table: Table, column: str, used_rows: np.ndarray) -> np.ndarray:
    """Return each row's session, (n_rows,). Only rows outside `used_rows` may have None."""
    texts = table.texts(table.require(column, "named in data.session"))
    for row in used_rows:
        if not texts[row]:
            raise RecomboError(
                f"{source.where(row)}: {column} is empty. Give each row its session."
            )
    return texts


def read_splits(source: Source, table: Table, column: str, used_rows: np.ndarray) -> np.ndarray:
    """Return each row's split, (n_rows,): "train", "val" or "test". Checks only `used_rows`."""
    texts = table.texts(table.require(column, "named in split.column"))
    prefixes = {text: (text or "").lower().partition("_")[0] for text in set(texts)}
    splits = np.array(
        [_SPLIT_ALIASES.get(prefixes[text], prefixes[text]) for text in texts], object
    )
    for row in used_rows:
        if splits[row] not in ("train", "val", "test"):
            raise RecomboError(
                f"{source.where(row)}: {column} is {texts[row] or ''!r}. Write train, val or test."
            )
    return splits
