"""Reads tables of combinations: those to predict, and those that are `possible`."""

import math
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from warnings import warn

import numpy as np
import pandas as pd

from recombo.core.errors import RecomboError, did_you_mean, format_names, nfkc_casefold, similarity
from recombo.data.design import Design, Quantities, match_levels
from recombo.data.holes import Possible
from recombo.data.readers.labels import read_filled
from recombo.data.readers.non_data import find_index_columns, without_non_data
from recombo.data.readers.objects import as_frame, has_column_names
from recombo.data.readers.table import Request, Table, frame_table
from recombo.data.readers.table_files import read_table
from recombo.data.schema import MAX_LEVELS, Schema

# A column whose name is this similar to an absent factor's is taken for a misspelling.
_MIN_SIMILARITY = 0.6
_NEVER_MEASURED = (
    "To predict a level that was never measured, fit with `descriptors` that include it, or with "
    "a row that has it and an empty outcome."
)
_NEVER_TRAINED = (
    "A model predicts the levels of its training data, and further ones only if it was fitted "
    "with a prompt and a table that names them."
)


def open_table(rows: Any, name: str, schema: Schema, sheet: str | None = None) -> Table:
    """Opens a path, or what `as_frame` takes. Unnamed columns are the factors."""
    factors, levels = list(schema.factors), set[str]().union(*schema.factors.values())
    if isinstance(rows, str | os.PathLike):
        request = Request(factors, sheet=sheet, for_prediction=True, levels=levels)
        table = read_table(Path(rows).expanduser(), request)
        for note in table.left_out:
            warn(note, stacklevel=4)
        return table
    is_one_row = isinstance(rows, pd.Series) and set(factors) <= set(rows.index)
    frame = as_frame([rows.to_dict()] if is_one_row else rows, name)
    if not has_column_names(frame):
        if frame.shape[1] != len(factors):
            raise RecomboError(
                f"{name} has {frame.shape[1]} unnamed column(s), and should have {len(factors)}: "
                f"{format_names(factors)}."
            )
        frame = frame.set_axis(factors, axis=1)
    return without_non_data(frame_table(frame, name), levels, may_drop=False)


def _match_column(
    table: Table,
    column: str,
    levels: Sequence[str],
    quantities: Quantities | None = None,
    refusal: str | None = None,
) -> tuple[np.ndarray, list[str]]:
    """The level index of each row, and the new levels, which are numbered after `levels`.

    Any number is a level of a numeric factor. For another factor, a new name is an error if it is
    a misspelt level, or if there is a `refusal`, which is the remedy to give.
    """
    names = read_filled(table, column, "a factor")
    indices, unknown = match_levels(names, levels, quantities)
    spellings = set(map(_letters_and_digits, levels))
    for name in unknown:
        if quantities:
            is_wrong = math.isnan(quantities.value_of(name))
            remedy = f"Give a number, as in {levels[0]}."
        else:
            is_wrong = refusal is not None or _letters_and_digits(name) in spellings
            remedy = refusal or "Spell it as the data does."
        if is_wrong:
            raise RecomboError(
                f"{table.where(list(names).index(name))}: {name!r:.80} is not a level of {column}."
                f"{did_you_mean(name, levels)} {remedy}"
            )
    if not quantities and len(levels) + len(unknown) > MAX_LEVELS:
        raise RecomboError(f"{table.name} gives {column} more than {MAX_LEVELS:,} levels.")
    return indices, unknown


def read_combinations(
    table: Table, design: Design, possible: dict[int, str] | None = None
) -> tuple[Design, np.ndarray]:
    """The (rows, factors) level indices, and `design` with the levels that they add to it.

    Only a table of what is possible may add levels that are not numbers. For that, `possible` has
    the column of each factor that it lists.
    """
    labels, refusal = [], None if possible else _NEVER_MEASURED
    for index, column in (possible or dict(enumerate(design.schema.factors))).items():
        levels, quantities = list(design.schema.factors.values())[index], design.quantities[index]
        indices, unknown = _match_column(table, column, levels, quantities, refusal)
        if unknown and not quantities:
            warn(
                f"{table.name} has levels of {column} that the model knows nothing about, so each "
                f"is predicted as an average one: {format_names(unknown, 5)}.",
                stacklevel=4,
            )
        design = design.with_levels(index, unknown)
        labels.append(indices)
    return design, np.stack(labels, axis=1)


def _letters_and_digits(name: str) -> str:
    """What is left of a name without case, spaces, hyphens and underscores between its words."""
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", "", nfkc_casefold(name)).rstrip(".")


def read_possible(given: Any, schema: Schema) -> Possible:
    """For a classifier, which cannot name a level that its data lacks."""
    table, columns = _open_possible(given, schema)
    levels = list(schema.factors.values())
    labels = [_match_column(table, columns[k], levels[k], None, _NEVER_TRAINED)[0] for k in columns]
    return _as_possible(np.stack(labels, 1), list(columns), schema)


def with_prompt(schema: Schema, prompt: str, possible: Any) -> tuple[Schema, list[str]]:
    """The schema with the prompt, and with the further levels of its factors that `possible` names.

    Also returns a note on those.
    """
    schema, names = replace(schema, prompt=prompt), re.findall(r"\{([^{}]*)\}", prompt)
    if not names or set(names) - set(schema.factors):
        example = " ".join(f"{{{factor}}}" for factor in schema.scored.factors)
        raise RecomboError(
            f"The prompt must have the names of factors in braces, and nothing else in them, as in "
            f"'a photo of {example}'. It is {prompt!r:.200}."
        )
    if possible is None:
        return schema, []
    (table, columns), factors, notes = _open_possible(possible, schema), {}, []
    for index in sorted(columns.keys() & set(schema.prompted) - set(schema.unordered.factors)):
        factor, levels = list(schema.factors.items())[index]
        if unknown := _match_column(table, columns[index], levels)[1]:
            factors[factor] = (*levels, *unknown)
            notes.append(
                f"{len(unknown):,} level(s) of {factor} have no row, and are predicted by their "
                f"names alone: {format_names(unknown, 10)}."
            )
    return replace(schema, factors=schema.factors | factors), notes


def read_possible_for_outcomes(given: Any, design: Design) -> tuple[Design, Possible]:
    """The table may add levels to the design, since it lists what is yet to be measured."""
    table, columns = _open_possible(given, design.schema, design.outcomes)
    design, listed = read_combinations(table, design, columns)
    return design, _as_possible(listed, list(columns), design.schema)


def _open_possible(
    given: Any, schema: Schema, outcomes: Collection[str] = ()
) -> tuple[Table, dict[int, str]]:
    """The table, and the column of each factor that it has, by the factor's index.

    Other columns are ignored, unless one seems to be an absent factor, by its name or its cells.
    """
    table = open_table(given, "possible", schema, "possible")
    factors, columns = list(schema.factors), dict[int, str]()
    for index, factor in enumerate(factors):
        # recombo's own outputs may add a suffix to a factor's name.
        for title in (f"{factor}_level", factor, f"{factor}_pred"):
            if (title == factor or title not in factors) and table.find(title):
                columns.setdefault(index, title)
    absent = [factor for index, factor in enumerate(factors) if index not in columns]
    used = set(map(table.find, (*columns.values(), *outcomes)))
    others = [name for name in table.names if absent and name not in used]
    for name in sorted(set(others).difference(find_index_columns(table, others))):
        if re.search("_(pred|low|high|confidence)$", name):
            continue
        texts = set(filter(None, table.texts(name)))
        for factor in absent:
            is_similar = similarity(name, factor) >= _MIN_SIMILARITY
            if is_similar or 2 * len(texts.intersection(schema.factors[factor])) > len(texts):
                raise RecomboError(
                    f"{table.name} has a column {name}, which is not a factor. Did you mean "
                    f"{factor}? Rename it, or remove it."
                )
    unordered = set(schema.unordered.factors)
    if not columns:
        raise RecomboError(f"{table.name} needs columns of factors: {format_names(factors)}.")
    if unordered & set(columns) and not unordered <= set(columns):
        raise RecomboError(
            f"{table.name} needs all of {' and '.join(schema.unordered_names)} or none."
        )
    return table, columns


def _as_possible(listed: np.ndarray, factors: list[int], schema: Schema) -> Possible:
    labels = np.zeros((len(listed), len(schema.factors)), np.int64)
    labels[:, factors] = listed
    combinations = np.unique(schema.unordered.canonical(labels)[:, factors], axis=0)
    return Possible(tuple(factors), combinations)
