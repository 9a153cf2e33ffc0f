"""The linear rivals: logistic regression or shrinkage LDA, and ridge regression for an image."""

import warnings

import numpy as np
import torch

from recombo.core.journal import Result
from recombo.methods.base import (
    ABSENT_LOGIT,
    FitContext,
    Method,
    Options,
    Scorer,
    Scores,
    TrainingSet,
)
from recombo.methods.grid import Grid
from recombo.models.additive import ledoit_wolf_shrinkage
from recombo.models.scaler import Scaler
from recombo.models.targets import TARGETS, Target

_INVERSE_PENALTIES = (0.1, 1.0, 0.01)
# A wider covariance is too slow to invert, so such inputs are reduced by PCA first.
_MAX_FEATURES = 3072
_PCA_COMPONENTS = 512


class Logistic(Method):
    """scikit-learn's `LogisticRegression` on the shared features, with C cross-validated."""

    description = "An ordinary logistic regression for each factor."
    is_gated = False
    in_ensemble = False

    def candidates(self, context: FitContext) -> list[Options]:
        return [{"C": C} for C in _INVERSE_PENALTIES]

    def fit(self, options: Options, training: TrainingSet, device: str) -> Result:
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
                    model = LogisticRegression(C=options["C"]).fit(features, levels)
                # With two levels, only the second has weights.
                columns = present[-len(model.coef_) :]
                weight[:, columns] = model.coef_.T
                bias[columns] = model.intercept_
            weights.append(weight)
            biases.append(bias)
        return Result({"weights": np.hstack(weights), "bias": np.concatenate(biases)})

    def scorer(self, fitted: Result, grid: Grid, device: str, precision: str) -> Scorer:
        weights, bias = fitted.arrays["weights"].astype(float), fitted.arrays["bias"]
        return lambda rows: Scores(grid.from_level_logits(rows @ weights + bias))


class Linear(Method):
    """A linear model of the inputs that the networks read."""

    description = "An ordinary linear model: discriminant analysis, or ridge regression for images."
    reads_features = False
    is_gated = False
    in_ensemble = False

    def applies_to(self, target: Target, level_counts: tuple[int, ...]) -> bool:
        return target.supervised().name in _FITS

    def candidates(self, context: FitContext) -> list[Options]:
        return [{"target": context.planner.target.supervised().name}]

    def fit(self, options: Options, training: TrainingSet, device: str) -> Result:
        from sklearn.decomposition import PCA

        spec, rows = training.rows.schema.input, training.sample().with_mirrors()
        scaler = Scaler(spec.kind, spec.shape).fit(training.rows.sample().inputs)
        features = _scale_and_flatten(scaler, rows.inputs)
        targets = TARGETS[options["target"]].values(rows)
        fit = _FITS[options["target"]]
        if features.shape[1] > _MAX_FEATURES:
            pca = PCA(min(_PCA_COMPONENTS, len(rows)), random_state=0).fit(features)
            weights, bias = fit(pca.transform(features), targets, rows.schema.level_counts)
            weights = pca.components_.T @ weights
            bias = bias - pca.mean_ @ weights
        else:
            weights, bias = fit(features, targets, rows.schema.level_counts)
        arrays = {name: value.numpy() for name, value in scaler.state_dict().items()}
        notes = {**options, "kind": spec.kind, "shape": spec.shape}
        return Result({**arrays, "weights": weights, "bias": bias}, notes)

    def scorer(self, fitted: Result, grid: Grid, device: str, precision: str) -> Scorer:
        arrays, notes = fitted.arrays, fitted.notes
        scaler = Scaler(notes["kind"], tuple(notes["shape"]))
        scaler.load_state_dict({name: torch.tensor(arrays[name]) for name in scaler.state_dict()})

        def score(rows: np.ndarray) -> Scores:
            outputs = _scale_and_flatten(scaler, rows) @ arrays["weights"] + arrays["bias"]
            if notes["target"] == "image":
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
