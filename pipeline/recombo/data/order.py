"""Factors whose levels have an order, such as a dose or a size, so that neighbours are alike."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from recombo.core.errors import RecomboError, format_names
from recombo.data.design import numeric_levels
from recombo.data.levels import find_level
from recombo.data.schema import Schema

# By the index of a factor, each of its levels' place in the order.
Ranks = Mapping[int, np.ndarray]
# Two levels are neighbours in any order.
_MIN_LEVELS = 3


def with_order(
    schema: Schema, ordered: Sequence[str] | Mapping[str, Sequence[str]], binned: Sequence[str]
) -> Schema:
    """The schema with the order of `data.ordered`, and that of the `binned` factors."""
    ranks = {name: list(range(len(schema.factors[name]))) for name in binned}
    for name in ordered:
        if name not in schema.factors:
            raise RecomboError(
                f"ordered: {name} is not a factor. They are {format_names(list(schema.factors))}."
            )
        levels = schema.factors[name]
        if isinstance(ordered, Mapping) and ordered[name]:
            ranks[name] = _listed_ranks(name, levels, ordered[name])
        elif (numeric := _numeric_ranks(levels)) is not None:
            ranks.setdefault(name, numeric.tolist())
        elif name not in binned:
            raise RecomboError(
                f"ordered: the levels of {name} are not numbers, so list them in their order, as "
                f"in {{{name}: [first, second, third]}}. They are {format_names(levels, 10)}."
            )
    return replace(schema, ordered=ranks or None)


def _listed_ranks(factor: str, levels: Sequence[str], listed: Sequence[str]) -> list[int]:
    """A listed level that the data lacks still counts as a step between its neighbours."""
    indices = [find_level(name, levels) for name in listed]
    if wrong := [level for index, level in enumerate(levels) if indices.count(index) != 1]:
        raise RecomboError(
            f"ordered: the list for {factor} must have each of its levels once, which it does not "
            f"for {format_names(wrong, 10)}."
        )
    return [indices.index(index) for index in range(len(levels))]


@lru_cache(maxsize=64)
def _numeric_ranks(levels: tuple[str, ...]) -> np.ndarray | None:
    quantities = numeric_levels(levels)
    return np.unique(quantities.values, return_inverse=True)[1] if quantities else None


def level_ranks(schema: Schema) -> Ranks:
    """The orders that a fit may use: the declared ones, and those of any levels that are numbers.

    Numbers may be mere names, so a fit keeps an order only if it predicts left-out combinations.
    """
    ranks, declared = {}, schema.ordered or {}
    for factor, (name, levels) in enumerate(schema.factors.items()):
        found = declared[name] if name in declared else _numeric_ranks(tuple(levels))
        if found is not None and len(levels) >= _MIN_LEVELS:
            ranks[factor] = np.asarray(found)
    return ranks
