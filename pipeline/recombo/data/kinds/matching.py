"""Matches the columns of a new table or array to those that a model was trained on."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from recombo.core.errors import RecomboError
from recombo.data.columns import Column, columns_of, feature_names, has_named_columns
from recombo.data.readers.source import Source
from recombo.data.readers.table import Table, deduplicate_names, format_names
from recombo.data.schema import InputSpec

# An array that has less than this share of a model's features is other data, not filtered data.
_MIN_SHARE_PRESENT = 0.5


def match_table(table: Table, spec: InputSpec, notes: list[str]) -> list[Column]:
    """Return the model's columns, in training order, under the names that they have in `table`.

    Only a column of categories may be absent. It keeps its name, and counts as empty.
    """
    columns = columns_of(spec)
    present = set(table.names) - set(table.repeated)
    if not has_named_columns(spec) and table.names == list(map(str, range(spec.shape[0]))):
        return list(map(Column, table.names))
    if not present.issuperset(column.name for column in columns):
        for names in _name_lists(feature_names(spec), spec.options.get("reading", {})):
            if present.issuperset(names):
                return list(map(Column, names))
    absent = [
        column.name for column in columns if column.categories and not table.find(column.name)
    ]
    if len(absent) == len(columns):
        absent = []
    _note_absent(table.name, absent, notes)
    return [
        column
        if column.name in present or column.name in absent
        else replace(column, name=table.require(column.name, "a feature of the model"))
        for column in columns
    ]


def match_array(source: Source, spec: InputSpec) -> np.ndarray | None:
    """Return the array's column for each feature, or -1 if it is absent. None keeps their order."""
    expected = feature_names(spec)
    if source.array_names and has_named_columns(spec):
        indices = _best_match(
            _name_lists(expected, spec.options.get("reading", {})),
            _name_lists(source.array_names, source.reading),
        )
    else:
        columns = columns_of(spec)
        is_number = np.repeat([not c.categories for c in columns], [c.width for c in columns])
        if is_number.all() or source.array.shape[1:] != (is_number.sum(),):
            return None
        # An array of numbers cannot hold the categories.
        indices = np.where(is_number, is_number.cumsum() - 1, -1)
    absent = [expected[index] for index in np.flatnonzero(indices < 0)]
    if source.array_names and len(absent) > (1 - _MIN_SHARE_PRESENT) * len(expected):
        raise RecomboError(
            f"{source.name} lacks the model's features {format_names(absent, 5)}, and has "
            f"{format_names(source.array_names, 5)}. Name them as in training."
        )
    _note_absent(source.name, absent, source.notes)
    return None if np.array_equal(indices, np.arange(source.array.shape[1])) else indices


def _name_lists(names: Sequence[str], reading: dict[str, list[list[str]]]) -> list[Sequence[str]]:
    """Return the features' names, and then their other names, such as gene ids."""
    return [names, *(deduplicate_names(aliases)[0] for aliases in reading.get("aliases", ()))]


def _best_match(
    expected_lists: list[Sequence[str]], given_lists: list[Sequence[str]]
) -> np.ndarray:
    """Match by the pair of name lists that agree most. The first pair wins a tie."""
    best = np.full(len(expected_lists[0]), -1)
    best_score = 0
    for given in given_lists:
        positions = {name: index for index, name in enumerate(given)}
        for expected in expected_lists:
            indices = np.array([positions.get(name, -1) for name in expected])
            # A repeated name, "a" and "a (2)", matches only by its order, so unique ids are better.
            score = (indices >= 0).sum() - sum(name.endswith(" (2)") for name in given) / len(given)
            if score > best_score:
                best, best_score = indices, score
    return best


def _note_absent(name: str, absent: list[str], notes: list[str]) -> None:
    if absent:
        notes.append(
            f"{name} lacks {len(absent)} of the model's features, which count as empty: "
            f"{format_names(absent, 10)}."
        )
