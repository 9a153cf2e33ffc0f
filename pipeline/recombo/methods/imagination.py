"""Draws rows of any combination: its predicted mean, and the scatter of rows that resemble it."""

from dataclasses import dataclass, fields

import numpy as np

from recombo.core.journal import Result
from recombo.methods.column_means import Seen, predicted_means, unlikeness_of
from recombo.methods.column_shapes import Shapes
from recombo.methods.grid import Grid
from recombo.models.additive import design_of

# What a model may store: values for the whole grid, and values and rows of scatter.
_MOST_LISTED_VALUES, _SCATTER_VALUES, _SCATTER_ROWS = 1 << 21, 1 << 20, (100, 2000)
# Means that crowd a floor are predicted as this power, which makes counts nearly symmetric.
_POWER = 2 / 3
# A combination's variance starts from so many rows of the usual one.
_PRIOR_ROWS = 2
_LEAST_DONORS, _DONOR_SHARE, _TYPICAL_ROWS = 30, 0.125, 1024


@dataclass(frozen=True)
class Imagination:
    levels: tuple[int, ...]
    is_listed: bool
    shapes: Shapes
    # A row for each combination, or else for each level, to be summed.
    means: np.ndarray
    log_spreads: np.ndarray
    # Each column's deviation over all rows, and its highest latent mean in a seen combination.
    scale: np.ndarray
    furthest: np.ndarray
    # Some training rows, less their combination's latent mean and over its spread.
    scatter: np.ndarray
    donors: np.ndarray

    @classmethod
    def fit(cls, rows: np.ndarray, labels: np.ndarray, levels: tuple[int, ...]) -> "Imagination":
        rows = rows.reshape(len(rows), -1).astype(np.float32)
        seen, random, width = Seen.of(labels), np.random.default_rng(0), rows.shape[1]
        means, _, deviations = _moments(seen, rows, levels)
        shapes = Shapes.of(rows, means, deviations)
        latent = shapes.latent(rows, random)
        _, centres, spreads = _moments(seen, latent, levels)
        noise = np.sqrt(seen.counts @ np.square(deviations) / len(rows))
        scale = np.sqrt(np.square(noise) + means.var(0))

        grid, logs = Grid(levels, seen.combinations), np.log(spreads)
        is_listed = grid.is_listed and len(grid.every) * width <= _MOST_LISTED_VALUES
        if is_listed:
            unlikeness = unlikeness_of(seen.effects(means / scale, levels), levels)
            widths = predicted_means(seen, logs, np.ones(width), unlikeness, grid.every)
            tables = [
                _listed_means(seen, means, noise, shapes, unlikeness, grid.every),
                widths.clip(logs.min(0), logs.max(0)),
            ]
        else:
            tables = [seen.effects(own, levels) for own in (means, logs)]

        kept = random.permutation(len(rows))[: np.clip(_SCATTER_VALUES // width, *_SCATTER_ROWS)]
        scatter = (latent[kept] - centres[seen.which[kept]]) / spreads[seen.which[kept]]
        is_unknown = np.isnan(scatter) | ~scatter.any(1, keepdims=True)
        scatter[is_unknown] = random.normal(size=is_unknown.sum())
        means, log_spreads, scale, furthest = (
            own.astype(np.float32) for own in (*tables, scale, centres.max(0))
        )
        scatter, donors = scatter.astype(np.float16), labels[kept]
        return cls(levels, is_listed, shapes, means, log_spreads, scale, furthest, scatter, donors)

    def _looked_up(self, table: np.ndarray, combinations: np.ndarray) -> np.ndarray:
        if self.is_listed:
            return table[np.ravel_multi_index(tuple(combinations.T), self.levels)]
        return np.asarray(design_of(combinations, self.levels) @ table, np.float32)

    def __call__(
        self, combination: np.ndarray, count: int, random: np.random.Generator
    ) -> np.ndarray:
        mean, log_spread = (
            self._looked_up(own, combination[None])[0] for own in (self.means, self.log_spreads)
        )
        apart = np.square((self._looked_up(self.means, self.donors) - mean) / self.scale).sum(1)
        nearer = np.sort(apart).searchsorted(apart)
        chances = np.exp(-nearer / max(_LEAST_DONORS, _DONOR_SHARE * len(apart)))
        chances /= chances.sum()
        scatter = self.scatter - np.float32(chances) @ self.scatter
        scatter *= np.exp(log_spread) / np.sqrt(chances @ np.square(scatter)).clip(min=1e-6)

        def offsets(rows: int) -> np.ndarray:
            """Two rows mixed have the covariance of one, and are a copy of neither."""
            first, second = random.choice(len(chances), (2, rows), p=chances)
            angle = random.uniform(np.pi / 12, np.pi / 4, (rows, 1)).astype(np.float32)
            return np.cos(angle) * scatter[first] + np.sin(angle) * scatter[second]

        typical = offsets(_TYPICAL_ROWS)
        return self.shapes.placed(offsets(count), typical - typical.mean(0), mean, self.furthest)

    def stored(self) -> Result:
        arrays = {name: own for name, own in vars(self).items() if isinstance(own, np.ndarray)}
        notes = {"levels": list(self.levels), "is_listed": self.is_listed}
        return Result(arrays | vars(self.shapes), notes)

    @classmethod
    def from_stored(cls, stored: Result) -> "Imagination":
        arrays = dict(stored.arrays)
        shapes = Shapes(**{own.name: arrays.pop(own.name) for own in fields(Shapes)})
        return cls(tuple(stored.notes["levels"]), stored.notes["is_listed"], shapes, **arrays)


def _moments(seen: Seen, rows: np.ndarray, levels: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    """Each combination's mean, the centre of its scatter, and its deviation: never zero."""
    means = centres = seen.means(rows)
    counts = seen.counts[:, None]
    freedom = counts - 1.0
    if np.median(counts) < 2:
        # Lone rows have no scatter about their own mean, but they do about their levels' sum.
        centres = design_of(seen.combinations, levels) @ seen.effects(means, levels)
        freedom = counts * max(1, len(rows) - sum(levels) + len(levels) - 1) / len(rows)
    squares = seen.means(np.square(rows - centres[seen.which])) * counts
    pooled, is_measured = squares.sum(0) / freedom.sum(), freedom[:, 0] > 0
    typical = np.median(squares[is_measured] / freedom[is_measured], 0)
    usual = np.maximum(typical, 1e-3 * pooled) if centres is means else pooled
    variances = (squares + _PRIOR_ROWS * usual) / (freedom + _PRIOR_ROWS)
    return means, centres, np.sqrt(variances + 1e-12 * means.var(0) + 1e-70)


def _listed_means(
    seen: Seen,
    means: np.ndarray,
    noise: np.ndarray,
    shapes: Shapes,
    unlikeness: list[np.ndarray],
    every: np.ndarray,
) -> np.ndarray:
    is_counted = shapes.is_lumpy & (shapes.low == 0) & np.isinf(shapes.high) & means.any(0)
    counted, means, noise = means[:, is_counted], means.copy(), noise.copy()
    means[:, is_counted] = counted**_POWER
    noise[is_counted] *= _POWER * counted.mean(0) ** (_POWER - 1)
    found = predicted_means(seen, means, noise, unlikeness, every)
    found[:, is_counted] = found[:, is_counted].clip(min=0) ** (1 / _POWER)
    return found
