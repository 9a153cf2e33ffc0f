"""A stored model, ready for raw inputs. It needs neither Ray nor MLflow."""

import os
from pathlib import Path
from typing import Any

import pandas as pd

from recombo.core.errors import RecomboError
from recombo.data.grid import is_among
from recombo.data.readers.new_inputs import convert_inputs
from recombo.models.plugins import importable_from
from recombo.models.targets import TARGETS
from recombo.search.answers import LocalSearcher
from recombo.serving.bundle import load_bundle


class Predictor:
    """What `recombo.load` returns."""

    def __init__(self, folder: str | os.PathLike[str], reads_paths: bool = True) -> None:
        self._reads_paths = reads_paths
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
        given = convert_inputs(inputs, self._bundle.schema.input, self._reads_paths)
        answers = self._search(given.stored, [self._bundle.search])
        found, schema = answers.outputs[0], self._bundle.schema
        target = TARGETS[self._bundle.plan.model.target]
        columns = {"id": given.ids, **target.columns(schema, found, answers.confidence[0])}
        if "target_pred" not in columns:
            columns["seen_combination"] = is_among(found, self._bundle.training_combinations)
        return pd.DataFrame(columns, given.index)
