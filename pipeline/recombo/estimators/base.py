"""What `Classifier` and `Regressor` share: fitting in memory, and scikit-learn's conventions."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from html import escape
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from warnings import warn

import numpy as np
import pandas as pd
from scipy.sparse import issparse
from sklearn.base import BaseEstimator
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted

from recombo.backends.local import InProcessBackend, isolated_torch_state
from recombo.core.errors import ArgumentError, RecomboError
from recombo.core.params import check_overrides, settings_from
from recombo.core.plugins import is_plugin
from recombo.core.progress import progress_bar, shows_bar
from recombo.core.settings import Settings
from recombo.data.schema import Dataset
from recombo.data.study import MemoryStudy
from recombo.estimators.kfold import label_columns, resolve_seed
from recombo.methods import check_methods
from recombo.model.base import describe
from recombo.steps import load_step, stage_names

# A float column with up to this many distinct values always counts as categorical.
_MAX_FLOAT_LEVELS = 30
# The titles of the progress bars.
_TITLES = {
    "embed": "Computing features",
    "project": "Choosing features",
    "tune": "Tuning",
    "finetune": "Fine-tuning",
    "train": "Training",
    "baselines": "Cross-validating",
    "infer": "Selecting the model",
}


class Estimator(BaseEstimator):
    """An estimator whose `fit` runs a study's steps in memory, and leaves a `model_`."""

    model_: Any
    verbose: Any

    def _forget_fit(self) -> None:
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)

    def _run_steps(self, dataset: Dataset, settings: Settings) -> Any:
        """The stored model of a study of all the rows. The steps' notes become warnings."""
        with (
            TemporaryDirectory(prefix="recombo-") as temp,
            isolated_torch_state(settings.train.threads),
        ):
            study = MemoryStudy(Path(), settings, dataset, Path(temp))
            backend, notes = InProcessBackend(study), list(dataset.notes)
            for name in stage_names(settings)[:-1]:
                title = (
                    "Cross-validating" if settings.data.outcome else _TITLES.get(name, "Splitting")
                )
                with progress_bar(title, shows_bar(self.verbose, name == "finetune")) as progress:
                    record = load_step(name, settings)(study, backend, progress)
                # Those of `generate` are about a study's splits and files.
                notes += record.notes if name != "generate" else []
        for note in notes:
            warn(note, stacklevel=3)
        return study.load("model")

    @contextmanager
    def _fitted(self) -> Iterator[None]:
        check_is_fitted(self, "model_")
        with as_value_errors():
            yield

    def __repr__(self, *arguments: Any, **options: Any) -> str:
        title = super().__repr__(*arguments, **options)
        return describe(self.model_.stored, title) if hasattr(self, "model_") else title

    def _repr_html_(self) -> str:
        return f"<pre>{escape(repr(self))}</pre>"

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        """Shows a fitted model's scores in a notebook, in place of scikit-learn's diagram."""
        if hasattr(self, "model_"):
            return {"text/plain": repr(self)}
        return dict(super()._repr_mimebundle_(**options))


def in_memory_settings(overrides: Mapping[str, Any], random_state: Any) -> Settings:
    """The settings of a study that holds nothing out. A user's chosen method is also compared."""
    fixed = {"data.path": "X", "split.holdout": "none", "train.refit": False}
    settings = settings_from(
        check_overrides({**overrides, **fixed, "seed": resolve_seed(random_state)})
    )
    if is_plugin(choose := settings.methods.choose):
        methods = settings.methods.model_copy(
            update={"compare": [*settings.methods.compare, choose]}
        )
        settings = settings.model_copy(update={"methods": methods})
    check_methods(settings)
    return settings


def check_categorical_labels(labels: np.ndarray) -> None:
    """Raise an error if a float column is continuous or contains infinity.

    Unlike in scikit-learn, a few distinct floats, such as doses, are accepted as classes.
    """
    if labels.dtype.kind != "f":
        return
    for column in label_columns(labels):
        if np.isinf(column).any():
            raise ArgumentError("Input y contains infinity. If that is a level, give it as text.")
        count = len(np.unique(column))
        if count > max(_MAX_FLOAT_LEVELS, len(column) / 2):
            raise ArgumentError(
                f"y is continuous: a column has {count} different numbers in {len(column)} rows. "
                "Bin it, as pandas.qcut does."
            )


@contextmanager
def as_value_errors(kind: type[Exception] = RecomboError) -> Iterator[None]:
    """Re-raise errors of type `kind` as ArgumentError, the ValueError that scikit-learn expects."""
    try:
        yield
    except kind as error:
        raise ArgumentError(str(error)) from error


def is_numeric(X: Any) -> bool:
    return (issparse(X) or isinstance(X, np.ndarray)) and X.dtype.kind in "biufc"


def check_numeric_array(X: Any) -> Any:
    """Run scikit-learn's `check_array` if `X` is a numeric array. Other inputs are not checked."""
    if hasattr(X, "__array__") and not hasattr(X, "shape"):
        X = np.asarray(X)
    if is_numeric(X):
        with as_value_errors(ValueError):
            check_array(X, accept_sparse=True, dtype=None, ensure_all_finite=False, allow_nd=True)
    return X


def with_uniform_names(X: Any) -> Any:
    """Convert column names of mixed types to strings, because scikit-learn rejects a mix."""
    is_mixed = isinstance(X, pd.DataFrame) and len(set(map(type, X.columns))) > 1
    return X.rename(columns=str) if is_mixed else X


def resolve_column_names(X: Any, y: Any) -> Any:
    """If `y` names columns of `X` (or of an AnnData's `obs`), return those. Else return `y`."""
    table = getattr(X, "obs", X)
    names = [y] if isinstance(y, str) else y
    if not (isinstance(table, pd.DataFrame) and isinstance(names, list | tuple)):
        return y
    are_columns = all(isinstance(name, str) and name in table for name in names)
    if not are_columns or len(set(names)) < len(names):
        return y
    return table[y if isinstance(y, str) else list(names)]
