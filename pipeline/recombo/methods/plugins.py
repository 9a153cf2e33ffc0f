"""Wraps a user's scikit-learn classifier or regressor as a method.

One classifier is fitted for each factor. A classifier that accepts only multi-output targets is
fitted once, on all the factors.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import cloudpickle
import numpy as np

from recombo.core.errors import RecomboError
from recombo.core.plugins import import_plugin
from recombo.data.design import Design
from recombo.methods.base import (
    ABSENT_LOGIT,
    ClassificationMethod,
    Method,
    Scorer,
    TrainingContext,
    TrainingSet,
    learnt,
)
from recombo.methods.grid import Grid
from recombo.methods.outcomes.base import CombinationMeans, PredictFunction, RegressionMethod
from recombo.methods.scores import Scores

# Added before taking logarithms. A random forest can predict a probability of exactly 0, and no
# calibration can correct a logit of -inf.
_PROBABILITY_EPSILON = 1e-4


@dataclass(frozen=True)
class UserEstimator(Method):
    """What the methods that wrap a classifier and a regressor have in common."""

    # The "module:name" of an estimator class, a function that returns an estimator, or an instance.
    path: str = ""
    seed: int = 0
    # The fitted estimators, as the bytes of a skops file or else of a pickle.
    content: np.ndarray = learnt()
    is_pickled: bool = learnt()

    description = "Your own method."
    in_ensemble = False
    runs_on = "process"
    # "classifier" or "regressor".
    estimator_type: ClassVar[str]

    @contextmanager
    def wrap_errors(self, problem: str) -> Iterator[None]:
        """Re-raise any exception from the user's code as an error that names this method."""
        try:
            yield
        except Exception as error:
            raise RecomboError(
                f"The method {self.path} {problem} ({type(error).__name__}: {error})."
            ) from error

    def build_estimator(self) -> Any:
        """Build an unfitted estimator, with `seed` for each `random_state` that is None."""
        from sklearn.base import BaseEstimator, clone
        from sklearn.utils import get_tags

        plugin = import_plugin(self.path)
        with self.wrap_errors(f"gives no {self.estimator_type} when called without arguments"):
            estimator = clone(plugin) if isinstance(plugin, BaseEstimator) else plugin()
            # Raises AttributeError if either method is missing.
            _ = estimator.fit, estimator.predict
            if isinstance(estimator, BaseEstimator):
                actual_type = get_tags(estimator).estimator_type
                if actual_type in {"classifier", "regressor"} - {self.estimator_type}:
                    raise TypeError(f"it is a {actual_type}")
                unset = [key for key, value in estimator.get_params().items() if value is None]
                estimator.set_params(
                    **{key: self.seed for key in unset if key.endswith("random_state")}
                )
        return estimator

    def with_estimators(self, estimators: list[Any]) -> Self:
        """Serialize with skops if it trusts every type, or else pickle.

        A pickle is only passed between the stages of a study, and never goes into a stored model.
        """
        import skops.io

        with suppress(Exception):
            content = skops.io.dumps(estimators)
            skops.io.loads(content)  # Raises if any type is untrusted.
            return replace(self, content=np.frombuffer(bytes(content), np.uint8), is_pickled=False)
        with self.wrap_errors("cannot be passed between processes"):
            content = cloudpickle.dumps(estimators)
        return replace(self, content=np.frombuffer(content, np.uint8), is_pickled=True)

    def estimators(self) -> list[Any]:
        import skops.io

        with self.wrap_errors("cannot be loaded"):
            loads = cloudpickle.loads if self.is_pickled else skops.io.loads
            return list(loads(self.content.tobytes()))

    @property
    def can_be_stored(self) -> bool:
        return not self.is_pickled


@dataclass(frozen=True)
class UserClassifier(UserEstimator, ClassificationMethod):
    """A method that fits any classifier with the scikit-learn interface."""

    estimator_type = "classifier"

    # Each factor's levels in training, and whether one estimator predicts all the factors.
    classes: list[list[int]] = learnt()
    is_joint: bool = learnt()

    def candidates(self, context: TrainingContext) -> list[Self]:
        return [replace(self, seed=context.seed)]

    def fit(self, training: TrainingSet, device: str) -> Self:
        from sklearn.dummy import DummyClassifier

        features, labels = training.features()
        classes, targets = [], []
        for column in labels.T:
            # Some libraries require classes to be consecutive integers from 0.
            levels, y = np.unique(column, return_inverse=True)
            classes.append(levels.tolist())
            targets.append(y)
        estimators = [self.build_estimator() for _ in targets]
        is_joint = _is_multi_output_only(estimators[0])
        if is_joint:
            estimators = estimators[:1]
            targets = [np.stack(targets, 1)]
        else:
            for factor, levels in enumerate(classes):
                # Most classifiers reject a target with a single class.
                if len(levels) < 2:
                    estimators[factor] = DummyClassifier()
        with self.wrap_errors("failed to fit"):
            for estimator, y in zip(estimators, targets, strict=True):
                estimator.fit(features.copy(), y)
        return replace(self.with_estimators(estimators), classes=classes, is_joint=is_joint)

    def scorer(self, grid: Grid, device: str, precision: str) -> Scorer:
        estimators, class_counts = self.estimators(), list(map(len, self.classes))
        # The logits have a column for every level of every factor. Find those seen in training.
        factor_offsets = np.cumsum([0, *grid.levels[:-1]])
        columns = np.concatenate(list(map(np.add, factor_offsets, self.classes)))

        def score(features: np.ndarray) -> Scores:
            logits = np.full((len(features), sum(grid.levels)), ABSENT_LOGIT)
            with self.wrap_errors("failed to predict"):
                if self.is_joint:
                    factor_logits = _joint_logits(estimators[0], features.copy(), class_counts)
                else:
                    factor_logits = [
                        _logits(estimator, features.copy(), n_classes)
                        for estimator, n_classes in zip(estimators, class_counts, strict=True)
                    ]
                logits[:, columns] = np.hstack(factor_logits)
                if not np.isfinite(logits).all():
                    raise ValueError("its scores are not all finite")
            return Scores(grid.from_level_logits(logits))

        return score


def _is_multi_output_only(estimator: Any) -> bool:
    from sklearn.base import BaseEstimator
    from sklearn.pipeline import Pipeline
    from sklearn.utils import get_tags

    if isinstance(estimator, Pipeline):
        return _is_multi_output_only(estimator[-1])
    return (
        isinstance(estimator, BaseEstimator) and not get_tags(estimator).target_tags.single_output
    )


def _is_one_vs_one(estimator: Any) -> bool:
    """Whether its margins have a column for each pair of classes. Three classes have three."""
    params = estimator.get_params() if hasattr(estimator, "get_params") else {}
    return any(
        key.endswith("decision_function_shape") and value == "ovo" for key, value in params.items()
    )


def _logits(estimator: Any, features: np.ndarray, n_classes: int) -> np.ndarray:
    """Return (rows, n_classes) scores from the most informative output that the estimator has."""
    if hasattr(estimator, "predict_proba"):
        return _log_probabilities(estimator.predict_proba(features))
    if hasattr(estimator, "decision_function") and not _is_one_vs_one(estimator):
        margins = np.asarray(estimator.decision_function(features))
        if margins.ndim == 1:
            # A binary classifier scores only the positive class.
            margins = np.outer(margins, [0, 1])
        if margins.shape[1] == n_classes:
            return margins
    return _one_hot(estimator.predict(features), n_classes)


def _joint_logits(
    estimator: Any, features: np.ndarray, class_counts: list[int]
) -> list[np.ndarray]:
    """Return a (rows, n_classes) array of scores for each factor of a multi-output estimator."""
    if hasattr(estimator, "predict_proba"):
        probabilities = estimator.predict_proba(features)
        if isinstance(probabilities, list):
            return list(map(_log_probabilities, probabilities))
    predictions = np.reshape(estimator.predict(features), (len(features), len(class_counts)))
    return list(map(_one_hot, predictions.T, class_counts))


def _log_probabilities(probabilities: Any) -> np.ndarray:
    return np.asarray(np.log(np.asarray(probabilities, float) + _PROBABILITY_EPSILON))


def _one_hot(predictions: Any, n_classes: int) -> np.ndarray:
    return np.asarray(np.reshape(predictions, (-1, 1)) == np.arange(n_classes), float)


@dataclass(frozen=True)
class UserRegressor(UserEstimator, RegressionMethod):
    """Fits any regressor to the standardised outcome, on one-hot levels and descriptors."""

    estimator_type = "regressor"

    def fit(self, training: CombinationMeans, device: str) -> Self:
        estimator = self.build_estimator()
        with self.wrap_errors("failed to fit"):
            estimator.fit(training.features().toarray(), training.targets.copy())
        return replace(self.with_estimators([estimator]), levels=training.design.level_counts)

    def predictor(self, design: Design) -> PredictFunction:
        (estimator,) = self.estimators()

        def predict(labels: np.ndarray) -> np.ndarray:
            features = design.features(labels, self.levels).toarray()
            with self.wrap_errors("failed to predict"):
                predictions = np.asarray(estimator.predict(features), float).reshape(len(labels))
                if not np.isfinite(predictions).all():
                    raise ValueError("its predictions are not all finite")
            return predictions

        return predict
