"""recombo: how well can a model do on the combinations that your data lacks?

The public API is what this module exports. Everything else may change.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recombo.core.errors import RecomboError

if TYPE_CHECKING:
    from recombo.serving.predictor import Predictor

__version__ = "0.1.0"
__all__ = ["RecomboError", "load", "run"]


def load(path: str | os.PathLike[str]) -> "Predictor":
    """Opens a model folder, such as a study's outputs/model."""
    from recombo.serving.predictor import Predictor

    return Predictor(path)


def run(
    folder: str | os.PathLike[str], settings: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Runs every stage in this process, without Ray, DVC or MLflow, and returns the metrics.

    `settings` maps keys such as "train.steps" to values. They apply over the folder's
    params.yaml, if it has one, and are saved there.
    """
    from recombo.steps.in_process import run_in_process

    return run_in_process(Path(folder).expanduser().absolute(), settings or {})
