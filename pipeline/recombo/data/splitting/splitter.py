"""Assigns the rows of a user's data to the splits: a grouped, stratified random split.

Rows that are connected by a shared group or by identical inputs form a "unit". Units are assigned
whole, so that no group or duplicate leaks between splits.
"""

import math
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from recombo.core.errors import RecomboError
from recombo.core.sections import Split
from recombo.data.dataset import Dataset
from recombo.data.grid import combination_ids, combinations_of, is_among, missing_levels
from recombo.data.leaks import first_occurrence
from recombo.data.schema import EXTRAS, FINAL_FIT, SPLITS, Samples
from recombo.data.splitting.holdout import (
    check_no_level_lost,
    held_out_combinations,
    validation_combinations,
)

# The role of a combination.
_FITTED = 0
_VALIDATION = 1
_HELD_OUT = 2
_UNUSED = "unused"
# A row's split, by the split of its unit (the key) and the role of its combination (the position).
_ROW_SPLITS = {
    "train": ("train", "refit", "ceiling"),
    "val": ("val_seen", "val_unseen", _UNUSED),
    "test": ("test_seen", "test_seen", "test_unseen"),
}
# Stands for the role or the combination of a unit whose rows differ in it.
_MIXED = -1
# The share of the units that each split gets, by their role. The most needed split comes first.
_SHARES = {
    _FITTED: {"train": 0.75, "test": 0.15, "val": 0.10},
    _VALIDATION: {"val": 0.85, "test": 0.15},
    _HELD_OUT: {"test": 0.5, "train": 0.5},
    _MIXED: {"train": 0.6, "test": 0.23, "val": 0.17},
}
_SHARES_WITHOUT_TEST = {
    _FITTED: {"train": 0.88, "val": 0.12},
    _VALIDATION: {"val": 1.0},
    _MIXED: {"train": 0.75, "val": 0.25},
}
_MAX_ATTEMPTS = 20
# Larger data is shuffled. If it were sorted by label, streaming would see few combinations at once.
_MAX_UNSHUFFLED_ROWS = 50_000
_MAX_UNSHUFFLED_VALUES = 1 << 24


@dataclass(frozen=True)
class SplitResult:
    """The splits by name, and the rows that fit in none of them."""

    splits: dict[str, Samples]
    unused: Samples


def split_dataset(dataset: Dataset, split: Split, random: np.random.Generator) -> SplitResult:
    """Holds out combinations, and draws random assignments of the rows until one is valid.

    If none is valid this raises, except with `split.holdout: none`, where all rows go to `train`.
    """
    samples = dataset.samples.crossed
    labels = samples.labels
    has_test = split.holdout != "none"
    combinations = combinations_of(labels)
    units = unit_ids(samples)
    if not has_test or dataset.split_column is None:
        held_out = held_out_combinations(combinations, samples.schema, split, random)
    else:
        held_out = _held_out_by_column(samples, dataset.split_column, units)
    training = combinations[~is_among(combinations, held_out)]
    is_held_out = is_among(labels, held_out)
    for attempt in range(2 * _MAX_ATTEMPTS):
        # With few groups there may be no room for validation combinations, so then try without.
        if attempt < _MAX_ATTEMPTS:
            validation = validation_combinations(training, random)
        else:
            validation = combinations[:0]
        roles = np.where(is_among(labels, validation), _VALIDATION, _FITTED)
        roles[is_held_out] = _HELD_OUT
        if not has_test:
            row_splits = _assign_rows(labels, roles, units, _SHARES_WITHOUT_TEST, random)
        elif dataset.split_column is None:
            row_splits = _assign_rows(labels, roles, units, _SHARES, random)
        else:
            row_splits = _assign_rows_by_column(dataset.split_column, labels, roles, units, random)
        if _is_valid(samples, row_splits, combinations, len(validation) > 0, has_test):
            return _build_splits(dataset.samples, row_splits, random)
    if not has_test:
        return _build_splits(dataset.samples, np.full(len(samples), "train", object), random)
    raise RecomboError(
        f"Groups and duplicate rows tie the {len(samples)} rows into {units.max() + 1} unit(s) "
        "that must each stay in one split, and no assignment was found that gives every level a "
        "training row and the held-out combinations a test row. Use a finer data.group, or none."
    )


def unit_ids(samples: Samples) -> np.ndarray:
    """Each row's unit id: its connected component, where a shared group or input links rows."""
    group_names = pa.array(samples.sources[:, 0], pa.large_string())
    groups = group_names.dictionary_encode().indices.to_numpy()
    first_in_group = np.unique(groups, return_index=True)[1][groups]
    rows = np.tile(np.arange(len(samples)), 2)
    linked_rows = np.concatenate([first_in_group, first_occurrence(samples.inputs)])
    graph = coo_array((np.ones(len(rows), bool), (rows, linked_rows)), shape=(len(samples),) * 2)
    return connected_components(graph, directed=False)[1]


def _build_splits(
    samples: Samples, row_splits: np.ndarray, random: np.random.Generator
) -> SplitResult:
    """Collects the rows of each split, and shuffles them if the data is large."""
    value_count = math.prod(samples.inputs.shape)
    is_large = len(samples) > _MAX_UNSHUFFLED_ROWS or value_count > _MAX_UNSHUFFLED_VALUES
    splits = {}
    for name in (*SPLITS, *EXTRAS):
        indices = np.flatnonzero(row_splits == name)
        splits[name] = samples.take(random.permutation(indices) if is_large else indices)
    return SplitResult(splits, samples.take(row_splits == _UNUSED))


def _assign_rows(
    labels: np.ndarray,
    roles: np.ndarray,
    units: np.ndarray,
    shares_by_role: dict[int, dict[str, float]],
    random: np.random.Generator,
) -> np.ndarray:
    """The name of each row's split. Units are stratified, so the shares hold per combination."""
    _, first_rows, unit_of_row = np.unique(units, return_index=True, return_inverse=True)

    def per_unit(values: np.ndarray) -> np.ndarray:
        """The value that a unit's rows share, or _MIXED if they differ."""
        differs = np.bincount(unit_of_row, values != values[first_rows][unit_of_row]) > 0
        return np.where(differs, _MIXED, values[first_rows])

    unit_roles = per_unit(roles)
    stratum_ids = combination_ids(np.stack([unit_roles, per_unit(combination_ids(labels))], 1))
    # Strata, and the units within each, are taken in the order of their first rows.
    sorted_units = np.lexsort((first_rows, stratum_ids))
    strata = np.split(sorted_units, np.bincount(stratum_ids).cumsum()[:-1])
    unit_splits = np.zeros(len(first_rows), np.int8)
    for stratum in sorted(strata, key=lambda stratum: first_rows[stratum[0]]):
        shares = shares_by_role[unit_roles[stratum[0]]]
        unit_splits[stratum] = _sample_splits(len(stratum), shares, random)
    return np.array(list(_ROW_SPLITS.values()), object)[unit_splits[unit_of_row], roles]


def _sample_splits(count: int, shares: dict[str, float], random: np.random.Generator) -> np.ndarray:
    """Draws splits for `count` units by systematic sampling, as shuffled indices of _ROW_SPLITS.

    The first split in `shares` always gets at least one unit.
    """
    cumulative = np.cumsum(list(shares.values())) / sum(shares.values())
    draws = np.searchsorted(cumulative, (np.arange(count) + random.random()) / count)
    draws[0] = 0
    split_indices = np.array([list(_ROW_SPLITS).index(name) for name in shares])
    return split_indices[random.permutation(draws).clip(max=len(split_indices) - 1)]


def _is_valid(
    samples: Samples,
    row_splits: np.ndarray,
    combinations: np.ndarray,
    has_validation: bool,
    has_test: bool,
) -> bool:
    """Whether train has every level, the unseen splits have rows if due, and test_seen is seen."""
    labels, unordered = samples.labels, samples.schema.unordered
    trained = combinations_of(labels[np.isin(row_splits, FINAL_FIT)])
    return bool(
        not missing_levels(unordered.with_mirrors(labels[row_splits == "train"]), combinations)
        and (row_splits == "test_unseen").any() == has_test
        and (row_splits == "val_unseen").any() == has_validation
        and is_among(labels[row_splits == "test_seen"], trained).all()
    )


def _held_out_by_column(samples: Samples, column: np.ndarray, units: np.ndarray) -> np.ndarray:
    """The combinations that the user's split column marks only as test. Raises on leakage."""
    is_test = column == "test"
    leaked_rows = np.flatnonzero(is_test & np.isin(units, units[~is_test]))
    if len(leaked_rows):
        row = leaked_rows[0]
        other = np.flatnonzero(~is_test & (units == units[row]))[0]
        raise RecomboError(
            f"split.column puts {samples.ids[row]} in test and {samples.ids[other]} in "
            f"{column[other]}, but they share a group or are duplicates. Put them in one split."
        )
    tested = combinations_of(samples.labels[is_test])
    held_out = tested[~is_among(tested, combinations_of(samples.labels[~is_test]))]
    if not len(held_out):
        raise RecomboError(
            "split.column holds out no combination: each one marked test also has training "
            "rows. Mark all the rows of some combinations as test, or use split.holdout: random."
        )
    check_no_level_lost(combinations_of(samples.labels), held_out, samples.schema, "split.column")
    return held_out


def _assign_rows_by_column(
    column: np.ndarray,
    labels: np.ndarray,
    roles: np.ndarray,
    units: np.ndarray,
    random: np.random.Generator,
) -> np.ndarray:
    """Like `_assign_rows`, but keeps the user's test rows. Validation is drawn from all others."""
    row_splits = np.where(roles == _HELD_OUT, "test_unseen", "test_seen").astype(object)
    not_test = column != "test"
    row_splits[not_test] = _assign_rows(
        labels[not_test], roles[not_test], units[not_test], _SHARES_WITHOUT_TEST, random
    )
    return row_splits
