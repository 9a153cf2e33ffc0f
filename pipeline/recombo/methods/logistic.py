"""Ordinary practice: one multinomial logistic regression for each factor."""

import warnings

import numpy as np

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

_INVERSE_PENALTIES = (0.1, 1.0, 0.01)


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
