"""A stored model, ready for raw inputs. It needs neither Ray nor MLflow."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from recombo.bundle import load_bundle
from recombo.data.grid import is_among
from recombo.data.png import data_uri
from recombo.data.readers.unlabelled import convert_inputs
from recombo.data.tokens import decode
from recombo.errors import RecomboError
from recombo.inference import LocalSearcher
from recombo.models.plugins import importable_from


class Predictor:
    """What `recombo.load` returns."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        folder = Path(folder).expanduser().absolute()
        self._bundle = load_bundle(folder)
        try:
            with importable_from([folder / "plugins"]):
                self._search = LocalSearcher(self._bundle.model())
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

        A model of sequences or images gives id and target_pred, and for sequences a confidence.
        `inputs` is a file, a folder, a data frame, an array, or a list of files, file
        contents, PIL images, words or sentences.
        """
        ids, stored = convert_inputs(inputs, self._bundle.schema.input)
        answers = self._search(stored, [self._bundle.search])
        found, confidence = answers.outputs[0], answers.confidence[0].astype(float)
        columns: dict[str, Any] = {"id": ids}
        target, output = self._bundle.plan.model.target, self._bundle.schema.target
        if output and target == "sequence":
            columns |= {"target_pred": decode(found, output), "target_confidence": confidence[:, 0]}
        elif output and target == "image":
            columns["target_pred"] = [data_uri(row.reshape(output.shape)) for row in found]
        else:
            columns |= self._factor_columns(found, confidence)
        return pd.DataFrame(columns)

    def _factor_columns(self, labels: np.ndarray, confidence: np.ndarray) -> dict[str, Any]:
        columns: dict[str, Any] = {}
        for k, (factor, levels) in enumerate(self.factors.items()):
            columns[f"{factor}_pred"] = np.array(levels, object)[labels[:, k]]
            columns[f"{factor}_confidence"] = confidence[:, k]
        columns["seen_combination"] = is_among(labels, self._bundle.training_cells)
        return columns
