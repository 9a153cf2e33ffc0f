"""Predicts any combination's mean from the means that were seen, by a Gaussian process.

The prior is the additive model, and beside it an interaction that is shared with the combinations
that keep one level and have like levels otherwise. So a hole borrows most from those that
resemble it. Leaving each mean out in turn chooses how much, and shows how wrong a hole will be.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np

from recombo.models.additive import Moments, fit_effects, squared_distances, whitening

_KERNELS = ((1.0, 1.0), (0.0, 1.0), *product((0.3, 3.0), (1.0, 3.0)), (1.0, 3.0))
_NUGGETS = (0.1, 0.03, 0.3, 1.0)
# Beyond so many combinations, only the first kernel is tried.
_MOST_COMPARED = 300


@dataclass(frozen=True)
class Kriging:
    seen: np.ndarray
    # For each factor, how unlike its levels are; the median is 1.
    unlikeness: list[np.ndarray]
    strength: float
    sharpness: float
    # The variance of the interaction that a combination shares with no other.
    nugget: float
    # The sampling variance of each seen mean.
    doubt: np.ndarray

    @classmethod
    def of(cls, moments: Moments, levels: tuple[int, ...]) -> "Kriging":
        metric = whitening(moments.noise)
        means = (moments.means - moments.means.mean(0)) @ metric
        unlikeness = []
        for effects in np.split(fit_effects(moments, levels)[0] @ metric, np.cumsum(levels)[:-1]):
            distances = squared_distances(effects, effects)
            apart = distances[np.triu_indices(len(effects), 1)]
            unlikeness.append(distances / (np.median(apart) if len(apart) else 1))
        doubt = 2 / (moments.counts * (np.square(means).mean() + 1e-9))
        kernels = _KERNELS if len(means) <= _MOST_COMPARED else _KERNELS[:1]
        candidates = [
            cls(moments.combinations, unlikeness, *kernel, nugget, doubt)
            for kernel, nugget in product(kernels, _NUGGETS)
        ]
        return min(
            candidates, key=lambda own: np.log(np.square(own.misses(means)).sum(1) + 1e-9).mean()
        )

    def covariance(self, these: np.ndarray, those: np.ndarray) -> np.ndarray:
        """Of two sets of combinations, but for the nugget."""
        apart = [own[these[:, k, None], those[:, k]] for k, own in enumerate(self.unlikeness)]
        total, found = sum(apart), np.ones((len(these), len(those)))
        for k, own in enumerate(apart):
            likeness = np.exp(-self.sharpness * (total - own))
            found += (these[:, k, None] == those[:, k]) * (1 + self.strength * likeness)
        return found

    def precision(self) -> np.ndarray:
        own = np.diag(self.nugget + self.doubt)
        return np.linalg.inv(self.covariance(self.seen, self.seen) + own)

    def misses(self, means: np.ndarray) -> np.ndarray:
        """Each seen mean, less what the others predict for it."""
        precision = self.precision()
        return precision @ (means - means.mean(0)) / precision.diagonal()[:, None]

    def weights(self, combinations: np.ndarray) -> np.ndarray:
        """These times the seen means are the means of `combinations`. Each row sums to one."""
        is_own = (combinations[:, None] == self.seen).all(2)
        shared = self.covariance(combinations, self.seen) + self.nugget * is_own
        found = shared @ self.precision()
        return found + (1 - found.sum(1, keepdims=True)) / len(self.seen)
