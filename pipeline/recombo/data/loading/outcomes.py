"""Loads the rows of an outcome study, from a file or from X and y."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from recombo.core.errors import RecomboError, did_you_mean, wrap_parse_errors
from recombo.core.files import replacing
from recombo.core.sections import NO_GROUP, Data
from recombo.data.dataset import Dataset
from recombo.data.design import outcome_spec
from recombo.data.levels import note_similar_levels
from recombo.data.limits import MAX_LEVELS, MAX_OUTCOMES
from recombo.data.loading.files import build_request, unique_ids
from recombo.data.loading.in_memory import (
    OPENING_SETTINGS,
    SAVED_DATA_FOLDER,
    as_column_names,
    read_extra_column,
)
from recombo.data.quantities import Quantities
from recombo.data.readers import labels as labelling
from recombo.data.readers.cells import MIXED
from recombo.data.readers.combinations import as_frame, has_column_names, match_levels
from recombo.data.readers.numeric import BOTH_MARKS, parse_column, split_unit
from recombo.data.readers.outcomes import Descriptors, read_descriptors, read_outcome, standardise
from recombo.data.readers.source import Source
from recombo.data.readers.table import (
    Request,
    Table,
    format_names,
    frame_table,
    normalize_name,
    series_to_arrow,
)
from recombo.data.readers.table_files import TABLE_READERS, read_table
from recombo.data.readers.text_files import suffix_of
from recombo.data.schema import Samples, Schema, sorted_levels

# Validation needs two combinations to fit on, and one to predict.
MIN_COMBINATIONS = 3
_GROUP_COLUMN = "recombo_group"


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


@dataclass(frozen=True)
class OutcomeTable:
    """One table with all the columns, and the names of those that have each role."""

    table: Table
    factors: list[str]
    outcomes: list[str]
    group: str | None


def named_frame(X: Any) -> pd.DataFrame:
    frame = as_frame(X, "X")
    return frame if has_column_names(frame) else frame.add_prefix("x")


def outcome_table(X: Any, y: Any, groups: Any, default_names: Sequence[str] = ()) -> OutcomeTable:
    """Every column of X is a factor, but for `id` and those that y or groups name.

    Unnamed factors are x0, x1 and so on. Unnamed outcomes take `default_names`, or are y, or y0, y1
    and so on.
    """
    names = as_column_names(y)
    groups = None if isinstance(groups, str) and groups == NO_GROUP else groups
    if isinstance(X, str | os.PathLike):
        table = read_table(Path(X).expanduser(), Request(names, keeps_blank_rows=not names))
    else:
        table = frame_table(named_frame(X), "X")
    columns = table.columns(table.names)
    if names and (len(names) != len(table) or all(map(table.find, names))):
        outcomes = [table.require(name, "named in y") for name in names]
    else:
        outcomes = []
        for name, cells in _outcome_columns(y, len(table), default_names).items():
            # A column of that name is the outcome itself, or a factor that y was computed from.
            while (other := table.find(name)) and not _is_same_column(columns[other], cells):
                name += "_outcome"
            outcomes.append(other or name)
            columns[outcomes[-1]] = cells
    other_columns = {"", "id", *table.index_columns, *outcomes}
    if groups is not None:
        columns[_GROUP_COLUMN], _ = read_extra_column(Source("X", table), groups, "groups")
        other_columns |= {_GROUP_COLUMN, groups if isinstance(groups, str) else ""}
    excluded = set(map(normalize_name, other_columns))
    factors = [name for name in columns if normalize_name(name) not in excluded]
    if not factors:
        raise RecomboError("X has no column but the outcomes. Give it a column for each factor.")
    table.check_not_repeated(factors)
    joined = replace(table, names=list(columns), read=Table.from_columns("X", columns).read)
    return OutcomeTable(joined, factors, outcomes, None if groups is None else _GROUP_COLUMN)


def _is_same_column(first: pa.Array, second: pa.Array) -> bool:
    """Whether they have the same number wherever both have one, as 85 and "85" do."""
    left, right = parse_column(first, BOTH_MARKS), parse_column(second, BOTH_MARKS)
    mask = np.isfinite(left) & np.isfinite(right)
    return first.equals(second) or bool(mask.any() and np.allclose(left[mask], right[mask], atol=0))


def _outcome_columns(y: Any, rows: int, default_names: Sequence[str]) -> dict[str, pa.Array]:
    y = y.to_pandas() if hasattr(y, "to_pandas") else y
    if not isinstance(y, pd.DataFrame | pd.Series | Mapping):
        y = np.asarray(y) if hasattr(y, "__array__") else np.array(y, object)
        if y.ndim not in (1, 2):
            raise RecomboError(
                f"y should be a 1d array, or have a column for each outcome, "
                f"and has shape {y.shape}."
            )
        y = y[:, None] if y.ndim == 1 else y
    frame = as_frame(y, "y")
    if len(frame) != rows:
        raise RecomboError(f"X has {rows} rows, and y has {len(frame)}.")
    names = list(map(str, frame.columns))
    if not has_column_names(frame):
        numbered = ["y"] if len(names) == 1 else [f"y{name}" for name in names]
        names = list(default_names) if len(default_names) == len(names) else numbered
    if not names or len(set(names)) < len(names):
        raise RecomboError("y needs one or more columns, each with a name of its own.")
    return {name: series_to_arrow(frame.iloc[:, k]) for k, name in enumerate(names)}


def save_outcomes_to_study(
    X: Any, y: Any, groups: Any, folder: Path, options: Data, split_column: str | None
) -> dict[str, Any]:
    """Saves the table in a study's folder, and returns the `data.*` settings that read it back."""
    if groups is not None and options.group:
        raise RecomboError("Both groups and data.group are given. Give only one.")
    outcomes = options.outcome
    given = outcome_table(X, y, groups, outcomes)
    table = given.table
    for name in outcomes:
        table.require(name, "named in data.outcome")
    columns = table.columns(table.names)
    plain = {k: v.field("text") if v.type == MIXED else v for k, v in columns.items()}
    with replacing(folder / SAVED_DATA_FOLDER) as target, wrap_parse_errors("X", "table"):
        target.mkdir()
        pq.write_table(pa.table(plain), target / "rows.parquet")
    others = (*outcomes, split_column, (options.grouping or "").partition(":")[0])
    excluded = set(map(table.find, filter(None, others)))
    settings = dict.fromkeys(OPENING_SETTINGS) | {
        "path": f"{SAVED_DATA_FOLDER}/rows.parquet",
        "factors": [name for name in given.factors if name not in excluded],
        "group": given.group or options.group,
    }
    return {f"data.{key}": value for key, value in settings.items()}
