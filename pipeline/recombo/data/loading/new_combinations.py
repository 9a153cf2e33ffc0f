"""Converts the combinations that a user asks an outcome model about."""

import math
import re
from collections.abc import Sequence
from warnings import warn

import numpy as np

from recombo.core.errors import RecomboError, did_you_mean, nfkc_casefold
from recombo.data.design import Design
from recombo.data.limits import MAX_LEVELS
from recombo.data.readers.combinations import (
    match_levels,
    read_level_names,
)
from recombo.data.readers.table import Table, format_names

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
