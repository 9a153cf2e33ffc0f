"""A classifier that knows the mean of a seen combination exactly, and that of a hole roughly.

A row of a seen combination differs from that combination's mean by noise alone. A row of a hole
differs from a predicted mean by noise and by an interaction that was never seen. So a row that is
close to no seen mean is likely to be of a hole, however the factors interact.

The stored arrays are:

- `means`, (combinations, features): the Gaussian process's mean of every combination.
- `as_holes`: the same, but each seen combination is predicted from the others alone.
- `tight`, `loose`, `wide`, (features, features): whitening matrices. `tight` is for the noise, and
  `loose` for noise and interaction. `wide` ignores every direction in which means differ, and so
  measures how noisy a row is in itself.
"""

import math

import numpy as np

from recombo.core.journal import Result
from recombo.data.grid import combination_ids
from recombo.methods.base import Method, Options, Scorer, Scores, TrainingSet
from recombo.methods.grid import MAX_ENUMERATED, Grid
from recombo.models.additive import Moments, squared_distances, whitening
from recombo.models.kriging import Kriging
from recombo.models.targets import Target

# A few leave-one-out residuals do not span all the ways in which a hole can differ, so this share
# of the covariance between combinations is added to theirs.
_BETWEEN_SHARE = 0.1
_WIDE_FACTOR = 30


class MixedEffects(Method):
    """Gaussian classifier with one covariance for seen combinations and a wider one for holes."""

    description = "Assigns a row that is close to no seen combination to a missing one."

    def applies_to(self, target: Target, level_counts: tuple[int, ...]) -> bool:
        is_enumerated = math.prod(level_counts) <= MAX_ENUMERATED
        return is_enumerated and super().applies_to(target, level_counts)

    def fit(self, options: Options, training: TrainingSet, device: str) -> Result:
        moments = Moments.of(*training.features())
        grid = Grid(training.rows.schema.level_counts, moments.combinations)
        mirror_ids = combination_ids(training.rows.schema.unordered.canonical(grid.trained))
        kriging = Kriging.of(moments, grid.levels, mirror_ids)
        means = kriging.weights(grid.combinations) @ moments.means
        residuals = kriging.leave_one_out_residuals(moments.means)
        interaction = residuals.T @ residuals / len(residuals)
        as_holes = means.copy()
        as_holes[grid.is_seen] = moments.means - residuals
        arrays = {
            "means": means,
            "as_holes": as_holes,
            "tight": whitening(moments.noise),
            "loose": whitening(
                moments.noise + interaction + _BETWEEN_SHARE * moments.between_covariance
            ),
            "wide": whitening(
                moments.noise + _WIDE_FACTOR * (interaction + moments.between_covariance)
            ),
        }
        return Result({name: array.astype(np.float32) for name, array in arrays.items()})

    def scorer(self, fitted: Result, grid: Grid, device: str, precision: str) -> Scorer:
        arrays = {name: array.astype(float) for name, array in fitted.arrays.items()}
        metrics = [arrays[name] for name in ("tight", "loose", "wide")]
        whitened_means = [arrays["means"] @ metric for metric in metrics]
        is_seen = grid.is_seen
        # A full grid has no hole. Its evidence is never used, but must be finite.
        is_hole = grid.is_hole if grid.hole_count else is_seen
        left_out_means = arrays["as_holes"][is_seen] @ arrays["loose"]
        log_normalisers = np.where(
            is_seen,
            np.log(arrays["tight"].diagonal()).sum(),
            np.log(arrays["loose"].diagonal()).sum(),
        )

        def score(rows: np.ndarray) -> Scores:
            whitened = [rows @ metric for metric in metrics]
            tight, loose, wide = map(squared_distances, whitened, whitened_means)
            # The logarithm gives each row a noise level of its own, as Student's t does.
            log_distances = np.log(np.where(is_seen, tight, loose))
            values = log_normalisers - rows.shape[1] / 2 * log_distances

            nearest_seen = np.where(is_seen, tight, np.inf).argmin(1)
            to_seen = np.log(loose[:, is_seen].min(1))
            to_hole = np.log(loose[:, is_hole].min(1))
            # The sign of these log ratios differs between data sets, so the gate gets both.
            ratios = [
                np.log(tight[:, is_hole].min(1)) - to_hole,
                np.log(tight[:, is_seen].min(1)) - to_seen,
                np.log(squared_distances(whitened[1], left_out_means).min(1)) - to_seen,
                np.log(wide[np.arange(len(rows)), nearest_seen]) - to_seen,
            ]
            return Scores(values, np.stack([to_hole - to_seen, *ratios, *np.negative(ratios)], 1))

        return score
