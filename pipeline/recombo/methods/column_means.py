"""Predicts each column's mean in every combination, by a Gaussian process that suits the column.

One gene follows the cell type, another the treatment, and a third both at once. So each column
weighs several priors by how well they explain it, and the columns together say which priors are
common (empirical Bayes). Under each, a hole borrows most from the combinations that resemble it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy import sparse

from recombo.models.additive import Moments, fit_effects, squared_distances

_SHARPNESS, _EFFECTS = (0.3, 1.5), (0.1, 1.0, 10.0)
_INTERACTIONS, _NUGGETS = (0.03, 0.3, 3.0), (0.03, 0.3)
# The share of a level's effect that it has in common with no other level.
_OWN_SHARE = 0.05
# Past so many multiplications for all the priors, only a few are weighed. Looking up one
# factor's part of a covariance costs as much as some hundreds.
_MOST_WORK, _ENTRY_WORK = 2e10, 300
_ROUNDS, _BLOCK_COLUMNS, _LEAST_WEIGHT = 10, 256, 1e-4


@dataclass(frozen=True)
class Seen:
    """The combinations that have rows, and which of them each row is of."""

    combinations: np.ndarray
    which: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, labels: np.ndarray) -> "Seen":
        found, which, counts = np.unique(labels, axis=0, return_inverse=True, return_counts=True)
        return cls(found, which.ravel(), counts)

    def means(self, rows: np.ndarray) -> np.ndarray:
        """Gaps are left out. A combination that has nothing else gets the column's mean."""
        places = (self.which, np.arange(len(rows)))
        members, is_gap = sparse.csr_array((np.ones(len(rows)), places)), np.isnan(rows)
        sums, counts = members @ np.where(is_gap, 0, rows), members @ ~is_gap
        overall = sums.sum(0) / counts.sum(0).clip(min=1)
        return np.where(counts > 0, sums / counts.clip(min=1), overall)

    def effects(self, means: np.ndarray, levels: tuple[int, ...]) -> np.ndarray:
        """The additive model's, a few columns at a time, since it also forms their covariance."""
        centre = means.mean(0)
        blocks = np.array_split(means - centre, -(-means.shape[1] // _BLOCK_COLUMNS), 1)
        parts = (Moments(self.combinations, self.counts, own, np.zeros(0)) for own in blocks)
        return np.hstack([fit_effects(own, levels)[0] for own in parts]) + centre / len(levels)


@dataclass(frozen=True)
class _Prior:
    sharpness: float
    effects: tuple[float, ...]
    interaction: float
    nugget: float

    def covariance(
        self, unlikeness: list[np.ndarray], these: np.ndarray, those: np.ndarray
    ) -> np.ndarray:
        pairs = [(these[:, k, None], those[:, k]) for k in range(len(unlikeness))]
        same = [one == other for one, other in pairs]
        alike = [
            np.exp(-self.sharpness * own)[at] for own, at in zip(unlikeness, pairs, strict=True)
        ]
        # Combinations interact alike if their levels are alike, and more so for each they share.
        shared = np.prod(alike, 0) * (1 + sum(same)) + self.nugget * np.all(same, 0)
        effects = zip(self.effects, same, alike, strict=True)
        alone = sum(size * (_OWN_SHARE * is_same + own) for size, is_same, own in effects)
        return np.asarray(max(_EFFECTS) + alone + self.interaction * shared)


def _priors(factors: int, work: float) -> list[_Prior]:
    """In each, one factor's effect may be larger or smaller than the others'."""
    effects = dict.fromkeys(
        tuple(own if k == odd else rest for k in range(factors))
        for odd, own, rest in product(range(factors), _EFFECTS, _EFFECTS)
    )
    every = [_Prior(*own) for own in product(_SHARPNESS, effects, _INTERACTIONS, _NUGGETS)]
    few = [_Prior(_SHARPNESS[1], (1.0,) * factors, own, _NUGGETS[1]) for own in _INTERACTIONS]
    return every if len(every) * work <= _MOST_WORK else few


def unlikeness_of(effects: np.ndarray, levels: tuple[int, ...]) -> list[np.ndarray]:
    """For each factor, how unlike its levels are. The median is 1."""
    found = []
    for own in np.split(effects, np.cumsum(levels)[:-1]):
        distances = squared_distances(own - own.mean(0), own - own.mean(0))
        np.fill_diagonal(distances, 0)
        found.append(distances / (np.median(distances[distances > 0]) if len(own) > 1 else 1))
    return found


def predicted_means(
    seen: Seen,
    means: np.ndarray,
    noise: np.ndarray,
    unlikeness: list[np.ndarray],
    wanted: np.ndarray,
) -> np.ndarray:
    """`noise` is each column's deviation in one row, about its combination's mean."""
    centre, (count, width) = means.mean(0), means.shape
    scaled = (means - centre) / noise
    # Columns whose means differ far more than their rows do would fit no prior otherwise.
    variances = scaled.var(0)
    size = float(np.median(variances[variances > 0])) if variances.any() else 1.0
    shrinking = np.sqrt(variances / (size * max(_EFFECTS))).clip(min=1)
    scaled /= shrinking
    entries = len(unlikeness) * count * (count + len(wanted))
    priors = _priors(len(unlikeness), count**2 * (count + width) + _ENTRY_WORK * entries)

    def precisions(own: list[_Prior]) -> Iterator[tuple[np.ndarray, float]]:
        for prior in own:
            covariance = prior.covariance(unlikeness, seen.combinations, seen.combinations)
            covariance = size * covariance + np.diag(1 / seen.counts + 1e-6 * size)
            yield np.linalg.inv(covariance), np.linalg.slogdet(covariance)[1]

    fits = [(scaled * (own @ scaled)).sum(0) + volume for own, volume in precisions(priors)]
    found = np.zeros((len(wanted), width))
    for prior, weights in zip(priors, _posteriors(-np.array(fits) / 2), strict=True):
        if (used := weights > _LEAST_WEIGHT).any():
            ((precision, _),) = precisions([prior])
            shared = size * prior.covariance(unlikeness, wanted, seen.combinations)
            found[:, used] += weights[used] * (shared @ (precision @ scaled[:, used]))
    return centre + noise * shrinking * found


def _posteriors(log_likelihoods: np.ndarray) -> np.ndarray:
    """Of each prior (down) for each column (across), by expectation-maximisation."""
    likelihoods, shares = np.exp(log_likelihoods - log_likelihoods.max(0)), np.ones((1, 1))
    for _ in range(_ROUNDS):
        weights = likelihoods * shares
        weights /= weights.sum(0)
        # One made-up column for all the priors keeps a narrow table from settling on one.
        shares = weights.sum(1, keepdims=True) + 1 / len(weights)
    return np.asarray(weights)
