"""Reads a `possible` table: the combinations that can occur."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from recombo.core.errors import RecomboError, did_you_mean
from recombo.data.design import Design
from recombo.data.levels import find_level
from recombo.data.loading.new_combinations import read_combinations
from recombo.data.possible import Possible
from recombo.data.readers.combinations import factor_columns, open_table, read_level_names
from recombo.data.readers.request import Request
from recombo.data.readers.table import Table
from recombo.data.schema import Schema


def read_possible(given: Any, schema: Schema) -> Possible:
    """For a classifier, which cannot name a level that its data lacks."""
    table, factors = _open(given, schema, ignored=())
    columns = [_level_indices(table, *list(schema.factors.items())[factor]) for factor in factors]
    return _as_possible(np.stack(columns, 1), factors, schema)


def read_possible_for_outcomes(given: Any, design: Design) -> tuple[Design, Possible]:
    """The table may add levels to the design, since it lists what is yet to be measured."""
    table, factors = _open(given, design.schema, ignored=design.outcomes)
    design, listed = read_combinations(table, design, factors, adds_levels=True)
    return design, _as_possible(listed, factors, design.schema)


def _open(given: Any, schema: Schema, ignored: Sequence[str]) -> tuple[Table, list[int]]:
    """The table, and the indices of the factors that it has."""
    table = open_table(given, "possible", Request(list(schema.factors), for_prediction=True))
    factors = factor_columns(table, list(schema.factors), ignored)
    unordered = set(schema.unordered.factors)
    if unordered & set(factors) and not unordered <= set(factors):
        raise RecomboError(
            f"{table.name} needs all of {' and '.join(schema.unordered_names)} or none."
        )
    return table, factors


def _level_indices(table: Table, factor: str, levels: Sequence[str]) -> np.ndarray:
    names = read_level_names(table, factor)
    indices = {level: index for index, level in enumerate(levels)}
    for row, name in enumerate(names):
        if name not in indices:
            if (index := find_level(name, levels)) is None:
                raise RecomboError(
                    f"{table.where(row)}: {name!r:.80} is not a level of {factor}."
                    f"{did_you_mean(name, levels)} A model can only predict the levels of its "
                    "training data."
                )
            indices[name] = index
    return np.array([indices[name] for name in names], np.int64)


def _as_possible(listed: np.ndarray, factors: list[int], schema: Schema) -> Possible:
    labels = np.zeros((len(listed), len(schema.factors)), np.int64)
    labels[:, factors] = listed
    combinations = np.unique(schema.unordered.canonical(labels)[:, factors], axis=0)
    return Possible(tuple(factors), combinations)
