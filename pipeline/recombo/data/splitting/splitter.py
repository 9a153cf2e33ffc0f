"""Assigns the rows of a user's data to the splits: a grouped, stratified random split.

Rows that are connected by a shared group or by identical inputs form a "unit". Units are assigned
whole, so that no group or duplicate leaks between splits.
"""

import math

import numpy as np

from recombo.core.errors import RecomboError
from recombo.core.sections import Split
from recombo.data.grid import combination_ids, combinations_of, is_among, missing_levels
from recombo.data.leaks import unit_ids
from recombo.data.schema import EXTRAS, FINAL_FIT, SPLITS, UNUSED, Dataset, Samples
from recombo.data.splitting.holdout import (
    check_no_level_lost,
    held_out_combinations,
    validation_combinations,
)

# The role of a combination.
_FITTED = 0
_VALIDATION = 1
_HELD_OUT = 2
# A row's split, by the split of its unit (the key) and the role of its combination (the position).
_ROW_SPLITS = {
    "train": ("train", "refit", "ceiling"),
    "val": ("val_seen", "val_unseen", UNUSED),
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


def split_dataset(
    dataset: Dataset, split: Split, random: np.random.Generator
) -> dict[str, Samples]:
    """Holds out combinations, and draws random assignments of the rows until one is valid.

    If none is valid this raises, except with `split.holdout: none`, where all rows go to `train`.
    """
    samples = dataset.samples.crossed
    labels = samples.labels
    has_test = split.holdout != "none"
    combinations = combinations_of(labels)
    units = unit_ids(samples)
    if has_test and dataset.split_column is not None:
        held_out = _held_out_by_column(samples, dataset.split_column, units)
        # The user's test rows stay. Validation is drawn from all the others.
        is_drawn, shares = dataset.split_column != "test", _SHARES_WITHOUT_TEST
    else:
        held_out = held_out_combinations(combinations, samples.schema, split, random)
        is_drawn, shares = slice(None), _SHARES if has_test else _SHARES_WITHOUT_TEST
    training = combinations[~is_among(combinations, held_out)]
    is_held_out = is_among(labels, held_out)
    row_splits = np.array(_ROW_SPLITS["test"], object)[is_held_out * _HELD_OUT]
    for attempt in range(2 * _MAX_ATTEMPTS):
        # With few groups there may be no room for validation combinations, so then try without.
        if attempt < _MAX_ATTEMPTS:
            validation = validation_combinations(training, random)
        else:
            validation = combinations[:0]
        roles = np.where(is_among(labels, validation), _VALIDATION, _FITTED)
        roles[is_held_out] = _HELD_OUT
        row_splits[is_drawn] = _assign_rows(
            labels[is_drawn], roles[is_drawn], units[is_drawn], shares, random
        )
        if _is_valid(samples, row_splits, training, len(validation) > 0, has_test):
            return _build_splits(dataset.samples, row_splits, random)
    if not has_test:
        return _build_splits(dataset.samples, np.full(len(samples), "train", object), random)
    raise RecomboError(
        f"Groups and duplicate rows tie the {len(samples)} rows into {units.max() + 1} unit(s) "
        "that must each stay in one split, and no assignment was found that gives every level a "
        "training row and the held-out combinations a test row. Use a finer data.group, or none."
    )


def _build_splits(
    samples: Samples, row_splits: np.ndarray, random: np.random.Generator
) -> dict[str, Samples]:
    """Collects the rows of each split, and shuffles them if the data is large."""
    value_count = math.prod(samples.inputs.shape)
    is_large = len(samples) > _MAX_UNSHUFFLED_ROWS or value_count > _MAX_UNSHUFFLED_VALUES
    splits = {}
    for name in (*SPLITS, *EXTRAS):
        indices = np.flatnonzero(row_splits == name)
        splits[name] = samples.take(random.permutation(indices) if is_large else indices)
    return splits | {UNUSED: samples.take(row_splits == UNUSED)}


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
