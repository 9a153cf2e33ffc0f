"""Reads tables of combinations: those to predict, and those that are `possible`."""

import math
import re
from collections.abc import Sequence
from typing import Any
from warnings import warn

import numpy as np

from recombo.core.errors import RecomboError, did_you_mean, nfkc_casefold
from recombo.data.design import Design
from recombo.data.levels import find_level
from recombo.data.limits import MAX_LEVELS
from recombo.data.possible import Possible
from recombo.data.readers.combinations import (
    factor_columns,
    match_levels,
    open_table,
    read_level_names,
)
from recombo.data.readers.table import Request, Table, format_names
from recombo.data.schema import Schema

_HOW_TO_ADD_A_LEVEL = (
    "To predict a level that was never measured, fit with `descriptors` that include it, or with "
    "a row that has it and an empty outcome."
)


def read_combinations(
    table: Table, design: Design, factors: Sequence[int] | None = None, adds_levels: bool = False
) -> tuple[Design, np.ndarray]:
    """The (rows, factors) level indices, and `design` with the levels that they add to it.

    Any number is a level of a numeric factor. Another unknown name is an error, unless
    `adds_levels`.
    """
    columns = []
    for index in range(len(design.level_counts)) if factors is None else factors:
        factor, levels = list(design.schema.factors.items())[index]
        names, quantities = read_level_names(table, factor), design.quantities[index]
        indices, unknown = match_levels(names, levels, quantities)
        spellings = set(map(_letters_and_digits, levels))
        for name in unknown:
            if quantities:
                is_allowed = not math.isnan(quantities.value_of(name))
            else:
                is_allowed = adds_levels and _letters_and_digits(name) not in spellings
            if not is_allowed:
                remedy = f"Give a number, as in {levels[0]}." if quantities else _HOW_TO_ADD_A_LEVEL
                raise RecomboError(
                    f"{table.where(list(names).index(name))}: {name!r:.80} is not a level of "
                    f"{factor}.{did_you_mean(name, levels)} {remedy}"
                )
        if unknown and not quantities:
            if len(levels) + len(unknown) > MAX_LEVELS:
                raise RecomboError(
                    f"{table.name} gives {factor} more than {MAX_LEVELS:,} levels. List fewer."
                )
            warn(
                f"{table.name} has levels of {factor} that the model knows nothing about, so each "
                f"is predicted as an average one: {format_names(unknown, 5)}.",
                stacklevel=4,
            )
        design = design.with_levels(index, unknown)
        columns.append(indices)
    return design, np.stack(columns, axis=1)


def _letters_and_digits(name: str) -> str:
    """What is left of a name without case, spaces, hyphens and underscores between its words."""
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", "", nfkc_casefold(name))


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
