"""Which combinations can occur, as the user's `possible` table says."""

from dataclasses import dataclass

import numpy as np

from recombo.core.journal import Result
from recombo.data.grid import is_among


@dataclass(frozen=True)
class Possible:
    """The allowed combinations of some of the factors. Any level of the others goes with them."""

    factors: tuple[int, ...]
    combinations: np.ndarray  # (combinations, len(factors)) of level indices

    def allows(self, labels: np.ndarray) -> np.ndarray:
        """A mask over the (rows, all factors) `labels`."""
        return is_among(labels[:, self.factors], self.combinations)

    def stored(self) -> Result:
        return Result({"combinations": self.combinations}, list(self.factors))

    @classmethod
    def from_stored(cls, stored: Result) -> "Possible":
        return cls(tuple(stored.notes), stored.arrays["combinations"])
