"""Wraps a user's scikit-learn regressor as a method."""

from dataclasses import dataclass

import numpy as np

from recombo.core.journal import Result
from recombo.data.design import Design
from recombo.methods.estimator import EstimatorPlugin
from recombo.methods.regressors.base import CombinationMeans, PredictFunction, RegressionMethod


@dataclass(frozen=True)
class RegressorPlugin(EstimatorPlugin, RegressionMethod):
    """Fits any regressor to the standardised outcome, on one-hot levels and descriptors."""

    description = "Your own method."
    in_ensemble = False
    estimator_type = "regressor"

    def fit(self, training: CombinationMeans, seed: int) -> Result:
        estimator = self.build_estimator(seed)
        with self.wrap_errors("failed to fit"):
            estimator.fit(training.features().toarray(), training.targets.copy())
        return Result(self.serialize([estimator]), {"levels": training.design.level_counts})

    def predictor(self, fitted: Result, design: Design) -> PredictFunction:
        (estimator,) = self.deserialize(fitted)

        def predict(labels: np.ndarray) -> np.ndarray:
            features = design.features(labels, fitted.notes["levels"]).toarray()
            with self.wrap_errors("failed to predict"):
                predictions = np.asarray(estimator.predict(features), float).reshape(len(labels))
                if not np.isfinite(predictions).all():
                    raise ValueError("its predictions are not all finite")
            return predictions

        return predict
