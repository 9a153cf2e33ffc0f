"""What a user should know about a set of splits: its grid, its divergence and its oddities."""

from typing import Any

import numpy as np

from recombo.data.duplicates import first_occurrence
from recombo.data.grid import (
    atom_divergence,
    block_count,
    combinations_of,
    compound_divergence,
    count_combinations,
)
from recombo.data.lazy import blocks
from recombo.data.schema import FINAL_FIT, Samples

_GIVEAWAY_ROWS = 5000


def describe_splits(splits: dict[str, Samples]) -> dict[str, Any]:
    training = np.concatenate([splits[name].labels for name in FINAL_FIT])
    unseen = splits["test_unseen"].labels
    counts = count_combinations(part.labels for part in splits.values())
    roles = {
        tuple(combination): role
        for role, labels in (
            ("training", training),
            ("validation", splits["val_unseen"].labels),
            ("held out", np.concatenate([unseen, splits["ceiling"].labels])),
        )
        for combination in combinations_of(labels).tolist()
    }
    return {
        "rows": {name: len(part) for name, part in splits.items()},
        "cells": [
            {"levels": list(combination), "role": roles[combination], "rows": count}
            for combination, count in sorted(counts.items())
        ],
        "blocks": block_count(combinations_of(training)),
        "atom_divergence": atom_divergence(training, unseen),
        "compound_divergence": compound_divergence(training, unseen),
    }


def duplicate_count(samples: Samples) -> int:
    return int((first_occurrence(samples.inputs) != np.arange(len(samples))).sum())


def oddities(samples: Samples) -> list[str]:
    notes = []
    if clashes := (samples.labels[first_occurrence(samples.inputs)] != samples.labels).any(1).sum():
        notes.append(f"{clashes} row(s) repeat another row's input under different labels.")
    if "columns" in samples.schema.input.options:
        if gaps := sum(np.isnan(block).sum() for block in blocks(samples.inputs)):
            notes.append(f"{gaps} empty feature cell(s) take the mean of the training rows.")
        notes += _giveaways(samples.at_most(_GIVEAWAY_ROWS))
    return notes


def _giveaways(samples: Samples) -> list[str]:
    """Features that alone tell a factor: its levels lie in separate runs of the sorted values."""
    notes, start = [], 0
    for column in samples.schema.input.options["columns"]:
        values = samples.inputs[:, start]
        start += column["width"]
        if column["width"] > 1:
            continue
        present = np.flatnonzero(~np.isnan(values))
        order = present[np.argsort(values[present], kind="stable")]
        is_tie = np.diff(values[order]) == 0
        for k, factor in enumerate(samples.schema.factors):
            labels = samples.labels[order, k]
            changes, levels = np.diff(labels) != 0, len(np.unique(labels))
            # A code for the whole combination has a few runs for each level, and many ties.
            is_code = len(order) >= 8 * ((~is_tie).sum() + 1)
            is_separated = changes.sum() < levels and len(order) >= 4 * levels
            if levels > 1 and not (changes & is_tie).any() and (is_code or is_separated):
                notes.append(
                    f"The feature {column['name']} gives {factor} away. If it is a code or a row "
                    "number and not a measurement, leave it out of data.features."
                )
    return notes
