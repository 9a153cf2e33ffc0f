"""A grid whose factors interact strongly, with real holes, and one study of it."""

from itertools import product

import numpy as np
import pandas as pd
import pytest

import recombo
from support import QUICK

HOLES = [(0, 1), (0, 4), (2, 4), (3, 0), (5, 2)]


def interacting_rows(rows_each, seed):
    world, random = np.random.default_rng(0), np.random.default_rng(seed)
    first, second = world.normal(size=(2, 6, 24))
    means = first[:, None] + second + 1.1 * world.normal(size=(6, 6, 24))
    a, b = np.array(list(product(range(6), repeat=2))).repeat(rows_each, 0).T
    frame = pd.DataFrame(means[a, b] + 1.1 * random.normal(size=(len(a), 24))).add_prefix("x")
    frame["a"], frame["b"] = [f"a{n}" for n in a], [f"b{n}" for n in b]
    return frame, np.array([pair in HOLES for pair in zip(a, b, strict=True)])


@pytest.fixture(scope="session")
def holed_study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("holed")
    frame, is_hole = interacting_rows(50, 1)
    frame[~is_hole].to_csv(folder / "rows.csv", index=False)
    settings = {"data.path": "rows.csv", "data.factors": "a,b", "split.holdout": "like_holes"}
    settings |= {"split.share": 0.15, "tune.trials": 0, "methods.folds": 6}
    return folder, recombo.run(folder, {**QUICK, **settings})


@pytest.fixture(scope="session")
def later_rows():
    """New rows of every combination, and which of them are of the holes."""
    return interacting_rows(40, 2)


@pytest.fixture(scope="session")
def is_right():
    def check(model, frame):
        predicted = model.predict(frame, unseen_share=0.5)
        return ((predicted.a_pred == frame.a) & (predicted.b_pred == frame.b)).to_numpy()

    return check
