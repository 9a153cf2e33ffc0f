"""y and random_state, as scikit-learn's users give them."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from recombo.core.arguments import ArgumentError

_MANY_NUMBERS = 30


def seed_of(random_state: Any) -> int:
    """None draws a fresh seed, and leaves NumPy's global state alone."""
    if random_state is None or isinstance(random_state, np.random.RandomState):
        return int((random_state or np.random.RandomState()).randint(2**31 - 1))
    if not isinstance(random_state, numbers.Integral) or not 0 <= int(random_state) < 2**32:
        raise ArgumentError(
            f"random_state is {random_state!r}. Give a whole number from 0, or None."
        )
    return int(random_state) % 2**31


def label_array(y: Any) -> np.ndarray:
    """(rows,) or (rows, factors), in y's own dtype."""
    y = y.to_pandas() if hasattr(y, "to_pandas") else y
    try:
        if isinstance(y, Mapping):
            y = pd.DataFrame({name: list(column) for name, column in y.items()})
        labels = np.asarray(y)
    except (ValueError, TypeError) as error:
        raise ArgumentError(f"y should have a column for each factor ({error}).") from error
    # NumPy makes text of numbers, and even of gaps, that stand in a list beside text.
    if isinstance(y, list | tuple) and (labels.astype(object) != np.array(y, object)).any():
        labels = np.array(y, object) if labels.dtype.kind in "US" else labels
    if labels.ndim not in (1, 2) or not labels.size:
        shown = "None" if y is None else f"a {type(y).__name__} of shape {labels.shape}"
        raise ArgumentError(
            f"y should be a 1d array, or have a column for each factor, but y is {shown}."
        )
    return labels


def columns_of(labels: np.ndarray) -> np.ndarray:
    return labels.reshape(len(labels), -1).T


def refuse_measurements(labels: np.ndarray) -> None:
    """A few doses are levels, although scikit-learn would call them continuous."""
    for column in columns_of(labels) if labels.dtype.kind == "f" else ():
        if np.isinf(column).any():
            raise ArgumentError("Input y contains infinity. If that is a level, give it as text.")
        if (count := len(np.unique(column))) > max(_MANY_NUMBERS, len(column) / 2):
            raise ArgumentError(
                f"y is continuous: a column has {count} different numbers in {len(column)} rows. "
                "Bin it, as pandas.qcut does."
            )
