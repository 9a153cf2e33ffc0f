"""The additive model as a classifier: g, h and f with a linear h, and a search in closed form.

Scores are Mahalanobis distances under the covariance of the noise plus that of the interaction,
which discounts the directions in which factors interact.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from recombo.methods.base import ClassificationMethod, Scorer, TrainingSet, learnt
from recombo.methods.grid import Grid, sort_positions
from recombo.methods.scores import Distances, Scores
from recombo.training.gaussians import (
    Moments,
    design_matrix,
    fit_effects,
    squared_distances,
    whitening,
)

_SWEEPS = 4


@dataclass(frozen=True)
class Additive(ClassificationMethod):
    """Nearest-mean classifier whose means are sums of one effect for each level."""

    description = "A Gaussian classifier in which each level adds its own effect to the input."

    # (features, features), and the whitened (all levels, features).
    whitener: np.ndarray = learnt()
    effects: np.ndarray = learnt()

    def fit(self, training: TrainingSet, device: str) -> Self:
        moments = Moments.of(*training.features())
        effects, interaction = fit_effects(moments, training.rows.schema.level_counts)
        whitener = whitening(moments.noise + interaction)
        effects = (effects @ whitener).astype(np.float32)
        return replace(self, whitener=whitener.astype(np.float32), effects=effects)

    def scorer(self, grid: Grid, device: str, precision: str) -> Scorer:
        whitener = self.whitener.astype(float)
        if not grid.is_enumerated:
            return lambda rows: large_grid_scores(
                Distances((rows @ whitener).astype(np.float32), self.effects), grid
            )
        means = design_matrix(grid.combinations, grid.levels) @ self.effects.astype(float)
        return lambda rows: Scores(-squared_distances(rows @ whitener, means) / 2)


def large_grid_scores(distances: Distances, grid: Grid) -> Scores:
    """Level scores that approximate the distances, with the distances themselves."""
    level_scores = _coordinate_ascent(distances.rows, distances.effects, grid)
    return Scores(level_scores, distances=distances)


def _coordinate_ascent(rows: np.ndarray, effects: np.ndarray, grid: Grid) -> np.ndarray:
    """(rows, all levels) scores, each with the other factors at their best levels so far."""
    current = [np.tile(effects[block].mean(0), (len(rows), 1)) for block in grid.blocks]
    scores = np.zeros((len(rows), len(effects)))
    residuals = rows - sum(current)
    best, unordered = np.full((len(rows), len(grid.levels)), -1), grid.unordered
    for _ in range(_SWEEPS):
        for factor, block in enumerate(grid.blocks):
            residuals += current[factor]
            scores[:, block] = -squared_distances(residuals, effects[block]) / 2
            if factor in unordered.factors:
                others = best[:, [other for other in unordered.factors if other != factor]]
                is_taken = (others[:, :, None] == np.arange(grid.levels[factor])).any(1)
                is_taken[:, list(unordered.repeatable)] = False
                lowest = scores[:, block].min(1, keepdims=True)
                scores[:, block] = np.where(is_taken, lowest, scores[:, block])
            best[:, factor] = scores[:, block].argmax(1)
            current[factor] = effects[block][best[:, factor]]
            residuals -= current[factor]
    if blocks := [grid.blocks[factor] for factor in unordered.factors]:
        for block, values in zip(
            blocks, sort_positions([scores[:, b] for b in blocks]), strict=True
        ):
            scores[:, block] = values
    return scores
