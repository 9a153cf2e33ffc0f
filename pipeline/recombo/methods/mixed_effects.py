"""A classifier that knows the mean of a seen combination exactly, and that of a hole roughly.

A row of a seen combination differs from that combination's mean by noise alone. A row of a hole
differs from a predicted mean by noise and by an interaction that was never seen. So a row that is
close to no seen mean is likely to be of a hole, however the factors interact.

The stored arrays are:

- `means`, (combinations, features): the Gaussian process's mean of every combination.
- `as_holes`: the same, but each seen combination is predicted from the others alone.
- On a large grid both have only the seen combinations, and `effects`, (all levels, features), add
  up to the mean of a hole.
- `tight`, `loose`, `wide`, (features, features): whitening matrices. `tight` is for the noise, and
  `loose` for noise and interaction. `wide` ignores every direction in which means differ, and so
  measures how noisy a row is in itself.
"""

from dataclasses import replace

import numpy as np

from recombo.core.journal import Arrays, Result
from recombo.data.grid import combination_ids
from recombo.methods.additive import large_grid_scores
from recombo.methods.base import Method, Options, Scorer, Scores, TrainingSet
from recombo.methods.grid import Grid
from recombo.methods.scores import Distances, best_holes, row_blocks
from recombo.models.additive import Moments, design_matrix, squared_distances, whitening
from recombo.models.kriging import AdditiveKriging, Kriging

# A few leave-one-out residuals do not span all the ways in which a hole can differ, so this share
# of the covariance between combinations is added to theirs.
_BETWEEN_SHARE = 0.1
_WIDE_FACTOR = 30
# The nearest hole is sought among so many.
_HOLE_CANDIDATES = 8


class MixedEffects(Method):
    """Gaussian classifier with one covariance for seen combinations and a wider one for holes."""

    description = (
        "A Gaussian classifier that predicts the mean of an unseen combination from similar ones."
    )

    def fit(self, options: Options, training: TrainingSet, device: str) -> Result:
        moments = Moments.of(*training.features())
        grid = Grid(training.rows.schema.level_counts, moments.combinations)
        mirror_ids = combination_ids(training.rows.schema.unordered.canonical(grid.trained))
        if grid.is_enumerated:
            kriging = Kriging.of(moments, grid.levels, mirror_ids)
            means = kriging.weights(grid.combinations) @ moments.means
            residuals = kriging.leave_one_out_residuals(moments.means)
            arrays = {"means": means, "as_holes": means.copy()}
            arrays["as_holes"][grid.is_seen] = moments.means - residuals
        else:
            additive = AdditiveKriging.of(moments, grid.levels, mirror_ids)
            residuals = additive.leave_one_out_residuals
            arrays = {
                "effects": additive.effects,
                "means": additive.seen_means,
                "as_holes": moments.means - residuals,
            }
        interaction, between = residuals.T @ residuals / len(residuals), moments.between_covariance
        arrays |= {
            "tight": whitening(moments.noise),
            "loose": whitening(moments.noise + interaction + _BETWEEN_SHARE * between),
            "wide": whitening(moments.noise + _WIDE_FACTOR * (interaction + between)),
        }
        # A fit in memory may have sampled no row of a rare combination.
        if not grid.is_enumerated:
            arrays |= _for_every_seen(arrays, grid, Grid.of(training.rows).trained)
        return Result({name: array.astype(np.float32) for name, array in arrays.items()})

    def scorer(self, fitted: Result, grid: Grid, device: str, precision: str) -> Scorer:
        if grid.is_enumerated:
            return _enumerated_scorer({k: v.astype(float) for k, v in fitted.arrays.items()}, grid)
        return _large_grid_scorer(fitted.arrays, grid)


def _for_every_seen(arrays: Arrays, sampled: Grid, trained: np.ndarray) -> Arrays:
    """`means` and `as_holes` for all of `trained`. One that was not sampled is purely additive."""
    indices = sampled.find_trained(trained)
    additive = design_matrix(trained, sampled.levels) @ arrays["effects"]
    return {
        name: np.where(indices[:, None] >= 0, arrays[name][indices], additive)
        for name in ("means", "as_holes")
    }


def _log_normaliser(metric: np.ndarray) -> float:
    return float(np.log(metric.diagonal()).sum())


def _enumerated_scorer(arrays: Arrays, grid: Grid) -> Scorer:
    metrics = [arrays[name] for name in ("tight", "loose", "wide")]
    whitened_means = [arrays["means"] @ metric for metric in metrics]
    is_seen = grid.is_seen
    # A full grid has no hole. Its evidence is never used, but must be finite.
    is_hole = grid.is_hole if grid.hole_count else is_seen
    left_out_means = arrays["as_holes"][is_seen] @ arrays["loose"]
    log_normalisers = np.where(is_seen, *map(_log_normaliser, metrics[:2]))

    def score(rows: np.ndarray) -> Scores:
        whitened = [rows @ metric for metric in metrics]
        tight, loose, wide = map(squared_distances, whitened, whitened_means)
        # The logarithm gives each row a noise level of its own, as Student's t does.
        values = log_normalisers - rows.shape[1] / 2 * np.log(np.where(is_seen, tight, loose))
        nearest_seen = np.where(is_seen, tight, np.inf).argmin(1)
        evidence = _evidence(
            loose_to_hole=loose[:, is_hole].min(1),
            tight_to_hole=tight[:, is_hole].min(1),
            loose_to_seen=loose[:, is_seen].min(1),
            tight_to_seen=tight[:, is_seen].min(1),
            to_left_out=squared_distances(whitened[1], left_out_means).min(1),
            wide_to_seen=wide[np.arange(len(rows)), nearest_seen],
        )
        return Scores(values, evidence)

    return score


def _large_grid_scorer(arrays: Arrays, grid: Grid) -> Scorer:
    tight, loose, wide, means = (arrays[name] for name in ("tight", "loose", "wide", "means"))
    tight_means, loose_means = means @ tight, means @ loose
    left_out_means = arrays["as_holes"] @ loose
    tight_effects, loose_effects = arrays["effects"] @ tight, arrays["effects"] @ loose
    log_normalisers = np.array([_log_normaliser(loose), _log_normaliser(tight)])

    def to_seen(rows: np.ndarray) -> np.ndarray:
        within_noise, loose_rows = squared_distances(rows @ tight, tight_means), rows @ loose
        columns = [
            squared_distances(loose_rows, loose_means).min(1),
            within_noise.min(1),
            squared_distances(loose_rows, left_out_means).min(1),
            np.square((rows - means[within_noise.argmin(1)]) @ wide).sum(1).clip(min=1e-6),
        ]
        return np.stack(columns)

    def score(rows: np.ndarray) -> Scores:
        rows = rows.astype(np.float32)
        tight_rows = rows @ tight
        distances = Distances(rows @ loose, loose_effects, tight_rows, tight_means, log_normalisers)
        scores = large_grid_scores(distances, grid)
        holes = best_holes(scores, grid, _HOLE_CANDIDATES)[0]
        # Padding repeats the best hole. Without any, the evidence only has to be finite.
        holes = np.where(holes < 0, holes[:, :1], holes).clip(min=0)
        evidence = _evidence(
            distances.squared(grid, holes).min(1),
            Distances(tight_rows, tight_effects).squared(grid, holes).min(1),
            *np.hstack([to_seen(rows[block]) for block in row_blocks(len(rows), len(means))]),
        )
        return replace(scores, evidence=evidence)

    return score


def _evidence(
    loose_to_hole: np.ndarray,
    tight_to_hole: np.ndarray,
    loose_to_seen: np.ndarray,
    tight_to_seen: np.ndarray,
    to_left_out: np.ndarray,
    wide_to_seen: np.ndarray,
) -> np.ndarray:
    """The gate's inputs, from each row's squared distances to the nearest mean of a kind."""
    # The sign of these log ratios differs between data sets, so the gate gets both.
    ratios = np.log(
        [
            tight_to_hole / loose_to_hole,
            tight_to_seen / loose_to_seen,
            to_left_out / loose_to_seen,
            wide_to_seen / loose_to_seen,
        ]
    )
    return np.stack([np.log(loose_to_hole / loose_to_seen), *ratios, *-ratios], 1)
