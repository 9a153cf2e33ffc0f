"""A stored model, ready for raw inputs. It needs neither Ray nor MLflow."""

import os
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any
from warnings import warn

import numpy as np
import pandas as pd

from recombo.bundle import FINETUNED_PART, Bundle, load_bundle, save_bundle
from recombo.core.errors import RecomboError
from recombo.core.import_paths import refuse_script_classes
from recombo.core.plugins import copy_plugins, importable_from
from recombo.data.dataset import Inputs
from recombo.data.lazy import AnyRows, LazyRows
from recombo.data.loading.possible import read_possible
from recombo.data.possible import Possible
from recombo.decision.distribution import AUTO
from recombo.imagining.sampler import RowSampler, parse_levels
from recombo.model_files import check_model_destination
from recombo.models.targets import TARGETS
from recombo.monitoring.novelty import novelty
from recombo.search.answers import LocalSearcher
from recombo.serving.adapting import Groups, adapt_to_batch, adaptations_of
from recombo.serving.assumptions import (
    check_coverage,
    check_unseen_share,
    known_indices,
    known_values,
    read_known,
    read_sessions,
)
from recombo.serving.export import combination_frame
from recombo.serving.inference import Batch, BatchPredictor, Inference, chunks_of
from recombo.serving.rows import RowReader
from recombo.serving.summary import Summary, SummaryRepr, summarise_classifier
from recombo.serving.training_rows import without_training_rows


@dataclass(frozen=True)
class _Rows:
    """A user's inputs: converted, as the projection reads them, and as the networks do."""

    inputs: Inputs
    unprojected: AnyRows
    batch: Batch
    # Each given factor's level names.
    known_names: dict[str, np.ndarray]


class Predictor(SummaryRepr):
    """A trained model that predicts factors, images or sequences from raw inputs.

    `recombo.load` returns one, and a fitted `Classifier` has one as `model_`. Inputs may be in any
    layout that training takes. A list holds file names, file contents, PIL images or texts.

    Examples
    --------
    The methods' examples continue this one.

    >>> import numpy as np, pandas as pd, recombo
    >>> random = np.random.default_rng(0)
    >>> y = pd.DataFrame({"drug": random.choice(list("abcd"), 800), "dose": np.arange(800) % 3})
    >>> X = pd.get_dummies(y.astype(str)) + random.normal(scale=0.1, size=(800, 7))
    >>> is_hole = (y.drug == "a") & (y.dose == 2)
    >>> model = recombo.Classifier().fit(X[~is_hole], y[~is_hole]).model_
    >>> model.factors
    {'drug': ['a', 'b', 'c', 'd'], 'dose': ['0', '1', '2']}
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
        """For each batch that it was adapted to: its `rows`, `holes`, `sessions` and `outcome`."""
        return adaptations_of(self._bundle)

    def predict(
        self,
        inputs: Any,
        *,
        known: Any = None,
        unseen_share: float | str | None = None,
        coverage: float | None = None,
        possible: Any = None,
    ) -> pd.DataFrame:
        """Predict the most probable combination of each row, with its confidence and novelty.

        Parameters
        ----------
        inputs : DataFrame, array, AnnData, list or path
            New rows, of the kind that the model was trained on.
        known : DataFrame, dict or list of str, default=None
            The levels of some factors, matched to the rows by position, or the names of the input's
            columns that hold them. A single level applies to every row. An empty cell is unknown.
        unseen_share : float or "auto", default=None
            The share of the rows that are of unseen combinations, from 0 to 1. "auto" estimates it
            from these rows. None uses the model's own value.
        coverage : float, default=None
            Adds prediction sets that hold the true combination for this share of the rows, if they
            are like the validation rows.
        possible : DataFrame or path, default=None
            The combinations that can occur, with a column for some or all of the factors. Those of
            training always can. None uses the model's own table.

        Returns
        -------
        predictions : DataFrame
            The columns of `recombo predict`: `id`, `FACTOR_pred`, `FACTOR_confidence`,
            `confidence`, `seen_combination` and `novelty`. A model of sequences or images gives
            `target_pred` instead. The index is that of an input frame.

        Examples
        --------
        >>> model.predict(X[is_hole])[["drug_pred", "dose_pred", "seen_combination"]].values[0]
        array(['a', '2', False], dtype=object)
        """
        if any(value is not None for value in (known, unseen_share, coverage, possible)):
            self._target.require_levels("take known, unseen_share, coverage or possible")
        requested, allowed = self._unseen_share(unseen_share), self._possible(possible)
        coverage = None if coverage is None else check_coverage(coverage)
        rows = self._read(inputs, known)
        parts: Iterable[dict[str, Any]]
        if self._target.predicts_levels:
            predictor = self._batch_predictor(rows.batch, allowed, requested)
            _warn_of_drift(predictor)
            parts = predictor.columns(coverage)
        else:
            parts = map(self._output_columns, rows.batch.chunks())
        frame = pd.concat(map(pd.DataFrame, parts), ignore_index=True)
        frame.insert(0, "id", pd.Series(rows.inputs.ids))
        if (novelties := self._novelty(rows)) is not None:
            frame["novelty"] = novelties
        if requested == AUTO and self._target.predicts_levels:
            frame["unseen_share"] = predictor.estimated_share
        return frame if rows.inputs.index is None else frame.set_axis(rows.inputs.index)

    def predict_proba(
        self,
        inputs: Any,
        *,
        known: Any = None,
        unseen_share: float | str | None = None,
        possible: Any = None,
    ) -> pd.DataFrame:
        """Predict the probability of each level of each factor.

        Parameters
        ----------
        inputs : DataFrame, array, AnnData, list or path
            New rows, of the kind that the model was trained on.
        known : DataFrame, dict or list of str, default=None
            The levels of some factors, matched to the rows by position, or the names of the input's
            columns that hold them. A single level applies to every row. An empty cell is unknown.
        unseen_share : float or "auto", default=None
            The share of the rows that are of unseen combinations, from 0 to 1. "auto" estimates it
            from these rows. None uses the model's own value.
        possible : DataFrame or path, default=None
            The combinations that can occur, with a column for some or all of the factors. Those of
            training always can. None uses the model's own table.

        Returns
        -------
        probabilities : DataFrame
            A row for each input, and a column for each (factor, level).

        Examples
        --------
        >>> model.predict_proba(X[is_hole])["drug"].mean().idxmax()
        'a'
        """
        self._target.require_levels("give their probabilities")
        requested, allowed = self._unseen_share(unseen_share), self._possible(possible)
        rows = self._read(inputs, known)
        predictor, converted = self._batch_predictor(rows.batch, allowed, requested), rows.inputs
        _warn_of_drift(predictor)
        parts = [np.hstack(prediction.marginals) for prediction in predictor.predictions()]
        pairs = [(factor, level) for factor, levels in self.factors.items() for level in levels]
        index = pd.Index(converted.ids, name="id") if converted.index is None else converted.index
        columns = pd.MultiIndex.from_tuples(pairs, names=["factor", "level"])
        return pd.DataFrame(np.vstack(parts), index, columns)

    def encode(self, inputs: Any) -> np.ndarray:
        """Encode each input as one latent vector per factor, after any test-time optimisation.

        Parameters
        ----------
        inputs : DataFrame, array, AnnData, list or path
            New rows, of the kind that the model was trained on.

        Returns
        -------
        slots : ndarray of shape (n_samples, n_factors, slot_size)
            A latent vector for each factor.

        Examples
        --------
        >>> model.encode(X).shape[:2]
        (800, 2)
        """
        if not self._target.has_slots:
            raise RecomboError("A model of sequences has a vector for each word, and no slots.")
        with self._plugins_importable():
            rows = self._network_inputs(self._reader(inputs)[1])
        search = [self._bundle.search]
        return np.concatenate([self._searcher(chunk, search).slots[0] for chunk in chunks_of(rows)])

    def imagine(
        self, levels: Mapping[str, Any], n: int = 1, seed: int = 0, *, like: Any = None
    ) -> Any:
        """Generate synthetic samples of a label combination, even one missing from training.

        All the rows come from one estimate, so do not run a statistical test on them. Use `effect`.

        Parameters
        ----------
        levels : dict
            A level for each factor, in any combination. With `like`, only the factors to change.
        n : int, default=1
            The number of rows to draw.
        seed : int, default=0
            The random seed.
        like : DataFrame, array, AnnData, list or path, default=None
            Rows to change to `levels`, instead of drawing `n` new ones. Their own levels are read
            from the columns named after the factors, or else predicted.

        Returns
        -------
        rows : DataFrame, ndarray or list of str
            A table in the training columns, raw pictures or spectrograms, or words. A model that
            reads a pretrained encoder's features returns those features, with a warning.

        Examples
        --------
        >>> model.imagine({"dose": 2}, like=X[:10]).shape
        (10, 7)
        """
        if like is None:
            rows = self._imaginer(levels, n, seed)
        elif n != 1:
            raise RecomboError("With `like`, each row gives one changed row. Leave out the number.")
        else:
            rows = self._imagine_like(levels, like, seed)[0]
        if isinstance(rows, pd.DataFrame):
            rows.attrs["synthetic"] = True
        return rows

    def effect(
        self, levels: Mapping[str, Any], versus: Mapping[str, Any], coverage: float = 0.95
    ) -> pd.DataFrame:
        """Estimate how each feature's mean differs between two label combinations.

        Parameters
        ----------
        levels : dict
            A level for each factor.
        versus : dict
            The combination to compare with. It needs only the levels that differ.
        coverage : float, default=0.95
            The coverage of the intervals.

        Returns
        -------
        effect : DataFrame of shape (n_features, 4)
            `change` is the mean for `levels` minus that for `versus`, `low` and `high` are its
            interval, and `additive` is the change if the levels' effects simply add up.

        Examples
        --------
        >>> list(model.effect({"drug": "a", "dose": 2}, versus={"dose": 0}))
        ['change', 'low', 'high', 'additive']
        """
        return self._imaginer.effect(levels, versus, check_coverage(coverage))

    def _imagine_like(
        self, levels: Mapping[str, Any], like: Any, seed: int
    ) -> tuple[Any, pd.DataFrame]:
        """The changed rows, and a frame of their ids and new levels."""
        imaginer, schema = self._imaginer, self._bundle.schema
        changes = parse_levels(schema, levels, is_partial=True)
        rows = self._read(like, None, reads_labels=True)
        sources = self._batch_predictor(rows.batch, self._bundle.possible).likeliest_combinations()
        targets = sources.copy()
        targets[:, list(changes)] = list(changes.values())
        changed = imaginer.change(rows.unprojected, sources, targets, seed)
        if isinstance(changed, pd.DataFrame):
            index = rows.inputs.index
            changed.index = pd.Index(rows.inputs.ids, name="id") if index is None else index
        labels = combination_frame(schema, targets, {})
        return changed, labels.set_axis(pd.Index(rows.inputs.ids, name="id"))

    def level_names(self, levels: Mapping[str, Any]) -> dict[str, str]:
        """Convert label values to the strings that the model uses as its class names.

        Parameters
        ----------
        levels : dict
            A level for each factor.

        Returns
        -------
        names : dict
            The levels as strings, in the order of the model's factors.

        Examples
        --------
        >>> model.level_names({"dose": 2, "drug": "a"})
        {'drug': 'a', 'dose': '2'}
        """
        factors = list(self._bundle.schema.factors.items())
        indices = parse_levels(self._bundle.schema, levels).items()
        return {factors[k][0]: factors[k][1][level] for k, level in indices}

    def adapt(self, inputs: Any, *, known: Any = None, sessions: Any = None) -> "Predictor":
        """Learn missing combinations, or a new session, from unlabelled rows.

        Parameters
        ----------
        inputs : DataFrame, array, AnnData, list or path
            New rows, of the kind that the model was trained on.
        known : DataFrame, dict or list of str, default=None
            The levels of some factors, matched to the rows by position, or the names of the input's
            columns that hold them. A single level applies to every row. An empty cell is unknown.
        sessions : array-like of shape (n_samples,) or str, default=None
            Each row's new recording session, or the name of the input's column that holds it.

        Returns
        -------
        adapted : Predictor
            A new model, whose `adaptations` says what changed. This one is unchanged.

        Examples
        --------
        >>> model.adapt(X).adaptations[0]["rows"]
        800
        """
        name = str(inputs)[:200] if isinstance(inputs, str | os.PathLike) else type(inputs).__name__
        rows = self._read(inputs, known)
        groups = Groups(read_sessions(sessions, rows.inputs, self._bundle.schema), rows.known_names)
        if (novelties := self._novelty(rows)) is None:
            novelties = rows.inputs.is_blank.astype(float)
        inference = self._batch_predictor(rows.batch).inference
        bundle = adapt_to_batch(self._bundle, inference, rows.batch, name, novelties, groups)
        return Predictor(bundle, plugins=self._plugins)

    def save(self, path: str | os.PathLike[str], *, training_rows: bool = True) -> None:
        """Save the model as a folder, for use with `recombo.load` or the command line.

        Parameters
        ----------
        path : str or path
            A folder that is new, is empty or holds a recombo model. Other files in it are kept.
        training_rows : bool, default=True
            Whether to keep the shuffled slots and the mixed residuals of training rows, which
            `imagine` and `effect` need. No row itself is kept.

        Examples
        --------
        >>> model.save("model")
        """
        folder = check_model_destination(path)
        refuse_script_classes(self._bundle.plugins)
        save_bundle(folder, self._bundle if training_rows else without_training_rows(self._bundle))
        with self._plugins_importable():
            copy_plugins(self._bundle.plugins, folder / "plugins")

    def _summary(self) -> Summary:
        return summarise_classifier(self._bundle)

    def _plugins_importable(self) -> AbstractContextManager[None]:
        """A model's own code can be imported only if its networks are built from it."""
        if self._plugins and self._bundle.plugins:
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

    def _unseen_share(self, given: Any) -> float | str:
        return check_unseen_share(self._bundle.unseen_share if given is None else given)

    def _possible(self, given: Any) -> Possible | None:
        if given is None:
            return self._bundle.possible
        return read_possible(given, self._bundle.schema).including(self._inference.grid.trained)

    def _read(self, inputs: Any, known: Any, reads_labels: bool = False) -> _Rows:
        """With `reads_labels`, every factor that the inputs have a column for counts as known."""
        schema = self._bundle.schema
        values = known_values(known, schema)
        with self._plugins_importable():
            converted, unprojected = self._reader(inputs)
            if reads_labels and converted.table:
                values |= dict.fromkeys(filter(converted.table.find, schema.factors))
            names = read_known(values, converted, schema)
            batch = Batch(
                rows=self._network_inputs(unprojected),
                known=known_indices(names, schema),
                finetuned=self._reader.finetuned_features(inputs, converted),
                is_blank=converted.is_blank,
            )
        if cells := self._inference.empty_cells:
            is_incomplete = np.concatenate(list(map(cells.is_unusual, chunks_of(unprojected))))
            batch = replace(batch, is_incomplete=is_incomplete, unprojected=unprojected)
        return _Rows(converted, unprojected, batch, names)

    def _batch_predictor(
        self, batch: Batch, possible: Possible | None = None, share: float | str = AUTO
    ) -> BatchPredictor:
        if batch.finetuned is None and FINETUNED_PART in self._bundle.parts:
            frozen = self._bundle.without_finetuning()
            return BatchPredictor(frozen, self._frozen_inference, batch, possible, share)
        return BatchPredictor(self._bundle, self._inference, batch, possible, share)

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

    def _output_columns(self, chunk: Batch) -> dict[str, Any]:
        """For a model whose output is an image or a sequence."""
        (scores,) = self._inference.ensemble.scores(chunk.inputs).values()
        assert scores.confidence is not None
        return self._target.columns(self._bundle.schema, scores.values, scores.confidence)

    def _novelty(self, rows: _Rows) -> np.ndarray | None:
        bundle = self._bundle
        if not (self._target.predicts_levels and "novelty" in bundle.parts and bundle.projection):
            return None
        stored, grid = bundle.parts["novelty"], self._inference.grid
        values = [novelty(stored, bundle.projection, grid, c) for c in chunks_of(rows.unprojected)]
        return np.where(rows.inputs.is_blank, 1.0, np.concatenate(values))


def _warn_of_drift(predictor: BatchPredictor) -> None:
    if predictor.has_drifted:
        warn(
            "These rows have drifted as a whole: few are close to any combination of training, "
            "as on a new day or with a new device. Seen combinations may be taken for unseen ones, "
            "and the confidence is too high. If they cover most combinations, use `adapt` on them. "
            "Otherwise train with data.session.",
            stacklevel=3,
        )
