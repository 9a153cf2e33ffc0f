"""A study's folds, as a scikit-learn splitter."""

import numbers
from collections import Counter
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from sklearn.model_selection import BaseCrossValidator
from sklearn.utils import check_consistent_length

from recombo.core.arguments import ArgumentError
from recombo.data.grid import combinations_of, is_among
from recombo.data.splitting.folds import deal_combinations, part_rows
from recombo.serving.conventions import columns_of, label_array, seed_of


class CombinationKFold(BaseCrossValidator):
    """Each fold tests whole combinations that its training rows lack.

    `y` has a column for each factor. Every level stays in training, so a combination that alone
    has some level is never tested. No group has rows on both sides. A row that lacks a label is
    on neither.
    """

    __metadata_request__split: ClassVar = {"groups": True}

    def __init__(self, n_splits: int = 5, *, random_state: Any = 0) -> None:
        if not isinstance(n_splits, numbers.Integral) or n_splits < 2:
            raise ArgumentError(f"n_splits is {n_splits!r}. Give a whole number from 2.")
        self.n_splits: int = n_splits
        self.random_state: Any = random_state

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        return self.n_splits

    def split(
        self, X: Any, y: Any = None, groups: Any = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The positions of each fold's training rows and test rows."""
        labels = np.stack([pd.factorize(own)[0] for own in columns_of(label_array(y))], 1)
        try:
            check_consistent_length(X, labels, groups)
        except (ValueError, TypeError) as error:
            raise ArgumentError(f"X, y and groups need a row for each input. {error}") from error
        rows, seed = np.flatnonzero((labels >= 0).all(1)), seed_of(self.random_state)
        labels, units = labels[rows], _units(groups, rows)
        random, folds = np.random.default_rng(seed), []
        for held in self._dealt(labels, seed):
            is_held = is_among(labels, held)
            is_aside = _set_aside(labels, units, is_held, 1 / self.n_splits, random)
            is_fitted, is_tested = part_rows(labels, units, held, is_aside)
            if not (is_tested & is_held).any():
                raise ArgumentError(
                    "A fold has no test row: each group with rows of its combinations is the last "
                    "to have some other combination. Use finer groups, or fewer splits."
                )
            folds.append((rows[is_fitted], rows[is_tested & is_held]))
        return iter(folds)

    def _dealt(self, labels: np.ndarray, seed: int) -> list[np.ndarray]:
        if labels.shape[1] < 2:
            raise ArgumentError(
                "y has one column, and a combination takes two or more. To score one factor, give "
                "cv=list(CombinationKFold().split(X, all_factors))."
            )
        combinations = combinations_of(labels)
        dealt = deal_combinations(combinations, min(self.n_splits, len(combinations)), seed)
        if (filled := sum(len(own) > 0 for own in dealt)) < self.n_splits:
            raise ArgumentError(
                f"n_splits is {self.n_splits}, but of these {len(combinations)} combinations "
                f"{filled or 'none'} can be spared: without any other, training would lose a level "
                "or fall into unconnected blocks. "
                + (f"Use n_splits={filled}." if filled > 1 else "More combinations are needed.")
            )
        return dealt


def _units(groups: Any, rows: np.ndarray) -> np.ndarray:
    if groups is None:
        return np.arange(len(rows))
    names = np.asarray(groups, object)[rows]
    if names.size != len(rows) or pd.isna(names).any():
        raise ArgumentError("groups needs one value for each row, and no gap.")
    return np.asarray(pd.factorize(names.ravel())[0])


def _set_aside(
    labels: np.ndarray,
    units: np.ndarray,
    is_held: np.ndarray,
    share: float,
    random: np.random.Generator,
) -> np.ndarray:
    """Which of the groups that have both held and other rows are tested, and so not trained on.

    They cost about `share` of the training rows, or as many as it takes to test each combination.
    """
    cells = np.unique(labels, axis=0, return_inverse=True)[1].ravel()
    has_held, has_other = (np.bincount(units, own) > 0 for own in (is_held, ~is_held))
    untested = set(cells[is_held]) - set(cells[~has_other[units]])
    left, room = Counter(cells[~is_held]), share * (~is_held).sum()
    is_aside, members = np.zeros(len(has_held), bool), pd.Series(units).groupby(units).indices
    for unit in random.permutation(np.flatnonzero(has_held & has_other)):
        own = members[unit]
        cost = Counter(cells[own[~is_held[own]]])
        is_wanted = cost.total() <= room or not untested.isdisjoint(cells[own])
        if is_wanted and all(left[cell] > count for cell, count in cost.items()):
            is_aside[unit], room = True, room - cost.total()
            left.subtract(cost)
            untested -= set(cells[own])
    return is_aside
