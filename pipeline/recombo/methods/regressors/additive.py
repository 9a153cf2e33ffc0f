"""The additive model of an outcome: ridge regression on one-hot levels and descriptors."""

import numpy as np

from recombo.core.journal import Result
from recombo.data.design import Design
from recombo.methods.regressors.base import CombinationMeans, PredictFunction, RegressionMethod

_PENALTIES = np.logspace(-4, 2, 13)


class Additive(RegressionMethod):
    """scikit-learn's `RidgeCV`, which chooses its penalty by leave-one-out error."""

    description = "Each level adds its own effect to the outcome."

    def fit(self, training: CombinationMeans, seed: int) -> Result:
        from sklearn.linear_model import Ridge, RidgeCV

        model = RidgeCV(_PENALTIES) if len(training) > 1 else Ridge()
        model.fit(training.features().astype(float), training.targets, training.weights)
        notes = {"intercept": float(model.intercept_), "levels": training.design.level_counts}
        return Result({"coefficients": model.coef_}, notes)

    def predictor(self, fitted: Result, design: Design) -> PredictFunction:
        coefficients, notes = fitted.arrays["coefficients"], fitted.notes
        return lambda labels: (
            design.features(labels, notes["levels"]) @ coefficients + notes["intercept"]
        )
