"""Summary statistics of the splits, and warnings about suspicious data."""

from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from recombo.data.grid import (
    atom_divergence,
    combinations_of,
    compound_divergence,
    count_combinations,
    count_components,
    find_among,
    is_among,
)
from recombo.data.lazy import blocks
from recombo.data.leaks import first_occurrence
from recombo.data.schema import FINAL_FIT, Samples, evenly_spaced

_MAX_ROWS, _MAX_COLUMNS = 5000, 1024
# Swapped pairs count as alike below this share of the squared distance between any two.
_MAX_DISTANCE = 0.5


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


def mirror_notes(rows: Samples, training: np.ndarray, held_out: np.ndarray) -> list[str]:
    """A note for each two factors that are interchangeable, and are not in `data.unordered`.

    Both arrays are (rows, factors) of labels. `rows` show whether swapping changes the input.
    """
    notes, held_out, schema = [], np.unique(held_out, axis=0), rows.schema
    names, levels = list(schema.factors), list(schema.factors.values())
    for first, second in combinations(range(len(names)), 2):
        shared = set(levels[first]) & set(levels[second])
        is_alike = 2 * len(shared) > max(len(levels[first]), len(levels[second]))
        if not is_alike or {first, second} <= set(schema.unordered.factors):
            continue
        mirrors = _swapped(held_out, levels, first, second)
        count = is_among(mirrors[(mirrors >= 0).all(1)], training).sum()
        if count and _is_symmetric(rows.subsample(_MAX_ROWS), first, second):
            pair = f"{names[first]}, {names[second]}"
            notes.append(
                f"{count:,} of {len(held_out):,} held-out combinations are in training with "
                f"{names[first]} and {names[second]} swapped, and swapped rows are alike. That "
                f"distorts the test scores: set data.unordered: [{pair}]."
            )
    return notes


def _swapped(
    labels: np.ndarray, levels: list[tuple[str, ...]], first: int, second: int
) -> np.ndarray:
    """`labels` with two factors' levels exchanged by name. One that has no namesake is -1."""
    mirrors = labels.copy()
    for source, target in ((first, second), (second, first)):
        translated = pd.Index(levels[target]).get_indexer(levels[source])
        mirrors[:, target] = translated[labels[:, source]]
    return mirrors


def _is_symmetric(rows: Samples, first: int, second: int) -> bool:
    """Whether a combination's mean is much nearer to its mirror's than to any other's."""
    values = np.asarray(rows.inputs).reshape(len(rows), -1)
    frame = pd.DataFrame(values[:, evenly_spaced(values.shape[1], _MAX_COLUMNS)], dtype=float)
    cells, indices = np.unique(rows.labels, axis=0, return_inverse=True)
    means = (frame / frame.std()).groupby(indices.ravel()).mean()
    mirrors = find_among(_swapped(cells, list(rows.schema.factors.values()), first, second), cells)
    has_mirror = (mirrors >= 0) & (mirrors != np.arange(len(cells)))
    differences = means[has_mirror] - means.to_numpy()[mirrors[has_mirror]]
    distance = (differences**2).mean().sum()
    return bool(has_mirror.any() and distance < _MAX_DISTANCE * 2 * means.var().sum())
