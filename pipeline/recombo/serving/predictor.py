"""A stored model, ready for raw inputs. It needs neither Ray nor MLflow."""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from recombo.core.errors import RecomboError
from recombo.core.files import replacing
from recombo.data.dataset import Inputs
from recombo.data.grid import is_among
from recombo.data.lazy import AnyRows, LazyRows
from recombo.methods.grid import Answer
from recombo.methods.novelty import novelty
from recombo.models.plugins import importable_from, is_plugin
from recombo.models.targets import TARGETS
from recombo.search.answers import LocalSearcher
from recombo.serving.adapting import adaptations_of, adapted_here, summer
from recombo.serving.answering import Answerer
from recombo.serving.bundle import Bundle, load_bundle, save_bundle
from recombo.serving.imagining import Imaginer, levels_of
from recombo.serving.rows import RowReader, chunks_of


class Predictor:
    """What `recombo.load` returns.

    Wherever a method takes `inputs`, they are a file, a folder, a data frame, an array, or a list
    of files, file contents, PIL images or texts.
    """

    def __init__(
        self,
        source: str | os.PathLike[str] | Bundle,
        reads_paths: bool = True,
        plugins: Path | None = None,
    ) -> None:
        folder = None if isinstance(source, Bundle) else Path(source).expanduser().absolute()
        self._bundle = source if isinstance(source, Bundle) else load_bundle(folder or Path())
        self._plugins = folder / "plugins" if folder else plugins
        self._read_unprojected = RowReader(self._bundle, reads_paths)
        self._target = TARGETS[self._bundle.plan.model.target]
        try:
            with self._importing():
                self._search = LocalSearcher(self._bundle.model())
                self._answer = Answerer(self._bundle)
        except (RuntimeError, KeyError, TypeError) as error:
            raise RecomboError(
                f"The weights in {folder} do not fit the networks that model.json describes. "
                f"Was that file or a plug-in edited? {' '.join(str(error).split())[:300]}"
            ) from error

    def _importing(self) -> AbstractContextManager[None]:
        """A model's own code is within reach only if its networks are built from it."""
        spec = self._bundle.plan.model
        is_needed = is_plugin(spec.encoder) or is_plugin(spec.composition)
        return importable_from([self._plugins] if self._plugins and is_needed else [])

    def _projected(self, rows: AnyRows) -> AnyRows:
        """As the networks read them."""
        if (projection := self._bundle.projection) is None or not self._bundle.reads_features:
            return rows
        places, shape = np.arange(len(rows)), (projection.width,)
        return LazyRows(lambda at: projection(rows[at]), places, shape, np.dtype(np.float32))

    def _read(self, inputs: Any) -> tuple[Inputs, AnyRows]:
        given, rows = self._read_unprojected(inputs)
        return given, self._projected(rows)

    @property
    def factors(self) -> dict[str, list[str]]:
        """Each scored factor's levels."""
        return {name: list(levels) for name, levels in self._bundle.schema.scored.factors.items()}

    @property
    def method(self) -> str:
        """The method that answers."""
        return self._bundle.method

    def predict(self, inputs: Any) -> pd.DataFrame:
        """One row an input: id, <factor>_pred, <factor>_confidence, novelty and more.

        A model of sequences or images gives id and target_pred, and for sequences a confidence.
        """
        given, rows = self._read_unprojected(inputs)
        frame = pd.concat(map(pd.DataFrame, map(self._columns, chunks_of(rows))), ignore_index=True)
        frame.insert(0, "id", pd.Series(given.ids))
        return frame if given.index is None else frame.set_axis(given.index)

    def _columns(self, unprojected: np.ndarray) -> dict[str, Any]:
        bundle, schema = self._bundle, self._bundle.schema.scored
        rows = np.asarray(self._projected(unprojected))
        if not self._target.names_levels:
            scores = self._answer.committee.scores(rows)["slots"]
            assert scores.chances is not None
            return self._target.columns(schema, scores.values, scores.chances)
        answer = self._answer(rows)
        columns = self._target.columns(schema, answer.found, answer.chances)
        trained = bundle.training_combinations[:, : len(schema.factors)]
        columns["seen_combination"] = is_among(answer.found, trained)
        if bundle.calibration:
            columns["confidence"] = answer.confidence
        if (stored := bundle.parts.get("novelty")) and bundle.projection:
            columns["novelty"] = novelty(stored, bundle.projection, bundle.grid, unprojected)
        return columns

    def _answers(self, rows: AnyRows) -> Iterator[Answer]:
        if not self._target.names_levels:
            raise RecomboError(
                f"This model gives a whole {self._target.name}, and names no levels."
            )
        return map(self._answer, chunks_of(rows))

    def predict_proba(self, inputs: Any) -> pd.DataFrame:
        """The probability of each level. The columns are (factor, level), and the index the ids."""
        given, rows = self._read(inputs)
        chances = np.vstack([np.hstack(answer.marginals) for answer in self._answers(rows)])
        names = [(factor, level) for factor, levels in self.factors.items() for level in levels]
        index = pd.Index(given.ids, name="id") if given.index is None else given.index
        return pd.DataFrame(
            chances, index, pd.MultiIndex.from_tuples(names, names=["factor", "level"])
        )

    def encode(self, inputs: Any) -> np.ndarray:
        """The slots of g, h and f after the search, as (rows, factors, slot size)."""
        if not self._target.has_slots:
            raise RecomboError("A model of sequences has a vector for each word, and no slots.")
        chunks = chunks_of(self._read(inputs)[1])
        return np.concatenate([self._search(own, [self._bundle.search]).slots[0] for own in chunks])

    @cached_property
    def _imaginer(self) -> Imaginer:
        with self._importing():
            return Imaginer(self._bundle)

    def imagine(self, levels: Mapping[str, Any], n: int = 1, seed: int = 0) -> Any:
        """`n` rows of the combination that `levels` names, seen or not.

        They are a data frame, an array of pictures or spectrograms, or a list of words. A model
        that works on features alone warns of that, and gives a data frame of them.
        """
        return self._imaginer(levels, n, seed)

    def level_names(self, levels: Mapping[str, Any]) -> dict[str, str]:
        """The levels as the model spells them, in the order of its factors."""
        factors = list(self._bundle.schema.factors.items())
        named = levels_of(self._bundle.schema, levels).items()
        return {factors[k][0]: factors[k][1][level] for k, level in named}

    def adapt(self, inputs: Any) -> "Predictor":
        """A new model that has learnt from a batch of unlabelled inputs. This one is untouched."""
        name = str(inputs)[:200] if isinstance(inputs, str | os.PathLike) else type(inputs).__name__
        with self._importing():
            answer = summer(self._bundle, "fp32", "cpu")
        bundle = adapted_here(self._bundle, self._read(inputs)[1], name, answer)
        return Predictor(bundle, plugins=self._plugins)

    @property
    def adaptations(self) -> list[dict[str, Any]]:
        """For each batch that it was adapted on: its `input`, `rows`, `holes` and `outcome`."""
        return adaptations_of(self._bundle)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a folder that `recombo.load` opens. It replaces a model, and nothing else."""
        path = Path(path).expanduser().absolute()
        if path.is_file() or (any(path.glob("*")) and not (path / "weights.safetensors").exists()):
            raise RecomboError(f"{path} exists and is not a model, so it is kept. Choose another.")
        with replacing(path) as folder:
            save_bundle(folder, self._bundle)
            if self._plugins and self._plugins.is_dir():
                shutil.copytree(self._plugins, folder / "plugins")
