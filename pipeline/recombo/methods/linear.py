"""The linear rivals: logistic regression, shrinkage LDA, ridge regression and `SeenSoftmax`."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from scipy.optimize import minimize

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
from recombo.training.gaussians import design_matrix, ledoit_wolf_shrinkage
from recombo.training.targets import TARGETS, Target

_INVERSE_PENALTIES = (0.1, 1.0, 0.01)
# A wider covariance is too slow to invert, so such inputs are reduced by PCA first.
_MAX_FEATURES = 3072
_PCA_COMPONENTS = 512
_PENALTIES = (3.0, 30.0, 0.3)
# With more levels than this in all, the layer overfits more, and the penalties grow in proportion.
_PENALTY_LEVELS = 32
_LBFGS_STEPS = 40
# With more seen combinations than this, a row's softmax runs over a random group of them that holds
# its own. That is a conditional likelihood, with the same optimum at a fraction of the cost.
_MAX_GROUP_SIZE = 250
# The (features, outputs) weights of a linear model, and its (outputs,) bias.
Layer = tuple[np.ndarray, np.ndarray]


def _fit_each_factor(
    fit: Callable[..., Layer], features: np.ndarray, labels: np.ndarray, counts: tuple[int, ...]
) -> Layer:
    """Joins each factor's `fit(features, levels)` into a layer with an output for every level."""
    weights = np.zeros((features.shape[1], sum(counts)))
    bias = np.full(sum(counts), ABSENT_LOGIT)
    for levels, start in zip(labels.T, np.cumsum([0, *counts[:-1]]), strict=True):
        present = start + np.unique(levels)
        bias[present] = 0
        if len(present) > 1:
            layer = fit(features, levels)
            # With two levels, a logistic regression has weights only for the second.
            columns = present[-len(layer[1]) :]
            weights[:, columns], bias[columns] = layer
    return weights, bias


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
        counts = training.rows.schema.level_counts
        weights, bias = _fit_each_factor(self._fit_factor, *training.features(), counts)
        return replace(self, weights=weights.astype(np.float32), bias=bias.astype(np.float32))

    def _fit_factor(self, features: np.ndarray, levels: np.ndarray) -> Layer:
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.linear_model import LogisticRegression

        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model = LogisticRegression(C=self.C).fit(features, levels)
        return model.coef_.T, model.intercept_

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
        return target.supervised().name in ("labels", "image")

    def candidates(self, context: TrainingContext) -> list[Self]:
        return [replace(self, target=context.planner.target.supervised().name)]

    def fit(self, training: TrainingSet, device: str) -> Self:
        from sklearn.decomposition import PCA
        from sklearn.linear_model import Ridge

        spec, rows = training.rows.schema.input, training.sample().with_mirrors()
        scaler = Scaler(spec.kind, spec.shape).fit(training.rows.sample().inputs)
        features = _scale_and_flatten(scaler, rows.inputs)
        targets = TARGETS[self.target].values(rows)
        pca = None
        if features.shape[1] > _MAX_FEATURES:
            pca = PCA(min(_PCA_COMPONENTS, len(rows)), random_state=0).fit(features)
            features = pca.transform(features)
        if self.target == "image":
            ridge = Ridge().fit(features, targets.astype(float))
            weights, bias = ridge.coef_.T, ridge.intercept_
        else:
            counts = rows.schema.level_counts
            weights, bias = _fit_each_factor(_fit_shrinkage_lda, features, targets, counts)
        if pca is not None:
            weights = pca.components_.T @ weights
            bias = bias - pca.mean_ @ weights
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


def _fit_shrinkage_lda(features: np.ndarray, levels: np.ndarray) -> Layer:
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


@dataclass(frozen=True)
class SeenSoftmax(ClassificationMethod):
    """Logistic regression over the seen combinations, with one weight vector for each level.

    After Mahajan et al., "Compositional Risk Minimization". The layer gains nothing by learning
    which combinations occur, so it carries over to those that do not.
    """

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
