"""Fitted methods that answer the same rows."""

from dataclasses import dataclass, field

import numpy as np

from recombo.core.journal import Result
from recombo.data.projection import Projection
from recombo.methods import method_named
from recombo.methods.base import Scores
from recombo.methods.grid import Grid


@dataclass(frozen=True)
class Fitted:
    method: str
    result: Result = field(repr=False)


class Committee:
    def __init__(
        self,
        fits: dict[str, Fitted],
        grid: Grid,
        projection: Projection | None,
        device: str = "cpu",
        precision: str = "fp32",
    ) -> None:
        """`projection` is None if the rows that will come are features already."""
        self.grid, self._projection = grid, projection
        self._methods = {name: method_named(fit.method) for name, fit in fits.items()}
        self._scorers = {
            name: method.scorer(fits[name].result, grid, device, precision)
            for name, method in self._methods.items()
        }

    def features(self, rows: np.ndarray) -> np.ndarray:
        return self._projection(rows) if self._projection else rows

    def scores(self, rows: np.ndarray) -> dict[str, Scores]:
        is_needed = any(method.reads_features for method in self._methods.values())
        features = self.features(rows) if is_needed else rows
        return {
            name: score(features if self._methods[name].reads_features else rows)
            for name, score in self._scorers.items()
        }
