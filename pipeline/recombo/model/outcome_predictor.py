"""A stored model of outcomes, ready for tables of combinations."""

import math
import os
from functools import cached_property
from numbers import Real
from typing import Any
from warnings import warn

import numpy as np
import pandas as pd

from recombo.core.errors import RecomboError, check_integer, did_you_mean, format_names
from recombo.core.serialization import Arrays
from recombo.data.design import Design
from recombo.data.grid import is_among
from recombo.data.loading.possible import open_table, read_combinations, read_possible_for_outcomes
from recombo.data.readers.media import paths_forbidden_error
from recombo.data.readers.table import Source, normalize_name
from recombo.data.writers import combination_frame
from recombo.model.base import FittedModel
from recombo.model.docstrings import public
from recombo.model.files import check_model_destination, save_model
from recombo.model.inputs import check_coverage
from recombo.model.outcomes import DEFAULT_COVERAGE, ResponseSurface
from recombo.model.suggest import MAX_SUGGESTIONS, choose_batch, unmeasured_combinations

# On a grid that is too large to enumerate, the neighbours of this many best rows are candidates.
_BEST_MEASUREMENTS = 20


@public
class OutcomePredictor(FittedModel):
    """A trained model that predicts numeric outcomes from the levels of the factors.

    `recombo.load` returns one, and a fitted `Regressor` has one as `model_`.

    Examples
    --------
    The methods' examples continue this one.

    $outcomes_example
    >>> model = recombo.Regressor().fit(measured, "yield").model_
    >>> model.outcomes
    ['yield']
    """

    @cached_property
    def _surfaces(self) -> list[ResponseSurface]:
        return [ResponseSurface(fit, self.stored.design) for fit in self.stored.outcomes]

    @cached_property
    def _measured(self) -> np.ndarray:
        return np.concatenate([fit.combinations for fit in self.stored.outcomes])

    @property
    def factors(self) -> dict[str, list[str]]:
        """Each factor's levels, including those that were described but not measured."""
        return {name: list(levels) for name, levels in self.stored.design.schema.factors.items()}

    @property
    def outcomes(self) -> list[str]:
        """The names of the predicted columns."""
        return self.stored.design.outcomes

    def predict(self, inputs: Any, *, coverage: float | None = None) -> pd.DataFrame:
        """Predict each outcome of each row, with an interval.

        Parameters
        ----------
        inputs : DataFrame, dict of columns, list of rows or path
            A column for each factor. Other columns are ignored.
        coverage : float, default=None
            The share of new measurements that the intervals should hold. None means 0.9.

        Returns
        -------
        predictions : DataFrame
            `id`, the factors, `OUTCOME_pred`, `OUTCOME_low`, `OUTCOME_high` and `seen_combination`.

        Examples
        --------
        >>> model.predict(planned)["yield_pred"].round(-1).tolist()
        [30.0, 80.0]
        """
        coverage = DEFAULT_COVERAGE if coverage is None else check_coverage(coverage)
        source, design, labels = self._read(inputs)
        frame = self._frame(design, labels, coverage)
        frame.insert(0, "id", source.given_ids() or source.numbered_ids())
        canonical = design.schema.unordered.canonical(labels)
        frame["seen_combination"] = is_among(canonical, self._measured)
        return frame.set_axis(inputs.index) if isinstance(inputs, pd.DataFrame) else frame

    def suggest(
        self,
        n: int = 10,
        *,
        maximize: str | bool | None = None,
        minimize: str | bool | None = None,
        explore: float = 1.0,
        possible: Any = None,
    ) -> pd.DataFrame:
        """Suggest the next experiments: promising combinations that the table of runs lacks.

        Parameters
        ----------
        n : int, default=10
            The number of combinations.
        maximize : str, default=None
            The outcome to make high. A model of one outcome maximises it by default.
        minimize : str, default=None
            The outcome to make low.
        explore : float, default=1.0
            The weight of uncertainty and variety. 0 gives the best predictions alone.
        possible : DataFrame or path, default=None
            The combinations to choose from. None uses the model's own table, or the whole grid.

        Returns
        -------
        suggestions : DataFrame
            The factors, and each outcome's `OUTCOME_pred`, `OUTCOME_low` and `OUTCOME_high`.

        Examples
        --------
        >>> model.suggest(1, minimize="yield")["ligand"].tolist()
        ['b']
        """
        check_integer("The number of suggestions", n, minimum=1, maximum=MAX_SUGGESTIONS)
        if isinstance(explore, bool) or not (isinstance(explore, Real) and 0 <= explore < math.inf):
            raise RecomboError(
                f"explore should be a number from 0, such as 1, not {explore!r:.60}."
            )
        outcome, sign = self._objective(maximize, minimize)
        design, allowed = self.stored.design, self.stored.possible
        if possible is not None:
            design, allowed = read_possible_for_outcomes(possible, design)
        model = self._surfaces_for(design)[outcome]
        best = model.fit.combinations[np.argsort(-sign * model.fit.means)[:_BEST_MEASUREMENTS]]
        runs = self.stored.training_combinations
        labels = unmeasured_combinations(design, runs, allowed, best).labels
        if len(labels) < n:
            warn(
                f"Only {len(labels)} possible combination(s) are unmeasured, and not in the table "
                "of runs. To choose among rows of that table, move them to `possible`.",
                stacklevel=2,
            )
        if len(labels):
            labels = choose_batch(model, labels, int(n), sign, float(explore))
        return self._frame(design, labels, DEFAULT_COVERAGE)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Save the model as a folder, for use with `recombo.load` or the command line.

        It holds the mean of every measured combination, so share it only as you would the data.

        Parameters
        ----------
        $path

        Examples
        --------
        >>> model.save("model")
        """
        save_model(check_model_destination(path), self.stored)

    def point_predictions(self, inputs: Any) -> np.ndarray:
        """(rows, outcomes), without the cost of intervals."""
        _, design, labels = self._read(inputs)
        return np.stack([model.predict(labels) for model in self._surfaces_for(design)], axis=1)

    def _read(self, inputs: Any) -> tuple[Source, Design, np.ndarray]:
        if isinstance(inputs, str | os.PathLike) and not self._reads_paths:
            raise paths_forbidden_error("The input is a path")
        table = open_table(inputs, "The table", self.stored.design.schema)
        design, labels = read_combinations(table, self.stored.design)
        self._warn_of_extrapolation(design, labels)
        return Source.from_table(table, None), design, labels

    def _warn_of_extrapolation(self, design: Design, labels: np.ndarray) -> None:
        is_measured = design.is_measured(self._measured)
        for index, (factor, levels) in enumerate(design.schema.factors.items()):
            if quantities := design.quantities[index]:
                known = quantities.values[is_measured[index]]
                asked = quantities.values[labels[:, index]]
                for row in np.flatnonzero((asked < known.min()) | (asked > known.max()))[:1]:
                    warn(
                        f"{factor} {levels[labels[row, index]]} is outside the measured range of "
                        f"{known.min():g} to {known.max():g}, where the intervals may not hold.",
                        stacklevel=4,
                    )

    def _surfaces_for(self, design: Design) -> list[ResponseSurface]:
        if design is self.stored.design:
            return self._surfaces
        return [ResponseSurface(fit, design) for fit in self.stored.outcomes]

    def _frame(self, design: Design, labels: np.ndarray, coverage: float) -> pd.DataFrame:
        """The level names, and each outcome's prediction and interval."""
        columns: Arrays = {}
        for name, model in zip(self.outcomes, self._surfaces_for(design), strict=True):
            _warn_of_weak_intervals(name, model, labels, coverage)
            columns |= model.estimate(labels, coverage).columns(name)
        return combination_frame(design.schema, labels, columns)

    def _objective(self, maximize: Any, minimize: Any) -> tuple[int, int]:
        """The index of the outcome to optimise, and 1 to maximise it or -1 to minimise it."""
        if maximize and minimize:
            raise RecomboError("Give either maximize or minimize.")
        name = maximize or minimize
        sign = -1 if minimize or maximize is False else 1
        if isinstance(name, list | tuple):
            raise RecomboError("maximize and minimize take one outcome, and not a list.")
        if not isinstance(name, str):
            if len(self.outcomes) > 1:
                raise RecomboError(
                    f"Name the outcome to maximize or minimize: {format_names(self.outcomes)}."
                )
            return 0, sign
        names = list(map(normalize_name, self.outcomes))
        if normalize_name(name) not in names:
            raise RecomboError(
                f"{name!r:.60} is not an outcome.{did_you_mean(name, self.outcomes)} The model "
                f"predicts {format_names(self.outcomes)}."
            )
        return names.index(normalize_name(name)), sign


def _warn_of_weak_intervals(
    name: str, model: ResponseSurface, labels: np.ndarray, coverage: float
) -> None:
    fit = model.fit
    if not fit.scale:
        warn(f"Every {name} so far is equal, so only its bounds limit the others.", stacklevel=4)
        return
    kinds = [kind for kind, mask in model.row_kinds(labels).items() if mask.any()]
    if not all(fit.averages[kind].intervals.supports(coverage) for kind in kinds):
        warn(
            f"There are too few measurements of {name} to calibrate a coverage of {coverage:g}, so "
            "the intervals are approximate.",
            stacklevel=4,
        )
