"""A classifier that knows the mean of a seen combination exactly, and that of a hole roughly.

A row of a seen combination differs from that combination's mean by noise alone. A row of a hole
differs from a predicted mean by noise and by an interaction that was never seen. So a row that is
close to no seen mean is likely to be of a hole, however the factors interact.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from recombo.data.grid import combination_ids
from recombo.data.order import level_ranks
from recombo.data.projection import Projection, View
from recombo.methods.additive import large_grid_scores
from recombo.methods.base import ClassificationMethod, Scorer, TrainingSet, learnt
from recombo.methods.grid import Grid
from recombo.methods.scores import Distances, Product, Scores, best_holes, decode, row_blocks
from recombo.training.gaussians import Moments, squared_distances, whitening
from recombo.training.kriging import AdditiveKriging, Kriging

# A few leave-one-out residuals do not span all the ways in which a hole can differ, so this share
# of the covariance between combinations is added to theirs.
_BETWEEN_SHARE = 0.1
_WIDE_FACTOR = 30
# The nearest hole is sought among this many.
_HOLE_CANDIDATES = 8


@dataclass(frozen=True)
class KrigedMeans:
    """The means of all combinations, or on a large grid those of the seen and the effects."""

    moments: Moments
    # Both (combinations of `moments`, features). The residuals are leave-one-out. For the
    # leverages, see `AdditiveKriging`.
    seen_means: np.ndarray
    residuals: np.ndarray
    leverages: np.ndarray
    # (listed combinations, features), and each one's index in `moments`, or −1.
    means: np.ndarray
    indices: np.ndarray
    effects: np.ndarray | None
    product: Product | None

    @classmethod
    def of(
        cls, training: TrainingSet, product: Product | None = None, metric: np.ndarray | None = None
    ) -> "KrigedMeans":
        """Kriges what the `product` term leaves of the seen means. See `Kriging` for `metric`."""
        moments, schema = Moments.of(*training.features()), training.rows.schema
        grid = Grid(schema.level_counts, moments.combinations)
        # The sample may have no row of a rare combination, which then counts as a hole here.
        listed = grid.combinations if grid.is_enumerated else Grid.of(training.rows).trained

        def known(combinations: np.ndarray) -> np.ndarray | float:
            return product.code(grid, combinations) @ product.output if product else 0.0

        rest = replace(moments, means=moments.means - known(grid.trained))
        mirror_ids = combination_ids(schema.unordered.canonical(grid.trained))
        arguments, effects = (rest, grid.levels, mirror_ids, level_ranks(schema)), None
        additive = AdditiveKriging.of(*arguments)
        if grid.is_enumerated:
            kriging = Kriging.of(*arguments, metric)
            means = kriging.weights(listed) @ rest.means + known(listed)
            seen_means, residuals = means[grid.is_seen], kriging.leave_one_out_residuals(rest.means)
        else:
            effects, residuals = additive.effects, additive.leave_one_out_residuals
            means = decode(grid, listed, effects, product)
            seen_means = additive.seen_means + known(grid.trained)
        indices, leverages = grid.find_trained(listed), additive.leverages
        return cls(moments, seen_means, residuals, leverages, means, indices, effects, product)

    @cached_property
    def interaction(self) -> np.ndarray:
        """The (features, features) covariance of a hole's true mean around its predicted one."""
        return self.residuals.T @ self.residuals / len(self.residuals)

    def with_seen(self, seen_means: np.ndarray) -> np.ndarray:
        return np.where(self.indices[:, None] >= 0, seen_means[self.indices], self.means)


@dataclass(frozen=True)
class MixedEffects(ClassificationMethod):
    """Gaussian classifier with one covariance for seen combinations and a wider one for holes."""

    description = (
        "A Gaussian classifier that predicts the mean of an unseen combination from similar ones."
    )

    # (combinations, features): the Gaussian process's means. In the second, each seen combination
    # is predicted from the others alone. On a large grid both have only the seen combinations.
    means: np.ndarray = learnt()
    left_out_means: np.ndarray = learnt()
    # On a large grid, the (all levels, features) that add up to the mean of a hole.
    effects: np.ndarray = learnt()
    # (features, features): for the noise, and for noise and interaction. The third ignores every
    # direction in which means differ, and so measures how noisy a row is in itself.
    noise_whitener: np.ndarray = learnt()
    hole_whitener: np.ndarray = learnt()
    residual_whitener: np.ndarray = learnt()
    # On a large grid, what h adds to the effects, if these are the means of g, h and f.
    product: Product | None = learnt()

    def fit(self, training: TrainingSet, device: str) -> Self:
        kriged = KrigedMeans.of(training)
        noise, between = kriged.moments.noise, kriged.moments.between_covariance
        return self.of(kriged, noise, noise + kriged.interaction + _BETWEEN_SHARE * between)

    @classmethod
    def of(cls, kriged: KrigedMeans, of_seen: np.ndarray, of_holes: np.ndarray) -> Self:
        """From the means, and the covariances of a row around that of each kind of combination."""
        moments = kriged.moments
        wide = moments.noise + _WIDE_FACTOR * (kriged.interaction + moments.between_covariance)
        arrays = {
            "means": kriged.with_seen(kriged.seen_means),
            "left_out_means": kriged.with_seen(moments.means - kriged.residuals),
            "noise_whitener": whitening(of_seen),
            "hole_whitener": whitening(of_holes),
            "residual_whitener": whitening(wide),
            **({} if kriged.effects is None else {"effects": kriged.effects}),
        }
        fields: dict[str, Any] = {name: a.astype(np.float32) for name, a in arrays.items()}
        return cls(**fields, product=kriged.product)

    @property
    def whiteners(self) -> list[np.ndarray]:
        return [self.noise_whitener, self.hole_whitener, self.residual_whitener]

    def scorer(self, grid: Grid, device: str, precision: str) -> Scorer:
        return (_enumerated_scorer if grid.is_enumerated else large_grid_scorer)(self, grid)


@dataclass(frozen=True)
class FinetunedMixedEffects(ClassificationMethod):
    """`MixedEffects` on the principal components of the fine-tuned features."""

    description = "mixed_effects, on the features of the fine-tuned encoder."
    is_rival = False
    reads = "finetuned"

    projection: Projection = learnt()
    mixed_effects: MixedEffects = learnt()

    def fit(self, training: TrainingSet, device: str) -> Self:
        features = np.asarray(training.sample().inputs)
        projection = Projection.fit(View(("finetuned",)), features, has_units=False)
        fit = MixedEffects().fit(replace(training, projection=projection), device)
        return replace(self, projection=projection, mixed_effects=fit)

    def scorer(self, grid: Grid, device: str, precision: str) -> Scorer:
        score = self.mixed_effects.scorer(grid, device, precision)
        return lambda rows: score(self.projection(rows))


def _log_normaliser(whitener: np.ndarray) -> float:
    return float(np.log(whitener.diagonal()).sum())


def _enumerated_scorer(fit: MixedEffects, grid: Grid) -> Scorer:
    whiteners = [whitener.astype(float) for whitener in fit.whiteners]
    whitened_means = [fit.means @ whitener for whitener in whiteners]
    is_seen = grid.is_seen
    # A full grid has no hole. Its evidence is never used, but must be finite.
    is_hole = grid.is_hole if grid.hole_count else is_seen
    left_out_means = fit.left_out_means[is_seen] @ whiteners[1]
    log_normalisers = np.where(is_seen, *map(_log_normaliser, whiteners[:2]))

    def score(rows: np.ndarray) -> Scores:
        whitened = [rows @ whitener for whitener in whiteners]
        by_noise, by_hole = map(squared_distances, whitened[:2], whitened_means)
        # The logarithm gives each row a noise level of its own, as Student's t does.
        values = log_normalisers - rows.shape[1] / 2 * np.log(np.where(is_seen, by_noise, by_hole))
        nearest_seen = np.where(is_seen, by_noise, np.inf).argmin(1)
        residuals = whitened[2] - whitened_means[2][nearest_seen]
        evidence = _evidence(
            hole_distance_to_hole=by_hole[:, is_hole].min(1),
            noise_distance_to_hole=by_noise[:, is_hole].min(1),
            hole_distance_to_seen=by_hole[:, is_seen].min(1),
            noise_distance_to_seen=by_noise[:, is_seen].min(1),
            to_left_out=squared_distances(whitened[1], left_out_means).min(1),
            residual_distance_to_seen=np.square(residuals).sum(1).clip(min=1e-6),
        )
        return Scores(values, evidence)

    return score


def large_grid_scorer(fit: MixedEffects, grid: Grid, propose: Scorer | None = None) -> Scorer:
    """`propose` gives level scores that choose the candidates. By default, coordinate ascent."""
    (by_noise, by_hole, by_residual), means = fit.whiteners, fit.means
    noise_means, hole_means = means @ by_noise, means @ by_hole
    left_out_means = fit.left_out_means @ by_hole
    noise_effects, hole_effects = fit.effects @ by_noise, fit.effects @ by_hole
    noise_product, hole_product = (
        fit.product and fit.product.transformed(w) for w in (by_noise, by_hole)
    )
    log_normalisers = np.array([_log_normaliser(by_hole), _log_normaliser(by_noise)])

    def to_seen(rows: np.ndarray) -> np.ndarray:
        within_noise, hole_rows = squared_distances(rows @ by_noise, noise_means), rows @ by_hole
        columns = [
            squared_distances(hole_rows, hole_means).min(1),
            within_noise.min(1),
            squared_distances(hole_rows, left_out_means).min(1),
            np.square((rows - means[within_noise.argmin(1)]) @ by_residual).sum(1).clip(min=1e-6),
        ]
        return np.stack(columns)

    def score(rows: np.ndarray) -> Scores:
        rows = rows.astype(np.float32)
        noise_rows = rows @ by_noise
        distances = Distances(
            rows @ by_hole, hole_effects, noise_rows, noise_means, log_normalisers, hole_product
        )
        scores = (
            replace(propose(rows), distances=distances)
            if propose
            else large_grid_scores(distances, grid)
        )
        holes = best_holes(scores, grid, _HOLE_CANDIDATES)[0]
        # Padding repeats the best hole. Without any, the evidence only has to be finite.
        holes = np.where(holes < 0, holes[:, :1], holes).clip(min=0)
        evidence = _evidence(
            distances.squared(grid, holes).min(1),
            Distances(noise_rows, noise_effects, product=noise_product).squared(grid, holes).min(1),
            *np.hstack([to_seen(rows[block]) for block in row_blocks(len(rows), len(means))]),
        )
        return replace(scores, evidence=evidence)

    return score


def _evidence(
    hole_distance_to_hole: np.ndarray,
    noise_distance_to_hole: np.ndarray,
    hole_distance_to_seen: np.ndarray,
    noise_distance_to_seen: np.ndarray,
    to_left_out: np.ndarray,
    residual_distance_to_seen: np.ndarray,
) -> np.ndarray:
    """The gate's inputs, from squared distances to the nearest mean, under each whitener."""
    # The sign of these log ratios differs between data sets, so the gate gets both.
    ratios = np.log(
        [
            noise_distance_to_hole / hole_distance_to_hole,
            noise_distance_to_seen / hole_distance_to_seen,
            to_left_out / hole_distance_to_seen,
            residual_distance_to_seen / hole_distance_to_seen,
        ]
    )
    return np.stack([np.log(hole_distance_to_hole / hole_distance_to_seen), *ratios, *-ratios], 1)
