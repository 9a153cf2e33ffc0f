"""Checks for data leakage. Every set of splits must pass before it is written."""

import itertools

import numpy as np

from recombo.core.errors import RecomboError
from recombo.data.grid import combinations_of, is_among, missing_levels
from recombo.data.leaks import row_digests
from recombo.data.schema import FINAL_FIT, Samples

# Splits of the same kind may share a source: one test subject has seen and unseen combinations.
_PARENT_SPLIT = {
    "refit": "train",
    "ceiling": "train",
    "val_unseen": "val_seen",
    "test_unseen": "test_seen",
}


def audit(splits: dict[str, Samples], test_seen_repeats_train: bool = False) -> None:
    """Raises if a combination, a source or a duplicate row leaks between splits.

    `test_seen_repeats_train` exempts test_seen from the duplicate check. It is for tasks in which
    a combination has only one possible input.
    """
    splits = {name: samples.crossed for name, samples in splits.items()}
    leaks = _combination_leaks(splits) if splits["train"].schema.factors else []
    sources = {split: samples.sources.ravel() for split, samples in splits.items()}
    leaks += _shared_key_leaks(splits, "source or group", sources)
    digests = {
        split: row_digests(samples.inputs)
        for split, samples in splits.items()
        if not (test_seen_repeats_train and split == "test_seen")
    }
    leaks += _shared_key_leaks(splits, "duplicate row", digests)
    _raise_for(leaks)


def audit_outcomes(train: Samples, test: Samples) -> None:
    """Raises if a combination or a group is on both sides. Equal outcomes are no duplicates."""
    schema, splits = train.schema, {"train": train, "test_unseen": test}
    shared = test.labels[
        is_among(schema.unordered.canonical(test.labels), schema.unordered.canonical(train.labels))
    ]
    leaks = [f"{schema.describe(row)} is in test_unseen and in train." for row in shared[:3]]
    sources = {split: samples.sources.ravel() for split, samples in splits.items()}
    _raise_for(leaks + _shared_key_leaks(splits, "source or group", sources))


def _raise_for(leaks: list[str]) -> None:
    if leaks:
        raise RecomboError("The splits fail their audit:\n" + "\n".join(leaks))


def _combination_leaks(splits: dict[str, Samples]) -> list[str]:
    """Messages about untrained levels, and about combinations in the wrong split."""
    schema = splits["train"].schema
    combinations = {
        split: schema.unordered.with_mirrors(combinations_of(samples.labels))
        for split, samples in splits.items()
    }
    untrained = missing_levels(combinations["train"], np.concatenate(list(combinations.values())))
    leaks = [f"{schema.describe_level(*level)} has no training row." for level in untrained]

    disjoint_pairs = [("test_unseen", split) for split in (*FINAL_FIT, "test_seen")]
    disjoint_pairs += [("val_unseen", "train"), ("val_unseen", "val_seen")]
    for unseen, other in disjoint_pairs:
        shared = combinations[unseen][is_among(combinations[unseen], combinations[other])]
        for combination in shared[:3]:
            leaks.append(f"{schema.describe(combination)} is in {unseen} and in {other}.")

    trained = np.concatenate([combinations[split] for split in FINAL_FIT])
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
