"""The audit that every set of splits must pass before it is written."""

from collections.abc import Callable, Hashable, Iterable

import numpy as np

from recombo.data.duplicates import row_digests
from recombo.data.grid import cells_of, is_among, missing_levels
from recombo.data.schema import FINAL_FIT, Samples
from recombo.errors import RecomboError

# The extra rows come from the training side, and may share its sources.
_SIDE = {"refit": "train", "ceiling": "train"}


def audit(splits: dict[str, Samples], one_input_a_combination: bool = False) -> None:
    """Raises if anything leaks.

    Where a combination has a single possible input, test_seen must repeat training rows.
    """
    leaks = _combination_leaks(splits)
    leaks += _crossings(splits, "source or group", lambda samples: samples.sources.ravel())
    distinct = {
        split: samples
        for split, samples in splits.items()
        if not (one_input_a_combination and split == "test_seen")
    }
    leaks += _crossings(distinct, "duplicate row", lambda samples: row_digests(samples.inputs))
    if leaks:
        raise RecomboError("The splits fail their audit:\n" + "\n".join(leaks))


def _combination_leaks(splits: dict[str, Samples]) -> list[str]:
    schema = splits["train"].schema
    cells = {split: cells_of(samples.labels) for split, samples in splits.items()}
    factors = list(schema.factors.items())
    leaks = [
        f"{factors[k][0]}={factors[k][1][level]} has no training row."
        for k, level in missing_levels(cells["train"], np.concatenate(list(cells.values())))
    ]
    apart = [("test_unseen", split) for split in (*FINAL_FIT, "test_seen")]
    apart += [("val_unseen", "train"), ("val_unseen", "val_seen")]
    for unseen, other in apart:
        shared = cells[unseen][is_among(cells[unseen], cells[other])]
        leaks += [f"{schema.describe(cell)} is in {unseen} and in {other}." for cell in shared[:3]]
    trained = np.concatenate([cells[split] for split in FINAL_FIT])
    strays = cells["test_seen"][~is_among(cells["test_seen"], trained)]
    leaks += [
        f"{schema.describe(cell)} is in test_seen but never trained on." for cell in strays[:3]
    ]
    return leaks + [f"{split} is empty." for split in ("test_unseen",) if not len(splits[split])]


def _crossings(
    splits: dict[str, Samples], what: str, keys_of: Callable[[Samples], Iterable[Hashable]]
) -> list[str]:
    homes: dict[Hashable, str] = {}
    leaks: dict[tuple[str, str], str] = {}
    for split, samples in splits.items():
        side = _SIDE.get(split, split)
        for position, key in enumerate(keys_of(samples)):
            home = homes.setdefault(key, side)
            if home != side and (home, split) not in leaks:
                name = key if isinstance(key, str) else samples.ids[position]
                leaks[home, split] = f"The {what} {name} is in {home} and in {split}."
    return list(leaks.values())
