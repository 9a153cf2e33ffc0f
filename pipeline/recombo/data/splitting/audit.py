"""The audit that every set of splits must pass before it is written."""

import itertools

import numpy as np

from recombo.core.errors import RecomboError
from recombo.data.duplicates import row_digests
from recombo.data.grid import combinations_of, is_among, missing_levels
from recombo.data.schema import FINAL_FIT, Samples

# The extra rows come from the training side, and may share its sources.
_SIDE = {"refit": "train", "ceiling": "train"}


def audit(splits: dict[str, Samples], one_input_a_combination: bool = False) -> None:
    """Raises if anything leaks.

    Where a combination has a single possible input, test_seen must repeat training rows.
    """
    splits = {name: samples.scored for name, samples in splits.items()}
    leaks = _combination_leaks(splits) if splits["train"].schema.factors else []
    sources = {split: samples.sources.ravel() for split, samples in splits.items()}
    leaks += _crossings(splits, "source or group", sources)
    digests = {
        split: row_digests(samples.inputs)
        for split, samples in splits.items()
        if not (one_input_a_combination and split == "test_seen")
    }
    leaks += _crossings(splits, "duplicate row", digests)
    if leaks:
        raise RecomboError("The splits fail their audit:\n" + "\n".join(leaks))


def _combination_leaks(splits: dict[str, Samples]) -> list[str]:
    schema = splits["train"].schema
    combinations = {split: combinations_of(samples.labels) for split, samples in splits.items()}
    factors = list(schema.factors.items())
    leaks = [
        f"{factors[k][0]}={factors[k][1][level]} has no training row."
        for k, level in missing_levels(
            combinations["train"], np.concatenate(list(combinations.values()))
        )
    ]
    apart = [("test_unseen", split) for split in (*FINAL_FIT, "test_seen")]
    apart += [("val_unseen", "train"), ("val_unseen", "val_seen")]
    for unseen, other in apart:
        shared = combinations[unseen][is_among(combinations[unseen], combinations[other])]
        leaks += [
            f"{schema.describe(combination)} is in {unseen} and in {other}."
            for combination in shared[:3]
        ]
    trained = np.concatenate([combinations[split] for split in FINAL_FIT])
    strays = combinations["test_seen"][~is_among(combinations["test_seen"], trained)]
    leaks += [
        f"{schema.describe(combination)} is in test_seen but never trained on."
        for combination in strays[:3]
    ]
    is_tested = len(splits["test_seen"]) + len(splits["ceiling"]) > 0
    return leaks + ["test_unseen is empty."] * (is_tested and not len(splits["test_unseen"]))


def _crossings(splits: dict[str, Samples], what: str, keys: dict[str, np.ndarray]) -> list[str]:
    """`keys` holds, for each split, values that no split of another side may share."""
    leaks = []
    for one, other in itertools.combinations(keys, 2):
        if _SIDE.get(one, one) == _SIDE.get(other, other):
            continue
        if keys[one].dtype == object:
            shared = sorted(set(keys[one]).intersection(keys[other]))
        else:
            shared = list(splits[other].ids[np.isin(keys[other], keys[one])])
        leaks += [f"The {what} {name} is in {one} and in {other}." for name in shared[:1]]
    return leaks
