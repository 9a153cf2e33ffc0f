"""The interface of a method that predicts one outcome from the factors."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from recombo.data.design import Design
from recombo.data.grid import combination_ids
from recombo.methods.base import Method, learnt

# Maps (rows, factors) level indices to (rows,) predictions.
PredictFunction = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True, repr=False)
class CombinationMeans:
    """The training data: one outcome's standardised mean in each measured combination."""

    design: Design
    labels: np.ndarray  # (combinations, factors)
    targets: np.ndarray  # (combinations,)
    counts: np.ndarray  # (combinations,): the number of repeats
    # An outcome is `offset + scale * target`.
    offset: float
    scale: float

    @classmethod
    def of(cls, design: Design, labels: np.ndarray, values: np.ndarray) -> "CombinationMeans":
        ids = combination_ids(labels)
        _, first_rows, counts = np.unique(ids, return_index=True, return_counts=True)
        means = np.bincount(ids, values) / counts
        offset = float(means.mean())
        # A constant outcome gets a scale of zero, so that it is predicted exactly.
        scale = float(means.std()) if np.ptp(means) > 1e-12 * abs(offset) else 0.0
        targets = (means - offset) / scale if scale else np.zeros(len(means))
        return cls(design, labels[first_rows], targets, counts, offset, scale)

    def __len__(self) -> int:
        return len(self.targets)

    def __repr__(self) -> str:
        """A hash of the contents, because the cache key of a fit is built from `repr`."""
        digest = hashlib.sha256(repr((self.design, self.offset, self.scale)).encode())
        for array in (self.labels, self.targets, self.counts):
            digest.update(array.tobytes())
        return f"CombinationMeans({digest.hexdigest()})"

    @property
    def weights(self) -> np.ndarray:
        """Sample weights from 1 to 2. Repeats reduce the noise of a mean, but not model error."""
        return 2 * self.counts / (self.counts + 1)

    @property
    def means(self) -> np.ndarray:
        """`targets` in the outcome's own units."""
        return self.offset + self.scale * self.targets

    def features(self) -> sparse.csr_array:
        return self.design.features(self.labels, self.design.level_counts)


@dataclass(frozen=True)
class RegressionMethod(Method):
    """Predicts an outcome. Subclasses write `fit`, of `CombinationMeans`, and `predictor`."""

    runs_on = "process"

    seed: int = 0
    # The number of levels of each factor in `fit`, for a method whose weights depend on it.
    levels: Sequence[int] = learnt()

    def predictor(self, design: Design) -> PredictFunction:
        """Predicts standardised outcomes. `design` may have further levels than it had in `fit`."""
        raise NotImplementedError
