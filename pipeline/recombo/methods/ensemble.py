"""Several fitted methods that score the same rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from recombo.core.journal import Result
from recombo.data.projection import Projection
from recombo.methods import get_method
from recombo.methods.base import Scores
from recombo.methods.grid import Grid


@dataclass(frozen=True)
class FittedMethod:
    """A method's name in the registry, and what its `fit` returned."""

    method: str
    result: Result = field(repr=False)

    def with_variants(self, name: str) -> dict[str, "FittedMethod"]:
        """This fit under `name`, followed by the other ways to predict with it."""
        results = {name: self.result, **get_method(self.method).variants(self.result)}
        return {key: FittedMethod(self.method, result) for key, result in results.items()}


class Ensemble:
    """Scores rows, as the networks read them, with each member. `Calibration` combines them."""

    def __init__(
        self,
        fits: Mapping[str, FittedMethod],
        grid: Grid,
        projection: Projection | None,
        device: str = "cpu",
        precision: str = "fp32",
    ) -> None:
        """`projection` is None if the rows will be features already."""
        self.grid = grid
        self._projection = projection
        self._methods = {name: get_method(fit.method) for name, fit in fits.items()}
        self._scorers = {
            name: method.scorer(fits[name].result, grid, device, precision)
            for name, method in self._methods.items()
        }

    def features(self, rows: np.ndarray) -> np.ndarray:
        return self._projection(rows) if self._projection else rows

    def scores(self, rows: np.ndarray, finetuned: np.ndarray | None = None) -> dict[str, Scores]:
        """`finetuned` has the same rows' fine-tuned features, if any member reads those."""
        needs_features = any(method.reads_features for method in self._methods.values())
        features = self.features(rows) if needs_features else rows
        scores = {}
        for name, method in self._methods.items():
            inputs = features if method.reads_features else rows
            if method.reads_finetuned:
                assert finetuned is not None
                inputs = finetuned.astype(np.float32)
            scores[name] = self._scorers[name](inputs)
        return scores
