"""Builds and stores a user's scikit-learn estimator."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, ClassVar

import cloudpickle
import numpy as np

from recombo.core.errors import RecomboError
from recombo.core.journal import Arrays, Result
from recombo.core.plugins import import_plugin


@dataclass(frozen=True)
class EstimatorPlugin:
    """What the methods that wrap a classifier and a regressor have in common."""

    # The "module:name" of an estimator class, a function that returns an estimator, or an instance.
    path: str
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

    def build_estimator(self, seed: int) -> Any:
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
                estimator.set_params(**{key: seed for key in unset if key.endswith("random_state")})
        return estimator

    def serialize(self, estimators: list[Any]) -> Arrays:
        """Serialize with skops if it trusts every type, or else pickle.

        A pickle is only passed between the stages of a study, and never goes into a stored model.
        """
        import skops.io

        with suppress(Exception):
            content = skops.io.dumps(estimators)
            skops.io.loads(content)  # Raises if any type is untrusted.
            return {"skops": np.frombuffer(bytes(content), np.uint8)}
        with self.wrap_errors("cannot be passed between processes"):
            return {"pickle": np.frombuffer(cloudpickle.dumps(estimators), np.uint8)}

    def deserialize(self, fitted: Result) -> list[Any]:
        import skops.io

        with self.wrap_errors("cannot be loaded"):
            if self.can_be_stored(fitted):
                return list(skops.io.loads(fitted.arrays["skops"].tobytes()))
            return list(cloudpickle.loads(fitted.arrays["pickle"].tobytes()))

    def can_be_stored(self, fitted: Result) -> bool:
        return list(fitted.arrays) == ["skops"]
