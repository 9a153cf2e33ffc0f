"""recombo as a scikit-learn estimator."""

import copy
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any
from warnings import warn

import numpy as np
import pandas as pd
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, check_array
from sklearn.utils.validation import check_is_fitted, validate_data

from recombo.core.arguments import ArgumentError, overrides_of, path_of
from recombo.core.errors import RecomboError
from recombo.core.params import settings_from
from recombo.core.settings import Settings
from recombo.data.readers.frames import frame_table
from recombo.data.readers.in_memory import _label_columns, dataset_of
from recombo.experiment.own_methods import check_methods
from recombo.models.plugins import is_plugin
from recombo.serving.conventions import columns_of, label_array, refuse_measurements, seed_of
from recombo.serving.fitting import fit_dataset
from recombo.serving.predictor import Predictor

_PARAMETERS = {"methods.choose": "method", "embed.model": "encoder", "methods.folds": "folds"}
_SECTIONS = ("embed", "methods", "model", "train", "search", "infer")
# The settings want some data named. These say that it is the user's own, and nothing reads them.
_OWN_DATA = {"data.path": "X", "data.factors": ["y0", "y1"]}


class Classifier(ClassifierMixin, BaseEstimator):
    """Names a level of each factor, also in combinations that it was not fitted on.

    It cross-validates a study's methods over combinations, and keeps the best.

    Parameters
    ----------
    method : `auto`, or the one that answers: a built-in name or `module:Class`.
    encoder : for photos, recordings and texts: `auto`, `none`, a Hugging Face name or a folder.
    folds : of the training combinations.
    settings : further keys of params.yaml, such as `{"train.steps": 200}`.
    random_state : the seed, or None for a fresh one.

    Attributes
    ----------
    classes_ : the levels, and for several factors a list with those of each.
    model_ : what `recombo.load` would give.
    method_ : the method that answers.
    validation_ : each method's accuracy on the folds' unseen and seen combinations.
    """

    def __init__(
        self,
        method: str = "auto",
        *,
        encoder: str = "auto",
        folds: int = 4,
        settings: Mapping[str, Any] | None = None,
        random_state: Any = 0,
    ) -> None:
        self.method, self.encoder, self.folds = method, encoder, folds
        self.settings, self.random_state = settings, random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        tags.input_tags.sparse = tags.input_tags.allow_nan = True
        tags.input_tags.string = tags.input_tags.three_d_array = True
        return tags

    def fit(self, X: Any, y: Any, groups: Any = None) -> "Classifier":
        """`y` has a column for each factor, or names columns of `X`. No fold divides a group."""
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)
        with _as_value_errors():
            settings, given = self._settings(), _named_columns(X, y)
            labels, inputs = label_array([given] if isinstance(given, str) else given), _checked(X)
            refuse_measurements(labels)
            dataset = dataset_of(inputs, y, groups)
            fitting = fit_dataset(dataset, settings)
            model = Predictor(fitting.bundle)
        for note in fitting.notes:
            warn(note, stacklevel=2)
        known = list(model.factors.values())
        if np.array_equal(labels, list(model.factors)) and len(labels) < len(dataset.samples):
            # y names the columns of a file, whose levels are text.
            columns = values = [np.array(levels, object) for levels in known]
            self._label_shape = () if isinstance(y, str) else (len(known),)
        else:
            # One array of them all may widen a float32, which then spells another level.
            columns, values = list(_label_columns(given)[0].values()), list(columns_of(labels))
            self._label_shape = labels.shape[1:]
        self._levels, self._classes = zip(*map(_classes_of, columns, values, known), strict=True)
        self.classes_ = list(self._classes) if known[1:] else self._classes[0]
        if not isinstance(X, str | os.PathLike):
            validate_data(self, inputs, skip_check_array=True)
        self.validation_ = pd.DataFrame(fitting.choice.validation, dtype=float).T
        self.model_, self.method_ = model, model.method
        return self

    def _settings(self) -> Settings:
        given = overrides_of(self.settings)
        for key in given:
            if key in _PARAMETERS:
                raise RecomboError(f"Give {key} as the parameter {_PARAMETERS[key]}.")
            if key.partition(".")[0] not in _SECTIONS or "." not in key or key == "model.target":
                raise RecomboError(
                    f"settings has {key}, which a Classifier does not take. It takes the keys of "
                    f"{', '.join(_SECTIONS)} but model.target, such as train.steps."
                )
        given |= overrides_of({key: getattr(self, name) for key, name in _PARAMETERS.items()})
        settings = settings_from({**given, **_OWN_DATA, "seed": seed_of(self.random_state)})
        if is_plugin(settings.methods.choose):
            compared = {"compare": [*settings.methods.compare, settings.methods.choose]}
            methods = settings.methods.model_copy(update=compared)
            settings = settings.model_copy(update={"methods": methods})
        check_methods(settings)
        return settings

    @contextmanager
    def _inputs(self, X: Any) -> Iterator[Any]:
        """A frame's columns are matched by name, and otherwise by position."""
        check_is_fitted(self, "model_")
        with _as_value_errors():
            is_by_position = hasattr(self, "n_features_in_") and self._takes_unnamed_numbers
            X = _checked(X.to_numpy() if is_by_position and isinstance(X, pd.DataFrame) else X)
            if is_by_position and _is_numeric(X):
                with _as_value_errors(ValueError):
                    validate_data(self, X, reset=False, skip_check_array=True)
            yield X

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest combination of each row, in the dtype and the shape of `fit`'s y."""
        with self._inputs(X) as inputs:
            found = self.model_.predict(inputs)
        columns = [
            classes[levels.get_indexer(found[f"{factor}_pred"])]
            for factor, levels, classes in zip(
                self.model_.factors, self._levels, self._classes, strict=True
            )
        ]
        return np.stack(columns, 1).reshape(len(found), *self._label_shape)

    def predict_proba(self, X: Any) -> np.ndarray | list[np.ndarray]:
        """(rows, levels) in the order of `classes_`, and for several factors a list of them."""
        with self._inputs(X) as inputs:
            found = self.model_.predict_proba(inputs)
        pairs = zip(self.model_.factors, self._levels, strict=True)
        chances = [found[factor][levels].to_numpy() for factor, levels in pairs]
        return chances if chances[1:] else chances[0]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of the labelled rows that have every factor right."""
        found, given = columns_of(self.predict(X)), _named_columns(X, y)
        factors = list(self.model_.factors)
        if isinstance(given, pd.DataFrame) and set(factors) <= set(given.columns):
            given = given[factors]
        wanted = columns_of(label_array(given))
        if wanted.shape != found.shape:
            raise ArgumentError(
                f"y should have {found.shape[1]} row(s) of {len(found)} label(s), and has "
                f"{wanted.shape[1]} of {len(wanted)}."
            )
        truth, answers = (np.stack(list(map(_level_names, own))) for own in (wanted, found))
        is_labelled = pd.notna(truth).all(0)
        if not is_labelled.any():
            raise ArgumentError("No row of y has a label for every factor.")
        weights = None if sample_weight is None else np.asarray(sample_weight)[is_labelled]
        return float(np.average((truth == answers).all(0)[is_labelled], weights=weights))

    def adapt(self, X: Any) -> "Classifier":
        """A new classifier that has learnt from unlabelled rows. This one is untouched."""
        with self._inputs(X) as inputs:
            adapted = copy.copy(self)
            adapted.model_ = self.model_.adapt(inputs)
        return adapted

    def imagine(self, levels: Mapping[str, Any], n: int = 1, seed: int = 0) -> Any:
        """`n` rows of the combination that `levels` names, seen or not, as `predict` takes them."""
        check_is_fitted(self, "model_")
        with _as_value_errors():
            rows = self.model_.imagine(levels, n, seed)
        if self._takes_unnamed_numbers:
            return np.stack(rows["x"].to_list()).reshape(n, -1)
        return rows

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a folder that `recombo.load` and `recombo predict` open."""
        check_is_fitted(self, "model_")
        self.model_.save(path_of(path, "The model's folder"))

    def __getstate__(self) -> dict[str, Any]:
        """A predictor holds closures, and is made again from what it stores."""
        state = dict(super().__getstate__())
        return state | ({"model_": self.model_._bundle} if "model_" in state else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        model = {"model_": Predictor(state["model_"])} if "model_" in state else {}
        super().__setstate__(state | model)

    @property
    def _takes_unnamed_numbers(self) -> bool:
        spec = self.model_._bundle.schema.input
        names = [column["name"] for column in spec.options.get("columns", ())]
        return names == ["x"] and not hasattr(self, "feature_names_in_")


@contextmanager
def _as_value_errors(kind: type[Exception] = RecomboError) -> Iterator[None]:
    try:
        yield
    except kind as error:
        raise ArgumentError(str(error)) from error


def _is_numeric(X: Any) -> bool:
    return (issparse(X) or isinstance(X, np.ndarray)) and X.dtype.kind in "biufc"


def _checked(X: Any) -> Any:
    """An array of numbers is refused where, and as, scikit-learn refuses it."""
    if hasattr(X, "__array__") and not hasattr(X, "shape"):
        X = np.asarray(X)
    if _is_numeric(X):
        with _as_value_errors(ValueError):
            check_array(X, accept_sparse=True, dtype=None, ensure_all_finite=False, allow_nd=True)
    return X


def _named_columns(X: Any, y: Any) -> Any:
    """y itself, unless it names columns of a frame or of an AnnData's obs."""
    table, names = getattr(X, "obs", X), [y] if isinstance(y, str) else y
    if not (isinstance(table, pd.DataFrame) and isinstance(names, list | tuple)):
        return y
    is_naming = all(isinstance(name, str) and name in table for name in names)
    if not is_naming or len(set(names)) < len(names):
        return y
    return table[y if isinstance(y, str) else list(names)]


def _level_names(column: Any) -> np.ndarray:
    """As a model spells them, with None for a missing label."""
    return frame_table(pd.DataFrame({"y": column}), "y").texts("y")


def _classes_of(column: Any, values: np.ndarray, known: list[str]) -> tuple[pd.Index, np.ndarray]:
    """The model's name and y's own value for each level, in the order of the values."""
    places = {name: row for row, name in enumerate(_level_names(column))}
    classes, order = values[[places[name] for name in known]], np.arange(len(known))
    # Values of several types have no order.
    with suppress(TypeError):
        order = classes.argsort()
    return pd.Index(known)[order], classes[order]
