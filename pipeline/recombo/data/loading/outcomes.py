"""Loads the rows of an outcome study: a level of each factor, and the measured outcomes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from recombo.core.errors import RecomboError, did_you_mean, wrap_parse_errors
from recombo.core.settings import Data
from recombo.data.dataset import Dataset
from recombo.data.design import outcome_spec
from recombo.data.levels import note_similar_levels
from recombo.data.limits import MAX_LEVELS, MAX_OUTCOMES
from recombo.data.loading.files import build_request, unique_ids
from recombo.data.quantities import Quantities
from recombo.data.readers import labels as labelling
from recombo.data.readers.combinations import as_frame, match_levels
from recombo.data.readers.descriptors import Descriptors, read_descriptors, standardise
from recombo.data.readers.frames import frame_table
from recombo.data.readers.numeric import split_unit
from recombo.data.readers.outcomes import read_outcome
from recombo.data.readers.request import Request
from recombo.data.readers.source import Source
from recombo.data.readers.table import Table, format_names, normalize_name
from recombo.data.readers.table_files import TABLE_READERS, read_table
from recombo.data.readers.text_files import suffix_of
from recombo.data.schema import Samples, Schema, sorted_levels

# Validation needs two combinations to fit on, and one to predict.
MIN_COMBINATIONS = 3


def load_outcomes(data: Data, split_column: str | None, study: Path) -> Dataset:
    """Reads `data.path` and its descriptors. Paths are relative to the folder `study`."""
    assert data.path is not None
    table = read_table(study / Path(data.path).expanduser(), build_request(data, split_column))
    descriptors = open_descriptors(data.descriptors, data, study)
    return build_outcome_dataset(table, data, descriptors, split_column)


def open_descriptors(given: Any, data: Data, study: Path) -> dict[str, Table]:
    """Each factor's table, from {factor: path or frame}, or from a folder of FACTOR.csv files."""
    if isinstance(given, str | Path):
        given = _descriptor_files(study / Path(given).expanduser(), data.factors)
    if not isinstance(given, Mapping):
        raise RecomboError(
            "descriptors should be a dict with a table for some of the factors, or a folder, and "
            f"is a {type(given).__name__}."
        )
    tables = {}
    for name, source in given.items():
        factor = labelling.factor_name(name, data.factors, "descriptors")
        if isinstance(source, str | Path):
            path = study / Path(source).expanduser()
            tables[factor] = read_table(path, Request(encoding=data.encoding))
        else:
            title = f"The table of descriptors for {factor}"
            tables[factor] = frame_table(_with_level_column(source, factor, title), title)
    return tables


def _descriptor_files(folder: Path, factors: Sequence[str]) -> dict[str, Path]:
    names = set(map(normalize_name, factors))
    files: dict[str, Path] = {}
    for path in sorted(folder.iterdir()) if folder.is_dir() else ():
        name = normalize_name(path.name.partition(suffix_of(path) or ".")[0])
        if name in names and suffix_of(path) in TABLE_READERS:
            if name in files:
                raise RecomboError(f"{files[name]} and {path} describe one factor. Keep one.")
            files[name] = path.absolute()
    if not files:
        raise RecomboError(
            f"descriptors: {folder} is not a folder with tables such as {factors[0]}.csv. To name "
            f"a file, name its factor too, as in {{{factors[0]}: FILE}}."
        )
    return files


def _with_level_column(source: Any, factor: str, title: str) -> pd.DataFrame:
    """A frame with the levels in a column, also where they were its index or a dict's keys."""

    def names_factor(names: Iterable[Any]) -> bool:
        return normalize_name(factor) in (normalize_name(str(name)) for name in names)

    if isinstance(source, Mapping) and not names_factor(source):
        with wrap_parse_errors(title, "dict of each level's numbers"):
            source = pd.DataFrame.from_dict(dict(source), orient="index").rename_axis(factor)
    frame = as_frame(source, title)
    if names_factor(frame.columns):
        return frame
    is_row_numbers = frame.index.name is None and pd.api.types.is_integer_dtype(frame.index)
    if not is_row_numbers:
        return frame.rename_axis(factor).reset_index()
    if not frame.iloc[:, :1].select_dtypes("number").empty:
        raise RecomboError(
            f"{title} does not say where the levels are. Call their column, or the index, {factor}."
        )
    return frame


def build_outcome_dataset(
    table: Table,
    data: Data,
    descriptors: Mapping[str, Table],
    split_column: str | None = None,
    declared_levels: Mapping[str, Sequence[str]] | None = None,
) -> Dataset:
    """The rows that have a level of each factor and some outcome.

    A level can be predicted without a measurement if a row with empty outcomes, a table of
    descriptors or `declared_levels` names it.
    """
    labelling.check_factor_names(data.factors)
    if len(data.outcome) > MAX_OUTCOMES:
        raise RecomboError(
            f"There are {len(data.outcome):,} outcomes, and the limit is {MAX_OUTCOMES}. Each gets "
            "a model of its own. For many, such as genes, fit a classifier and use `imagine`."
        )
    source, notes = Source.from_table(table, None), list(table.notes)
    names, is_complete = labelling.read_level_columns(source, table, data, notes)
    values = np.stack([read_outcome(table, name, data, notes) for name in data.outcome], axis=1)
    rows = np.flatnonzero(is_complete & np.isfinite(values).any(1))
    if pending := is_complete.sum() - len(rows):
        notes.append(f"{pending:,} row(s) have no outcome yet. They are not suggested again.")

    levels, arrays, labels = {}, {}, {}
    ordered = [[factor] for factor in data.factors if factor not in data.unordered]
    for factors in filter(None, [*ordered, data.unordered]):
        listed = [name for factor in factors for name in names[factor][is_complete]]
        declared = [name for factor in factors for name in (declared_levels or {}).get(factor, ())]
        tables = [descriptors[factor] for factor in factors if factor in descriptors]
        described = read_descriptors(tables[0], factors, data, notes) if tables else None
        shared = _levels(factors[0], listed, declared, described, notes)
        array = _descriptor_array(factors[0], shared, described, notes)
        for factor in factors:
            levels[factor] = shared
            labels[factor] = match_levels(
                names[factor][is_complete], shared, Quantities.parse(shared)
            )[0]
            if array.size:
                arrays[factor] = array
    levels = {factor: levels[factor] for factor in data.factors}
    combinations = np.zeros((len(values), len(levels)), np.int64)
    combinations[is_complete] = np.stack([labels[factor] for factor in data.factors], axis=1)
    unordered = labelling.find_unordered(levels, combinations[rows], data)
    schema = Schema(levels, outcome_spec(data.outcome, arrays), unordered=unordered)

    groups = ids = unique_ids(source)
    if data.grouping:
        groups = labelling.read_groups(source, table, data.grouping, rows, notes)
    runs = Samples(schema, ids, groups[:, None], unordered.canonical(combinations), values)
    samples = runs.take(rows)
    unmeasured = replace(runs, sources=ids[:, None]).take(is_complete & np.isnan(values).all(1))
    check_enough_measurements(samples, table.name)
    splits = labelling.read_splits(source, table, split_column, rows) if split_column else None
    return Dataset(samples, None if splits is None else splits[rows], notes, None, unmeasured)


def check_enough_measurements(rows: Samples, name: str) -> None:
    for outcome, values in zip(rows.schema.input.options["names"], rows.inputs.T, strict=True):
        count = len(np.unique(rows.labels[np.isfinite(values)], axis=0))
        if count < MIN_COMBINATIONS:
            raise RecomboError(
                f"{name} has {outcome} for {count} combination(s) in {len(rows)} sample(s), and a "
                f"model needs at least {MIN_COMBINATIONS}. Add measurements."
            )


def _levels(
    factor: str,
    listed: list[str],
    declared: list[str],
    described: Descriptors | None,
    notes: list[str],
) -> tuple[str, ...]:
    """All the levels of a factor, sorted. Equal numbers, such as 1 and 1.0, are one level."""
    levels = sorted_levels(listed)
    if described:
        indices, _ = match_levels(described.levels, levels, Quantities.parse(levels))
        if (indices >= len(levels)).all():
            raise RecomboError(
                f"{described.name} describes no level of {factor}: it has {described.levels[0]!r}, "
                f"and the data has {levels[0]!r}. Put the levels in a column called {factor}."
            )
        declared = [*declared, *described.levels]
    levels = sorted_levels([*levels, *match_levels(declared, levels, Quantities.parse(levels))[1]])
    if quantities := Quantities.parse(levels):
        levels = tuple(levels[index] for index in np.unique(quantities.values, True)[1])
    if len(levels) > MAX_LEVELS:
        raise RecomboError(
            f"The factor {factor} has {len(levels):,} levels, and the limit is {MAX_LEVELS:,}. "
            "Round its numbers, or leave it out if it only names the row."
        )
    if not quantities:
        note_similar_levels(factor, levels, notes)
        others = [level for level in levels if not split_unit(level)[0]]
        if 0 < len(others) < len(levels) / 2 and Quantities.parse(sorted({*levels} - {*others})):
            notes.append(
                f"The levels of {factor} have no order, because {others[0]!r} is not a number. "
                "Write a number for it, such as 0 for none, to have them read as numbers."
            )
    return levels


def _descriptor_array(
    factor: str, levels: tuple[str, ...], described: Descriptors | None, notes: list[str]
) -> np.ndarray:
    """(levels, columns): the user's descriptors, and a numeric factor's own values."""
    quantities, blocks = Quantities.parse(levels), [np.zeros((len(levels), 0))]
    if quantities:
        blocks.append(standardise(quantities.descriptors))
    if described:
        values = np.full((len(levels), described.values.shape[1]), np.nan)
        indices = match_levels(described.levels, levels, quantities)[0]
        values[indices] = described.values
        for row, index in enumerate(indices):
            if not np.array_equal(values[index], described.values[row], equal_nan=True):
                raise RecomboError(
                    f"{described.locations[row]}: {levels[index]} has another row with other "
                    "numbers. Keep one."
                )
        if missing := [levels[index] for index in np.setdiff1d(range(len(levels)), indices)]:
            notes.append(
                f"{described.name} has no row for {format_names(missing, 5)}, so the mean "
                f"descriptors of {factor} are used.{did_you_mean(missing[0], described.levels)}"
            )
        blocks.append(standardise(values))
    return np.hstack(blocks)
