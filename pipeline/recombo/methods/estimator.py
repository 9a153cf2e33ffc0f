"""A user's own method: any scikit-learn classifier.

One is fitted for each factor, unless it takes nothing but a table of labels. Then it gets them all.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np

from recombo.core.errors import RecomboError
from recombo.core.journal import Result
from recombo.methods.base import ABSENT, Method, Options, Scorer, Scores, Setting, Training
from recombo.methods.grid import Grid
from recombo.models.plugins import import_plugin

# A forest's vote of none would otherwise be beyond any calibration.
_LEAST_CHANCE = 1e-4


@dataclass(frozen=True)
class Estimator(Method):
    # Of a class, a function that makes an estimator, or an estimator.
    path: str
    joins = False

    @contextmanager
    def _blamed(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise RecomboError(
                f"The method {self.path} {what} ({type(error).__name__}: {error})."
            ) from error

    def new(self, seed: int) -> Any:
        from sklearn.base import BaseEstimator, clone, is_regressor

        given = import_plugin(self.path)
        with self._blamed("gives no classifier when called without arguments"):
            estimator = clone(given) if isinstance(given, BaseEstimator) else given()
            _ = estimator.fit, estimator.predict
            if isinstance(estimator, BaseEstimator):
                if is_regressor(estimator):
                    raise TypeError("it is a regressor")
                unset = [key for key, value in estimator.get_params().items() if value is None]
                estimator.set_params(**{key: seed for key in unset if key.endswith("random_state")})
        return estimator

    def candidates(self, setting: Setting) -> list[Options]:
        return [{"seed": setting.plan.seed}] * setting.target.uses_labels

    def fit(self, options: Options, training: Training, device: str) -> Result:
        from sklearn.dummy import DummyClassifier

        features, labels = training.features()
        # Some libraries insist on classes that count from 0 without a gap.
        present, codes = zip(
            *(np.unique(own, return_inverse=True) for own in labels.T), strict=True
        )
        estimators = [self.new(options["seed"]) for _ in codes]
        if is_joint := _takes_only_tables(estimators[0]):
            tasks = [(estimators[0], np.stack(codes, 1))]
        else:
            # Most classifiers refuse a single class.
            pairs = zip(estimators, codes, strict=True)
            tasks = [(own if y.any() else DummyClassifier(), y) for own, y in pairs]
        with self._blamed("failed to fit"):
            for estimator, y in tasks:
                estimator.fit(features.copy(), y)
        fitted = [estimator for estimator, _ in tasks]
        with self._blamed("cannot be passed between processes"):
            content = _without_pickle(fitted)
            # A pickle serves this study's own stages, and no stored model is ever given one.
            form, content = ("skops", content) if content else ("pickle", cloudpickle.dumps(fitted))
        notes = {"levels": [own.tolist() for own in present], "is_joint": is_joint}
        return Result({form: np.frombuffer(content, np.uint8)}, notes)

    def can_be_stored(self, fitted: Result) -> bool:
        return list(fitted.arrays) == ["skops"]

    def scorer(self, fitted: Result, grid: Grid, device: str, precision: str) -> Scorer:
        import skops.io

        with self._blamed("cannot be loaded"):
            if self.can_be_stored(fitted):
                estimators = skops.io.loads(fitted.arrays["skops"].tobytes())
            else:
                estimators = cloudpickle.loads(fitted.arrays["pickle"].tobytes())
        present, is_joint = fitted.notes["levels"], fitted.notes["is_joint"]
        counts, starts = list(map(len, present)), np.cumsum([0, *grid.levels[:-1]])
        places = np.concatenate(list(map(np.add, starts, present)))

        def scores(rows: np.ndarray) -> Scores:
            logits = np.full((len(rows), sum(grid.levels)), ABSENT)
            with self._blamed("failed to predict"):
                if is_joint:
                    found = _joint_logits(estimators[0], rows.copy(), counts)
                else:
                    pairs = zip(estimators, counts, strict=True)
                    found = [_logits(own, rows.copy(), count) for own, count in pairs]
                logits[:, places] = np.hstack(found)
                if not np.isfinite(logits).all():
                    raise ValueError("its scores are not all finite")
            return Scores(grid.from_levels(logits))

        return scores


def _without_pickle(fitted: Any) -> bytes | None:
    """None unless skops reads it back with nothing but the types that skops itself trusts."""
    import skops.io

    with suppress(Exception):
        skops.io.loads(content := skops.io.dumps(fitted))
        return bytes(content)
    return None


def _takes_only_tables(estimator: Any) -> bool:
    from sklearn.base import BaseEstimator
    from sklearn.pipeline import Pipeline
    from sklearn.utils import get_tags

    if isinstance(estimator, Pipeline):
        return _takes_only_tables(estimator[-1])
    return (
        isinstance(estimator, BaseEstimator) and not get_tags(estimator).target_tags.single_output
    )


def _logits(estimator: Any, rows: np.ndarray, count: int) -> np.ndarray:
    if hasattr(estimator, "predict_proba"):
        return _of_chances(estimator.predict_proba(rows))
    if hasattr(estimator, "decision_function"):
        margins = np.asarray(estimator.decision_function(rows))
        margins = np.outer(margins, [0, 1]) if margins.ndim == 1 else margins
        # Otherwise they are of pairs of classes.
        if margins.shape[1] == count:
            return margins
    return _of_answers(estimator.predict(rows), count)


def _joint_logits(estimator: Any, rows: np.ndarray, counts: list[int]) -> list[np.ndarray]:
    chances = estimator.predict_proba(rows) if hasattr(estimator, "predict_proba") else None
    if isinstance(chances, list):
        return list(map(_of_chances, chances))
    answers = np.reshape(estimator.predict(rows), (len(rows), len(counts)))
    return list(map(_of_answers, answers.T, counts))


def _of_chances(chances: Any) -> np.ndarray:
    return np.asarray(np.log(np.asarray(chances, float) + _LEAST_CHANCE))


def _of_answers(answers: Any, count: int) -> np.ndarray:
    return np.asarray(np.reshape(answers, (-1, 1)) == np.arange(count), float)
