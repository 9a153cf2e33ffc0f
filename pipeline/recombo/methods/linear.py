"""The ordinary linear rival: shrinkage LDA for each factor, or ridge regression for an image."""

import numpy as np
import torch

from recombo.core.journal import Result
from recombo.methods.base import ABSENT, Method, Options, Scorer, Scores, Setting, Training
from recombo.methods.grid import Grid
from recombo.models.scaler import Scaler
from recombo.models.targets import TARGETS

# Beyond this, a covariance is too slow to invert, so the inputs are projected first.
_MOST_FEATURES, _COMPONENTS = 3072, 512


class Linear(Method):
    """It reads what the networks read."""

    reads_features = is_gated = joins = False

    def candidates(self, setting: Setting) -> list[Options]:
        return [{"target": setting.target.name}] * setting.target.has_slots

    def fit(self, options: Options, training: Training, device: str) -> Result:
        from sklearn.decomposition import PCA

        spec, rows = training.rows.schema.input, training.sample()
        scaler = Scaler(spec.kind, spec.shape).fit(training.rows.sample().inputs)
        features, target = _flat(scaler, rows.inputs), TARGETS[options["target"]]
        fit = _lda if target.uses_labels else _ridge
        if features.shape[1] > _MOST_FEATURES:
            pca = PCA(min(_COMPONENTS, len(rows)), random_state=0).fit(features)
            weights, bias = fit(
                pca.transform(features), target.values(rows), rows.schema.level_counts
            )
            weights = pca.components_.T @ weights
            bias = bias - pca.mean_ @ weights
        else:
            weights, bias = fit(features, target.values(rows), rows.schema.level_counts)
        arrays = {name: value.numpy() for name, value in scaler.state_dict().items()}
        notes = {**options, "kind": spec.kind, "shape": spec.shape}
        return Result({**arrays, "weights": weights, "bias": bias}, notes)

    def scorer(self, fitted: Result, grid: Grid, device: str, precision: str) -> Scorer:
        arrays, notes = fitted.arrays, fitted.notes
        scaler = Scaler(notes["kind"], tuple(notes["shape"]))
        scaler.load_state_dict({name: torch.tensor(arrays[name]) for name in scaler.state_dict()})

        def scores(rows: np.ndarray) -> Scores:
            found = _flat(scaler, rows) @ arrays["weights"] + arrays["bias"]
            if TARGETS[notes["target"]].uses_labels:
                return Scores(grid.from_levels(found))
            return Scores(found.round().clip(0, 255).astype(np.uint8))

        return scores


def _flat(scaler: Scaler, stored: np.ndarray) -> np.ndarray:
    return scaler(torch.tensor(stored)).flatten(1).double().numpy()


def _lda(
    features: np.ndarray, labels: np.ndarray, counts: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """With the Ledoit-Wolf shrinkage, which needs no tuning."""
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

    weights, bias = np.zeros((features.shape[1], sum(counts))), np.full(sum(counts), ABSENT)
    for levels, start in zip(labels.T, np.cumsum([0, *counts[:-1]]), strict=True):
        present = start + np.unique(levels)
        bias[present] = 0
        if len(present) > 1:
            # LDA needs more rows than levels. Doubling the rows changes no mean.
            rows = np.tile(np.arange(len(levels)), 1 + (len(levels) <= len(present)))
            lda = LinearDiscriminantAnalysis(solver="lsqr", shrinkage="auto")
            lda.fit(features[rows], levels[rows])
            # Of two levels, only the second has weights.
            own = present[-len(lda.coef_) :]
            weights[:, own], bias[own] = lda.coef_.T, lda.intercept_
    return weights, bias


def _ridge(
    features: np.ndarray, pixels: np.ndarray, counts: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    from sklearn.linear_model import Ridge

    ridge = Ridge().fit(features, pixels.astype(float))
    return ridge.coef_.T, ridge.intercept_
