"""Checks the splits for leaks before they are written, and describes them for audit.json."""

import itertools
from typing import Any

import numpy as np
import pandas as pd

from recombo.core.errors import RecomboError
from recombo.data.grid import (
    combinations_of,
    count_combinations,
    count_components,
    find_among,
    is_among,
    missing_levels,
)
from recombo.data.lazy import blocks
from recombo.data.leaks import first_occurrence, row_digests
from recombo.data.schema import EXTRAS, FINAL_FIT, SPLITS, Samples, evenly_spaced

# Splits of the same kind may share a source: one test subject has seen and unseen combinations.
_PARENT_SPLIT = {
    "refit": "train",
    "ceiling": "train",
    "val_unseen": "val_seen",
    "test_unseen": "test_seen",
}
_MAX_ROWS, _MAX_COLUMNS = 5000, 1024
# Swapped pairs count as alike below this share of the squared distance between any two.
_MAX_DISTANCE = 0.5


def audit(splits: dict[str, Samples], test_seen_repeats_train: bool = False) -> None:
    """Raises if a combination, a source or a duplicate row leaks between splits.

    `test_seen_repeats_train` exempts test_seen from the duplicate check. It is for tasks in which
    a combination has only one possible input.
    """
    splits = {name: splits[name].crossed for name in (*SPLITS, *EXTRAS)}
    leaks = _combination_leaks(splits) if splits["train"].schema.factors else []
    digests = {
        split: row_digests(samples.inputs)
        for split, samples in splits.items()
        if not (test_seen_repeats_train and split == "test_seen")
    }
    _raise_for(splits, leaks + _shared_key_leaks(splits, "duplicate row", digests))


def audit_outcomes(train: Samples, test: Samples) -> None:
    """Raises if a combination or a group is on both sides. Equal outcomes are no duplicates."""
    schema, splits = train.schema, {"train": train, "test_unseen": test}
    shared = test.labels[
        is_among(schema.unordered.canonical(test.labels), schema.unordered.canonical(train.labels))
    ]
    leaks = [f"{schema.describe(row)} is in test_unseen and in train." for row in shared[:3]]
    _raise_for(splits, leaks)


def _raise_for(splits: dict[str, Samples], leaks: list[str]) -> None:
    """Raises if there are any `leaks`, or if two splits share a source."""
    sources = {split: samples.sources.ravel() for split, samples in splits.items()}
    leaks = leaks + _shared_key_leaks(splits, "source or group", sources)
    if leaks:
        raise RecomboError("The splits fail their audit:\n" + "\n".join(leaks))


def _combination_leaks(splits: dict[str, Samples]) -> list[str]:
    """Messages about untrained levels, and about combinations in the wrong split."""
    schema = splits["train"].schema
    combinations = {
        split: schema.unordered.with_mirrors(combinations_of(samples.labels))
        for split, samples in splits.items()
    }
    trained = np.concatenate([combinations[split] for split in FINAL_FIT])
    untrained = missing_levels(combinations["train"], np.concatenate(list(combinations.values())))
    held_out = np.concatenate([combinations["test_unseen"], combinations["ceiling"]])
    by_name = [m for m in missing_levels(trained, held_out) if m[0] in schema.prompted]
    untrained = [level for level in untrained if level not in by_name]
    leaks = [f"{schema.describe_level(*level)} has no training row." for level in untrained]

    disjoint_pairs = [("test_unseen", split) for split in (*FINAL_FIT, "test_seen")]
    disjoint_pairs += [("val_unseen", "train"), ("val_unseen", "val_seen")]
    for unseen, other in disjoint_pairs:
        shared = combinations[unseen][is_among(combinations[unseen], combinations[other])]
        for combination in shared[:3]:
            leaks.append(f"{schema.describe(combination)} is in {unseen} and in {other}.")

    not_trained = combinations["test_seen"][~is_among(combinations["test_seen"], trained)]
    for combination in not_trained[:3]:
        leaks.append(f"{schema.describe(combination)} is in test_seen but never trained on.")

    has_test = len(splits["test_seen"]) + len(splits["ceiling"]) > 0
    if has_test and not len(splits["test_unseen"]):
        leaks.append("test_unseen is empty.")
    return leaks


def _shared_key_leaks(
    splits: dict[str, Samples], key_name: str, keys: dict[str, np.ndarray]
) -> list[str]:
    """One message for each pair of splits that share a key: a source name or a row digest."""
    leaks = []
    for first, second in itertools.combinations(keys, 2):
        if _PARENT_SPLIT.get(first, first) == _PARENT_SPLIT.get(second, second):
            continue
        if keys[first].dtype == object:
            shared = sorted(set(keys[first]).intersection(keys[second]))
        else:
            # A digest means nothing to the user, so report the row's id.
            shared = list(splits[second].ids[np.isin(keys[second], keys[first])])
        if shared:
            leaks.append(f"The {key_name} {shared[0]} is in {first} and in {second}.")
    return leaks


def describe_splits(splits: dict[str, Samples]) -> dict[str, Any]:
    """Row counts, each combination's role and the number of connected components, as JSON."""
    splits = {name: splits[name].crossed for name in (*SPLITS, *EXTRAS)}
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
    }


def inspect_rows(samples: Samples) -> tuple[int, list[str]]:
    """The number of duplicate rows, and warnings about conflicting labels and missing values."""
    notes, firsts = [], first_occurrence(samples.inputs)
    conflicts = (samples.labels[firsts] != samples.labels).any(1).sum()
    if conflicts:
        notes.append(f"{conflicts} row(s) repeat another row's input under different labels.")
    if "columns" in samples.schema.input.options:
        missing = sum(np.isnan(block).sum() for block in blocks(samples.inputs))
        if missing:
            notes.append(f"{missing} empty feature cell(s) take the mean of the training rows.")
    return int((firsts != np.arange(len(samples))).sum()), notes


def mirror_notes(rows: Samples, training: np.ndarray, held_out: np.ndarray) -> list[str]:
    """A note for each two factors that are interchangeable, and are not in `data.unordered`.

    Both arrays are (rows, factors) of labels. `rows` show whether swapping changes the input.
    """
    notes, held_out, schema = [], np.unique(held_out, axis=0), rows.schema
    names, levels = list(schema.factors), list(schema.factors.values())
    for first, second in itertools.combinations(range(len(names)), 2):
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
