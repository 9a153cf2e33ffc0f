"""Synthetic data on large grids, of which few combinations are in training."""

from dataclasses import dataclass

import numpy as np

# The deviations of a feature, beside the noise's 1: of a level's effect and of the interaction.
EFFECT = 0.31
INTERACTION = 0.15


@dataclass(frozen=True)
class Rows:
    features: np.ndarray
    labels: np.ndarray


def sparse_grid(
    levels: tuple[int, ...], seen: int, rows: int, width: int, seed: int, test_rows: int = 2000
) -> tuple[Rows, Rows, Rows]:
    """The training rows, test rows of unseen combinations, and test rows of seen ones."""
    rng = np.random.default_rng(seed)
    # The first combinations hold every level.
    covering = np.arange(max(levels))[:, None] % levels
    drawn = np.vstack([covering, rng.integers(0, levels, (4 * seen, len(levels)))])
    distinct = drawn[np.sort(np.unique(drawn, axis=0, return_index=True)[1])][: seen + seen // 3]
    scale = (256 / width) ** 0.5
    means = INTERACTION * scale * rng.standard_normal((len(distinct), width), np.float32)
    for factor, count in enumerate(levels):
        effects = EFFECT * scale * rng.standard_normal((count, width), np.float32)
        means += effects[distinct[:, factor]]

    def draw(indices: np.ndarray) -> Rows:
        noise = rng.standard_normal((len(indices), width), np.float32)
        return Rows(means[indices] + noise, distinct[indices])

    return (
        draw(rng.permutation(rows) % seen),
        draw(rng.integers(seen, len(distinct), test_rows)),
        draw(rng.integers(0, seen, test_rows)),
    )
