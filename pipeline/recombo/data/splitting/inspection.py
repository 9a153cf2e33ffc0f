"""Summary statistics of the splits, and warnings about suspicious data."""

from typing import Any

import numpy as np

from recombo.data.columns import columns_of
from recombo.data.duplicates import first_occurrence
from recombo.data.grid import (
    atom_divergence,
    combinations_of,
    compound_divergence,
    count_combinations,
    count_components,
)
from recombo.data.lazy import blocks
from recombo.data.schema import FINAL_FIT, Samples

_MAX_LEAK_CHECK_ROWS = 5000


def describe_splits(splits: dict[str, Samples]) -> dict[str, Any]:
    """Row counts, each combination's role, connectivity and train-test divergence, as JSON."""
    training = np.concatenate([splits[name].labels for name in FINAL_FIT])
    unseen, unordered = splits["test_unseen"].labels, splits["train"].schema.unordered
    counts = count_combinations(part.labels for part in splits.values())
    # Validation combinations are part of the final fit too, so their role overwrites "training".
    roles = dict.fromkeys(count_combinations([training]), "training")
    roles |= dict.fromkeys(count_combinations([splits["val_unseen"].labels]), "validation")
    roles |= dict.fromkeys(count_combinations([unseen, splits["ceiling"].labels]), "held out")
    return {
        "rows": {name: len(part) for name, part in splits.items()},
        "cells": [
            {"levels": list(combination), "role": roles[combination], "rows": count}
            for combination, count in sorted(counts.items())
        ],
        "blocks": count_components(unordered.with_mirrors(combinations_of(training))),
        "atom_divergence": atom_divergence(training, unseen),
        "compound_divergence": compound_divergence(training, unseen),
    }


def duplicate_count(samples: Samples) -> int:
    """The number of rows whose input repeats that of an earlier row."""
    return int((first_occurrence(samples.inputs) != np.arange(len(samples))).sum())


def data_warnings(samples: Samples) -> list[str]:
    """Warnings about conflicting labels, missing values and features that leak a label."""
    notes = []
    first_labels = samples.labels[first_occurrence(samples.inputs)]
    conflicts = (first_labels != samples.labels).any(1).sum()
    if conflicts:
        notes.append(f"{conflicts} row(s) repeat another row's input under different labels.")
    if "columns" in samples.schema.input.options:
        missing = sum(np.isnan(block).sum() for block in blocks(samples.inputs))
        if missing:
            notes.append(f"{missing} empty feature cell(s) take the mean of the training rows.")
        notes += _label_leak_warnings(samples.subsample(_MAX_LEAK_CHECK_ROWS))
    return notes


def _label_leak_warnings(samples: Samples) -> list[str]:
    """Warns of each feature that determines a factor: sorting by it puts the levels in runs."""
    notes = []
    start = 0
    for column in columns_of(samples.schema.input):
        values = samples.inputs[:, start]
        start += column.width
        if not column.is_scalar:
            continue
        present = np.flatnonzero(~np.isnan(values))
        order = present[np.argsort(values[present], kind="stable")]
        is_tie = np.diff(values[order]) == 0
        # A code for the whole combination has several runs per level, but few distinct values.
        is_code = len(order) >= 8 * ((~is_tie).sum() + 1)
        for k, factor in enumerate(samples.schema.factors):
            labels = samples.labels[order, k]
            label_changes = np.diff(labels) != 0
            level_count = len(np.unique(labels))
            ties_agree = not (label_changes & is_tie).any()
            is_separated = label_changes.sum() < level_count and len(order) >= 4 * level_count
            if level_count > 1 and ties_agree and (is_code or is_separated):
                notes.append(
                    f"The feature {column.name} reveals {factor}. If it is a code or a row "
                    "number and not a measurement, leave it out of data.features."
                )
    return notes
