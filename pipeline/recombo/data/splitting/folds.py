"""Cross-validation over combinations: each fold does without some, and without some rows."""

from dataclasses import dataclass

import numpy as np

from recombo.data.grid import combinations_of, is_among, removable
from recombo.data.schema import Samples
from recombo.data.shards import Shards
from recombo.data.splitting.splitter import units_of

_MOST_TESTED, _LEAST_PARTS, _LEAST_FOLDS = 500, 5, 3


def deal_combinations(combinations: np.ndarray, count: int, seed: int) -> list[np.ndarray]:
    """The combinations that each fold leaves out. No fold loses a level, or cuts the grid.

    One that no fold can spare is in none, and a fold may have none.
    """
    waiting = np.random.default_rng([seed, 6]).permutation(len(combinations))
    held = []
    for left in range(count, 0, -1):
        share = -(-len(waiting) // left)
        own = removable(combinations, waiting[:share])
        if len(own) < share:
            rest = waiting[~np.isin(waiting, own)]
            own = removable(combinations, np.concatenate([own, rest]))[:share]
        held.append(combinations[np.sort(own)])
        waiting = waiting[~np.isin(waiting, own)]
    return held


def part_rows(
    labels: np.ndarray, units: np.ndarray, held: np.ndarray, is_aside: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Which rows are fitted on, and which are tested. No unit has both.

    `is_aside` marks the units that may be tested although they have rows of other combinations.
    """
    is_held = is_among(labels, held)
    is_tested = is_aside | (np.bincount(units, ~is_held) == 0)
    # A combination whose every row was set aside would be a hole too.
    is_lost = ~is_held & ~is_among(labels, labels[~is_held & ~is_tested[units]])
    is_tested[units[is_lost]] = False
    return ~is_held & ~is_tested[units], is_tested[units]


@dataclass(frozen=True)
class Fold:
    rows: Samples | Shards
    held: tuple[tuple[int, ...], ...]
    number: int
    parts_of_rows: int
    seed: int

    def parts(self) -> tuple[Samples, Samples]:
        """The rows to fit on, and the rows to test."""
        rows, random = self.rows.sample(), np.random.default_rng([self.seed, 7])
        labels, units = rows.scored.labels, units_of(rows)
        is_aside = random.permutation(units.max() + 1) % self.parts_of_rows == self.number
        held = np.array(self.held, np.int64).reshape(len(self.held), labels.shape[1])
        is_fitted, is_tested = part_rows(labels, units, held, is_aside)
        is_held = is_among(labels, held)
        sides = (np.flatnonzero(is_tested & (is_held == side)) for side in (True, False))
        tested = np.concatenate([random.permutation(own)[:_MOST_TESTED] for own in sides])
        return rows.take(is_fitted), rows.take(tested)


def folds_of(rows: Samples | Shards, count: int, seed: int) -> list[Fold]:
    """Where no combination can be spared, the folds leave out rows alone."""
    dealt = deal_combinations(combinations_of(rows.sample().scored.labels), count, seed)
    dealt = [own for number, own in enumerate(dealt) if len(own) or number < _LEAST_FOLDS]
    return [
        Fold(rows, tuple(map(tuple, own.tolist())), number, max(len(dealt), _LEAST_PARTS), seed)
        for number, own in enumerate(dealt)
    ]
