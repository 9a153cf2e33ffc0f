"""Carves validation combinations out of the training combinations."""

import numpy as np

from recombo.data.grid import block_count, blocks_of, is_among, missing_levels, spare_combinations

VALIDATION_SHARE = 0.2


def validation_combinations(training: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Combinations that stand in for the combinations the data lacks. Empty if none can be spared.

    Where the training combinations form unconnected blocks, the missing combinations lie between
    blocks. A network can tell the blocks apart, which helps inside a block and misleads
    between them. So validation cuts each block in two, and asks the same question.
    """
    if block_count(training) > 1:
        crossing = _between_halves(training, random)
        if crossing is not None:
            return training[crossing]
    wanted = max(1, round(VALIDATION_SHARE * len(training)))
    return training[np.sort(spare_combinations(training, random)[:wanted])]


def _between_halves(combinations: np.ndarray, random: np.random.Generator) -> np.ndarray | None:
    blocks = blocks_of(combinations)
    for _ in range(20):
        halves = np.zeros(combinations.shape, bool)
        for block in np.unique(blocks):
            inside = blocks == block
            for k in range(combinations.shape[1]):
                levels = random.permutation(np.unique(combinations[inside, k]))
                halves[inside, k] = np.isin(combinations[inside, k], levels[: len(levels) // 2])
        crossing = np.asarray(halves.any(1) & ~halves.all(1))
        if 0 < crossing.mean() <= 0.6 and not missing_levels(combinations[~crossing], combinations):
            return crossing
    return None


def combinations_by_split(
    training: np.ndarray, validation: np.ndarray, held_out: np.ndarray
) -> dict[str, np.ndarray]:
    """The combinations that each split may hold."""
    fitted = training[~is_among(training, validation)]
    return {
        "train": fitted,
        "val_seen": fitted,
        "val_unseen": validation,
        "test_seen": training,
        "test_unseen": held_out,
        "refit": validation,
        "ceiling": held_out,
    }
