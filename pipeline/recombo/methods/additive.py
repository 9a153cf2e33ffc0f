"""The additive model as a classifier: g, h and f with a linear h, and a search in closed form.

Distances are measured against the noise and the interaction together, which plays down the
directions in which factors interact.
"""

import numpy as np

from recombo.core.journal import Result
from recombo.methods.base import Method, Options, Scorer, Scores, Training
from recombo.methods.grid import Grid
from recombo.models.additive import Moments, design_of, fit_effects, squared_distances, whitening

_SWEEPS = 4


class Additive(Method):
    def fit(self, options: Options, training: Training, device: str) -> Result:
        levels = training.rows.schema.level_counts
        moments = Moments.of(*training.features())
        effects, interaction = fit_effects(moments, levels)
        metric = whitening(moments.noise + interaction)
        arrays = {"metric": metric, "effects": effects @ metric}
        return Result({name: array.astype(np.float32) for name, array in arrays.items()})

    def scorer(self, fitted: Result, grid: Grid, device: str, precision: str) -> Scorer:
        metric, effects = (fitted.arrays[name].astype(float) for name in ("metric", "effects"))
        if not grid.is_listed:
            return lambda rows: Scores(_by_ascent(rows @ metric, effects, grid))
        means = design_of(grid.every, grid.levels) @ effects
        return lambda rows: Scores(-squared_distances(rows @ metric, means) / 2)


def _by_ascent(rows: np.ndarray, effects: np.ndarray, grid: Grid) -> np.ndarray:
    """Each level's score, with the other factors at the best that coordinate ascent finds."""
    parts = [np.tile(effects[block].mean(0), (len(rows), 1)) for block in grid.blocks]
    scores, left = np.zeros((len(rows), len(effects))), rows - sum(parts)
    for _ in range(_SWEEPS):
        for k, block in enumerate(grid.blocks):
            left += parts[k]
            scores[:, block] = -squared_distances(left, effects[block]) / 2
            parts[k] = effects[block][scores[:, block].argmax(1)]
            left -= parts[k]
    return scores
