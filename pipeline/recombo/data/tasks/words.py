"""Compound words: two month names, joined. Even index sums are for training."""

import string
from itertools import product

import numpy as np

from recombo.data.schema import InputSpec, Samples, Schema
from recombo.data.text import one_hot
from recombo.data.validation import cells_by_split, validation_cells

MONTHS = (
    *("january", "february", "march", "april", "may"),
    *("june", "july", "august", "september", "october"),
)


def compound_words(random: np.random.Generator) -> dict[str, Samples]:
    """A combination is one string, so the seen splits repeat training rows.

    For the same reason there is no ceiling: its only rows would be the test rows.
    """
    alphabet = string.ascii_lowercase
    spec = InputSpec("text", (len(alphabet), 2 * max(map(len, MONTHS))), {"alphabet": alphabet})
    schema = Schema({"first": MONTHS, "second": MONTHS}, spec, "concatenation")
    cells = np.array(list(product(range(len(MONTHS)), repeat=2)))
    is_training = cells.sum(1) % 2 == 0
    training = cells[is_training]
    by_split = cells_by_split(training, validation_cells(training, random), cells[~is_training])
    by_split["refit"] = by_split["ceiling"] = by_split["val_seen"] = cells[:0]
    splits = {}
    for split, labels in by_split.items():
        words = ["".join(schema.names_of(cell)) for cell in labels]
        ids = np.array([f"{split}-{word}" for word in words], object)
        splits[split] = Samples(schema, ids, ids[:, None], labels, one_hot(words, spec))
    return splits
