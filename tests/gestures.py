"""Made-up recordings of six gestures by ten subjects, whose signals move from day to day."""

from itertools import product

import numpy as np
import pandas as pd

FACTORS = ["gesture", "subject"]
GESTURES = ["fist", "open", "pinch", "point", "rest", "wave"]
TRAINED_SUBJECTS = range(8)
WIDTH = 24


def gesture_rows(day, rows_each, seed, subjects=TRAINED_SUBJECTS):
    """A quarter of the combinations are marked `is_hole`."""
    world = np.random.default_rng(0)
    gestures, people = world.normal(size=(6, WIDTH)), world.normal(size=(10, WIDTH))
    means = 0.6 * gestures[:, None] + 0.6 * people + 0.5 * world.normal(size=(6, 10, WIDTH))
    means += 0.8 * np.random.default_rng([1, day]).normal(size=(10, WIDTH))
    gesture, subject = np.array(list(product(range(6), subjects))).repeat(rows_each, 0).T
    noise = np.random.default_rng([2, seed]).normal(size=(len(gesture), WIDTH))
    return (
        pd.DataFrame(means[gesture, subject] + noise)
        .add_prefix("x")
        .assign(
            gesture=np.array(GESTURES)[gesture],
            subject=[f"person{number}" for number in subject],
            day=f"day{day}",
            is_hole=(gesture + subject) % 4 == 0,
        )
    )


def training_rows(days=(0,), rows_each=30):
    rows = pd.concat([gesture_rows(day, rows_each, seed=100 + day) for day in days])
    return rows[~rows.is_hole].drop(columns="is_hole").reset_index(drop=True)


def features(rows):
    return rows.filter(regex=r"^x\d")


def is_right(predictions, rows):
    names = [name for name in FACTORS if f"{name}_pred" in predictions]
    return np.all([predictions[f"{name}_pred"] == rows[name] for name in names], 0)
