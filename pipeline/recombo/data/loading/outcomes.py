"""Loads the rows of an outcome study, from a file or from X and y."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from recombo.core.errors import RecomboError, did_you_mean, format_names, wrap_parse_errors
from recombo.core.files import replacing
from recombo.core.sections import NO_GROUP, Data
from recombo.data.design import Quantities, match_levels, numeric_levels, outcome_spec
from recombo.data.levels import note_similar_levels, round_off
from recombo.data.loading.files import build_request, unique_ids
from recombo.data.loading.in_memory import (
    SAVED_DATA_FOLDER,
    as_column_names,
    read_column,
    read_y,
    write_rows,
)
from recombo.data.readers import cells as cell
from recombo.data.readers import labels as labelling
from recombo.data.readers.features import read_number_column, read_numbers, select_features
from recombo.data.readers.non_data import TOTAL, find_index_columns, without_non_data
from recombo.data.readers.objects import as_frame, has_column_names
from recombo.data.readers.table import (
    Request,
    Source,
    Table,
    frame_table,
    normalize_name,
)
from recombo.data.readers.table_files import TABLE_READERS, read_all_rows, read_table, suffix_of
from recombo.data.schema import MAX_LEVELS, Dataset, Samples, Schema, sorted_levels

MAX_OUTCOMES = 100
# Validation needs two combinations to fit on, and one to predict.
MIN_COMBINATIONS = 3
_GROUP_COLUMN = "recombo_group"
# The sign before a result that lies beyond the range of the measurement, as in <5.
_CENSORED = re.compile(r"^\s*[<>≤≥＜＞]=?\s*")
# A cell that reports a result, and so is no gap even if it is not a number.
_RESULT = re.compile(
    r"(?i)[\d<>≤≥＜＞]|below|trace|no reaction|not detect|undetec|\b(quant|bdl|blq|lo[dq])"
)
# A table of descriptors with more columns than this is reduced to its first principal components.
_MAX_COLUMNS, _COMPONENTS = 32, 16
# In a shorter table, a factor may have another level in each row by design.
_MIN_ROWS_FOR_NAMES = 12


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
            # A workbook may also hold the runs, on the sheet that has the outcomes.
            request = Request([factor], None, factor, data.encoding, other_columns=data.outcome)
            path = study / Path(source).expanduser()
            tables[factor] = read_all_rows(path, replace(request, for_prediction=True))
            continue
        title = f"The table of descriptors for {factor}"
        if isinstance(source, Mapping) and factor.casefold() not in map(
            normalize_name, map(str, source)
        ):
            with wrap_parse_errors(title, "dict of each level's numbers"):
                source = pd.DataFrame.from_dict(dict(source), orient="index").rename_axis(factor)
        frame = as_frame(source, title)
        if frame.index.name or not pd.api.types.is_integer_dtype(frame.index):
            frame = frame.reset_index(
                drop=frame.index.name in frame, names=frame.index.name or "index"
            )
        tables[factor] = frame_table(frame, title)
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


def read_outcome(table: Table, name: str, data: Data, notes: list[str]) -> np.ndarray:
    """Returns (rows,) of float64, with NaN where nothing was measured: no text, or only a word."""
    column = table.require(name, "named as an outcome")
    cells = table.column(column)
    odd_rows = np.flatnonzero(np.isinf(cell.parse_column(cells, cell.BOTH_MARKS)))
    if len(odd_rows):
        texts, words = cell.map_cells(cells, cell.cell_text), []
        n_censored = sum(bool(_CENSORED.match(text)) for text in texts[odd_rows])
        for row, text in zip(odd_rows.tolist(), texts[odd_rows], strict=True):
            texts[row] = _CENSORED.sub("", text)
            if cell.unit_of(texts[row]) is None:
                words.append(f"{table.where(row)}: {name} is {text!r:.40}")
                texts[row] = None
                if _RESULT.search(text) and cell.label_text(text):
                    raise RecomboError(
                        f"{words[-1]}. Such cells are results, so they must count. Write the "
                        "number that each stands for, such as 0 or half the detection limit."
                    )
        if words:
            problem = f"{words[0]}. {len(words):,} such cell(s) are not numbers"
            if data.unlabelled == "refuse" or not any(map(cell.label_text, texts)):
                raise RecomboError(f"{problem}. Write a number, or leave the cell empty.")
            notes.append(f"{problem}, and count as not measured. Write a failed run as a number.")
        if n_censored:
            notes.append(f"{n_censored:,} of {name} lie beyond a limit, and count as that limit.")
        cells = cell.with_text(cells, texts)
    values = read_number_column(table.with_columns({column: cells}), column, data.decimal)
    low, high = data.bounds.get(name, (None, None))
    for row in np.flatnonzero((values < np.float64(low)) | (values > np.float64(high)))[:1]:
        raise RecomboError(
            f"{table.where(row)}: {name} is {values[row]:g}, which is outside its bounds. Correct "
            "it, or widen them."
        )
    return values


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
    source = Source.from_table(table, None)
    notes = source.all_notes
    names, is_complete = labelling.read_level_columns(table, data, notes)
    values = np.stack([read_outcome(table, name, data, notes) for name in data.outcome], axis=1)
    rows = np.flatnonzero(is_complete & np.isfinite(values).any(1))
    if pending := is_complete.sum() - len(rows):
        notes.append(f"{pending:,} row(s) have no outcome yet. They are not suggested again.")

    levels, arrays, labels, numeric = {}, {}, {}, list[str]()
    ordered = [[factor] for factor in data.factors if factor not in data.unordered]
    for factors in filter(None, [*ordered, data.unordered]):
        listed = sorted_levels(name for factor in factors for name in names[factor][is_complete])
        declared = [name for factor in factors for name in (declared_levels or {}).get(factor, ())]
        tables = [descriptors[factor] for factor in factors if factor in descriptors]
        described = read_descriptors(tables[0], factors, listed, data, notes) if tables else None
        declared += [] if described is None else list(described.index)
        shared, quantities = _levels(factors[0], listed, declared, notes)
        blocks = [_standardise(quantities.descriptors)] if quantities else []
        if described is not None:
            blocks.append(_align(described, tables[0].name, shared, quantities, notes))
        elif not quantities and len(data.factors) > len(factors) == 1:
            _refuse_run_names(table, factors[0], names[factors[0]][is_complete])
        for factor in factors:
            levels[factor] = shared
            labels[factor] = match_levels(names[factor][is_complete], shared, quantities)[0]
            numeric += [factor] if quantities else []
            if sum(block.size for block in blocks):
                arrays[factor] = np.hstack(blocks)
            _refuse_subtotals(table, factor, listed, names[factor], values)
    levels = {factor: levels[factor] for factor in data.factors}
    combinations = np.zeros((len(values), len(levels)), np.int64)
    combinations[is_complete] = np.stack([labels[factor] for factor in data.factors], axis=1)
    unordered = labelling.find_unordered(levels, combinations[rows], data)
    schema = Schema(levels, outcome_spec(data.outcome, arrays, numeric), unordered=unordered)

    groups = ids = unique_ids(source)
    if data.grouping:
        groups = labelling.read_groups(table, data.grouping, rows, notes)
    runs = Samples(schema, ids, groups[:, None], unordered.canonical(combinations), values)
    samples = runs.take(rows)
    unmeasured = replace(runs, sources=ids[:, None]).take(is_complete & np.isnan(values).all(1))
    check_enough_measurements(samples, table.name)
    splits = labelling.read_splits(table, split_column, rows)[rows] if split_column else None
    return Dataset(samples, splits, notes, None, unmeasured)


def check_enough_measurements(rows: Samples, name: str) -> None:
    for outcome, values in zip(rows.schema.input.options["names"], rows.inputs.T, strict=True):
        count = len(np.unique(rows.labels[np.isfinite(values)], axis=0))
        if count < MIN_COMBINATIONS:
            raise RecomboError(
                f"{name} has {outcome} for {count} combination(s) in {len(rows)} sample(s), and a "
                f"model needs at least {MIN_COMBINATIONS}. Add measurements."
            )


def _refuse_run_names(table: Table, factor: str, names: np.ndarray) -> None:
    if len(set(names)) == len(names) >= _MIN_ROWS_FOR_NAMES:
        raise RecomboError(
            f"{factor} has another value in each row of {table.name}, so it names the runs and is "
            "no factor. Leave it out, call it id, or give it descriptors."
        )


def _refuse_subtotals(
    table: Table, factor: str, levels: Sequence[str], names: np.ndarray, values: np.ndarray
) -> None:
    """Raises if a level is called a total, and its outcomes add up to those of all the others."""
    for level in filter(TOTAL.fullmatch, levels):
        is_total = names == level
        total, others = np.nansum(values[is_total], 0), np.nansum(values[~is_total], 0)
        if (np.abs(total - others) < 0.01 * np.abs(others)).any():
            raise RecomboError(
                f"{table.where(int(is_total.argmax()))}: {factor} is {level!r}, and such rows are "
                "the total of the others. Remove them."
            )


def _levels(
    factor: str, listed: Sequence[str], declared: list[str], notes: list[str]
) -> tuple[tuple[str, ...], Quantities | None]:
    """All the levels of a factor, sorted, and their values if they are numbers.

    Numbers that are equal within rounding, such as 1 and 1.0, are one level, spelled most briefly.
    """
    levels = sorted_levels([*listed, *match_levels(declared, listed, numeric_levels(listed))[1]])
    if quantities := numeric_levels(levels):
        spellings = pd.Series(levels, list(map(round_off, quantities.values.tolist())))
        levels = tuple(spellings.groupby(level=0).agg(lambda names: min(names, key=len)))
        quantities = Quantities.parse(levels)
    if len(levels) > MAX_LEVELS:
        raise RecomboError(
            f"The factor {factor} has {len(levels):,} levels, and the limit is {MAX_LEVELS:,}. "
            "Round its numbers, or leave it out if it only names the row."
        )
    if not quantities:
        note_similar_levels(factor, levels, notes)
        units = {level: cell.unit_of(level) for level in levels}
        words = [level for level in levels if units[level] is None]
        if 2 * len(words) < len(levels) and len(set(units.values())) > 1:
            cause = f"{words[0]!r} is not a number" if words else "their units differ"
            notes.append(
                f"The levels of {factor} have no order, because {cause}. To have them read as "
                "numbers, write each as one, in one unit, such as 0 for none."
            )
    return levels, quantities


def read_descriptors(
    table: Table, factors: Sequence[str], levels: Sequence[str], data: Data, notes: list[str]
) -> pd.DataFrame:
    """Returns the numbers of each row by its level, with NaN for a gap.

    The levels are in the column called after the factor, or else in the one that has most of them.
    """
    table, quantities = without_non_data(table, levels), numeric_levels(levels)

    def count_levels(name: str) -> int:
        indices, _ = match_levels(set(filter(None, table.texts(name))), levels, quantities)
        return int((indices < len(levels)).sum())

    head = table.head()
    worded = [
        name for name in head if np.isinf(cell.parse_column(head[name], cell.BOTH_MARKS)).any()
    ]
    numbered = [name for name in table.names if not name.startswith("Unnamed")][:1]
    key = max([*filter(None, map(table.find, factors))] or worded + numbered, key=count_levels)
    if not count_levels(key):
        raise RecomboError(
            f"{table.name} describes no level of {factors[0]}, such as {levels[0]!r}. Put the "
            f"levels in a column called {factors[0]}."
        )
    own_notes = [*table.notes, *table.left_out]
    columns = select_features(table, None, [key], own_notes)
    if not columns:
        raise RecomboError(
            f"{table.name} has no column of numbers beside {key}. Give a row for each level of "
            f"{factors[0]}: its name, and then its descriptors."
        )
    notes += [f"Descriptors of {factors[0]}: {note}" for note in own_notes]
    values, names = read_numbers(table, columns, data.decimal), table.texts(key)
    is_filled = ~np.isnan(values).all(axis=1)
    for row in np.flatnonzero(pd.isna(names) & is_filled)[:1]:
        raise RecomboError(f"{table.where(row)}: {key} is empty. Name the level of each row.")
    return pd.DataFrame(values, names)[is_filled]


def _align(
    described: pd.DataFrame,
    name: str,
    levels: Sequence[str],
    quantities: Quantities | None,
    notes: list[str],
) -> np.ndarray:
    """The standardised descriptors in the order of the levels, (levels, columns)."""
    indices = match_levels(list(described.index), levels, quantities)[0]
    rows = described.assign(level=indices).drop_duplicates().set_index("level")
    for index in rows.index[rows.index.duplicated()]:
        raise RecomboError(f"{name}: {levels[index]} has another row with other numbers. Keep one.")
    if missing := [level for index, level in enumerate(levels) if index not in rows.index]:
        notes.append(
            f"{name} has no row for {format_names(missing, 5)}, so the mean descriptors are used."
            f"{did_you_mean(missing[0], described.index)}"
        )
    return _standardise(rows.reindex(range(len(levels))).to_numpy())


def _standardise(values: np.ndarray) -> np.ndarray:
    """Z-scores each column, imputes NaN with the mean, and drops constant columns."""
    values = values[:, np.isfinite(values).any(0)]
    values = values[:, np.nanmax(values, 0) > np.nanmin(values, 0)]
    values = values / np.nanmax(np.abs(values), 0)
    scaled = np.nan_to_num((values - np.nanmean(values, 0)) / np.nanstd(values, 0))
    if scaled.shape[1] <= _MAX_COLUMNS:
        return scaled
    left, singular_values, _ = np.linalg.svd(scaled, full_matrices=False)
    components = (left * singular_values)[:, : min(_COMPONENTS, len(scaled) - 1)]
    return components / components.std()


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
    """Every column of X is a factor, but for row numbers and those that y or groups name.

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
    y_columns, names = read_y(Source("X", table), y)
    if not names and len(default_names) != len(y_columns):
        default_names = ["y"] if len(y_columns) == 1 else [f"y{k}" for k in range(len(y_columns))]
    outcomes = []
    for name, cells in zip(y_columns if names else default_names, y_columns.values(), strict=True):
        # A column of that name is the outcome itself, or a factor that y was computed from.
        while (other := table.find(name)) and not _is_same_column(columns[other], cells):
            name += "_outcome"
        outcomes.append(other or name)
        columns[outcomes[-1]] = cells
    others = ["id", *table.index_columns, *outcomes, _GROUP_COLUMN]
    if isinstance(groups, str):
        columns[_GROUP_COLUMN] = columns[table.require(groups, "named in groups")]
        others.append(groups)
    elif groups is not None:
        columns[_GROUP_COLUMN] = read_column(Source("X", table), groups, "groups")
    table = table.with_columns(columns)
    factors = [name for name in columns if name not in set(map(table.find, others))]
    if isinstance(X, str | os.PathLike) or has_column_names(as_frame(X, "X")):
        table = without_non_data(table)
        shares = {name: pd.isna(table.texts(name)).mean() for name in factors}
        unused = find_index_columns(table, factors, are_factors=True)
        unused += [name for name in factors if shares[name] == 1 and name not in unused]
        if 0 < len(unused) < len(factors):
            factors = [name for name in factors if name not in unused]
            table.notes.append(f"Row names or empty, so not factors: {format_names(unused)}.")
        for name in (name for name in factors if shares[name] > 0.5):
            raise RecomboError(
                f"{table.name}: {name} is empty in most rows. If it is a factor, write a level "
                "such as none. If it holds remarks, leave it out."
            )
    if not factors:
        raise RecomboError("X has no column but the outcomes. Give it a column for each factor.")
    table.check_not_repeated(factors)
    return OutcomeTable(table, factors, outcomes, None if groups is None else _GROUP_COLUMN)


def _is_same_column(first: pa.Array, second: pa.Array) -> bool:
    """Whether they have the same number wherever both have one, as 85 and "85" do."""
    left, right = (cell.parse_column(cells, cell.BOTH_MARKS) for cells in (first, second))
    mask = np.isfinite(left) & np.isfinite(right)
    return first.equals(second) or bool(mask.any() and np.allclose(left[mask], right[mask], atol=0))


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
    with replacing(folder / SAVED_DATA_FOLDER) as target:
        target.mkdir()
        settings = write_rows(table.columns(table.names), table.names, target)
    others = (*outcomes, split_column, (options.grouping or "").partition(":")[0])
    excluded = set(map(table.find, filter(None, others)))
    settings["factors"] = [name for name in given.factors if name not in excluded]
    settings["group"] = given.group or options.group
    return {f"data.{key}": value for key, value in settings.items()}
