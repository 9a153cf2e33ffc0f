"""recombo as a scikit-learn estimator."""

import copy
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags, TransformerTags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, validate_data

from recombo.core.errors import ArgumentError, RecomboError, check_names
from recombo.core.params import check_overrides
from recombo.core.settings import Settings
from recombo.data.generation import with_declarations
from recombo.data.holes import Possible
from recombo.data.loading.in_memory import dataset_from_memory, split_label_columns
from recombo.data.loading.possible import read_possible
from recombo.data.readers.features import has_named_columns
from recombo.data.readers.table import column_texts
from recombo.data.schema import Dataset, Schema
from recombo.estimators.base import (
    Estimator,
    as_value_errors,
    check_categorical_labels,
    check_numeric_array,
    in_memory_settings,
    is_numeric,
    resolve_column_names,
    with_uniform_names,
)
from recombo.estimators.kfold import label_array, label_columns
from recombo.methods import FINETUNED_METHODS, JOINED, JOINED_FROZEN
from recombo.methods.networks import SLOTS
from recombo.model.distribution import AUTO
from recombo.model.docstrings import public, same_doc
from recombo.model.inputs import check_unseen_share
from recombo.model.predictor import Predictor

# The keys of params.yaml that are parameters of the estimator.
_PARAMETERS = {
    "methods.choose": "method",
    "embed.model": "encoder",
    "embed.prompt": "prompt",
    "methods.folds": "folds",
    "model.finetune": "finetune",
}
_SECTIONS = ("embed", "methods", "model", "finetune", "tune", "train", "search", "infer")
# Settings must name some factors. Nothing reads these.
_PLACEHOLDER_DATA = {"data.factors": ["y0", "y1"]}


@public
class Classifier(ClassifierMixin, Estimator):
    """Classifier for several factors that also recognises combinations missing from training.

    It cross-validates several methods on held-out combinations, and keeps the best. With the same
    rows and settings, it is the model of a study with `split.holdout: none`.

    Parameters
    ----------
    method : str or class, default="auto"
        "auto" selects by cross-validation. A built-in method's name, or a scikit-learn classifier's
        class or "module:Class", makes the fit quicker, and trains no other network.
    encoder : str or class, default="auto"
        The pretrained encoder of photos, recordings or texts: "auto", "none", a Hugging Face name,
        a folder or the class of a module.
    prompt : str, default=None
        The text of a photo, such as "a photo of {colour} {article}". An image-text encoder then
        adds its own evidence, and can predict levels that only `possible` names.
    finetune : "auto", bool or int, default="auto"
        Whether to train the encoder too, or how many of its top layers. "auto" does so on a GPU,
        or if it would take two CPU cores at most 20 minutes.
    known : str or list of str, default=None
        Factors whose level will be given for each new row, such as the subject. They are columns
        of `y` or of `X`, and are not predicted.
    nuisance : str or list of str, default=None
        Factors that are modelled, but neither given nor predicted.
    unordered : list of str, default=None
        Factors that share their levels and have no order, such as `["drug_a", "drug_b"]`. Their
        levels are predicted in sorted order, and `score` accepts any order.
    ordered : list of str or dict, default=None
        Factors whose levels have an order, so that neighbours share what is known of them:
        `["dose"]` for numbers, or `{"size": ["S", "M", "L"]}`.
    unseen_share : float or "auto", default="auto"
        The share of new rows that are of combinations missing from training. "auto" estimates it
        from each batch, and a number makes each row's prediction independent of the others.
        Changing it needs no new fit.
    possible : DataFrame or path, default=None
        The combinations that can occur, with a column for some or all of the factors. Those of
        training always can. Changing it needs no new fit, unless it names further levels.
    folds : int, default=4
        The number of cross-validation folds.
    settings : dict, default=None
        Further keys of params.yaml, such as `{"train.steps": 200}`, from its sections embed,
        methods, model, finetune, tune, train, search and infer, and `data.features`. Here
        `tune.trials` defaults to 0, unless `tune.space` is given. A plug-in may be a class:
        `{"model.predictor": MyHead}`.
    $random_state
    verbose : "auto" or bool, default="auto"
        Whether `fit` shows progress bars. "auto" shows them in a terminal or a notebook, and
        elsewhere only for fine-tuning.

    Attributes
    ----------
    classes_ : ndarray or list of ndarray
        The levels, with an array for each factor if there are several.
    model_ : Predictor
        The fitted model, whose `predict` also gives confidences, novelty and prediction sets.
    method_ : str
        The selected method.
    validation_ : DataFrame
        Each method's cross-validated accuracy on unseen and on seen combinations.

    Examples
    --------
    The methods' examples continue this one.

    $labels_example
    >>> model = recombo.Classifier().fit(X[~is_hole], y[~is_hole])
    >>> model.score(X[is_hole], y[is_hole])
    1.0
    """

    def __init__(
        self,
        method: str | type = "auto",
        *,
        encoder: str | type = "auto",
        prompt: str | None = None,
        finetune: str | bool | int = "auto",
        known: str | Sequence[str] | None = None,
        nuisance: str | Sequence[str] | None = None,
        unordered: Sequence[str] | None = None,
        ordered: Sequence[str] | Mapping[str, Sequence[Any]] | None = None,
        unseen_share: float | str = AUTO,
        possible: Any = None,
        folds: int = 4,
        settings: Mapping[str, Any] | None = None,
        random_state: Any = 0,
        verbose: bool | str = "auto",
    ) -> None:
        self.method = method
        self.encoder = encoder
        self.prompt = prompt
        self.finetune = finetune
        self.known = known
        self.nuisance = nuisance
        self.unordered = unordered
        self.ordered = ordered
        self.unseen_share = unseen_share
        self.possible = possible
        self.folds = folds
        self.settings = settings
        self.random_state = random_state
        self.verbose = verbose

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        tags.input_tags.sparse = tags.input_tags.allow_nan = True
        tags.input_tags.string = tags.input_tags.three_d_array = True
        tags.transformer_tags = TransformerTags([]) if self._has_slots() else None
        return tags

    def fit(self, X: Any, y: Any, groups: Any = None, sessions: Any = None) -> "Classifier":
        """Select a method by cross-validation, and fit it. `sample_weight` is not supported.

        Parameters
        ----------
        X : DataFrame, array, sparse matrix, AnnData, list or path
            The inputs. A list holds file names, file contents, PIL images or texts. A path names
            any data that a study takes.
        y : array-like of shape (n_samples, n_factors) or (n_samples,), or list of str
            The labels, or the names of the label columns of `X`. Unnamed factors are called "y", or
            "y0", "y1" and so on.
        groups : array-like of shape (n_samples,) or str, default=None
            No group is in both the training and validation set of a fold. A string is as for
            `data.group`: a column of `X`, or "none" if the rows are independent.
        sessions : array-like of shape (n_samples,), default=None
            Each row's recording session. The folds then also validate on new sessions.

        Returns
        -------
        self : Classifier
            The fitted estimator.

        Examples
        --------
        >>> recombo.Classifier("additive").fit(X, y, groups=np.arange(800) // 10).method_
        'additive'
        """
        self._forget_fit()
        with as_value_errors():
            settings, y_values = self._settings(), resolve_column_names(X, y)
            share = check_unseen_share(self.unseen_share)
            labels = label_array([y_values] if isinstance(y_values, str) else y_values)
            inputs = check_numeric_array(X)
            check_categorical_labels(labels)
            known, nuisance = self._unscored_names()
            unordered = check_names(self.unordered, "unordered")
            dataset = dataset_from_memory(
                inputs, y, groups, sessions, known, nuisance, unordered, settings.data.features
            )
            dataset = with_declarations(dataset, settings, self.possible)
            possible = self._read_possible(dataset.samples.schema)
            stored = self._run_steps(dataset, settings)
            model = Predictor(replace(stored, unseen_share=share).with_possible(possible))
        # Where y names the columns of a file, there are no values, and the classes are text.
        are_names = _are_column_names(labels, dataset)
        columns = {} if are_names else split_label_columns(y_values)[0]
        is_flat = isinstance(y, str) if are_names else labels.ndim == 1
        self._label_names = list(columns or labels)
        self._label_shape = () if is_flat else (len(model.factors),)
        pairs = _sorted_classes(stored.schema, columns, labels)
        self._levels, self._classes = zip(*pairs, strict=True)
        self.classes_ = list(self._classes) if len(model.factors) > 1 else self._classes[0]
        if not isinstance(X, str | os.PathLike):
            validate_data(self, with_uniform_names(inputs), skip_check_array=True)
        self.validation_ = pd.DataFrame(stored.validation, dtype=float).T
        self._possible_of_model = self.possible
        self.model_ = model
        self.method_ = model.method
        return self

    def _read_possible(self, schema: Schema) -> Possible | None:
        return None if self.possible is None else read_possible(self.possible, schema)

    def _current_model(self) -> Predictor:
        """`model_`, or a copy of it if the parameter `possible` has been set since `fit`."""
        if self.possible is self._possible_of_model:
            return self.model_
        stored = self.model_.stored
        return Predictor(stored.with_possible(self._read_possible(stored.schema)))

    def _unscored_names(self) -> tuple[list[str], list[str]]:
        known, nuisance = check_names(self.known, "known"), check_names(self.nuisance, "nuisance")
        if both := set(known) & set(nuisance):
            raise RecomboError(f"{min(both)} is both known and a nuisance. Name it once.")
        return known, nuisance

    def _settings(self) -> Settings:
        overrides = check_overrides(self.settings)
        for key in overrides:
            if key in _PARAMETERS:
                raise RecomboError(f"Give {key} as the parameter {_PARAMETERS[key]}.")
            is_allowed = key.startswith(tuple(f"{section}." for section in _SECTIONS))
            if not (is_allowed or key == "data.features") or key == "model.target":
                raise RecomboError(
                    f"settings has {key}, which a Classifier does not take. It takes the keys of "
                    f"{', '.join(_SECTIONS)} but model.target, and data.features."
                )
        overrides |= {key: getattr(self, name) for key, name in _PARAMETERS.items()}
        if isinstance(self.ordered, Mapping):
            overrides["data.ordered"] = {k: list(map(str, v)) for k, v in self.ordered.items()}
        else:
            overrides["data.ordered"] = check_names(self.ordered, "ordered")
        has_space = any(key.startswith("tune.space") for key in overrides)
        overrides = ({} if has_space else {"tune.trials": 0}) | overrides | _PLACEHOLDER_DATA
        return in_memory_settings(overrides, self.random_state)

    @contextmanager
    def _checked_inputs(self, X: Any) -> Iterator[Any]:
        """Yields X for the model. Columns are matched by name if `fit` had names."""
        with self._fitted():
            is_by_position = hasattr(self, "n_features_in_") and self._takes_unnamed_numbers
            X = check_numeric_array(
                X.to_numpy() if is_by_position and isinstance(X, pd.DataFrame) else X
            )
            if is_by_position and is_numeric(X):
                with as_value_errors(ValueError):
                    validate_data(self, X, reset=False, skip_check_array=True)
            yield X

    def predict(
        self,
        X: Any,
        *,
        known: Any = None,
        unseen_share: float | str | None = None,
        possible: Any = None,
    ) -> np.ndarray:
        """Predict the most probable combination of each row.

        That need not consist of each factor's most probable level.

        Parameters
        ----------
        $X
        $known
        $unseen_share
        $possible

        Returns
        -------
        y : ndarray of shape (n_samples, n_factors) or (n_samples,)
            The levels, in the dtype of the training labels, without known and nuisance factors.

        Examples
        --------
        >>> model.predict(X[is_hole][:1])
        array([['a', 2]], dtype=object)
        """
        share = self.unseen_share if unseen_share is None else unseen_share
        with self._checked_inputs(X) as inputs:
            frame = self._current_model().predict(
                inputs, known=known, unseen_share=share, possible=possible
            )
        factors = zip(self.model_.factors, self._levels, self._classes, strict=True)
        columns = [
            classes[levels.get_indexer(frame[f"{factor}_pred"])]
            for factor, levels, classes in factors
        ]
        return np.stack(columns, 1).reshape(len(frame), *self._label_shape)

    def predict_proba(
        self,
        X: Any,
        *,
        known: Any = None,
        unseen_share: float | str | None = None,
        possible: Any = None,
    ) -> np.ndarray | list[np.ndarray]:
        """Predict the probability of each level of each factor.

        Parameters
        ----------
        $X
        $known
        $unseen_share
        $possible

        Returns
        -------
        probabilities : ndarray of shape (n_samples, n_levels), or a list with one for each factor
            The columns are in the order of `classes_`.

        Examples
        --------
        >>> [probabilities.shape for probabilities in model.predict_proba(X)]
        [(800, 4), (800, 3)]
        """
        share = self.unseen_share if unseen_share is None else unseen_share
        with self._checked_inputs(X) as inputs:
            frame = self._current_model().predict_proba(
                inputs, known=known, unseen_share=share, possible=possible
            )
        factors = zip(self.model_.factors, self._levels, strict=True)
        probabilities = [frame[factor][levels].to_numpy() for factor, levels in factors]
        return probabilities if len(probabilities) > 1 else probabilities[0]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the share of the labelled rows that have every predicted factor right.

        Parameters
        ----------
        $X
        y : array-like of shape (n_samples, n_factors) or (n_samples,), or list of str
            The true labels. The levels of known factors among them are given to `predict`.
        $sample_weight

        Returns
        -------
        score : float
            The accuracy, from 0 to 1.

        Examples
        --------
        >>> model.score(X, y)
        1.0
        """
        check_is_fitted(self, "model_")
        y, names = resolve_column_names(X, y), self._label_names
        if isinstance(y, pd.DataFrame) and set(self.model_.factors) <= set(y.columns):
            names = [name for name in self.model_.stored.schema.factors if name in y.columns]
            y = y[names]
        expected, known = label_columns(label_array(y)), {}
        if len(expected) == len(names):
            columns = dict(zip(names, expected, strict=True))
            known = {n: columns[n] for n in self.model_.stored.schema.known_names if n in columns}
            expected = np.stack([columns[factor] for factor in self.model_.factors])
        predicted = label_columns(self.predict(X, known=known))
        if expected.shape != predicted.shape:
            raise ArgumentError(
                f"y should have {predicted.shape[1]} row(s) of {len(predicted)} label(s), and has "
                f"{expected.shape[1]} of {len(expected)}."
            )
        true_names = np.stack([column_texts(column, "y") for column in expected])
        predicted_names = np.stack([column_texts(column, "y") for column in predicted])
        is_labelled = pd.notna(true_names).all(0)
        if not is_labelled.any():
            raise ArgumentError("No row of y has a label for every factor.")
        orders = self.model_.stored.schema.unordered.orders(len(true_names))
        is_correct = np.any([(true_names[order] == predicted_names).all(0) for order in orders], 0)
        weights = None if sample_weight is None else np.asarray(sample_weight)[is_labelled]
        return float(np.average(is_correct[is_labelled], weights=weights))

    def adapt(self, X: Any, *, known: Any = None, sessions: Any = None) -> "Classifier":
        """Learn missing combinations, or a new session, from unlabelled rows.

        Parameters
        ----------
        $X
        $known
        $sessions

        Returns
        -------
        adapted : Classifier
            A new classifier. This one is unchanged.

        Examples
        --------
        >>> model.adapt(X).score(X, y)
        1.0
        """
        with self._checked_inputs(X) as inputs:
            adapted = copy.copy(self)
            adapted.model_ = self.model_.adapt(inputs, known=known, sessions=sessions)
        return adapted

    def _has_slots(self) -> bool:
        if hasattr(self, "model_"):
            return self.model_.stored.slots is not None
        return self.method in ("auto", JOINED, JOINED_FROZEN, SLOTS, *FINETUNED_METHODS)

    @property
    def network(self) -> Any:
        """The trained g, h and f as a `recombo.nn.SlotModel`. See `Predictor.network`."""
        check_is_fitted(self, "model_")
        return self.model_.network

    @same_doc(Predictor.encode)
    def encode(self, inputs: Any, search: bool = True) -> np.ndarray:
        with self._checked_inputs(inputs) as rows:
            return np.asarray(self.model_.encode(rows, search))

    @available_if(_has_slots)
    @same_doc(Predictor.transform)
    def transform(self, X: Any) -> np.ndarray:
        with self._checked_inputs(X) as rows:
            return np.asarray(self.model_.transform(rows))

    @available_if(_has_slots)
    def fit_transform(self, X: Any, y: Any, **arguments: Any) -> np.ndarray:
        """Call `fit`, with any further `arguments`, and then `transform`."""
        return np.asarray(self.fit(X, y, **arguments).transform(X))

    @same_doc(Predictor.imagine)
    def imagine(
        self, levels: Mapping[str, Any], n: int = 1, seed: int = 0, *, like: Any = None
    ) -> Any:
        with self._checked_inputs(like) as inputs:
            rows = self.model_.imagine(levels, n, seed, like=inputs)
        if self._takes_unnamed_numbers:
            return np.stack(rows["x"].to_list()).reshape(len(rows), -1)
        return rows

    @same_doc(Predictor.effect)
    def effect(
        self, levels: Mapping[str, Any], versus: Mapping[str, Any], coverage: float = 0.95
    ) -> pd.DataFrame:
        with self._fitted():
            return self.model_.effect(levels, versus, coverage)

    @same_doc(Predictor.save)
    def save(self, path: str | os.PathLike[str], *, training_rows: bool = True) -> None:
        check_is_fitted(self, "model_")
        share = check_unseen_share(self.unseen_share)
        stored = replace(self._current_model().stored, unseen_share=share)
        Predictor(stored).save(path, training_rows=training_rows)

    @property
    def _takes_unnamed_numbers(self) -> bool:
        spec = self.model_.stored.schema.input
        is_unnamed = "columns" in spec.options and not has_named_columns(spec)
        return is_unnamed and not hasattr(self, "feature_names_in_")


def _are_column_names(labels: np.ndarray, dataset: Dataset) -> bool:
    """Whether `y` lists label columns by name, as in `fit("data.csv", ["digit", "speaker"])`."""
    factors = dataset.samples.schema.factors
    are_names = all(isinstance(name, str) and name in factors for name in labels)
    return are_names and len(labels) < len(dataset.samples)


def _sorted_classes(
    schema: Schema, columns: dict[str, Any], labels: np.ndarray
) -> Iterator[tuple[pd.Index, np.ndarray]]:
    """Yields each scored factor's level names and its `classes_`, both sorted by class.

    `columns` and `labels` are y by column and as one array. The classes keep that array's dtype.
    The names come from the columns, since the array may widen a float32 to another number.
    """
    if len(columns) > len(schema.scored.factors):
        columns = {factor: columns[factor] for factor in schema.scored.factors}
        labels = label_array(columns)
    value_of: dict[str, dict[str, Any]] = defaultdict(dict)
    for (factor, column), values in zip(columns.items(), label_columns(labels), strict=False):
        # Unordered factors share their levels, and a level may occur in only one of the columns.
        for sharer in schema.unordered_names if factor in schema.unordered_names else [factor]:
            value_of[sharer].update(zip(column_texts(column, "y"), values, strict=True))
    for factor, levels in schema.scored.factors.items():
        # A level that only `possible` names is text.
        dtype = labels.dtype if value_of[factor].keys() >= set(levels) else object
        classes = np.array([value_of[factor].get(level, level) for level in levels], dtype)
        order = np.arange(len(levels))
        # Labels of mixed types, such as int and str, cannot be sorted, so they keep their order.
        with suppress(TypeError):
            order = classes.argsort()
        yield pd.Index(levels)[order], classes[order]
