"""recombo: how well can a model do on the combinations that your data lacks?

The public API is what this module exports. Everything else may change.
"""

import importlib
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from recombo.core.arguments import check_overrides, check_path
from recombo.core.errors import RecomboError

if TYPE_CHECKING:
    from recombo.serving.classifier import Classifier
    from recombo.serving.kfold import CombinationKFold
    from recombo.serving.outcome_predictor import OutcomePredictor
    from recombo.serving.predictor import Predictor
    from recombo.serving.regressor import Regressor

__version__ = "0.1.0"
__all__ = ["Classifier", "CombinationKFold", "RecomboError", "Regressor", "load", "run"]
# Imported on first use, because scikit-learn and PyTorch take seconds.
_LATE = {
    "Classifier": "recombo.serving.classifier",
    "CombinationKFold": "recombo.serving.kfold",
    "Regressor": "recombo.serving.regressor",
}


def __getattr__(name: str) -> Any:
    if name not in _LATE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_LATE[name]), name)


def __dir__() -> list[str]:
    return [*globals(), *_LATE]


def load(path: str | os.PathLike[str]) -> "Predictor | OutcomePredictor":
    """Opens a model folder, such as a study's outputs/model."""
    from recombo.serving.loading import load_model

    return load_model(check_path(path, "The model's folder"))


def run(
    folder: str | os.PathLike[str],
    settings: Mapping[str, Any] | None = None,
    *,
    X: Any = None,
    y: Any = None,
    groups: Any = None,
) -> dict[str, Any]:
    """Runs every stage in this process, without Ray, DVC or MLflow, and returns the metrics.

    `settings` maps keys such as "train.steps" to values. They apply over the folder's
    params.yaml, if it has one, and are saved there. `X`, `y` and `groups` are as for
    `Classifier.fit`, and are saved in the folder as the study's data.
    """
    from recombo.steps.in_process import run_in_process

    arrays = None if X is None and y is None and groups is None else (X, y, groups)
    return run_in_process(
        check_path(folder, "The study's folder"), check_overrides(settings), arrays
    )
