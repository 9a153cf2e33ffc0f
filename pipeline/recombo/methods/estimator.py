"""A user's own method: any scikit-learn classifier, cloned once for each factor."""

import pickle
from dataclasses import dataclass
from typing import Any

import numpy as np

from recombo.core.errors import RecomboError
from recombo.core.journal import Result
from recombo.methods.base import ABSENT, Method, Options, Scorer, Scores, Setting, Training
from recombo.methods.grid import Grid
from recombo.models.plugins import import_plugin

_LEAST_CHANCE = 1e-4


@dataclass(frozen=True)
class Estimator(Method):
    path: str
    joins = False

    def new(self, seed: int) -> Any:
        factory = import_plugin(self.path)
        try:
            estimator = factory()
            seeds = [name for name in estimator.get_params() if name.endswith("random_state")]
            estimator.set_params(**dict.fromkeys(seeds, seed))
            _ = estimator.fit, estimator.predict
        except Exception as error:
            raise RecomboError(
                f"methods.compare: {self.path}() gives no scikit-learn classifier ({error!r})."
            ) from error
        return estimator

    def candidates(self, setting: Setting) -> list[Options]:
        self.new(0)
        return [{"seed": setting.plan.seed}] * setting.target.uses_labels

    def fit(self, options: Options, training: Training, device: str) -> Result:
        import skops.io

        features, labels = training.features()
        try:
            fitted = [self.new(options["seed"]).fit(features, levels) for levels in labels.T]
        except Exception as error:
            raise RecomboError(f"methods.compare: {self.path} failed to fit: {error!r}") from error
        try:
            content = skops.io.dumps(fitted)
            is_safe = not skops.io.get_untrusted_types(data=content)
        except Exception:
            is_safe = False
        # A pickle serves this study's own stages, and no stored model is ever given one.
        content = content if is_safe else pickle.dumps(fitted)
        return Result({"skops" if is_safe else "pickle": np.frombuffer(content, np.uint8)})

    def can_be_stored(self, fitted: Result) -> bool:
        return "pickle" not in fitted.arrays

    def scorer(self, fitted: Result, grid: Grid, device: str, precision: str) -> Scorer:
        import skops.io

        ((form, content),) = fitted.arrays.items()
        estimators = (skops.io if form == "skops" else pickle).loads(content.tobytes())

        def scores(rows: np.ndarray) -> Scores:
            logits = [_logits(own, rows, n) for own, n in zip(estimators, grid.levels, strict=True)]
            return Scores(grid.from_levels(np.hstack(logits)))

        return scores


def _logits(estimator: Any, rows: np.ndarray, levels: int) -> np.ndarray:
    logits = np.full((len(rows), levels), ABSENT)
    if hasattr(estimator, "predict_proba"):
        logits[:, estimator.classes_] = np.log(estimator.predict_proba(rows) + _LEAST_CHANCE)
    elif hasattr(estimator, "decision_function"):
        margins = estimator.decision_function(rows)
        logits[:, estimator.classes_] = margins if margins.ndim > 1 else margins[:, None] * [0, 1]
    else:
        logits = 1.0 * (np.asarray(estimator.predict(rows))[:, None] == np.arange(levels))
    return logits
