"""A scikit-learn cross-validator that holds out whole combinations, as a study's folds do."""

import numbers
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar
from warnings import warn

import numpy as np
import pandas as pd
from sklearn.model_selection import BaseCrossValidator
from sklearn.utils import check_consistent_length

from recombo.core.errors import ArgumentError
from recombo.data.grid import combinations_of, is_among
from recombo.data.splitting.folds import assign_combinations, train_test_masks
from recombo.model.docstrings import public


@public
class CombinationKFold(BaseCrossValidator):
    """K-fold cross-validator that tests on label combinations absent from the training set.

    `y` has a column for each factor, and a combination is one distinct row of `y`. Every level
    (class) of every factor stays in each training set, and the training combinations stay as
    connected through shared levels as they were. A combination that is needed for either, such
    as the only one with some level, is never tested. A warning counts the rows that are not.

    Every test row is unseen, which `Classifier` notices and uses. To score it as a study does,
    give it `unseen_share=0.5`.

    Parameters
    ----------
    n_splits : int, default=5
        Number of folds. Must be at least 2.
    random_state : int, RandomState instance or None, default=0
        Controls which combinations and groups each fold tests. With an int, every call of
        `split` gives the same folds.

    Examples
    --------
    >>> import numpy as np
    >>> from recombo import CombinationKFold
    >>> y = np.array([(drug, dose) for drug in "abc" for dose in ("low", "mid", "high")])
    >>> X = np.zeros((len(y), 4))
    >>> for train, test in CombinationKFold(n_splits=3).split(X, y):
    ...     print(len(train), len(test))
    6 3
    6 3
    6 3
    """

    # Ask for `groups` when scikit-learn's metadata routing is enabled.
    __metadata_request__split: ClassVar = {"groups": True}

    def __init__(self, n_splits: int = 5, *, random_state: Any = 0) -> None:
        if not isinstance(n_splits, numbers.Integral) or n_splits < 2:
            raise ArgumentError(f"n_splits is {n_splits!r}. Give a whole number from 2.")
        self.n_splits: int = n_splits
        self.random_state: Any = random_state

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        """Return the number of folds.

        Parameters
        ----------
        X : object, default=None
            Ignored.
        y : object, default=None
            Ignored.
        groups : object, default=None
            Ignored.

        Returns
        -------
        n_splits : int
            The number of folds.

        Examples
        --------
        >>> CombinationKFold(n_splits=3).get_n_splits()
        3
        """
        return self.n_splits

    def split(
        self, X: Any, y: Any = None, groups: Any = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Generate the indices of each fold's training set and test set.

        Parameters
        ----------
        X : array-like of length n_samples
            The inputs. Only their number is used.
        y : array-like, DataFrame or dict of columns, of shape (n_samples, n_factors)
            The labels of at least two factors. A row with a missing label is in neither set.
        groups : array-like of shape (n_samples,), default=None
            Group labels. No group has rows in both sets of a fold, so some rows may be in neither.

        Returns
        -------
        folds : iterator of (train, test)
            Two arrays of row indices for each fold.

        Examples
        --------
        >>> train, test = next(CombinationKFold(n_splits=3).split(X, y))
        >>> set(map(tuple, y[train])) & set(map(tuple, y[test]))
        set()
        """
        # A missing label gets the code -1.
        labels = np.stack([pd.factorize(column)[0] for column in label_columns(label_array(y))], 1)
        try:
            check_consistent_length(X, labels, groups)
        except (ValueError, TypeError) as error:
            raise ArgumentError(f"X, y and groups need a row for each input. {error}") from error
        seed = resolve_seed(self.random_state)
        rng = np.random.default_rng(seed)
        indices = np.flatnonzero((labels >= 0).all(1))
        n_rows = len(labels)
        labels = labels[indices]
        group_ids = _encode_groups(groups, indices)
        folds = []
        for held_out in self._assign_combinations(labels, seed):
            is_held_out = is_among(labels, held_out)
            is_test_group = _select_test_groups(
                labels, group_ids, is_held_out, 1 / self.n_splits, rng
            )
            is_train, is_in_test_group = train_test_masks(
                labels, group_ids, held_out, is_test_group
            )
            is_test = is_in_test_group & is_held_out
            if not is_test.any():
                raise ArgumentError(
                    "A fold has no test row: every group that contains its test combinations is "
                    "needed to keep another combination in training. Use finer groups, or fewer "
                    "splits."
                )
            folds.append((indices[is_train], indices[is_test]))
        _warn_of_untested_rows(n_rows, folds)
        return iter(folds)

    def _assign_combinations(self, labels: np.ndarray, seed: int) -> list[np.ndarray]:
        """Return the combinations that each fold holds out, as (combinations, factors) arrays."""
        if labels.shape[1] < 2:
            raise ArgumentError(
                "y has one column, and a combination takes two or more. To score one factor, give "
                "cv=list(CombinationKFold().split(X, all_factors))."
            )
        combinations = combinations_of(labels)
        folds = assign_combinations(combinations, min(self.n_splits, len(combinations)), seed)
        n_nonempty = sum(len(held_out) > 0 for held_out in folds)
        if n_nonempty < self.n_splits:
            remedy = (
                f"Use n_splits={n_nonempty}." if n_nonempty > 1 else "More combinations are needed."
            )
            raise ArgumentError(
                f"n_splits is {self.n_splits}, but of these {len(combinations)} combinations "
                f"{n_nonempty or 'none'} can be spared: without any other, training would lose a "
                f"level or fall into unconnected blocks. {remedy}"
            )
        return folds


def _warn_of_untested_rows(n_rows: int, folds: list[tuple[np.ndarray, np.ndarray]]) -> None:
    n_untested = n_rows - sum(len(test) for _, test in folds)
    if n_untested:
        warn(
            f"{n_untested} of {n_rows} rows are never tested: they lack a label, or training needs "
            "their combination or their group. Scores are valid, but cross_val_predict needs every "
            "row tested, so loop over the folds instead.",
            stacklevel=3,
        )


def _encode_groups(groups: Any, indices: np.ndarray) -> np.ndarray:
    """Number the groups of the rows at `indices` from 0. Without groups, each row is a group."""
    if groups is None:
        return np.arange(len(indices))
    names = np.asarray(groups, object)[indices]
    if names.size != len(indices) or pd.isna(names).any():
        raise ArgumentError("groups needs one value for each row, and no gap (None or NaN).")
    return np.asarray(pd.factorize(names.ravel())[0])


def _select_test_groups(
    labels: np.ndarray,
    group_ids: np.ndarray,
    is_held_out: np.ndarray,
    fraction: float,
    rng: np.random.Generator,
) -> np.ndarray:
    """Select test groups among those with both held-out and other rows. Returns a (groups,) mask.

    Training loses a selected group's other rows. The selection removes about `fraction` of the
    training rows, or more if it takes more to test every held-out combination. It never removes
    the last training row of a combination.
    """
    combination_ids = np.unique(labels, axis=0, return_inverse=True)[1].ravel()
    has_held_out_rows = np.bincount(group_ids, weights=is_held_out) > 0
    has_training_rows = np.bincount(group_ids, weights=~is_held_out) > 0
    # A group with only held-out rows is always tested.
    already_tested = set(combination_ids[~has_training_rows[group_ids]])
    untested = set(combination_ids[is_held_out]) - already_tested
    training_counts = Counter(combination_ids[~is_held_out])
    row_budget = fraction * (~is_held_out).sum()
    rows_by_group = pd.Series(group_ids).groupby(group_ids).indices
    is_selected = np.zeros(len(has_held_out_rows), bool)
    for group in rng.permutation(np.flatnonzero(has_held_out_rows & has_training_rows)):
        rows = rows_by_group[group]
        removed = Counter(combination_ids[rows[~is_held_out[rows]]])
        is_within_budget = removed.total() <= row_budget
        has_untested = not untested.isdisjoint(combination_ids[rows])
        if (is_within_budget or has_untested) and all(
            training_counts[combination] > count for combination, count in removed.items()
        ):
            is_selected[group] = True
            row_budget -= removed.total()
            training_counts.subtract(removed)
            untested -= set(combination_ids[rows])
    return is_selected


# The estimators use these too. They are here so that the splitter does not import PyTorch.


def resolve_seed(random_state: Any) -> int:
    """Convert `random_state` to an integer seed. None draws one, without NumPy's global state."""
    if random_state is None:
        random_state = np.random.RandomState()
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(2**31 - 1))
    if not isinstance(random_state, numbers.Integral) or not 0 <= int(random_state) < 2**32:
        raise ArgumentError(
            f"random_state is {random_state!r}. Give a whole number from 0, or None."
        )
    return int(random_state) % 2**31


def label_array(y: Any) -> np.ndarray:
    """Convert `y` to an array of shape (rows,) or (rows, factors), keeping its dtype."""
    y = y.to_pandas() if hasattr(y, "to_pandas") else y
    try:
        if isinstance(y, Mapping):
            y = pd.DataFrame({name: list(column) for name, column in y.items()})
        labels = np.asarray(y)
    except (ValueError, TypeError) as error:
        raise ArgumentError(f"y should have a column for each factor ({error}).") from error
    if isinstance(y, list | tuple):
        # If a list contains any string, NumPy converts its numbers and NaNs to strings too.
        objects = np.array(y, object)
        if (labels.astype(object) != objects).any() and labels.dtype.kind in "US":
            labels = objects
    if labels.ndim not in (1, 2) or not labels.size:
        description = "None" if y is None else f"a {type(y).__name__} of shape {labels.shape}"
        raise ArgumentError(
            f"y should be a 1d array, or have a column for each factor, but y is {description}."
        )
    return labels


def label_columns(labels: np.ndarray) -> np.ndarray:
    """Reshape labels of shape (rows,) or (rows, factors) to (factors, rows)."""
    return labels.reshape(len(labels), -1).T
