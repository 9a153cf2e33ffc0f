"""A stored model, ready for raw inputs. It needs neither Ray nor MLflow."""

import os
import shutil
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from recombo.bundle import FINETUNED_PART, Bundle, holds_model, load_bundle, save_bundle
from recombo.core.errors import RecomboError
from recombo.core.plugins import importable_from
from recombo.data.dataset import Inputs
from recombo.data.grid import is_among
from recombo.data.lazy import AnyRows, LazyRows
from recombo.imagining.sampler import RowSampler, parse_levels
from recombo.methods.grid import Prediction
from recombo.models.targets import TARGETS
from recombo.monitoring.novelty import novelty
from recombo.search.answers import LocalSearcher
from recombo.serving.adapting import adapt_in_process, adaptations_of, make_sums_function
from recombo.serving.inference import Inference
from recombo.serving.rows import Batch, RowReader, chunks_of
from recombo.serving.training_rows import without_training_rows


class Predictor:
    """A trained model, as `recombo.load` returns it.

    Wherever a method takes `inputs`, they are a file, a folder, a data frame, an array, or a list
    of files, file contents, PIL images or texts.
    """

    def __init__(
        self,
        source: str | os.PathLike[str] | Bundle,
        reads_paths: bool = True,
        plugins: Path | None = None,
    ) -> None:
        folder = None
        if isinstance(source, Bundle):
            self._bundle = source
        else:
            folder = Path(source).expanduser().absolute()
            self._bundle, plugins = load_bundle(folder), folder / "plugins"
        self._plugins = plugins
        self._reader = RowReader(self._bundle, reads_paths)
        self._target = TARGETS[self._bundle.plan.model.target]
        try:
            with self._plugins_importable():
                self._searcher = LocalSearcher(self._bundle.model())
                self._inference = Inference(self._bundle)
        except (RuntimeError, KeyError, TypeError) as error:
            raise RecomboError(
                f"The weights in {folder} do not fit the networks that model.json describes. "
                f"Was that file or a plug-in edited? {' '.join(str(error).split())[:300]}"
            ) from error

    @property
    def factors(self) -> dict[str, list[str]]:
        """Each scored factor's levels."""
        return {name: list(levels) for name, levels in self._bundle.schema.scored.factors.items()}

    @property
    def method(self) -> str:
        """The name of the method that predicts."""
        return self._bundle.method

    @property
    def adaptations(self) -> list[dict[str, Any]]:
        """For each batch that it was adapted to: its `input`, `rows`, `holes` and `outcome`."""
        return adaptations_of(self._bundle)

    def predict(self, inputs: Any) -> pd.DataFrame:
        """A row for each input: id, <factor>_pred, <factor>_confidence, novelty and more.

        A model of sequences or images gives id and target_pred, and for sequences a confidence.
        """
        converted, batch = self._read_unprojected(inputs)
        chunks = zip(batch.chunks(), chunks_of(converted.is_blank), strict=True)
        parts = [pd.DataFrame(self._predict_columns(*chunk, blank)) for chunk, blank in chunks]
        frame = pd.concat(parts, ignore_index=True)
        frame.insert(0, "id", pd.Series(converted.ids))
        return frame if converted.index is None else frame.set_axis(converted.index)

    def predict_proba(self, inputs: Any) -> pd.DataFrame:
        """The probability of each level. The columns are (factor, level), and the index the ids."""
        self._target.require_levels("give their probabilities")
        converted, batch = self._read(inputs)
        chunks = zip(batch.chunks(), chunks_of(converted.is_blank), strict=True)
        parts = [np.hstack(self._predict(*chunk, blank).marginals) for chunk, blank in chunks]
        pairs = [(factor, level) for factor, levels in self.factors.items() for level in levels]
        index = pd.Index(converted.ids, name="id") if converted.index is None else converted.index
        columns = pd.MultiIndex.from_tuples(pairs, names=["factor", "level"])
        return pd.DataFrame(np.vstack(parts), index, columns)

    def encode(self, inputs: Any) -> np.ndarray:
        """The slots of g, h and f after the search, as (rows, factors, slot size)."""
        if not self._target.has_slots:
            raise RecomboError("A model of sequences has a vector for each word, and no slots.")
        with self._plugins_importable():
            rows = self._network_inputs(self._reader(inputs)[1])
        search = [self._bundle.search]
        return np.concatenate([self._searcher(chunk, search).slots[0] for chunk in chunks_of(rows)])

    def imagine(self, levels: Mapping[str, Any], n: int = 1, seed: int = 0) -> Any:
        """`n` synthetic rows of the combination that `levels` names, seen or not.

        They are a data frame, an array of pictures or spectrograms, or a list of words. A model
        that works on features alone warns of that, and gives a data frame of them.
        """
        return self._imaginer(levels, n, seed)

    def level_names(self, levels: Mapping[str, Any]) -> dict[str, str]:
        """The levels as the model spells them, in the order of its factors."""
        factors = list(self._bundle.schema.factors.items())
        indices = parse_levels(self._bundle.schema, levels).items()
        return {factors[k][0]: factors[k][1][level] for k, level in indices}

    def adapt(self, inputs: Any) -> "Predictor":
        """A new model that has learnt from a batch of unlabelled inputs. This one is unchanged."""
        name = str(inputs)[:200] if isinstance(inputs, str | os.PathLike) else type(inputs).__name__
        converted, batch = self._read(inputs)
        scoring = self._bundle.without_finetuning() if batch.finetuned is None else self._bundle
        with self._plugins_importable():
            compute_sums = make_sums_function(scoring, "fp32", "cpu")
        bundle = adapt_in_process(self._bundle, batch, name, compute_sums, converted.is_blank)
        return Predictor(bundle, plugins=self._plugins)

    def save(self, path: str | os.PathLike[str], *, training_rows: bool = True) -> None:
        """Writes the model to a folder that `recombo.load` opens.

        The folder must be new, be empty or hold a recombo model. Only that model's files are
        replaced: any others stay. With `training_rows=False` the copy holds no training row, and
        so cannot imagine.
        """
        folder = Path(path).expanduser().absolute()
        if folder.is_file() or (any(folder.glob("*")) and not holds_model(folder)):
            raise RecomboError(
                f"{folder} exists and is not a model, so it is kept. Choose another folder."
            )
        save_bundle(folder, self._bundle if training_rows else without_training_rows(self._bundle))
        source, target = self._plugins, folder / "plugins"
        if source and source.is_dir() and source.resolve() != target.resolve():
            shutil.copytree(source, target, dirs_exist_ok=True)

    def _plugins_importable(self) -> AbstractContextManager[None]:
        """A model's own code can be imported only if its networks are built from it."""
        if self._plugins and self._bundle.needs_plugins:
            return importable_from([self._plugins])
        return nullcontext()

    @cached_property
    def _imaginer(self) -> RowSampler:
        with self._plugins_importable():
            return RowSampler(self._bundle)

    @cached_property
    def _frozen_inference(self) -> Inference:
        with self._plugins_importable():
            return Inference(self._bundle.without_finetuning())

    def _read_unprojected(self, inputs: Any) -> tuple[Inputs, Batch]:
        with self._plugins_importable():
            converted, rows = self._reader(inputs)
            return converted, Batch(rows, self._reader.finetuned_features(inputs, converted))

    def _read(self, inputs: Any) -> tuple[Inputs, Batch]:
        converted, batch = self._read_unprojected(inputs)
        return converted, Batch(self._network_inputs(batch.rows), batch.finetuned)

    def _predict(
        self, rows: np.ndarray, finetuned: np.ndarray | None, is_blank: np.ndarray
    ) -> Prediction:
        lacks_features = finetuned is None and FINETUNED_PART in self._bundle.parts
        inference = self._frozen_inference if lacks_features else self._inference
        return inference.predict(rows, is_blank, finetuned)

    def _network_inputs(self, rows: AnyRows) -> AnyRows:
        projection = self._bundle.projection
        if projection is None or not self._bundle.reads_features:
            return rows
        return LazyRows(
            lambda indices: projection(rows[indices]),
            np.arange(len(rows)),
            (projection.width,),
            np.dtype(np.float32),
        )

    def _predict_columns(
        self, unprojected: np.ndarray, finetuned: np.ndarray | None, is_blank: np.ndarray
    ) -> dict[str, Any]:
        bundle, schema = self._bundle, self._bundle.schema.scored
        rows = np.asarray(self._network_inputs(unprojected))
        if not self._target.predicts_levels:
            (scores,) = self._inference.ensemble.scores(rows).values()
            assert scores.confidence is not None
            return self._target.columns(schema, scores.values, scores.confidence)
        prediction, grid = self._predict(rows, finetuned, is_blank), self._inference.ensemble.grid
        columns = self._target.columns(schema, prediction.levels, prediction.level_probabilities)
        columns["seen_combination"] = is_among(prediction.levels, grid.scored.trained)
        if bundle.calibration:
            columns["confidence"] = prediction.confidence
        if "novelty" in bundle.parts and bundle.projection:
            novelties = novelty(bundle.parts["novelty"], bundle.projection, grid, unprojected)
            columns["novelty"] = np.where(is_blank, 1.0, novelties)
        return columns
