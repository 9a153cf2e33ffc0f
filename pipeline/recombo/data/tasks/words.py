"""The compound words task: two month names, concatenated. Even index sums are trained."""

import string
from itertools import product

import numpy as np

from recombo.data.kinds.text import one_hot
from recombo.data.schema import InputSpec, Samples, Schema
from recombo.data.splitting.holdout import (
    combinations_by_split,
    validation_combinations,
)

MONTHS = (
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
)


def compound_words(random: np.random.Generator) -> dict[str, Samples]:
    """Makes the splits. A combination has only one input, so test_seen repeats training rows.

    For the same reason `ceiling` is empty: its only rows would be the test rows.
    """
    alphabet = string.ascii_lowercase
    spec = InputSpec("text", (len(alphabet), 2 * max(map(len, MONTHS))), {"alphabet": alphabet})
    schema = Schema({"first": MONTHS, "second": MONTHS}, spec, "concatenation")
    combinations = np.array(list(product(range(len(MONTHS)), repeat=2)))
    is_training = combinations.sum(1) % 2 == 0
    training = combinations[is_training]
    by_split = combinations_by_split(
        training, validation_combinations(training, random), combinations[~is_training]
    )
    by_split["refit"] = by_split["ceiling"] = by_split["val_seen"] = combinations[:0]
    splits = {}
    for split, labels in by_split.items():
        words = ["".join(schema.names_of(combination)) for combination in labels]
        ids = np.array([f"{split}-{word}" for word in words], object)
        splits[split] = Samples(schema, ids, ids[:, None], labels, one_hot(words, spec))
    return splits
