"""A seen combination is known exactly, and a hole only roughly.

A row of a seen combination lies about that combination's own mean, by the noise alone. A row of a
hole lies about a predicted mean, by the noise and by an interaction that was never seen. So a row
that fits no seen mean closely is likely to be of a hole, however the factors interact.
"""

import numpy as np

from recombo.core.journal import Result
from recombo.methods.base import Method, Options, Scorer, Scores, Setting, Training
from recombo.methods.grid import Grid
from recombo.methods.kriging import Kriging
from recombo.models.additive import Moments, squared_distances, whitening

# The few misses that were measured do not span all the ways in which a hole can differ.
_SPREAD_SHARE, _WIDE = 0.1, 30


class MixedEffects(Method):
    def candidates(self, setting: Setting) -> list[Options]:
        return [{}] * (setting.target.uses_labels and setting.is_listed)

    def fit(self, options: Options, training: Training, device: str) -> Result:
        moments = Moments.of(*training.features())
        grid = Grid.of(training.rows.schema, moments.combinations)
        kriging = Kriging.of(moments, grid.levels)
        means, misses = kriging.weights(grid.every) @ moments.means, kriging.misses(moments.means)
        interaction = misses.T @ misses / len(misses)
        as_holes = means.copy()
        as_holes[grid.is_seen] = moments.means - misses
        arrays = {
            "means": means,
            "as_holes": as_holes,
            "tight": whitening(moments.noise),
            "loose": whitening(moments.noise + interaction + _SPREAD_SHARE * moments.spread),
            # It sees only what no combination explains, and so how noisy a row is in itself.
            "wide": whitening(moments.noise + _WIDE * (interaction + moments.spread)),
        }
        return Result({name: array.astype(np.float32) for name, array in arrays.items()})

    def scorer(self, fitted: Result, grid: Grid, device: str, precision: str) -> Scorer:
        stored = {name: array.astype(float) for name, array in fitted.arrays.items()}
        metrics = [stored[name] for name in ("tight", "loose", "wide")]
        points = [stored["means"] @ metric for metric in metrics]
        as_holes, seen = stored["as_holes"][grid.is_seen] @ stored["loose"], grid.is_seen
        holes = seen if seen.all() else ~seen

        # A wider bell is lower.
        narrow, broad = (np.log(own.diagonal()).sum() for own in metrics[:2])
        heights = np.where(seen, narrow, broad)

        def scores(rows: np.ndarray) -> Scores:
            whitened = [rows @ metric for metric in metrics]
            tight, loose, wide = map(squared_distances, whitened, points)
            nearest = np.where(seen, tight, np.inf).argmin(1)
            to_seen, to_hole = (np.log(loose[:, side].min(1)) for side in (seen, holes))
            # Which way these point differs between data sets, so the gate gets both signs.
            unsigned = [
                np.log(tight[:, holes].min(1)) - to_hole,
                np.log(tight[:, seen].min(1)) - to_seen,
                np.log(squared_distances(whitened[1], as_holes).min(1)) - to_seen,
                np.log(wide[np.arange(len(rows)), nearest]) - to_seen,
            ]
            evidence = [to_hole - to_seen, *unsigned, *np.negative(unsigned)]
            # The logarithm lets each row have a noise level of its own, as heavy tails do.
            values = heights - rows.shape[1] / 2 * np.log(np.where(seen, tight, loose))
            return Scores(values, np.stack(evidence, 1))

        return scores
