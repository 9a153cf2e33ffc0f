"""Deals the rows of a user's data to the splits.

The unit that is dealt is a set of rows chained by a shared group or by identical inputs.
"""

import math
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from recombo.core.errors import RecomboError
from recombo.core.settings import Split
from recombo.data.dataset import Dataset
from recombo.data.duplicates import first_occurrence
from recombo.data.grid import combinations_of, is_among, missing_levels, numbered
from recombo.data.schema import EXTRAS, FINAL_FIT, SPLITS, Samples
from recombo.data.splitting.holdout import held_out_combinations, refuse_lost_levels
from recombo.data.splitting.validation_combinations import validation_combinations

FITTED, VALIDATION, HELD_OUT = range(3)
UNUSED = "unused"
# Where a unit's rows go, by the unit's home and then by the kind of the row's combination.
_DESTINATIONS = {
    "train": ("train", "refit", "ceiling"),
    "val_seen": ("val_seen", UNUSED, UNUSED),
    "val_unseen": (UNUSED, "val_unseen", UNUSED),
    "test_seen": ("test_seen", "test_seen", UNUSED),
    "test_unseen": (UNUSED, UNUSED, "test_unseen"),
}
# The homes of units that lie in one kind of combination, most needed first.
_SHARES = {
    FITTED: {"train": 0.75, "test_seen": 0.15, "val_seen": 0.10},
    VALIDATION: {"val_unseen": 0.85, "test_seen": 0.15},
    HELD_OUT: {"test_unseen": 0.5, "train": 0.5},
}
_MIXED_SHARES = {
    "train": 0.6,
    "test_unseen": 0.15,
    "test_seen": 0.08,
    "val_unseen": 0.1,
    "val_seen": 0.07,
}
# The same two, for rows of which none is to be tested.
_UNTESTED_SHARES = (
    {FITTED: {"train": 0.88, "val_seen": 0.12}, VALIDATION: {"val_unseen": 1.0}},
    {"train": 0.75, "val_unseen": 0.15, "val_seen": 0.1},
)
_ATTEMPTS = 20
# Larger data is shuffled. Sorted by label, it would give a stream few combinations at a time.
_STREAMED_ROWS, _STREAMED_VALUES = 50_000, 1 << 24


@dataclass(frozen=True)
class Dealt:
    splits: dict[str, Samples]
    unused: Samples


def split_dataset(dataset: Dataset, split: Split, random: np.random.Generator) -> Dealt:
    whole, samples = dataset.samples, dataset.samples.scored
    is_tested = split.holdout != "none"
    combinations = combinations_of(samples.labels)
    units = units_of(samples)
    if dataset.sides is None:
        held_out = held_out_combinations(combinations, samples.schema, split, random)
    else:
        held_out = _held_out_by_column(samples, dataset.sides, units)
    training = combinations[~is_among(combinations, held_out)]
    is_held_out = is_among(samples.labels, held_out)
    for attempt in range(2 * _ATTEMPTS):
        # With few groups, no deal may leave room for validation combinations.
        validation = (
            validation_combinations(training, random) if attempt < _ATTEMPTS else combinations[:0]
        )
        kinds = np.where(is_held_out, HELD_OUT, is_among(samples.labels, validation))
        if not is_tested:
            places = _deal(samples.labels, kinds, units, random, *_UNTESTED_SHARES)
        elif dataset.sides is None:
            places = _deal(samples.labels, kinds, units, random)
        else:
            places = _follow_column(dataset.sides, samples.labels, kinds, units, random)
        if _is_workable(samples.labels, places, combinations, len(validation) > 0, is_tested):
            rows = {name: np.flatnonzero(places == name) for name in (*SPLITS, *EXTRAS)}
            if len(samples) > _STREAMED_ROWS or math.prod(samples.inputs.shape) > _STREAMED_VALUES:
                rows = {name: random.permutation(own) for name, own in rows.items()}
            splits = {name: whole.take(own) for name, own in rows.items()}
            return Dealt(splits, whole.take(places == UNUSED))
    raise RecomboError(
        f"Groups and duplicate rows tie the {len(samples)} rows into {units.max() + 1} unit(s) "
        "that must each stay in one split, and no deal of them gives every level a training "
        "row and the held-out combinations a test row. Use a finer data.group, or none."
    )


def units_of(samples: Samples) -> np.ndarray:
    """A number for each row. Rows of one number share a group or an input."""
    groups = (
        pa.array(samples.sources[:, 0], pa.large_string()).dictionary_encode().indices.to_numpy()
    )
    mates = np.unique(groups, return_index=True)[1][groups]
    rows = np.tile(np.arange(len(samples)), 2)
    links = np.concatenate([mates, first_occurrence(samples.inputs)])
    graph = coo_array((np.ones(len(rows), bool), (rows, links)), shape=(len(samples),) * 2)
    return connected_components(graph, directed=False)[1]


def _deal(
    labels: np.ndarray,
    kinds: np.ndarray,
    units: np.ndarray,
    random: np.random.Generator,
    shares_of_kind: dict[int, dict[str, float]] = _SHARES,
    mixed_shares: dict[str, float] = _MIXED_SHARES,
) -> np.ndarray:
    """Each row's split. Units of one combination are dealt together, so shares hold in each."""
    _, first_rows, unit_of_row = np.unique(units, return_index=True, return_inverse=True)

    def shared(values: np.ndarray) -> np.ndarray:
        """Each unit's value, or −1 if its rows differ."""
        differs = np.bincount(unit_of_row, values != values[first_rows][unit_of_row]) > 0
        return np.where(differs, -1, values[first_rows])

    kind_of_unit, order = shared(kinds), np.argsort(first_rows)
    strata = numbered(np.stack([kind_of_unit, shared(numbered(labels))], 1))[order]
    members = np.split(order[np.argsort(strata, kind="stable")], np.bincount(strata).cumsum()[:-1])
    homes = np.zeros(len(first_rows), np.int8)
    for own in sorted(members, key=lambda own: first_rows[own[0]]):
        shares = shares_of_kind.get(kind_of_unit[own[0]], mixed_shares)
        homes[own] = _apportion(len(own), shares, random)
    return np.array(list(_DESTINATIONS.values()), object)[homes[unit_of_row], kinds]


def _apportion(count: int, shares: dict[str, float], random: np.random.Generator) -> np.ndarray:
    """Homes by number, in random order. The first always gets one; the rest round at random."""
    edges = np.cumsum(list(shares.values())) / sum(shares.values())
    picks = np.searchsorted(edges, (np.arange(count) + random.random()) / count)
    picks[0] = 0
    numbers = np.array([list(_DESTINATIONS).index(name) for name in shares])
    return numbers[random.permutation(picks).clip(max=len(numbers) - 1)]


def _is_workable(
    labels: np.ndarray,
    places: np.ndarray,
    combinations: np.ndarray,
    wants_validation: bool,
    is_tested: bool,
) -> bool:
    trained = combinations_of(labels[np.isin(places, FINAL_FIT)])
    return bool(
        not missing_levels(labels[places == "train"], combinations)
        and (places == "test_unseen").any() == is_tested
        and (places == "val_unseen").any() == wants_validation
        and is_among(labels[places == "test_seen"], trained).all()
    )


def _held_out_by_column(samples: Samples, sides: np.ndarray, units: np.ndarray) -> np.ndarray:
    is_test = sides == "test"
    straddling = np.flatnonzero(is_test & np.isin(units, units[~is_test]))
    if len(straddling):
        row = straddling[0]
        other = np.flatnonzero(~is_test & (units == units[row]))[0]
        raise RecomboError(
            f"split.column puts {samples.ids[row]} in test and {samples.ids[other]} in "
            f"{sides[other]}, but they share a group or are duplicates. Put them on one side."
        )
    tested = combinations_of(samples.labels[is_test])
    held_out = tested[~is_among(tested, combinations_of(samples.labels[~is_test]))]
    if not len(held_out):
        raise RecomboError(
            "split.column holds out no combination: each one marked test also has training "
            "rows. Mark all the rows of some combinations as test, or use split.holdout: random."
        )
    refuse_lost_levels(combinations_of(samples.labels), held_out, samples.schema, "split.column")
    return held_out


def _follow_column(
    sides: np.ndarray,
    labels: np.ndarray,
    kinds: np.ndarray,
    units: np.ndarray,
    random: np.random.Generator,
) -> np.ndarray:
    """The user's test rows stay test rows. Validation is carved from all the others."""
    places = np.where(kinds == HELD_OUT, "test_unseen", "test_seen").astype(object)
    rest = sides != "test"
    places[rest] = _deal(labels[rest], kinds[rest], units[rest], random, *_UNTESTED_SHARES)
    # A test unit may hold both kinds of row. It must still lie in one split.
    places[(places == "test_seen") & np.isin(units, units[places == "test_unseen"])] = UNUSED
    return places
