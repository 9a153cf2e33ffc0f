"""Splits the training rows for validation: each fold leaves out combinations, and some rows."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from recombo.data.grid import (
    combinations_of,
    count_components,
    is_among,
    missing_levels,
    removable_indices,
)
from recombo.data.leaks import unit_ids
from recombo.data.projection import Projection
from recombo.data.schema import Samples, Schema
from recombo.data.shards import Shards

# For each of a fold's two kinds of validation row.
_MAX_VALIDATION_ROWS = 500
# The gate learns from the folds what a seen row and a hole's row look like. That holds for the
# final model only if a fold lacks little of the data, so fewer folds than this do not get larger.
MIN_COMBINATION_PARTS = 8
# A fold sets aside at most one in this many groups of rows.
_MIN_ROW_PARTS = 5
_MIN_FOLDS = 3
_MAX_LEFT_OUT_SESSIONS = 200
_MAX_TUNING_VALIDATION_ROWS = 1000


@dataclass(frozen=True)
class Fold:
    """Row indices. `val_unseen` is of the combinations that `train` lacks."""

    train: np.ndarray
    val_unseen: np.ndarray
    val_seen: np.ndarray


def assign_combinations(combinations: np.ndarray, count: int, seed: int) -> list[np.ndarray]:
    """The combinations that each of `count` folds leaves out.

    No fold loses a level or disconnects the grid. So a combination may be in no fold, and a fold
    may have none.
    """
    if combinations.shape[1] == 1:
        return [combinations[:0]] * count
    unassigned = np.random.default_rng([seed, 6]).permutation(len(combinations))
    held_out = []
    for folds_left in range(count, 0, -1):
        size = -(-len(unassigned) // folds_left)
        indices = removable_indices(combinations, unassigned[:size])
        if len(indices) < size:
            others = unassigned[~np.isin(unassigned, indices)]
            indices = removable_indices(combinations, np.concatenate([indices, others]))[:size]
        held_out.append(combinations[np.sort(indices)])
        unassigned = unassigned[~np.isin(unassigned, indices)]
    return held_out


def train_test_masks(
    labels: np.ndarray, units: np.ndarray, held_out: np.ndarray, is_set_aside: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Masks of the training rows and the test rows. No unit (group of rows) is in both.

    `is_set_aside` marks the units that may be tested although they have rows of combinations
    that are not `held_out`.
    """
    is_held_out = is_among(labels, held_out)
    is_test_unit = is_set_aside | (np.bincount(units, ~is_held_out) == 0)
    # A combination whose every row was set aside would become a hole too.
    is_lost = ~is_held_out & ~is_among(labels, labels[~is_held_out & ~is_test_unit[units]])
    is_test_unit[units[is_lost]] = False
    return ~is_held_out & ~is_test_unit[units], is_test_unit[units]


def make_folds(rows: Samples, count: int, seed: int) -> list[Fold]:
    """Up to `count` folds. Where no combination can be spared, they leave out rows alone.

    If the rows have sessions that can be spared, each fold validates on some that it lacks.
    """
    labels, units, random = rows.crossed.labels, unit_ids(rows), np.random.default_rng([seed, 7])
    parts, folds = session_parts(rows, units, seed), []
    assigned = assign_combinations(combinations_of(labels), max(count, MIN_COMBINATION_PARTS), seed)
    min_folds = max(_MIN_FOLDS, len(parts))
    assigned = [held for number, held in enumerate(assigned) if len(held) or number < min_folds]
    if not parts:
        part_of_unit = random.permutation(units.max() + 1) % max(len(assigned), _MIN_ROW_PARTS)
    for number, held_out in enumerate(assigned[:count]):
        if parts:
            is_train, is_test = _session_masks(labels, units, held_out, parts[number % len(parts)])
        else:
            is_train, is_test = train_test_masks(labels, units, held_out, part_of_unit == number)
        is_seen = is_among(labels, combinations_of(labels[is_train]))
        val_unseen, val_seen = (
            random.permutation(np.flatnonzero(is_test & mask))[:_MAX_VALIDATION_ROWS]
            for mask in (~is_seen, is_seen)
        )
        folds.append(Fold(np.flatnonzero(is_train), val_unseen, val_seen))
    return folds


def session_parts(rows: Samples, units: np.ndarray, seed: int) -> list[np.ndarray]:
    """Masks of the rows of some sessions each, which training can spare and validation can use.

    Training must keep every level, and the grid connected. A group that spans sessions is trained
    on, so it cannot validate.
    """
    if rows.sessions is None:
        return []
    names, sessions = np.unique(rows.sessions.astype(str), return_inverse=True)
    combinations, index = np.unique(rows.labels, axis=0, return_inverse=True)
    components, part_count = count_components(combinations), min(len(names), _MIN_ROW_PARTS)
    parts = [np.zeros(len(rows), bool) for _ in range(part_count)]
    order = np.random.default_rng([seed, 8]).permutation(len(names))[:_MAX_LEFT_OUT_SESSIONS]
    for number, session in enumerate(order):
        is_left_out = parts[number % part_count] | (sessions == session)
        kept = combinations[np.unique(index.ravel()[~is_left_out])]
        if not missing_levels(kept, combinations) and count_components(kept) == components:
            parts[number % part_count] = is_left_out
    return [part for part in parts if not np.isin(units[part], units[~part]).all()]


def _session_masks(
    labels: np.ndarray, units: np.ndarray, held_out: np.ndarray, is_left_out: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Like `train_test_masks`, but only the rows of the left-out sessions are tested."""
    # Hold out only combinations whose levels stay connected in the remaining sessions.
    kept = combinations_of(labels[~is_left_out])
    held_out = kept[removable_indices(kept, np.flatnonzero(is_among(kept, held_out)))]
    is_train = ~is_left_out & ~is_among(labels, held_out)
    return is_train, is_left_out & ~np.isin(units, units[is_train])


@dataclass(frozen=True, repr=False)
class Subset:
    """Some of the rows of `rows.sample()`. They are read only when they are needed."""

    rows: Samples | Shards
    indices: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)

    def __repr__(self) -> str:
        return f"Subset({_content_key(self.rows)}, {_digest(self.indices)})"

    @property
    def schema(self) -> Schema:
        return self.rows.schema

    def sample(self) -> Samples:
        return self.rows.sample().take(self.indices)

    def label_blocks(self) -> Iterator[np.ndarray]:
        yield self.rows.sample().labels[self.indices]


Rows = Samples | Shards | Subset


@dataclass(frozen=True, repr=False)
class HoldoutSplit:
    """A fold, or the tuning split. Its repr identifies its contents, for the journal.

    No validation row has had any part in the features: those were fitted on `train` alone.
    """

    train: Rows
    # Rows of combinations that `train` lacks, and further rows of those that it has.
    val_unseen: Rows
    val_seen: Rows
    # None if the rows are features already, or if no method reads features.
    projection: Projection | None = None
    # Whether scores weigh seen rows as much as unseen ones. If not, they count unseen rows alone.
    is_balanced: bool = True

    def __repr__(self) -> str:
        keys = [_content_key(rows) for rows in (self.train, self.val_unseen, self.val_seen)]
        return f"HoldoutSplit({keys}, {self.projection!r}, {self.is_balanced})"

    def validation_parts(self) -> list[Samples]:
        """A limited number of the unseen validation rows, and of the seen ones."""
        parts = (self.val_unseen, self.val_seen)
        return [part.sample().subsample(_MAX_TUNING_VALIDATION_ROWS) for part in parts]

    def validation_rows(self) -> Samples:
        return Samples.concatenate(self.validation_parts())


def _content_key(rows: Rows) -> str:
    if isinstance(rows, Samples):
        return _digest(np.asarray(rows.inputs)) + _digest(rows.labels)
    return repr(rows)


def _digest(array: np.ndarray) -> str:
    return hashlib.sha256(array.tobytes()).hexdigest()[:16]
