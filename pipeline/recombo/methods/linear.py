"""The linear rivals: logistic regression or shrinkage LDA, and ridge regression for an image."""

import warnings
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch

from recombo.core.serialization import Arrays
from recombo.methods.base import (
    ABSENT_LOGIT,
    ClassificationMethod,
    Scorer,
    TrainingContext,
    TrainingSet,
    learnt,
)
from recombo.methods.grid import Grid
from recombo.methods.scores import Scores
from recombo.training.architectures import Scaler
from recombo.training.gaussians import ledoit_wolf_shrinkage
from recombo.training.targets import TARGETS, Target

_INVERSE_PENALTIES = (0.1, 1.0, 0.01)
# A wider covariance is too slow to invert, so such inputs are reduced by PCA first.
_MAX_FEATURES = 3072
_PCA_COMPONENTS = 512


@dataclass(frozen=True)
class Logistic(ClassificationMethod):
    """scikit-learn's `LogisticRegression` on the shared features, with C cross-validated."""

    description = "An ordinary logistic regression for each factor."
    is_gated = False
    in_ensemble = False

    C: float = _INVERSE_PENALTIES[0]
    # (features, all levels) and (all levels,).
    weights: np.ndarray = learnt()
    bias: np.ndarray = learnt()

    def candidates(self, context: TrainingContext) -> list[Self]:
        return [replace(self, C=C) for C in _INVERSE_PENALTIES]

    def fit(self, training: TrainingSet, device: str) -> Self:
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.linear_model import LogisticRegression

        features, labels = training.features()
        weights, biases = [], []
        for levels, count in zip(labels.T, training.rows.schema.level_counts, strict=True):
            weight = np.zeros((features.shape[1], count), np.float32)
            bias = np.full(count, ABSENT_LOGIT, np.float32)
            present = np.unique(levels)
            bias[present] = 0
            if len(present) > 1:
                with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                    model = LogisticRegression(C=self.C).fit(features, levels)
                # With two levels, only the second has weights.
                columns = present[-len(model.coef_) :]
                weight[:, columns] = model.coef_.T
                bias[columns] = model.intercept_
            weights.append(weight)
            biases.append(bias)
        return replace(self, weights=np.hstack(weights), bias=np.concatenate(biases))

    def scorer(self, grid: Grid, device: str, precision: str) -> Scorer:
        weights = self.weights.astype(float)
        return lambda rows: Scores(grid.from_level_logits(rows @ weights + self.bias))


@dataclass(frozen=True)
class Linear(ClassificationMethod):
    """A linear model of the inputs that the networks read."""

    description = "An ordinary linear model: discriminant analysis, or ridge regression for images."
    reads = "inputs"
    is_gated = False
    in_ensemble = False

    target: str = "labels"
    # The kind of the inputs, and the state of their `Scaler`.
    kind: str = learnt()
    scaler: Arrays = learnt()
    weights: np.ndarray = learnt()
    bias: np.ndarray = learnt()

    def applies_to(self, target: Target) -> bool:
        return target.supervised().name in _FITS

    def candidates(self, context: TrainingContext) -> list[Self]:
        return [replace(self, target=context.planner.target.supervised().name)]

    def fit(self, training: TrainingSet, device: str) -> Self:
        from sklearn.decomposition import PCA

        spec, rows = training.rows.schema.input, training.sample().with_mirrors()
        scaler = Scaler(spec.kind, spec.shape).fit(training.rows.sample().inputs)
        features = _scale_and_flatten(scaler, rows.inputs)
        targets = TARGETS[self.target].values(rows)
        fit = _FITS[self.target]
        if features.shape[1] > _MAX_FEATURES:
            pca = PCA(min(_PCA_COMPONENTS, len(rows)), random_state=0).fit(features)
            weights, bias = fit(pca.transform(features), targets, rows.schema.level_counts)
            weights = pca.components_.T @ weights
            bias = bias - pca.mean_ @ weights
        else:
            weights, bias = fit(features, targets, rows.schema.level_counts)
        state = {name: value.numpy() for name, value in scaler.state_dict().items()}
        return replace(self, kind=spec.kind, scaler=state, weights=weights, bias=bias)

    def scorer(self, grid: Grid, device: str, precision: str) -> Scorer:
        scaler = Scaler(self.kind, self.scaler["offset"].shape)
        scaler.load_state_dict({name: torch.tensor(value) for name, value in self.scaler.items()})

        def score(rows: np.ndarray) -> Scores:
            outputs = _scale_and_flatten(scaler, rows) @ self.weights + self.bias
            if self.target == "image":
                return Scores(outputs.round().clip(0, 255).astype(np.uint8))
            return Scores(grid.from_level_logits(outputs))

        return score


def _scale_and_flatten(scaler: Scaler, rows: np.ndarray) -> np.ndarray:
    return scaler(torch.tensor(rows)).flatten(1).double().numpy()


def _fit_lda(
    features: np.ndarray, labels: np.ndarray, counts: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """(features, all levels) weights and their bias. Ledoit-Wolf shrinkage needs no tuning."""
    weights = np.zeros((features.shape[1], sum(counts)))
    bias = np.full(sum(counts), ABSENT_LOGIT)
    for levels, start in zip(labels.T, np.cumsum([0, *counts[:-1]]), strict=True):
        present = start + np.unique(levels)
        bias[present] = 0
        if len(present) > 1:
            weights[:, present], bias[present] = _fit_shrinkage_lda(features, levels)
    return weights, bias


def _fit_shrinkage_lda(features: np.ndarray, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """scikit-learn's shrinkage LDA without its (features, features) covariance for each level.

    The pooled covariance is a diagonal plus the residuals' Gram matrix. With fewer rows than
    features, the Woodbury identity inverts only (rows, rows).
    """
    diagonal = np.zeros(features.shape[1])
    means, residual_blocks = [], []
    present, counts = np.unique(levels, return_counts=True)
    priors = counts / len(levels)
    for level, prior in zip(present, priors, strict=True):
        rows = features[levels == level]
        mean, deviation = rows.mean(0), rows.std(0)
        scale = np.where(deviation > 1e-12 * np.abs(mean), deviation, 1)
        standardised = (rows - mean) / scale
        shrinkage = ledoit_wolf_shrinkage(standardised)
        diagonal += prior * shrinkage * np.square(standardised).mean() * np.square(scale)
        residual_blocks.append((rows - mean) * np.sqrt((1 - shrinkage) / len(levels)))
        means.append(mean)
    # Levels of one or two rows get no shrinkage.
    diagonal = diagonal.clip(min=1e-9 * (features.var(0).mean() or 1))[:, None]
    residuals, centres = np.vstack(residual_blocks), np.array(means).T
    if len(residuals) >= len(diagonal):
        weights = np.linalg.solve(np.diagflat(diagonal) + residuals.T @ residuals, centres)
    else:
        gram = np.eye(len(residuals)) + residuals @ (residuals.T / diagonal)
        correction = residuals.T @ np.linalg.solve(gram, residuals @ (centres / diagonal))
        weights = (centres - correction) / diagonal
    return weights, np.log(priors) - (centres * weights).sum(0) / 2


def _fit_ridge(
    features: np.ndarray, pixels: np.ndarray, counts: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    from sklearn.linear_model import Ridge

    ridge = Ridge().fit(features, pixels.astype(float))
    return ridge.coef_.T, ridge.intercept_


_FITS = {"labels": _fit_lda, "image": _fit_ridge}
