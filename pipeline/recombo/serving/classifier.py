"""recombo as a scikit-learn estimator."""

import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from warnings import warn

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from recombo.core.arguments import ArgumentError, check_names, check_overrides, check_path
from recombo.core.errors import RecomboError
from recombo.core.params import settings_from
from recombo.core.plugins import is_plugin
from recombo.core.record import ProgressBars
from recombo.core.settings import Settings
from recombo.data.dataset import Dataset
from recombo.data.loading.in_memory import dataset_from_memory, split_label_columns
from recombo.data.loading.possible import read_possible
from recombo.data.possible import Possible
from recombo.data.readers.features import has_named_columns
from recombo.data.readers.table import column_texts
from recombo.data.schema import Schema
from recombo.decision.distribution import AUTO, CALIBRATED_SHARE
from recombo.execution.in_process import InProcessBackend, isolated_torch_state
from recombo.selection.checks import check_methods
from recombo.selection.fit import fit_model
from recombo.serving.assumptions import check_unseen_share
from recombo.serving.conventions import (
    as_value_errors,
    check_categorical_labels,
    check_numeric_array,
    columns_of,
    is_numeric,
    label_array,
    resolve_column_names,
    resolve_seed,
    sorted_classes,
    with_uniform_names,
)
from recombo.serving.old_pickles import register_old_modules
from recombo.serving.predictor import Predictor
from recombo.serving.summary import FittedRepr

register_old_modules()

# The keys of params.yaml that are parameters of the estimator.
_PARAMETERS = {
    "methods.choose": "method",
    "embed.model": "encoder",
    "methods.folds": "folds",
    "model.finetune": "finetune",
}
_SECTIONS = ("embed", "methods", "model", "finetune", "tune", "train", "search", "infer")
# Earlier releases had no such parameters, and never trained the encoder.
_PARAMETERS_OF_OLD_PICKLES = {
    "finetune": False,
    "known": None,
    "nuisance": None,
    "unordered": None,
    "unseen_share": CALIBRATED_SHARE,
    "possible": None,
    "verbose": "auto",
}
# Settings must name some data. These say that it is the user's own, and nothing reads them.
_PLACEHOLDER_DATA = {"data.path": "X", "data.factors": ["y0", "y1"]}


class Classifier(FittedRepr, ClassifierMixin, BaseEstimator):
    """Classifier for several factors that also recognises combinations missing from training.

    It cross-validates several methods on held-out combinations, and keeps the best. With the same
    rows and settings, it is the model of a study with `split.holdout: none`.

    Parameters
    ----------
    method : str, default="auto"
        "auto" selects by cross-validation. A built-in method's name, or a scikit-learn classifier
        as "module:Class", makes the fit quicker.
    encoder : str, default="auto"
        The pretrained encoder of photos, recordings or texts: "auto", "none", a Hugging Face name
        or a folder.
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
    unseen_share : float or "auto", default="auto"
        The share of new rows that are of combinations missing from training. "auto" estimates it
        from each batch, and a number makes each row's prediction independent of the others.
        Changing it needs no new fit.
    possible : DataFrame or path, default=None
        The combinations that can occur, with a column for some or all of the factors. Those of
        training always can. Changing it needs no new fit.
    folds : int, default=4
        The number of cross-validation folds.
    settings : dict, default=None
        Further keys of params.yaml, such as `{"train.steps": 200}`, from its sections embed,
        methods, model, finetune, tune, train, search and infer, and `data.features`. Here
        `tune.trials` defaults to 0.
    random_state : int, RandomState or None, default=0
        The seed. None draws a fresh one.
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

    >>> import numpy as np, pandas as pd, recombo
    >>> random = np.random.default_rng(0)
    >>> y = pd.DataFrame({"drug": random.choice(list("abcd"), 800), "dose": np.arange(800) % 3})
    >>> X = pd.get_dummies(y.astype(str)) + random.normal(scale=0.1, size=(800, 7))
    >>> is_hole = (y.drug == "a") & (y.dose == 2)
    >>> classifier = recombo.Classifier().fit(X[~is_hole], y[~is_hole])
    >>> classifier.score(X[is_hole], y[is_hole])
    1.0
    """

    def __init__(
        self,
        method: str = "auto",
        *,
        encoder: str = "auto",
        finetune: str | bool | int = "auto",
        known: str | Sequence[str] | None = None,
        nuisance: str | Sequence[str] | None = None,
        unordered: Sequence[str] | None = None,
        unseen_share: float | str = AUTO,
        possible: Any = None,
        folds: int = 4,
        settings: Mapping[str, Any] | None = None,
        random_state: Any = 0,
        verbose: bool | str = "auto",
    ) -> None:
        self.method = method
        self.encoder = encoder
        self.finetune = finetune
        self.known = known
        self.nuisance = nuisance
        self.unordered = unordered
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
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)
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
            dataset = _with_two_factors(dataset)
            possible = self._read_possible(dataset.samples.schema)
            backend = InProcessBackend(settings)
            with isolated_torch_state(settings.train.threads):
                result = fit_model(
                    dataset, settings, backend, ProgressBars.for_verbose(self.verbose)
                )
            model = Predictor(replace(result.bundle, unseen_share=share).with_possible(possible))
        for note in result.notes:
            warn(note, stacklevel=2)
        levels = list(model.factors.values())
        if _are_column_names(labels, dataset):
            # y names the columns of a file, whose levels are text.
            columns = values = [np.array(names, object) for names in levels]
            self._label_shape = () if isinstance(y, str) else (len(levels),)
            self._label_names = list(labels)
        else:
            # One array of all the columns may widen a float32, which then spells another level.
            by_name = split_label_columns(y_values)[0]
            self._label_names = list(by_name)
            columns = [by_name[factor] for factor in model.factors]
            scored = (
                label_array(dict(enumerate(columns))) if len(columns) < len(by_name) else labels
            )
            values = list(columns_of(scored))
            self._label_shape = (len(levels),) if labels.ndim > 1 else ()
        if factors := dataset.samples.schema.unordered.factors:
            # A level may occur in only one of the columns.
            shared = pd.concat([pd.Series(columns[factor]) for factor in factors])
            shared_values = np.concatenate([values[factor] for factor in factors])
            columns = [shared if k in factors else column for k, column in enumerate(columns)]
            values = [shared_values if k in factors else column for k, column in enumerate(values)]
        pairs = map(sorted_classes, columns, values, levels)
        self._levels, self._classes = zip(*pairs, strict=True)
        self.classes_ = list(self._classes) if len(levels) > 1 else self._classes[0]
        if not isinstance(X, str | os.PathLike):
            validate_data(self, with_uniform_names(inputs), skip_check_array=True)
        self.validation_ = pd.DataFrame(result.selection.validation, dtype=float).T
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
        bundle = self.model_._bundle
        return Predictor(bundle.with_possible(self._read_possible(bundle.schema)))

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
        overrides |= check_overrides(
            {key: getattr(self, name) for key, name in _PARAMETERS.items()}
        )
        overrides |= {**_PLACEHOLDER_DATA, "seed": resolve_seed(self.random_state)}
        settings = settings_from({"tune.trials": 0, **overrides})
        if is_plugin(settings.methods.choose):
            compare = [*settings.methods.compare, settings.methods.choose]
            methods = settings.methods.model_copy(update={"compare": compare})
            settings = settings.model_copy(update={"methods": methods})
        check_methods(settings)
        return settings

    @contextmanager
    def _checked_inputs(self, X: Any) -> Iterator[Any]:
        """Yields X for the model. Columns are matched by name if `fit` had names."""
        check_is_fitted(self, "model_")
        with as_value_errors():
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
        X : DataFrame, array, AnnData, list or path
            New rows, of the kind that `fit` got.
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
        y : ndarray of shape (n_samples, n_factors) or (n_samples,)
            The levels, in the dtype of the training labels, without known and nuisance factors.

        Examples
        --------
        >>> classifier.predict(X[is_hole][:1])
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
        X : DataFrame, array, AnnData, list or path
            New rows, of the kind that `fit` got.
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
        probabilities : ndarray of shape (n_samples, n_levels), or a list with one for each factor
            The columns are in the order of `classes_`.

        Examples
        --------
        >>> [probabilities.shape for probabilities in classifier.predict_proba(X)]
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
        X : DataFrame, array, AnnData, list or path
            New rows, of the kind that `fit` got.
        y : array-like of shape (n_samples, n_factors) or (n_samples,), or list of str
            The true labels. The levels of known factors among them are given to `predict`.
        sample_weight : array-like of shape (n_samples,), default=None
            The weight of each row.

        Returns
        -------
        score : float
            The accuracy, from 0 to 1.

        Examples
        --------
        >>> classifier.score(X, y)
        1.0
        """
        check_is_fitted(self, "model_")
        y, names = resolve_column_names(X, y), self._label_names
        if isinstance(y, pd.DataFrame) and set(self.model_.factors) <= set(y.columns):
            names = [name for name in self.model_._bundle.schema.factors if name in y.columns]
            y = y[names]
        expected, known = columns_of(label_array(y)), {}
        if len(expected) == len(names):
            columns = dict(zip(names, expected, strict=True))
            known = {n: columns[n] for n in self.model_._bundle.schema.known_names if n in columns}
            expected = np.stack([columns[factor] for factor in self.model_.factors])
        predicted = columns_of(self.predict(X, known=known))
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
        orders = self.model_._bundle.schema.unordered.orders(len(true_names))
        is_correct = np.any([(true_names[order] == predicted_names).all(0) for order in orders], 0)
        weights = None if sample_weight is None else np.asarray(sample_weight)[is_labelled]
        return float(np.average(is_correct[is_labelled], weights=weights))

    def adapt(self, X: Any, *, known: Any = None, sessions: Any = None) -> "Classifier":
        """Learn missing combinations, or a new session, from unlabelled rows.

        Parameters
        ----------
        X : DataFrame, array, AnnData, list or path
            New rows, of the kind that `fit` got.
        known : DataFrame, dict or list of str, default=None
            The levels of some factors, matched to the rows by position, or the names of the input's
            columns that hold them. A single level applies to every row. An empty cell is unknown.
        sessions : array-like of shape (n_samples,) or str, default=None
            Each row's new recording session, or the name of the input's column that holds it.

        Returns
        -------
        adapted : Classifier
            A new classifier. This one is unchanged.

        Examples
        --------
        >>> classifier.adapt(X).score(X, y)
        1.0
        """
        with self._checked_inputs(X) as inputs:
            adapted = copy.copy(self)
            adapted.model_ = self.model_.adapt(inputs, known=known, sessions=sessions)
        return adapted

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
        >>> classifier.imagine({"drug": "a", "dose": 2}, n=5).shape
        (5, 7)
        """
        with self._checked_inputs(like) as inputs:
            rows = self.model_.imagine(levels, n, seed, like=inputs)
        if self._takes_unnamed_numbers:
            return np.stack(rows["x"].to_list()).reshape(len(rows), -1)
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
        >>> effect = classifier.effect({"drug": "a", "dose": 2}, versus={"dose": 0})
        >>> effect["change"].idxmax()
        'dose_2'
        """
        check_is_fitted(self, "model_")
        with as_value_errors():
            return self.model_.effect(levels, versus, coverage)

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
        >>> classifier.save("model", training_rows=False)
        """
        check_is_fitted(self, "model_")
        share = check_unseen_share(self.unseen_share)
        bundle = replace(self._current_model()._bundle, unseen_share=share)
        Predictor(bundle).save(check_path(path, "The model's folder"), training_rows=training_rows)

    def __getstate__(self) -> dict[str, Any]:
        # A predictor holds closures, so it is pickled as its bundle and built again.
        state = dict(super().__getstate__())
        if "model_" in state:
            state["model_"] = self.model_._bundle
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "model_" in state:
            model = Predictor(state["model_"].with_encoders_near(Path.cwd()))
            defaults = {"_label_names": list(model.factors), "_possible_of_model": None}
            state = {**defaults, **state, "model_": model}
        super().__setstate__(_PARAMETERS_OF_OLD_PICKLES | state)

    @property
    def _takes_unnamed_numbers(self) -> bool:
        spec = self.model_._bundle.schema.input
        is_unnamed = "columns" in spec.options and not has_named_columns(spec)
        return is_unnamed and not hasattr(self, "feature_names_in_")


def _are_column_names(labels: np.ndarray, dataset: Dataset) -> bool:
    """Whether `y` lists label columns by name, as in `fit("data.csv", ["digit", "speaker"])`."""
    factors = dataset.samples.schema.factors
    are_names = all(isinstance(name, str) and name in factors for name in labels)
    return are_names and len(labels) < len(dataset.samples)


def _with_two_factors(dataset: Dataset) -> Dataset:
    """g, h and f need two slots, so a single factor gets a constant one, which is not scored."""
    rows = dataset.samples
    if len(rows.schema.factors) > 1:
        return dataset
    (name,) = rows.schema.factors
    factors = {**rows.schema.factors, f"all but {name}": ("any",)}
    schema = replace(rows.schema, factors=factors, nuisance=1)
    labels = np.pad(rows.labels, ((0, 0), (0, 1)))
    return replace(dataset, samples=replace(rows, schema=schema, labels=labels))
