"""A stored model, ready for raw inputs. It needs neither Ray nor MLflow."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from recombo.bundle import load_bundle
from recombo.data.grid import is_among
from recombo.data.readers.unlabelled import convert_inputs
from recombo.errors import RecomboError
from recombo.models.plugins import importable_from
from recombo.search import predict


class Predictor:
    """What `recombo.load` returns."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        folder = Path(folder).expanduser().absolute()
        self._bundle = load_bundle(folder)
        try:
            with importable_from([folder / "plugins"]):
                self._model = self._bundle.model()
        except (RuntimeError, KeyError, TypeError) as error:
            raise RecomboError(
                f"The weights in {folder} do not fit the networks that model.json describes. "
                f"Was that file or a plug-in edited? {' '.join(str(error).split())[:300]}"
            ) from error

    @property
    def factors(self) -> dict[str, list[str]]:
        """Each factor's levels."""
        return {name: list(levels) for name, levels in self._bundle.schema.factors.items()}

    def predict(self, inputs: Any) -> pd.DataFrame:
        """One row an input: id, <factor>_pred, <factor>_confidence and seen_combination.

        `inputs` is a file, a folder, a data frame, an array, or a list of files, file
        contents, PIL images or words.
        """
        ids, stored = convert_inputs(inputs, self._bundle.schema.input)
        answers = predict(self._model, stored, [self._bundle.search])
        labels, confidence = answers.labels[0], answers.confidence[0]
        columns: dict[str, Any] = {"id": ids}
        for k, (factor, levels) in enumerate(self.factors.items()):
            columns[f"{factor}_pred"] = np.array(levels, object)[labels[:, k]]
            columns[f"{factor}_confidence"] = confidence[:, k].astype(float)
        columns["seen_combination"] = is_among(labels, self._bundle.training_cells)
        return pd.DataFrame(columns)
