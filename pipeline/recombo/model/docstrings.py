"""The text of the parameters that several public methods share."""

import inspect
import re
from collections.abc import Callable
from textwrap import indent
from typing import Any, TypeVar

Public = TypeVar("Public", bound=Callable[..., Any])
_TEXT = {
    "inputs": """inputs : DataFrame, array, AnnData, list or path
    New rows, of the kind that the model was trained on.""",
    "X": """X : DataFrame, array, AnnData, list or path
    New rows, of the kind that `fit` got.""",
    "combinations": """X : DataFrame, array or path
    A column for each factor.""",
    "known": """known : DataFrame, dict or list of str, default=None
    The levels of some factors, matched to the rows by position, or the names of the input's
    columns that hold them. A single level applies to every row. An empty cell is unknown.""",
    "unseen_share": """unseen_share : float or "auto", default=None
    The share of the rows that are of unseen combinations, from 0 to 1. "auto" estimates it
    from these rows. None uses the model's own value.""",
    "possible": """possible : DataFrame or path, default=None
    The combinations that can occur, with a column for some or all of the factors. Those of
    training always can. None uses the model's own table.""",
    "sessions": """sessions : array-like of shape (n_samples,) or str, default=None
    Each row's new recording session, or the name of the input's column that holds it.""",
    "sample_weight": """sample_weight : array-like of shape (n_samples,), default=None
    The weight of each row.""",
    "path": """path : str or path
    A folder that is new, is empty or holds a recombo model. Other files in it are kept.""",
    "random_state": """random_state : int, RandomState or None, default=0
    The seed. None draws a fresh one.""",
    "labels_example": """>>> import numpy as np, pandas as pd, recombo
>>> random = np.random.default_rng(0)
>>> y = pd.DataFrame({"drug": random.choice(list("abcd"), 800), "dose": np.arange(800) % 3})
>>> X = pd.get_dummies(y.astype(str)) + random.normal(scale=0.1, size=(800, 7))
>>> is_hole = (y.drug == "a") & (y.dose == 2)""",
    "outcomes_example": """>>> import pandas as pd, recombo
>>> grid = pd.MultiIndex.from_product([list("abcde"), [20, 40, 60, 80]])
>>> runs = grid.to_frame(index=False, name=["ligand", "temperature"])
>>> runs["yield"] = 10 * runs.ligand.factorize()[0] + runs.temperature / 2
>>> measured, planned = runs.drop([5, 19]), runs.loc[[5, 19]]""",
}


def public(kind: Public) -> Public:
    """Marks a class as `recombo.Name`, which its pickles then name, and fills in its docstrings.

    A line `$name` of a docstring stands for that entry of `_TEXT`.
    """
    for member in (kind, *filter(inspect.isfunction, vars(kind).values())):
        if member.__doc__:
            lines = re.compile(r"^( *)\$(\w+)$", re.MULTILINE)
            member.__doc__ = lines.sub(lambda m: indent(_TEXT[m[2]], m[1]), member.__doc__)
    kind.__module__ = "recombo"
    return kind


def same_doc(source: Callable[..., Any]) -> Callable[[Public], Public]:
    """Gives an estimator's method the docstring of the model's method that it calls."""

    def copy_doc(method: Public) -> Public:
        method.__doc__ = source.__doc__
        return method

    return copy_doc
