"""Predicting outcomes, as a scikit-learn estimator."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any
from warnings import warn

import numpy as np
import pandas as pd
from scipy.sparse import issparse
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from recombo.core.errors import ArgumentError, check_names
from recombo.core.sections import Data
from recombo.core.settings import Settings
from recombo.data.design import Design
from recombo.data.loading.outcomes import (
    OutcomeTable,
    build_outcome_dataset,
    named_frame,
    open_descriptors,
    outcome_table,
    read_outcome,
)
from recombo.data.loading.possible import read_possible_for_outcomes
from recombo.data.readers.labels import factor_name
from recombo.data.readers.objects import as_frame, has_column_names
from recombo.data.readers.table import column_texts
from recombo.estimators.base import (
    Estimator,
    as_value_errors,
    check_numeric_array,
    in_memory_settings,
)
from recombo.estimators.kfold import label_columns
from recombo.model.base import outcome_scores
from recombo.model.docstrings import public, same_doc
from recombo.model.outcome_predictor import OutcomePredictor
from recombo.model.outcomes import DEFAULT_COVERAGE


@public
class Regressor(MultiOutputMixin, RegressorMixin, Estimator):
    """Regressor that predicts the outcome of combinations that were never measured.

    It cross-validates several methods over combinations, averages them, and calibrates intervals.
    For the same rows and settings it is the model of a study with `split.holdout: none`.

    Parameters
    ----------
    method : str or class, default="auto"
        `auto`, `joined`, `gaussian_process`, `network`, `forest`, `boosting`, `additive`, or a
        scikit-learn regressor's class or `module:Class`.
    bounds : dict, default=None
        The lowest and the highest possible value of some outcomes, such as `{"yield": [0, 100]}`,
        with None for no limit. Nothing else is bounded.
    descriptors : dict or path, default=None
        For some factors, a data frame or file with a row of numbers for each level; or a folder
        of FACTOR.csv files. A level that has descriptors can be predicted without a measurement.
    unordered : list of str, default=None
        Factors that share their levels and have no order, such as `["drug_a", "drug_b"]`.
    possible : DataFrame or path, default=None
        The combinations that `suggest` may propose, with a column for some or all of the factors.
    folds : int, default=5
        The number of cross-validation folds.
    $random_state
    verbose : "auto" or bool, default="auto"
        Whether `fit` shows a progress bar. "auto" shows one in a terminal or a notebook.

    Attributes
    ----------
    model_ : OutcomePredictor
        The fitted model, whose `predict` returns a frame with intervals.
    method_ : str
        The selected method.
    validation_ : DataFrame
        Each method's cross-validated `r2`, `spearman`, `rmse` and `mae`. With several outcomes,
        the index is (outcome, method).

    Examples
    --------
    The methods' examples continue this one.

    $outcomes_example
    >>> model = recombo.Regressor().fit(measured, "yield")
    >>> model.score(planned, "yield") > 0.9
    True
    """

    def __init__(
        self,
        method: str | type = "auto",
        *,
        bounds: Mapping[str, Sequence[float | None]] | None = None,
        descriptors: Mapping[str, Any] | str | os.PathLike[str] | None = None,
        unordered: Sequence[str] | None = None,
        possible: Any = None,
        folds: int = 5,
        random_state: Any = 0,
        verbose: bool | str = "auto",
    ) -> None:
        self.method = method
        self.bounds = bounds
        self.descriptors = descriptors
        self.unordered = unordered
        self.possible = possible
        self.folds = folds
        self.random_state = random_state
        self.verbose = verbose

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.categorical = tags.input_tags.string = True
        return tags

    def fit(self, X: Any, y: Any, groups: Any = None) -> "Regressor":
        """Select a method by cross-validation, and fit it. `sample_weight` is not supported.

        Parameters
        ----------
        X : DataFrame, array or path
            A column for each factor. One called "id" is ignored, and unnamed ones are called "x0",
            "x1" and so on. A categorical column may list levels that were never measured.
        y : array-like of shape (n_samples,) or (n_samples, n_outcomes), str or list of str
            The outcomes, or the names of the columns of `X` that hold them. NaN means not measured.
        groups : array-like of shape (n_samples,) or str, default=None
            Rows of one group stay on one side of every fold. A column of `X` that is named here is
            not a factor.

        Returns
        -------
        self : Regressor
            The fitted estimator.

        Examples
        --------
        >>> X, y = measured[["ligand", "temperature"]], measured["yield"]
        >>> recombo.Regressor("additive").fit(X, y).method_
        'additive'
        """
        self._forget_fit()
        with as_value_errors():
            given = outcome_table(_checked(X), y, groups)
            settings, columns = self._settings(given), _factor_columns(X, given)
            descriptors = {} if self.descriptors is None else self.descriptors
            tables = open_descriptors(descriptors, settings.data, Path())
            categories = {
                factor: list(filter(None, column_texts(column.cat.categories, "X")))
                for factor, column in columns.items()
                if isinstance(column.dtype, pd.CategoricalDtype)
            }
            dataset = build_outcome_dataset(given.table, settings.data, tables, None, categories)
            design, possible = Design(dataset.samples.schema), None
            if self.possible is not None:
                design, possible = read_possible_for_outcomes(self.possible, design)
            stored = self._run_steps(dataset, settings)
        self.validation_ = outcome_scores(stored)
        self.model_ = OutcomePredictor(replace(stored, schema=design.schema, possible=possible))
        self.method_ = self.model_.method
        self.n_features_in_ = len(given.factors)
        if not columns or has_column_names(as_frame(X, "X")):
            self.feature_names_in_ = np.array(given.factors, object)
        self._level_values = {factor: _level_values(column) for factor, column in columns.items()}
        return self

    def _settings(self, given: OutcomeTable) -> Settings:
        unordered = check_names(self.unordered, "unordered")
        overrides = {
            "data.factors": given.factors,
            "data.outcome": given.outcomes,
            "data.bounds": _finite_bounds(self.bounds, given.outcomes),
            "data.group": given.group,
            "data.unordered": [factor_name(name, given.factors, "unordered") for name in unordered],
            "methods.choose": self.method,
            "methods.folds": self.folds,
        }
        return in_memory_settings(overrides, self.random_state)

    @contextmanager
    def _checked_inputs(self, X: Any) -> Iterator[Any]:
        """Yields X for the model. Columns are matched by name if `fit` had names."""
        with self._fitted():
            X = _checked(X)
            if isinstance(X, pd.DataFrame) and not set(self.model_.factors) <= set(X.columns):
                X = X if hasattr(self, "feature_names_in_") else X.to_numpy()
            if isinstance(X, np.ndarray) and X.ndim == 2 and X.shape[1] != self.n_features_in_:
                raise ArgumentError(
                    f"X has {X.shape[1]} features, but Regressor is expecting "
                    f"{self.n_features_in_} features as input: {', '.join(self.model_.factors)}."
                )
            yield X

    def predict(self, X: Any) -> np.ndarray:
        """Predict the outcome of each row.

        Parameters
        ----------
        $combinations

        Returns
        -------
        y : ndarray of shape (n_samples,) or (n_samples, n_outcomes)
            The expected outcomes.

        Examples
        --------
        >>> model.predict(planned).round(-1)
        array([30., 80.])
        """
        with self._checked_inputs(X) as inputs:
            predictions = self.model_.point_predictions(inputs)
        return predictions[:, 0] if predictions.shape[1] == 1 else predictions

    def predict_interval(self, X: Any, coverage: float = DEFAULT_COVERAGE) -> np.ndarray:
        """Predict an interval for one new measurement of each row.

        Parameters
        ----------
        $combinations
        coverage : float, default=0.9
            The share of new measurements that the intervals should hold.

        Returns
        -------
        limits : ndarray of shape (n_samples, 2) or (n_samples, n_outcomes, 2)
            The lower and the upper limits.

        Examples
        --------
        >>> model.predict_interval(planned, coverage=0.8).shape
        (2, 2)
        """
        with self._checked_inputs(X) as inputs:
            frame = self.model_.predict(inputs, coverage=coverage)
        limits = [
            frame[[f"{name}_low", f"{name}_high"]].to_numpy() for name in self.model_.outcomes
        ]
        return limits[0] if len(limits) == 1 else np.stack(limits, axis=1)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R² on the rows that have an outcome.

        Parameters
        ----------
        $combinations
        y : array-like of shape (n_samples,) or (n_samples, n_outcomes), str or list of str
            The measured outcomes, or the names of the columns of `X` that hold them.
        $sample_weight

        Returns
        -------
        score : float
            R², or its mean over several outcomes.

        Examples
        --------
        >>> model.score(planned, planned["yield"]) > 0.9
        True
        """
        predictions, outcomes = self.predict(X), self.model_.outcomes
        with as_value_errors():
            given = outcome_table(X, y, None, outcomes)
            names = outcomes if set(given.outcomes) == set(outcomes) else given.outcomes
            if len(names) != len(outcomes):
                raise ArgumentError(f"y should have a column for each of {', '.join(outcomes)}.")
            data, notes = Data.model_construct(), list[str]()
            truths = [read_outcome(given.table, name, data, notes) for name in names]
        for note in notes:
            warn(note, stacklevel=2)
        scores = []
        for truth, predicted in zip(truths, label_columns(predictions), strict=True):
            mask = np.isfinite(truth)
            weights = None if sample_weight is None else np.asarray(sample_weight)[mask]
            scores.append(r2_score(truth[mask], predicted[mask], sample_weight=weights))
        return float(np.mean(scores))

    @same_doc(OutcomePredictor.suggest)
    def suggest(
        self,
        n: int = 10,
        *,
        maximize: str | bool | None = None,
        minimize: str | bool | None = None,
        explore: float = 1.0,
        possible: Any = None,
    ) -> pd.DataFrame:
        with self._fitted():
            frame = self.model_.suggest(
                n, maximize=maximize, minimize=minimize, explore=explore, possible=possible
            )
        for factor, values in self._level_values.items():
            is_numeric = all(isinstance(value, Real) for value in values.values())
            parsed = pd.to_numeric(frame[factor], errors="coerce") if is_numeric else frame[factor]
            levels = zip(frame[factor], parsed.fillna(frame[factor]), strict=True)
            frame[factor] = [values.get(level, default) for level, default in levels]
        return frame

    @same_doc(OutcomePredictor.save)
    def save(self, path: str | os.PathLike[str]) -> None:
        check_is_fitted(self, "model_")
        self.model_.save(path)


def _finite_bounds(bounds: Any, outcomes: list[str]) -> Any:
    """`bounds` as params.yaml holds them. A bare pair applies to every outcome."""
    pairs = dict.fromkeys(outcomes, bounds) if isinstance(bounds, list | tuple) else bounds or {}
    if not isinstance(pairs, Mapping) or not all(map(np.iterable, pairs.values())):
        return pairs
    return {k: [None if v in (-np.inf, np.inf) else v for v in pair] for k, pair in pairs.items()}


def _checked(X: Any) -> Any:
    """Applies scikit-learn's own checks to a numeric array."""
    if issparse(X):
        raise ArgumentError("X is sparse. Give a column of levels for each factor, not one-hot.")
    return check_numeric_array(X)


def _factor_columns(X: Any, given: OutcomeTable) -> dict[str, pd.Series]:
    """The factors' columns with their own dtypes. A file has none."""
    if isinstance(X, str | os.PathLike):
        return {}
    columns = {str(name).strip(): column for name, column in named_frame(X).items()}
    return {factor: columns[factor] for factor in given.factors}


def _level_values(column: pd.Series) -> dict[str, Any]:
    """The value in `column` behind each level's name."""
    distinct = column.dropna().drop_duplicates()
    return dict(zip(column_texts(distinct, "X"), distinct.tolist(), strict=True))
