"""A table's factors, groups and sides, checked before any input is converted."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from recombo.core.errors import RecomboError
from recombo.core.settings import Data
from recombo.data.levels import binned
from recombo.data.limits import MAX_FACTORS, MAX_LEVELS
from recombo.data.readers.features import feature_blocks
from recombo.data.readers.numeric import decimal_mark, number_in
from recombo.data.readers.source import Source
from recombo.data.readers.table import Table
from recombo.data.schema import sorted_levels

_RESERVED = {"id", "sources", "input", "split", "repeat", "seen_combination"}
_UNMATCHED = "(unmatched)"
_SIDES = {"training": "train", "valid": "val", "validation": "val", "dev": "val", "testing": "test"}
# So many numbers, with so few rows each, are a measurement and not a set of levels.
_MANY_NUMBERS, _FEW_ROWS, _TOO_FEW_ROWS = 30, 10, 2


def check_factor_names(factors: Sequence[str]) -> None:
    if len(factors) > MAX_FACTORS:
        raise RecomboError(f"data.factors names {len(factors)}, and the limit is {MAX_FACTORS}.")
    derived = {f"{factor}_{suffix}" for factor in factors for suffix in ("pred", "confidence")}
    for factor in factors:
        if factor in _RESERVED | derived:
            raise RecomboError(
                f"data.factors: {factor} is the name of a column in recombo's outputs. Write it "
                f"as {factor.capitalize()} (headers match in any letter case), or rename it."
            )


def read_labels(
    source: Source, table: Table, data: Data, least_levels: int, notes: list[str]
) -> tuple[dict[str, tuple[str, ...]], np.ndarray]:
    """The levels of the fully labelled rows, and every row's indices, with -1 for any other."""
    texts = {factor: _texts(table, factor, data) for factor in data.modelled}
    gaps = np.stack([np.equal(own, None) for own in texts.values()], 1)  # type: ignore[call-overload]
    lacking, is_whole = np.flatnonzero(gaps.any(1)), ~gaps.any(1)
    examples = "; ".join(
        f"{source.where(r)} ({data.modelled[gaps[r].argmax()]})" for r in lacking[:3]
    )
    if not is_whole.any():
        raise RecomboError(f"No row has a label for every factor: {examples}. Check data.factors.")
    if len(lacking) and data.unlabelled == "refuse":
        raise RecomboError(
            f"{len(lacking)} row(s) lack a label: {examples}. "
            "Label them, or set data.unlabelled: skip."
        )
    if len(lacking):
        notes.append(
            f"Skipped {len(lacking)} row(s) that lack a label, such as {examples}. Those that have "
            "another label still teach a model that is fitted on everything."
        )
    factors = {f: _levels(f, own[is_whole], least_levels, notes) for f, own in texts.items()}
    labels = np.empty(gaps.shape, np.int64)
    for k, (factor, levels) in enumerate(factors.items()):
        indices = {level: at for at, level in enumerate(levels)}
        labels[:, k] = np.fromiter((indices.get(t, -1) for t in texts[factor]), np.int64, len(gaps))
    return factors, labels


def _texts(table: Table, factor: str, data: Data) -> np.ndarray:
    column = table.require(
        factor, f"named in data.{'factors' if factor in data.factors else 'nuisance'}"
    )
    if factor not in data.bins:
        return table.texts(column)
    mark = decimal_mark(table, [column]) if data.decimal == "auto" else data.decimal
    values = np.concatenate([*feature_blocks(table, {column: 1}, mark or ".")])[:, 0]
    return binned(values, data.bins[factor])


def _levels(factor: str, labels: np.ndarray, least: int, notes: list[str]) -> tuple[str, ...]:
    distinct, mend = set(labels), f"Bin it, as in data.bins: {{{factor}: 4}} (--bins {factor}=4)."
    is_many = len(distinct) > _MANY_NUMBERS and len(labels) < _FEW_ROWS * len(distinct)
    is_measured = is_many and all(np.isfinite(number_in(level, ".,")) for level in distinct)
    if not least <= len(distinct) <= MAX_LEVELS:
        raise RecomboError(
            f"The factor {factor} has {len(distinct)} level(s), such as {labels[0]!r}, and needs "
            f"{least} to {MAX_LEVELS}. {mend if is_measured else 'Choose a column of categories.'}"
        )
    if is_measured:
        found = (
            f"The factor {factor} has {len(distinct):,} different numbers in {len(labels):,} rows"
        )
        if len(labels) < _TOO_FEW_ROWS * len(distinct):
            raise RecomboError(f"{found}, too many to learn as levels. {mend}")
        notes.append(f"{found}, and each counts as a level. Is it a measurement? {mend}")
    levels, spellings = sorted_levels(distinct), defaultdict(list)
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


def read_groups(
    source: Source, table: Table, setting: str, kept: np.ndarray, notes: list[str]
) -> np.ndarray:
    """Only a row that is not `kept` may lack its group, and then has None."""
    column, _, expression = setting.partition(":")
    try:
        pattern = re.compile(expression or ".+")
    except re.error as error:
        raise RecomboError(
            f"data.group: {expression} is not a regular expression ({error})."
        ) from None
    texts = table.texts(table.require(column, "named in data.group"))
    if (empty := next((row for row in kept if not texts[row]), None)) is not None:
        raise RecomboError(f"{source.where(empty)}: {column} is empty. Give each row its group.")
    matches = {text: pattern.search(text) for text in set(texts) - {None}}
    groups = {t: (m and m.group(min(pattern.groups, 1))) or _UNMATCHED for t, m in matches.items()}
    unmatched = [text for text in texts[kept] if groups[text] == _UNMATCHED]
    if len(unmatched) == len(kept):
        raise RecomboError(
            f"data.group: {expression} matches no {column}, such as {unmatched[0]!r}. Mend it."
        )
    if unmatched:
        notes.append(
            f"data.group: {expression} does not match {column} in {len(unmatched)} row(s), such "
            f"as {unmatched[0]!r}. They form one group, so that no subject can cross splits."
        )
    return np.array(list(map(groups.get, texts)), object)


def read_sides(source: Source, table: Table, column: str, kept: np.ndarray) -> np.ndarray:
    texts = table.texts(table.require(column, "named in split.column"))
    words = {text: (text or "").lower().partition("_")[0] for text in set(texts)}
    sides = np.array([_SIDES.get(words[text], words[text]) for text in texts], object)
    for row in kept:
        if sides[row] not in ("train", "val", "test"):
            raise RecomboError(
                f"{source.where(row)}: {column} is {texts[row] or ''!r}. Write train, val or test."
            )
    return sides
