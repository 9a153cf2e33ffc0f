"""Made-up rows of large grids, of which few combinations occur."""

import numpy as np
import pandas as pd

FACTORS = ["article", "colour"]
BRIEF = {"train.steps": 20, "tune.steps": 5, "search.steps": 0}


def random_cells(levels, count, seed=0):
    """Distinct combinations. The first ones hold every level twice, and connect them."""
    random = np.random.default_rng(seed)
    steps = np.arange(max(levels))[:, None]
    covering = np.vstack([steps + shift * np.arange(len(levels)) for shift in (0, 1)]) % levels
    drawn = np.vstack([covering, random.integers(0, levels, (5 * count, len(levels)))])
    return drawn[np.sort(np.unique(drawn, axis=0, return_index=True)[1])][:count]


def clustered_cells(levels, count, clusters=5):
    """Combinations whose two levels are of the same cluster, as in a catalogue."""
    cells = np.indices(levels).reshape(2, -1).T
    cells = cells[cells[:, 0] % clusters == cells[:, 1] % clusters]
    return np.random.default_rng(0).permutation(cells)[:count]


def rows_of(cells, levels, each, width=24, noise=1.0, interaction=0.0, seed=0):
    """Features and labels. A combination has the same mean in every call."""
    fixed, random = np.random.default_rng(0), np.random.default_rng([seed, 1])
    means = sum(fixed.normal(size=(n, width))[cells[:, k]] for k, n in enumerate(levels))
    for mean, cell in zip(means, cells, strict=True):
        mean += interaction * np.random.default_rng([2, *cell]).normal(size=width)
    features = means.repeat(each, 0) + noise * random.normal(size=(len(cells) * each, width))
    return features.astype(np.float32), cells.repeat(each, 0)


def named(cells):
    return pd.DataFrame({f: [f"{f[0]}{n}" for n in cells[:, k]] for k, f in enumerate(FACTORS)})
