"""Picks a table's feature columns, and joins them into rows of numbers."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from recombo.core.errors import RecomboError
from recombo.data.readers import numeric
from recombo.data.readers.cells import cell_text, texts_of
from recombo.data.readers.table import Part, Table, folded, listed, matching

LARGEST = float(np.finfo(np.float32).max)
_ROW_NAMES = re.compile(r"id|index|row_?id|rownames|level_0|unnamed: \d+(\.\d+)?|\.\.\.\d+")
_SURVEYED_ROWS = 1000
_LEAST_COUNTED_ROWS = 20


@dataclass
class _Survey:
    present: int = 0
    numbers: int = 0
    lists: int = 0
    width: int = 0

    @property
    def is_feature(self) -> bool:
        """A few stray cells are errors, not a reason to leave the column out."""
        return 0 < self.present <= max(2 * self.numbers, self.lists / 0.9)


def feature_widths(
    table: Table, globs: Sequence[str] | None, taken: Sequence[str], notes: list[str]
) -> dict[str, int]:
    """The values a row of each feature column. `taken` names labels, groups and splits."""
    labels = set(map(table.find, taken))
    names = [name for name in table.names if name not in labels]
    if globs:
        names = matching(names, globs, table.name)
    elif counters := _row_names(table, names):
        notes.append(f"Row names, so not features: {listed(counters)}.")
        names = [name for name in names if name not in counters]
    surveys = _surveyed(table, names, max(1, len(table) // _SURVEYED_ROWS))
    if len(table) > _SURVEYED_ROWS:
        surveys |= _surveyed(table, [name for name in names if not surveys[name].present], 1)
    others = [] if globs else [name for name in names if not surveys[name].is_feature]
    if len(others) == len(names):
        raise RecomboError(
            f"{table.name} has no numeric or list column to use as a feature. "
            "If the input is a column of text, name it in data.text (--text)."
        )
    if others:
        notes.append(f"Not numeric, so not features: {listed(others)}.")
    for name in others:
        del surveys[name]
    table.refuse_repeats(surveys)
    return {name: own.width if own.lists > own.numbers else 1 for name, own in surveys.items()}


def has_features(table: Table, names: list[str]) -> bool:
    surveys = _surveyed(table, names, max(1, len(table) // _SURVEYED_ROWS))
    return any(survey.is_feature for survey in surveys.values())


def _row_names(table: Table, names: list[str]) -> list[str]:
    found = [n for n in names if n in table.indices or _ROW_NAMES.fullmatch(folded(n))]
    # A saved index may have any name, but it stands first and counts the rows.
    first = table.names[0]
    if first in names and first not in found and len(table) >= _LEAST_COUNTED_ROWS:
        start = None
        for before, part in table.parts([first]):
            starts = numeric.numbers_of(part[first], ".") - before - np.arange(len(part[first]))
            start = starts[0] if start is None else start
            if start not in (0, 1) or (starts != start).any():
                return found
        return [first, *found]
    return found


def _surveyed(table: Table, names: list[str], step: int) -> dict[str, _Survey]:
    surveys = {name: _Survey() for name in names}
    for before, part in table.parts(names):
        rows = np.arange(-before % step, len(part[names[0]]), step)
        if not len(rows):
            continue
        block = numeric.number_block(list(part.values()), numeric.EITHER_MARK, rows)
        counts = zip((~np.isnan(block)).sum(0), np.isfinite(block).sum(0), strict=True)
        for (name, survey), (present, numbers) in zip(surveys.items(), counts, strict=True):
            survey.present += present
            survey.numbers += numbers
            if numbers < present:
                cells = part[name].take(rows)
                survey.width = survey.width or numeric.usual_length(cells)
                values = numeric.vectors_of(cells, survey.width or 1)
                survey.lists += (np.isfinite(values).any(1) & ~np.isinf(values).any(1)).sum()
    return surveys


def feature_blocks(table: Table, widths: dict[str, int], mark: str) -> Iterator[np.ndarray]:
    """float64 (rows, values), with NaN for each gap."""
    names, sizes = list(widths), np.array(list(widths.values()))
    owners, singles = np.arange(len(names)).repeat(sizes), np.flatnonzero(sizes == 1)
    starts = sizes.cumsum() - sizes
    for before, part in table.parts(names):
        block = np.full((len(part[names[0]]), len(owners)), np.inf)
        if len(singles):
            block[:, starts[singles]] = numeric.number_block(
                [part[names[k]] for k in singles], mark
            )
        # What is no number may be a list.
        for k in np.unique(owners[np.isinf(block).any(0)]):
            own = block[:, starts[k] : starts[k] + sizes[k]]
            np.copyto(own, numeric.vectors_of(part[names[k]], int(sizes[k])), where=np.isinf(own))
        if len(bad := np.argwhere(np.abs(block) > LARGEST)):
            row, name = int(bad[0, 0]), names[owners[bad[0, 1]]]
            complaint = _complaint(part, name, row, widths[name], mark)
            raise RecomboError(f"{table.where(before + row)}: {name} {complaint}")
        yield block


def _complaint(part: Part, name: str, row: int, width: int, mark: str) -> str:
    if width > 1:
        return f"should be a flat list of {width} finite numbers, as it is in other rows."
    text, other = texts_of(part[name][row : row + 1], cell_text, name)[0], ".,"[mark == "."]
    if abs(numeric.number_in(text, other)) <= LARGEST:
        return (
            f"is {text!r}, with a {numeric.MARK_NAMES[other]}, but the table is read with a "
            f"{numeric.MARK_NAMES[mark]}. Use one, or see data.decimal."
        )
    return (
        f"is {text[:40]!r}, which is not a finite number. Mend it, empty the cell, or leave the "
        "column out of the settings."
    )
