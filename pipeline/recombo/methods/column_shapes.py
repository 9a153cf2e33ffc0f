"""The values that each column can take, so that imagined rows keep to them.

A smooth column is moved and stretched. A lumpy one (counts, mostly zeros, crowded against a
bound) is drawn through its own quantiles, from a normal score that is moved instead.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, ndtri

# The quantiles lie at evenly spaced normal scores, so that rare values have their place.
_KNOTS, _REACH = 128, 3.7
_LUMP_SHARE, _CEILING_SHARE, _LEAST_TIES = 0.1, 0.02, 3
# Shares and per cents end here, if a column comes close.
_CEILINGS, _CLOSE = (100.0, 1.0), 0.9
_HALVINGS, _PROBES = 14, 256


@dataclass(frozen=True)
class Shapes:
    low: np.ndarray
    high: np.ndarray
    is_whole: np.ndarray
    is_lumpy: np.ndarray
    # (knots, lumpy columns)
    quantiles: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray, means: np.ndarray, deviations: np.ndarray) -> "Shapes":
        """`means` and `deviations` are those of the seen combinations."""
        ordered, counts = np.sort(rows, 0), (~np.isnan(rows)).sum(0)
        ordered[0, counts == 0] = 0

        def at(shares: np.ndarray) -> np.ndarray:
            places = (shares[:, None] * counts).astype(int).clip(0, (counts - 1).clip(min=0))
            return np.take_along_axis(ordered, places, 0)

        def is_common(values: np.ndarray, share: float) -> np.ndarray:
            return np.asarray((rows == values).sum(0) >= (share * counts).clip(min=_LEAST_TIES))

        least, most = at(np.array([0.0, 1.0]))
        low = np.where(is_common(least, _LUMP_SHARE), least, np.where(least >= 0, 0, -np.inf))
        high = np.where(is_common(most, _CEILING_SHARE), most, np.inf)
        for ceiling in _CEILINGS:
            high[(least >= 0) & (most > _CLOSE * ceiling) & (most <= ceiling)] = ceiling
        is_crowded = (np.minimum(means - low, high - means) < 2 * deviations).mean(0) > 0.25
        has_lump = [is_common(own, _LUMP_SHARE) for own in at(np.arange(0, 1, _LUMP_SHARE))]
        is_lumpy = is_crowded | np.any(has_lump, 0) | (least == most)
        quantiles = at(ndtr(np.linspace(-_REACH, _REACH, _KNOTS)))[:, is_lumpy]
        is_whole = ((rows == rows.round()) | np.isnan(rows)).all(0)
        return cls(low, high, is_whole, is_lumpy, quantiles)

    def latent(self, rows: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Lumpy columns become normal scores. Chance orders the rows that tie."""
        found = rows.copy()
        for column in np.flatnonzero(self.is_lumpy):
            order = random.permutation(np.flatnonzero(~np.isnan(rows[:, column])))
            order = order[rows[order, column].argsort(kind="stable")]
            found[order, column] = ndtri((np.arange(len(order)) + 0.5) / len(order))
        return found

    def placed(
        self, offsets: np.ndarray, typical: np.ndarray, mean: np.ndarray, furthest: np.ndarray
    ) -> np.ndarray:
        """Rows with that `mean`, from latent `offsets` about it, of which `typical` are many more.

        A lumpy column that has no ceiling moves no further than `furthest`, and is then scaled up.
        """
        found, lumpy = offsets + mean, self.is_lumpy
        low, wanted = self.low[lumpy], mean[lumpy]
        step = max(1, len(typical) // _PROBES)
        probes = np.sort(typical[:, lumpy], 0)[step // 2 :: step]
        is_open = np.isinf(self.high[lumpy]) & np.isfinite(low)
        under = np.full(len(wanted), -2 * _REACH, np.float32)
        over = np.where(is_open, furthest[lumpy], -under)
        for _ in range(_HALVINGS):
            middle = (under + over) / 2
            is_short = self._values(probes + middle).mean(0, float) < wanted
            under, over = np.where(is_short, middle, under), np.where(is_short, over, middle)
        floor = np.where(is_open, low, 0)
        reached = self._values(probes + over).mean(0) - floor
        is_scaled = is_open & (over == furthest[lumpy]) & (reached > 0)
        gain = np.divide(wanted - floor, reached, np.ones(len(floor)), where=is_scaled)
        found[:, lumpy] = floor + gain.clip(min=1) * (
            self._values(offsets[:, lumpy] + over) - floor
        )
        found[:, self.is_whole] = found[:, self.is_whole].round()
        return found.clip(self.low, self.high).astype(np.float32)

    def _values(self, scores: np.ndarray) -> np.ndarray:
        knots = ((scores + _REACH) * ((_KNOTS - 1) / (2 * _REACH)) + 0.5).clip(0, _KNOTS - 1)
        return np.take_along_axis(self.quantiles, knots.astype(np.intp), 0)
