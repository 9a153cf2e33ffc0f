"""Splits measured outcomes. All repeats of a combination, in any order, stay on one side."""

from dataclasses import dataclass

import numpy as np

from recombo.core.errors import RecomboError
from recombo.core.sections import Split
from recombo.data.design import Design
from recombo.data.grid import combination_ids, combinations_of, is_among
from recombo.data.loading.outcomes import check_enough_measurements
from recombo.data.schema import UNUSED, Dataset, Samples
from recombo.data.splitting.holdout import held_out_combinations, listed_combinations

# Only `train` is fitted on, and only `test_unseen` is scored. `unused` has the rows that share a
# combination or a group with the other side.
OUTCOME_SPLITS = ("train", "test_unseen", UNUSED)
# The runs that are listed without any result.
PENDING = "pending"
# Cross-validation stops after the fold that reaches this number of validation rows.
_MAX_VALIDATION_ROWS = 5000


def split_outcomes(
    dataset: Dataset, split: Split, random: np.random.Generator
) -> dict[str, Samples]:
    """The rows of each of `OUTCOME_SPLITS`."""
    rows = dataset.samples
    groups = _group_ids(rows)
    is_test = _test_rows(dataset, groups, split, random)
    is_train = ~np.isin(groups, groups[is_test])
    is_test &= ~is_among(rows.labels, rows.labels[is_train])
    if split.holdout != "none" and not is_test.any():
        raise RecomboError(
            "Every test row has a combination that training has too, so nothing can be tested. "
            "Hold out whole combinations, use a finer data.group, or set split.holdout: none."
        )
    masks = (is_train, is_test, ~is_train & ~is_test)
    splits = dict(zip(OUTCOME_SPLITS, map(rows.take, masks), strict=True))
    check_enough_measurements(splits["train"], "The training split")
    return splits


def _test_rows(
    dataset: Dataset, groups: np.ndarray, split: Split, random: np.random.Generator
) -> np.ndarray:
    rows = dataset.samples
    if dataset.split_column is not None:
        return np.asarray(dataset.split_column == "test")
    if split.holdout == "random" and _has_groups(groups):
        count = groups.max() + 1
        return np.asarray(random.permutation(count)[groups] < max(1, round(split.share * count)))
    combinations = combinations_of(rows.labels)
    if split.holdout == "list":
        # A list may hold out a whole level, to test how well its descriptors predict it.
        held_out = listed_combinations(combinations, rows.schema, split.combinations)
    elif split.holdout == "random" and any(Design(rows.schema).quantities):
        # A numeric level may have a single row, and can be predicted without it.
        size = max(1, round(split.share * len(combinations)))
        held_out = random.permutation(combinations)[:size]
    else:
        held_out = held_out_combinations(combinations, rows.schema, split, random)
    return is_among(rows.labels, held_out)


def _group_ids(rows: Samples) -> np.ndarray:
    return np.unique(rows.sources[:, 0].astype(str), return_inverse=True)[1]


def _has_groups(groups: np.ndarray) -> bool:
    return bool(groups.max() + 1 < len(groups))


def independent_units(rows: Samples) -> np.ndarray:
    """(rows,): the index of each row's group or, if there are no groups, of its combination."""
    groups = _group_ids(rows)
    return groups if len(rows) and _has_groups(groups) else combination_ids(rows.labels)


@dataclass(frozen=True)
class OutcomeFold:
    """Row indices. No validation row has a combination or a group of the training rows."""

    train: np.ndarray
    validation: np.ndarray


def combination_folds(rows: Samples, count: int, seed: int) -> list[OutcomeFold]:
    """K-fold cross-validation over the combinations, or over the groups if there are any."""
    units, random = independent_units(rows), np.random.default_rng([seed, 6])
    parts = (random.permutation(units.max() + 1) % count)[units]
    folds = _make_folds(rows, [parts == part for part in range(count)], random)
    if not folds:
        raise RecomboError(
            "No group has a combination that the other groups lack, so nothing can be validated. "
            "Use finer groups, or none."
        )
    return folds


def level_folds(rows: Samples, count: int, seed: int) -> list[OutcomeFold]:
    """Folds that each hold out whole levels of one factor that has unmeasured levels."""
    design, random = Design(rows.schema), np.random.default_rng([seed, 7])
    is_measured = design.is_measured(rows.labels)
    shuffled = [
        (factors, random.permutation(np.flatnonzero(is_measured[factors[0]])))
        for factors in design.level_sets
        if not is_measured[factors[0]].all() and not design.quantities[factors[0]]
    ]
    masks = [
        np.asarray(np.isin(rows.labels[:, factors], levels[part::count]).any(1))
        for part in range(count)
        for factors, levels in shuffled
    ]
    return _make_folds(rows, [mask for mask in masks if mask.any()][:count], random)


def _make_folds(
    rows: Samples, masks: list[np.ndarray], random: np.random.Generator
) -> list[OutcomeFold]:
    """One fold for each mask of held-out rows. Skips a fold with no train or validation rows."""
    folds, remaining = [], _MAX_VALIDATION_ROWS
    for is_left_out in masks:
        is_unseen = is_left_out & ~is_among(rows.labels, rows.labels[~is_left_out])
        if remaining > 0 and is_unseen.any() and not is_left_out.all():
            validation = random.permutation(np.flatnonzero(is_unseen))[:_MAX_VALIDATION_ROWS]
            folds.append(OutcomeFold(np.flatnonzero(~is_left_out), validation))
            remaining -= len(validation)
    return folds
