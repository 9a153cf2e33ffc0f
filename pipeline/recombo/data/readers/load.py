"""Converts a user's data to samples: checks its labels, its groups and its sides."""

import math
import re
import unicodedata
from collections import defaultdict
from pathlib import Path

import numpy as np

from recombo.core.errors import RecomboError
from recombo.core.settings import Data
from recombo.data.dataset import Dataset
from recombo.data.limits import MAX_FACTORS, MAX_LEVELS, MAX_ROW_VALUES
from recombo.data.readers.cells import label_text, row_ids
from recombo.data.readers.origins import Origin, open_origin
from recombo.data.readers.table import Table
from recombo.data.schema import Samples, Schema, sorted_levels

_RESERVED = {"id", "sources", "input", "split", "repeat", "seen_combination"}
_UNMATCHED = "(unmatched)"
_SIDES = {"training": "train", "valid": "val", "validation": "val", "dev": "val", "testing": "test"}


def load_dataset(data: Data, split_column: str | None, study: Path) -> Dataset:
    assert data.path is not None
    _check_factor_names(data.factors)
    notes: list[str] = []
    named = [*data.factors, *filter(None, [(data.group or "").partition(":")[0], split_column])]
    origin = open_origin(study / Path(data.path).expanduser(), data, named, study, notes)
    table = origin.table
    notes[:0] = table.notes
    texts = {f: _texts(table, table.require(f, "named in data.factors")) for f in data.factors}
    kept = _labelled_rows(origin, texts, data.unlabelled, notes)
    factors = {f: _levels(f, [texts[f][row] or "" for row in kept], notes) for f in data.factors}
    indices = {f: {level: i for i, level in enumerate(levels)} for f, levels in factors.items()}
    labels = np.array(
        [[indices[f][texts[f][row] or ""] for f in factors] for row in kept], np.int64
    )
    ids = np.array(origin.ids or row_ids(table), object)[kept]
    groups = _groups(origin, data.group, kept, notes) if data.group else ids
    sides = _sides(origin, split_column, kept) if split_column else None
    spec, inputs = origin.convert()
    if math.prod(spec.shape) > MAX_ROW_VALUES:
        raise RecomboError(
            f"A row has {math.prod(spec.shape):,} values, and the limit is {MAX_ROW_VALUES:,}. "
            "Choose fewer data.features."
        )
    inputs = inputs if len(kept) == len(inputs) else inputs[kept]
    samples = Samples(Schema(factors, spec), ids, groups[:, None], labels, inputs)
    originals = origin.originals(spec)
    return Dataset(samples, sides, notes, originals and originals[kept])


def _check_factor_names(factors: list[str]) -> None:
    if len(factors) > MAX_FACTORS:
        raise RecomboError(f"data.factors names {len(factors)}, and the limit is {MAX_FACTORS}.")
    derived = {f"{factor}_{suffix}" for factor in factors for suffix in ("pred", "confidence")}
    for factor in factors:
        if factor in _RESERVED | derived:
            raise RecomboError(
                f"data.factors: {factor} is the name of a column in recombo's outputs. Write it "
                f"as {factor.capitalize()} (headers match in any letter case), or rename it."
            )


def _texts(table: Table, column: str) -> list[str | None]:
    return [label_text(cell) for cell in table.columns[column]]


def _labelled_rows(
    origin: Origin, texts: dict[str, list[str | None]], unlabelled: str, notes: list[str]
) -> list[int]:
    gaps = {row: f for f, cells in texts.items() for row, text in enumerate(cells) if text is None}
    examples = "; ".join(f"{origin.where(row)} ({gaps[row]})" for row in sorted(gaps)[:3])
    if len(gaps) == len(origin.table):
        raise RecomboError(f"No row has a label for every factor: {examples}. Check data.factors.")
    if gaps and unlabelled == "refuse":
        raise RecomboError(
            f"{len(gaps)} row(s) lack a label: {examples}. "
            "Label them, or set data.unlabelled: skip."
        )
    if gaps:
        notes.append(f"Skipped {len(gaps)} row(s) that lack a label, such as {examples}.")
    return [row for row in range(len(origin.table)) if row not in gaps]


def _levels(factor: str, labels: list[str], notes: list[str]) -> tuple[str, ...]:
    levels = sorted_levels(labels)
    if not 2 <= len(levels) <= MAX_LEVELS:
        raise RecomboError(
            f"The factor {factor} has {len(levels)} level(s), such as {levels[0]!r}, and needs "
            f"2 to {MAX_LEVELS}. Choose a column of categories, or bin its values."
        )
    spellings = defaultdict(list)
    for level in levels:
        is_number = re.fullmatch(r"\d{1,12}([.,]\d+)?", level)
        plain = unicodedata.normalize("NFKC", level).casefold().rstrip(".")
        spellings[float(level.replace(",", ".")) if is_number else plain].append(level)
    for alike in spellings.values():
        if len(alike) > 1:
            how = "case" if len(set(map(str.casefold, alike))) == 1 else "how they are written"
            notes.append(
                f"{factor} has levels that differ only by {how}: {' and '.join(alike)}. "
                "They count as different levels."
            )
    return levels


def _groups(origin: Origin, setting: str, kept: list[int], notes: list[str]) -> np.ndarray:
    column, _, expression = setting.partition(":")
    try:
        pattern = re.compile(expression or ".+")
    except re.error as error:
        raise RecomboError(
            f"data.group: {expression} is not a regular expression ({error})."
        ) from None
    texts = _texts(origin.table, origin.table.require(column, "named in data.group"))
    groups, unmatched = [], []
    for row in kept:
        if not (text := texts[row]):
            raise RecomboError(f"{origin.where(row)}: {column} is empty. Give each row its group.")
        match = pattern.search(text)
        group = match and match.group(min(pattern.groups, 1))
        groups.append(group or _UNMATCHED)
        if not group:
            unmatched.append(text)
    if len(unmatched) == len(kept):
        raise RecomboError(
            f"data.group: {expression} matches no {column}, such as {unmatched[0]!r}. Mend it."
        )
    if unmatched:
        notes.append(
            f"data.group: {expression} does not match {column} in {len(unmatched)} row(s), such "
            f"as {unmatched[0]!r}. They form one group, so that no subject can cross splits."
        )
    return np.array(groups, object)


def _sides(origin: Origin, column: str, kept: list[int]) -> np.ndarray:
    texts = _texts(origin.table, origin.table.require(column, "named in split.column"))
    sides = []
    for row in kept:
        word = (texts[row] or "").lower().partition("_")[0]
        sides.append(_SIDES.get(word, word))
        if sides[-1] not in ("train", "val", "test"):
            raise RecomboError(
                f"{origin.where(row)}: {column} is {texts[row] or ''!r}. Write train, val or test."
            )
    return np.array(sides, object)
