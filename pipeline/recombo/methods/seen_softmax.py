"""One linear layer, trained by a softmax over the training combinations alone.

After Mahajan et al., "Compositional Risk Minimization". The layer gains nothing by learning which
combinations occur, so it carries over to those that do not.
"""

import numpy as np
from scipy.optimize import minimize

from recombo.core.journal import Result
from recombo.data.schema import evenly_spaced
from recombo.methods.base import Method, Options, Scorer, Scores, Setting, Training
from recombo.methods.grid import Grid
from recombo.models.additive import design_of

_PENALTIES, _STEPS = (3.0, 30.0, 0.3), 40
_MOST_SCORES, _LEAST_ROWS = 5_000_000, 3000


class SeenSoftmax(Method):
    def candidates(self, setting: Setting) -> list[Options]:
        penalties = _PENALTIES[: max(setting.trials, 1)]
        return [{"penalty": penalty} for penalty in penalties] * setting.target.uses_labels

    def fit(self, options: Options, training: Training, device: str) -> Result:
        features, labels = training.features()
        most = max(_LEAST_ROWS, _MOST_SCORES // len(np.unique(labels, axis=0)))
        kept = evenly_spaced(len(labels), most)
        levels = training.rows.schema.level_counts
        return Result({"layer": _fitted(features[kept], labels[kept], levels, options["penalty"])})

    def scorer(self, fitted: Result, grid: Grid, device: str, precision: str) -> Scorer:
        layer = fitted.arrays["layer"].astype(float)
        return lambda rows: Scores(grid.from_levels(rows @ layer[:-1] + layer[-1]))


def _fitted(
    features: np.ndarray, labels: np.ndarray, levels: tuple[int, ...], penalty: float
) -> np.ndarray:
    """The weights, and below them the bias."""
    combinations, own, counts = np.unique(labels, axis=0, return_inverse=True, return_counts=True)
    design = design_of(combinations, levels).astype(np.float32).toarray()
    truth, log_counts = (np.arange(len(labels)), own.ravel()), np.log(counts, dtype=np.float32)
    # L-BFGS needs far fewer steps on features of one scale.
    scales = np.append(np.sqrt(features.var(0) + penalty / 20), 1).astype(np.float32)[:, None]
    inputs = np.hstack([features, np.ones((len(labels), 1), np.float32)]) / scales.T
    decay = penalty / len(labels) / np.square(scales)
    decay[-1] /= 100

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        layer = flat.astype(np.float32).reshape(len(scales), -1)
        scores = inputs @ layer @ design.T + log_counts
        scores -= scores.max(1, keepdims=True)
        # Denormal numbers would slow the products many times over.
        chances = np.exp(scores.clip(min=-30))
        totals = chances.sum(1)
        value = (np.log(totals) - scores[truth]).mean() + (decay * np.square(layer)).sum()
        chances /= totals[:, None]
        chances[truth] -= 1
        slope = inputs.T @ (chances @ design) / len(labels) + 2 * decay * layer
        return float(value), slope.astype(float).ravel()

    start = np.zeros(len(scales) * sum(levels))
    found = minimize(loss, start, jac=True, method="L-BFGS-B", options={"maxiter": _STEPS})
    return (found.x.reshape(len(scales), -1) / scales).astype(np.float32)
