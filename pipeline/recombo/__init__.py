"""recombo: models for the combinations of factors that your data lacks.

The public API is what this module and `recombo.nn` export. Everything else may change.
"""

import importlib
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from recombo.core.errors import RecomboError, check_path

if TYPE_CHECKING:
    from recombo.estimators.classifier import Classifier
    from recombo.estimators.kfold import CombinationKFold
    from recombo.estimators.regressor import Regressor
    from recombo.model.outcome_predictor import OutcomePredictor
    from recombo.model.predictor import Predictor

__version__ = "0.1.0"
__all__ = [
    "Classifier",
    "CombinationKFold",
    "OutcomePredictor",
    "Predictor",
    "RecomboError",
    "Regressor",
    "load",
    "run",
]
# Imported on first use, because scikit-learn and PyTorch take seconds.
_LATE = {
    "Classifier": "recombo.estimators.classifier",
    "CombinationKFold": "recombo.estimators.kfold",
    "OutcomePredictor": "recombo.model.outcome_predictor",
    "Predictor": "recombo.model.predictor",
    "Regressor": "recombo.estimators.regressor",
}


def __getattr__(name: str) -> Any:
    if name == "nn":
        return importlib.import_module("recombo.nn")
    if name not in _LATE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_LATE[name]), name)


def __dir__() -> list[str]:
    return [*globals(), *_LATE]


def load(path: str | os.PathLike[str]) -> "Predictor | OutcomePredictor":
    """Load a stored model.

    A model that was built with plug-ins holds their code, and loading it runs that code.

    Parameters
    ----------
    path : str or path
        A model's folder, such as a study's `outputs/model`, or one that `save` wrote.

    Returns
    -------
    model : Predictor or OutcomePredictor
        An `OutcomePredictor` if the model predicts numeric outcomes.

    Examples
    --------
    >>> import recombo
    >>> X, y = [[0.0], [0.1], [1.0], [1.1]] * 10, ["low", "low", "high", "high"] * 10
    >>> recombo.Classifier("additive").fit(X, y).save("model")
    >>> recombo.load("model").factors
    {'y': ['high', 'low']}
    """
    from recombo.model.predictor import load_predictor

    return load_predictor(check_path(path, "The model's folder"))


def run(
    folder: str | os.PathLike[str],
    settings: Mapping[str, Any] | None = None,
    *,
    X: Any = None,
    y: Any = None,
    groups: Any = None,
) -> dict[str, Any]:
    """Run a whole study in this process, without Ray, DVC or MLflow.

    It writes the same outputs as `recombo run`, and ignores `cluster.address`. If it fails or is
    stopped, the folder's settings and results stay as they were, and the next run reuses the
    tuning trials and the networks that had finished training.

    Parameters
    ----------
    folder : str or path
        The study's folder, which is created if it does not exist.
    settings : dict, default=None
        Keys of params.yaml, such as `{"train.steps": 500}`. They override that file, and are saved.
        A plug-in may be a class, of a module that other processes can import.
    X : DataFrame, array, AnnData or list, default=None
        Inputs, as for `Classifier.fit`. They are saved in the folder's `given/` as the study's
        data, and the `data` settings apply to them as to a file.
    y : DataFrame, array or list of str, default=None
        The labels of `X`, or the names of its label columns.
    groups : array-like of shape (n_samples,), default=None
        Rows of one group stay in one split.

    Returns
    -------
    metrics : dict
        The contents of `outputs/metrics.json`: each method's scores, with "model" the selected one.

    Examples
    --------
    >>> import numpy as np, recombo
    >>> random = np.random.default_rng(0)
    >>> y = random.integers(4, size=(400, 2))
    >>> X = y + random.normal(scale=0.1, size=y.shape)
    >>> metrics = recombo.run("study", {"tune.trials": 0, "train.steps": 100}, X=X, y=y)
    >>> metrics["model"]["unseen"] > 0.9
    True
    """
    from recombo.core.params import check_overrides
    from recombo.estimators.in_process import run_in_process

    arrays = None if X is None and y is None and groups is None else (X, y, groups)
    return run_in_process(
        check_path(folder, "The study's folder"), check_overrides(settings), arrays
    )
