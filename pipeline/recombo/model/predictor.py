"""A stored model, ready for raw inputs. It needs neither Ray nor MLflow."""

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any
from warnings import warn

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from recombo.core.errors import RecomboError, check_integer
from recombo.core.plugins import importable_from
from recombo.core.sections import Search
from recombo.data.lazy import AnyRows
from recombo.data.loading.files import Inputs
from recombo.data.loading.possible import read_possible
from recombo.data.writers import combination_frame
from recombo.methods.networks import Slots
from recombo.model.adapting import adapt_to_batch
from recombo.model.base import FittedModel
from recombo.model.docstrings import public
from recombo.model.files import check_model_destination, read_model, save_model
from recombo.model.imagining.sampler import RowSampler, parse_levels
from recombo.model.inference import Batch, BatchPredictor, Inference, chunks_of
from recombo.model.inputs import (
    NewRows,
    RowReader,
    check_coverage,
    check_unseen_share,
    session_names,
)
from recombo.model.outcome_predictor import OutcomePredictor
from recombo.nn.model import EntropyRegularizer
from recombo.nn.search import SearchResult
from recombo.training.config import SearchSpec
from recombo.training.search import LocalSearcher
from recombo.training.search_tuning import search_candidates
from recombo.training.targets import TARGETS

_MAX_SEARCH_STEPS = 1000


@public
class Predictor(FittedModel):
    """A trained model that predicts factors, images or sequences from raw inputs.

    `recombo.load` returns one, and a fitted `Classifier` has one as `model_`. Inputs may be in any
    layout that training takes. A list holds file names, file contents, PIL images or texts.

    Examples
    --------
    The methods' examples continue this one.

    $labels_example
    >>> model = recombo.Classifier().fit(X[~is_hole], y[~is_hole]).model_
    >>> model.factors
    {'drug': ['a', 'b', 'c', 'd'], 'dose': ['0', '1', '2']}
    """

    def __init__(self, source: Any, reads_paths: bool = True, plugins: Path | None = None) -> None:
        super().__init__(source, reads_paths, plugins)
        self._reader = RowReader(self.stored, reads_paths)
        self._target = TARGETS[self.stored.target]
        with self._building():
            self._inference = Inference(self.stored)

    @property
    def factors(self) -> dict[str, list[str]]:
        """Each scored factor's levels."""
        return {name: list(levels) for name, levels in self.stored.schema.scored.factors.items()}

    @property
    def adaptations(self) -> list[dict[str, Any]]:
        """For each batch that it was adapted to: its `rows`, `holes`, `sessions` and `outcome`."""
        return list(self.stored.adaptations)

    @cached_property
    def network(self) -> Any:
        """A copy of the trained g, h and f as a `recombo.nn.SlotModel`, or None if there are none.

        It reads what `network_inputs` returns.
        """
        if not (self.stored.slots and self._target.has_slots):
            return None
        with self._building():
            network, loss = self.stored.slots.network(), self.stored.slots.config.loss
        network.regularizer = EntropyRegularizer(loss.alpha, loss.norm_weight)
        network.reconstruction_weight = loss.reconstruction_weight
        network.prediction_weight = loss.prediction_weight
        return network.requires_grad_().eval()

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
        $inputs
        $known
        $unseen_share
        coverage : float, default=None
            Adds prediction sets that hold the true combination for this share of the rows, if they
            are like the validation rows.
        $possible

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
        coverage = None if coverage is None else check_coverage(coverage)
        converted, predictor = self._prepare(inputs, known, unseen_share, possible)
        parts = predictor.columns(coverage) if self._target.predicts_levels else predictor.outputs()
        frame = pd.concat(map(pd.DataFrame, parts), ignore_index=True)
        frame.insert(0, "id", pd.Series(converted.ids))
        return frame if converted.index is None else frame.set_axis(converted.index)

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
        $inputs
        $known
        $unseen_share
        $possible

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
        converted, predictor = self._prepare(inputs, known, unseen_share, possible)
        parts = [np.hstack(prediction.marginals) for prediction in predictor.predictions()]
        pairs = [(factor, level) for factor, levels in self.factors.items() for level in levels]
        columns = pd.MultiIndex.from_tuples(pairs, names=["factor", "level"])
        return pd.DataFrame(np.vstack(parts), _index_of(converted), columns)

    def encode(self, inputs: Any, search: bool = True) -> np.ndarray:
        """Encode each input as one latent vector, or slot, for each factor.

        Parameters
        ----------
        $inputs
        search : bool, default=True
            Whether to run the latent search that validation chose. False gives g(X).

        Returns
        -------
        slots : ndarray of shape (n_samples, n_factors, slot_size)
            A slot for each factor.

        Examples
        --------
        >>> model.encode(X, search=False).shape[:2]
        (800, 2)
        """
        specs = [self._slots.search if search else SearchSpec()]
        chunks = chunks_of(self._unscaled_inputs(inputs))
        return np.concatenate([self._searcher(chunk, specs).slots[0] for chunk in chunks])

    def transform(self, X: Any) -> np.ndarray:
        """Return the slots of `encode` side by side, as features for another estimator.

        Parameters
        ----------
        $X

        Returns
        -------
        features : ndarray of shape (n_samples, n_factors * slot_size)
            The first factor's slot, then the second's, and so on.

        Examples
        --------
        >>> model.transform(X).ndim
        2
        """
        return np.hstack(list(self.encode(X).swapaxes(0, 1)))

    def search(self, inputs: Any, steps: int | None = None) -> SearchResult:
        """Run the latent search, and return its reconstruction error after each step.

        Parameters
        ----------
        $inputs
        steps : int, default=None
            The most steps that a row takes. None is what validation chose, which may be 0.

        Returns
        -------
        result : recombo.nn.SearchResult
            The `slots`, and the `errors` of shape (steps + 1, n_samples).

        Examples
        --------
        >>> errors = model.search(X[is_hole], steps=10).errors.mean(1)
        >>> len(errors), bool(errors[-1] < errors[0])
        (11, True)
        """
        spec, network = self._slots.search, self._searcher.model
        steps = spec.steps if steps is None else steps
        check_integer("steps", steps, minimum=0, maximum=_MAX_SEARCH_STEPS)
        if not spec.steps:
            spec = search_candidates(Search.model_validate({}), self._slots.config)[0]
        specs = [replace(spec, steps=count) for count in range(steps + 1)]
        slots, errors = [], []
        for chunk in chunks_of(self._unscaled_inputs(inputs)):
            path = torch.from_numpy(self._searcher(chunk, specs).slots)
            x = network.preprocess(chunk)
            slots.append(path[-1].clone())
            errors.append(torch.stack([network.h.error(point, x) for point in path]))
        return SearchResult(torch.cat(slots), torch.cat(errors, 1))

    def network_inputs(self, inputs: Any) -> Tensor:
        """Convert inputs to what `network` reads: scaled pixels, columns or features.

        Parameters
        ----------
        $inputs

        Returns
        -------
        x : Tensor of shape (n_samples, ...)
            What g reads and h reconstructs.

        Examples
        --------
        >>> model.network.g(model.network_inputs(X)).shape[:2]
        torch.Size([800, 2])
        """
        return self._searcher.model.preprocess(np.asarray(self._unscaled_inputs(inputs)))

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
            rows = self.imagine_like(levels, like, seed)[0]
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

    def imagine_like(
        self, levels: Mapping[str, Any], like: Any, seed: int
    ) -> tuple[Any, pd.DataFrame]:
        """The changed rows, and a frame of their ids and new levels."""
        imaginer, schema = self._imaginer, self.stored.schema
        changes = parse_levels(schema, levels, is_partial=True)
        converted, batch, _ = self._read(like, None, reads_labels=True)
        sources = self._inference_for(batch).likeliest_combinations(batch)
        targets = sources.copy()
        targets[:, list(changes)] = list(changes.values())
        changed = imaginer.change(batch.unprojected, sources, targets, seed)
        if isinstance(changed, pd.DataFrame):
            changed.index = _index_of(converted)
        labels = combination_frame(schema, targets, {})
        return changed, labels.set_axis(pd.Index(converted.ids, name="id"))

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
        factors = list(self.stored.schema.factors.items())
        indices = parse_levels(self.stored.schema, levels).items()
        return {factors[k][0]: factors[k][1][level] for k, level in indices}

    def adapt(self, inputs: Any, *, known: Any = None, sessions: Any = None) -> "Predictor":
        """Learn missing combinations, or a new session, from unlabelled rows.

        Parameters
        ----------
        $inputs
        $known
        $sessions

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
        converted, batch, levels = self._read(inputs, known)
        names = session_names(sessions, converted, self.stored.schema)
        adapted = adapt_to_batch(
            self.stored, self._inference_for(batch), batch, name, names, levels
        )
        return Predictor(adapted, plugins=self._plugins)

    def save(self, path: str | os.PathLike[str], *, training_rows: bool = True) -> None:
        """Save the model as a folder, for use with `recombo.load` or the command line.

        Parameters
        ----------
        $path
        training_rows : bool, default=True
            Whether to keep the shuffled slots and the mixed residuals of training rows, which
            `imagine` and `effect` need. No row itself is kept.

        Examples
        --------
        >>> model.save("model")
        """
        folder = check_model_destination(path)
        with self._plugins_importable():
            save_model(
                folder, self.stored if training_rows else self.stored.without_training_rows()
            )

    def _plugins_importable(self) -> AbstractContextManager[None]:
        """A model's own code can be imported only if its networks are built from it."""
        if self._plugins and self.stored.plugins:
            return importable_from([self._plugins])
        return nullcontext()

    @contextmanager
    def _building(self) -> Iterator[None]:
        try:
            with self._plugins_importable():
                yield
        except (RuntimeError, KeyError, TypeError) as error:
            raise RecomboError(
                "The model's weights do not fit the networks that model.json describes. "
                f"Was that file or a plug-in edited? {' '.join(str(error).split())[:300]}"
            ) from error

    @property
    def _slots(self) -> Slots:
        if not self._target.has_slots:
            raise RecomboError("A model of sequences has a vector for each word, and no slots.")
        if self.stored.slots is None:
            raise RecomboError(
                f"A model of the method {self.method} trains no g, h and f, so it has no slots. "
                'Fit it with method="auto" or "slots".'
            )
        return self.stored.slots

    @cached_property
    def _searcher(self) -> Any:
        with self._building():
            return LocalSearcher(self._slots.network())

    def _unscaled_inputs(self, inputs: Any) -> AnyRows:
        with self._plugins_importable():
            return self.stored.network_rows(self._reader.convert(inputs)[1])

    @cached_property
    def _imaginer(self) -> RowSampler:
        with self._plugins_importable():
            return RowSampler(self.stored)

    @cached_property
    def _frozen_inference(self) -> Inference:
        with self._plugins_importable():
            return Inference(self.stored.without_finetuning())

    def _inference_for(self, batch: Batch) -> Inference:
        is_frozen = self.stored.finetuned and batch.finetuned is None
        return self._frozen_inference if is_frozen else self._inference

    def _read(self, inputs: Any, known: Any, reads_labels: bool = False) -> NewRows:
        with self._plugins_importable():
            return self._reader.read(inputs, known, reads_labels)

    def _prepare(
        self, inputs: Any, known: Any, unseen_share: Any, possible: Any
    ) -> tuple[Inputs, BatchPredictor]:
        """Reads the arguments of `predict`, and warns if the rows have drifted."""
        model = self.stored
        share = check_unseen_share(model.unseen_share if unseen_share is None else unseen_share)
        if possible is not None:
            model = model.with_possible(read_possible(possible, model.schema))
        converted, batch, _ = self._read(inputs, known)
        predictor = BatchPredictor(self._inference_for(batch), batch, model.possible, share)
        if predictor.has_drifted:
            warn(
                "These rows have drifted as a whole: few are close to any combination of training, "
                "as on a new day or with a new device. Seen combinations may be taken for unseen "
                "ones, and the confidence is too high. If they cover most combinations, use "
                "`adapt` on them. Otherwise train with data.session.",
                stacklevel=3,
            )
        return converted, predictor


def _index_of(inputs: Inputs) -> pd.Index:
    return pd.Index(inputs.ids, name="id") if inputs.index is None else inputs.index


def load_predictor(folder: Path, reads_paths: bool = True) -> Predictor | OutcomePredictor:
    """Loads a model of any kind. With `reads_paths=False`, it opens no file that inputs name."""
    stored = read_model(folder)
    kind = OutcomePredictor if stored.outcomes else Predictor
    return kind(stored, reads_paths, folder / "plugins")
