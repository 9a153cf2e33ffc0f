"""Made-up rows that change smoothly with two ordered factors, with and without their order."""

import numpy as np
import pandas as pd

import recombo
from figures import record_measures

SEEDS = (0, 1, 2)
LEVELS = {"angle": 13, "dose": 7}
FEATURES, ROWS_EACH, NOISE, HOLES = 40, 4, 1.0, 0.3


def smooth_rows(seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Random waves over the grid, plus noise: the rows, their levels, and which are of holes."""
    random = np.random.default_rng(seed)
    cells = np.indices(list(LEVELS.values())).reshape(len(LEVELS), -1).T
    frequencies = 0.4 * random.normal(size=(len(LEVELS), FEATURES))
    means = 2 * np.sin(cells @ frequencies + random.uniform(0, 2 * np.pi, FEATURES))
    is_hole = random.random(len(cells)) < HOLES
    rows = np.arange(len(cells)).repeat(ROWS_EACH * 5)
    return means[rows] + NOISE * random.normal(size=means[rows].shape), cells[rows], is_hole[rows]


def scores(seed: int, order: str) -> dict[str, float]:
    """The accuracy on the holes, and the mean error in levels."""
    X, levels, is_hole = smooth_rows(seed)
    names = {
        factor: [f"{factor} {chr(97 + k)}" for k in range(count)]
        for factor, count in LEVELS.items()
    }
    y = pd.DataFrame(
        {f: np.take(names[f], column) for f, column in zip(names, levels.T, strict=True)}
    )
    random = np.random.default_rng(seed)
    shuffled = {factor: random.permutation(listed).tolist() for factor, listed in names.items()}
    ordered = {"no": None, "true": names, "shuffled": shuffled}[order]
    is_trained = ~is_hole & (np.arange(len(X)) % 5 == 0)
    model = recombo.Classifier(ordered=ordered, unseen_share=0.5, random_state=seed)
    predicted = model.fit(X[is_trained], y[is_trained]).predict(X[is_hole])
    ranks = np.stack(
        [pd.Index(names[f]).get_indexer(p) for f, p in zip(names, predicted.T, strict=True)], 1
    )
    errors = np.abs(ranks - levels[is_hole])
    return {
        f"{order} order: unseen": 100 * (errors == 0).all(1).mean(),
        f"{order} order: mean error in levels": errors.mean(),
    }


if __name__ == "__main__":
    orders = ("no", "true", "shuffled")
    record_measures(("smooth", seed, scores(seed, order)) for order in orders for seed in SEEDS)
