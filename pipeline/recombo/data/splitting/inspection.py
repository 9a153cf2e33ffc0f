"""Summary statistics of the splits, and warnings about suspicious data."""

from typing import Any

import numpy as np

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
    """Warnings about conflicting labels and missing values."""
    notes = []
    first_labels = samples.labels[first_occurrence(samples.inputs)]
    conflicts = (first_labels != samples.labels).any(1).sum()
    if conflicts:
        notes.append(f"{conflicts} row(s) repeat another row's input under different labels.")
    if "columns" in samples.schema.input.options:
        missing = sum(np.isnan(block).sum() for block in blocks(samples.inputs))
        if missing:
            notes.append(f"{missing} empty feature cell(s) take the mean of the training rows.")
    return notes
