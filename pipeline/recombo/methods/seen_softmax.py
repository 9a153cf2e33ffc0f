"""One linear layer, trained by a softmax over the training combinations alone.

After Mahajan et al., "Compositional Risk Minimization". The layer gains nothing by learning which
combinations occur, so it carries over to those that do not.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.optimize import minimize

from recombo.methods.base import (
    ClassificationMethod,
    Scorer,
    TrainingContext,
    TrainingSet,
    learnt,
)
from recombo.methods.grid import Grid
from recombo.methods.scores import Scores
from recombo.training.gaussians import design_matrix

_PENALTIES = (3.0, 30.0, 0.3)
# With more levels than this in all, the layer overfits more, and the penalties grow in proportion.
_PENALTY_LEVELS = 32
_LBFGS_STEPS = 40
# With more seen combinations than this, a row's softmax runs over a random group of them that holds
# its own. That is a conditional likelihood, with the same optimum at a fraction of the cost.
_MAX_GROUP_SIZE = 250


@dataclass(frozen=True)
class SeenSoftmax(ClassificationMethod):
    """Logistic regression over seen combinations, with one weight vector for each level."""

    description = "A linear layer, trained with a softmax over only the seen combinations."

    penalty: float = _PENALTIES[0]
    layer: np.ndarray = learnt()

    def candidates(self, context: TrainingContext) -> list[Self]:
        scale = max(1, sum(context.training.rows.schema.level_counts) / _PENALTY_LEVELS)
        return [replace(self, penalty=scale * penalty) for penalty in _PENALTIES]

    def fit(self, training: TrainingSet, device: str) -> Self:
        levels = training.rows.schema.level_counts
        return replace(self, layer=_fit_layer(*training.features(), levels, self.penalty))

    def scorer(self, grid: Grid, device: str, precision: str) -> Scorer:
        layer = self.layer.astype(float)
        return lambda rows: Scores(grid.from_level_logits(rows @ layer[:-1] + layer[-1]))


def _fit_layer(
    features: np.ndarray, labels: np.ndarray, levels: tuple[int, ...], penalty: float
) -> np.ndarray:
    """(features + 1, all levels) weights with an L2 penalty. The last row is the bias."""
    combinations, classes, counts = np.unique(
        labels, axis=0, return_inverse=True, return_counts=True
    )
    classes, log_counts = classes.ravel(), np.log(counts, dtype=np.float32)
    shuffled = np.random.default_rng(0).permutation(len(combinations))
    groups = []
    for members in map(np.sort, np.array_split(shuffled, -(-len(shuffled) // _MAX_GROUP_SIZE))):
        rows = np.flatnonzero(np.isin(classes, members))
        design = design_matrix(combinations[members], levels).astype(np.float32)
        true_class = (members.searchsorted(classes[rows]), np.arange(len(rows)))
        groups.append((rows, design, log_counts[members, None], true_class))
    # L-BFGS needs far fewer steps on features of one scale.
    scales = np.append(np.sqrt(features.var(0) + penalty / 20), 1).astype(np.float32)[:, None]
    inputs = np.hstack([features, np.ones((len(labels), 1), np.float32)]) / scales.T
    inputs_by_group = [np.ascontiguousarray(inputs[rows].T) for rows, *_ in groups]
    decay = penalty / len(labels) / np.square(scales)
    decay[-1] /= 100

    def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        layer = flat.astype(np.float32).reshape(len(scales), -1)
        loss, gradient = 0.0, np.zeros_like(layer)
        for (_, design, offsets, true_class), block in zip(groups, inputs_by_group, strict=True):
            # (combinations, rows)
            logits = design @ (layer.T @ block) + offsets
            logits -= logits.max(0)
            # Denormal numbers would slow the products many times over.
            probabilities = np.exp(logits.clip(min=-30))
            totals = probabilities.sum(0)
            loss += float((np.log(totals) - logits[true_class]).sum())
            probabilities /= totals
            probabilities[true_class] -= 1
            gradient += block @ (design.T @ probabilities).T
        loss = loss / len(labels) + float((decay * np.square(layer)).sum())
        return loss, (gradient / len(labels) + 2 * decay * layer).astype(float).ravel()

    start = np.zeros(len(scales) * sum(levels))
    solution = minimize(
        loss_and_gradient, start, jac=True, method="L-BFGS-B", options={"maxiter": _LBFGS_STEPS}
    )
    return (solution.x.reshape(len(scales), -1) / scales).astype(np.float32)
