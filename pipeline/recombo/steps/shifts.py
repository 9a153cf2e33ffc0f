"""Tunes adapting and the prediction of new levels, on each fold's validation rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import log_softmax

from recombo.core.serialization import Arrays
from recombo.data.schema import Samples
from recombo.data.splitting.folds import HoldoutSplit
from recombo.methods.base import TrainingSet
from recombo.methods.grid import Grid
from recombo.methods.mixed_effects import MixedEffects
from recombo.model.calibration import Calibration
from recombo.model.distribution import (
    Distribution,
    keep_factors,
    statistics_key,
    validated_factor_sets,
)
from recombo.model.shifts.adaptation import Adaptation, AdaptationConfig
from recombo.model.shifts.drift import MIN_DRIFT_ROWS, drift_statistics, reference_quantiles
from recombo.model.shifts.new_levels import NewLevelConfig, new_level_scores
from recombo.steps.calibrating import FoldPredictions

# Candidates for `AdaptationConfig.weights`, from a small change to treating a hole almost as seen.
_WEIGHTS = (
    (0.9, 0.05, 0.0),
    (0.85, 0.075, 0.3),
    (0.7, 0.15, 0.0),
    (0.7, 0.15, 0.5),
    (0.5, 0.5, 0.5),
)
# The outlier threshold leaves out this share of validation rows. Thresholds get a safety margin.
_OUTLIER_SHARE = 0.01
_SAFETY_MARGIN = 1.2
# A point lost on seen or on unseen combinations counts as this many gained on the others.
_LOSS_WEIGHT = 3
# The training rows of a fold that its validation rows are compared with.
_DRIFT_ROWS = 300
# `NewLevelConfig.scale`. On real data, choosing it by cross-validation did no better.
_NEW_LEVEL_SCALE = 0.1
_INVERSE_TEMPERATURES = np.geomspace(0.005, 1, 24)
# Two levels must stay, to show how levels differ.
_MIN_LEVELS = 3


@dataclass(frozen=True)
class ValidationBatch:
    """One fold's validation rows, as a batch to adapt to."""

    initial: Adaptation
    # (rows, combinations), before adapting.
    log_probabilities: np.ndarray
    # (rows, features), in the adaptation's basis.
    whitened: np.ndarray
    fold: FoldPredictions
    # The `gain` of each of `_WEIGHTS`, if the fold has holes.
    gains: Sequence[list[float]] = ()
    # For each choice of given factors, the `drift_statistics` of these rows and of training rows.
    drift: Sequence[list[np.ndarray]] = ()

    @classmethod
    def of(
        cls, split: HoldoutSplit, fold: FoldPredictions, calibration: Calibration
    ) -> "ValidationBatch":
        fit = MixedEffects().fit(TrainingSet(split.train, split.projection), "cpu")
        initial = Adaptation.of(fit, fold.grid, AdaptationConfig())
        inputs = split.validation_rows().inputs
        features = split.projection(inputs) if split.projection else inputs
        distribution = calibration.distribution(fold.scores, fold.grid)
        log_probabilities = distribution.given_labels(fold.labels).log_probabilities
        whitened, sample = features @ initial.basis, split.train.sample().subsample(_DRIFT_ROWS)
        training, labels = TrainingSet(sample, split.projection).features()
        parts = ((whitened, fold.labels), (training @ initial.basis, labels))
        drift = [
            [drift_statistics(initial, fold.grid, X, keep_factors(y, factors)) for X, y in parts]
            for factors in validated_factor_sets(fold.grid)
        ]
        batch = cls(initial, log_probabilities, whitened, fold, drift=drift)
        return replace(batch, gains=[] if fold.is_seen.all() else list(map(batch.gain, _WEIGHTS)))

    def gain(self, weights: tuple[float, ...]) -> list[float]:
        """What adapting with these weights adds to the accuracy on unseen and on seen rows."""
        before, grid = self.log_probabilities, self.fold.grid
        rows = [(before, self.whitened)]
        adapted, _, _ = replace(self.initial, config=AdaptationConfig(weights)).fit(rows, rows)
        after = adapted.adapt_log_probabilities(before, self.whitened)
        was_correct, is_correct = (
            grid.is_correct(Distribution.enumerated(grid, values).most_probable(), self.fold.labels)
            for values in (before, after)
        )
        change, is_seen = is_correct.astype(float) - was_correct, self.fold.is_seen
        return [change[mask].sum() / max(mask.sum(), 1) for mask in (~is_seen, is_seen)]


def drift_reference(batches: list[ValidationBatch]) -> Arrays:
    """What `DriftDetector` compares with, for each kind of row and each choice of given factors."""
    is_seen, reference = np.concatenate([batch.fold.is_seen for batch in batches]), {}
    for number, factors in enumerate(validated_factor_sets(batches[0].fold.grid)):
        held_out, fitted = (np.vstack([b.drift[number][k] for b in batches]) for k in (0, 1))
        for kind, mask in (("seen", is_seen), ("unseen", ~is_seen)):
            if mask.sum() >= MIN_DRIFT_ROWS:
                quantiles = reference_quantiles(held_out[mask], fitted)
                reference[statistics_key(kind, factors)] = quantiles
    return reference


def best_config(batches: list[ValidationBatch]) -> AdaptationConfig:
    """The thresholds that the batches suggest, and the weights with a clear gain, if any."""
    distances = np.concatenate(
        [batch.initial.nearest_distance(batch.whitened) for batch in batches]
    )
    is_false_hole = np.concatenate(
        [~b.initial.is_seen[b.log_probabilities.argmax(1)][b.fold.is_seen] for b in batches]
    )
    config = AdaptationConfig(
        max_distance=_SAFETY_MARGIN * float(np.quantile(distances, 1 - _OUTLIER_SHARE)),
        false_positive_rate=_SAFETY_MARGIN
        * float(is_false_hole.sum() / max(len(is_false_hole), 1)),
    )
    with_holes = [batch for batch in batches if batch.gains]
    if not with_holes:
        return config
    # (weights, folds, 2)
    gains = np.stack([batch.gains for batch in with_holes], 1)
    means = gains.mean(1)
    standard_errors = gains.sum(2).std(1) / np.sqrt(max(len(with_holes) - 1, 1))
    lower_bounds = np.where(means < 0, _LOSS_WEIGHT * means, means).sum(1) - standard_errors
    if lower_bounds.max() <= 0:
        return config
    return replace(config, weights=_WEIGHTS[int(lower_bounds.argmax())])


def tune_new_levels(splits: Sequence[HoldoutSplit]) -> tuple[NewLevelConfig, float | None]:
    """The configuration, and the accuracy on levels that were left out, if any could be."""
    log_likelihoods, is_correct, factors = [], [], set()
    for factor, training, rows in _leave_levels_out(splits):
        grid = Grid.of(training.rows)
        model = Adaptation.of(MixedEffects().fit(training, "cpu"), grid, AdaptationConfig())
        features = training.projection(rows.inputs) if training.projection else rows.inputs
        is_new = np.arange(len(grid.levels)) == factor
        _, scores = new_level_scores(model, grid, _NEW_LEVEL_SCALE, features @ model.basis, is_new)
        # The candidates are the combinations of the other factors.
        others = Grid(tuple(np.delete(grid.levels, factor)), grid.trained[:, ~is_new])
        labels = rows.labels[:, ~is_new]
        targets = np.arange(len(rows)), others.column_indices(labels)
        log_likelihoods.append(
            [log_softmax(t * scores, 1)[targets].sum() for t in _INVERSE_TEMPERATURES]
        )
        is_correct.append(grid.is_correct(others.combinations[scores.argmax(1)], labels))
        factors.add(factor)
    if not factors:
        return NewLevelConfig(), None
    inverse_temperature = float(_INVERSE_TEMPERATURES[np.sum(log_likelihoods, 0).argmax()])
    config = NewLevelConfig(_NEW_LEVEL_SCALE, inverse_temperature, tuple(sorted(factors)))
    return config, float(np.concatenate(is_correct).mean())


def _leave_levels_out(splits: Sequence[HoldoutSplit]) -> Iterator[tuple[int, TrainingSet, Samples]]:
    """Yields an unscored factor, a fold without some of its levels, and those levels' rows."""
    for number, split in enumerate(splits):
        schema = split.train.schema
        for factor in range(len(schema.scored.factors), len(schema.factors)):
            count = schema.level_counts[factor]
            part_count = min(max(len(splits), _MIN_LEVELS), count)
            is_left_out = np.arange(count) % part_count == number % part_count
            rows = split.validation_rows()
            rows = rows.take(is_left_out[rows.labels[:, factor]])
            if count >= _MIN_LEVELS and len(rows):
                training = _without_levels(split.train.sample(), factor, is_left_out)
                yield factor, TrainingSet(training, split.projection), rows


def _without_levels(rows: Samples, factor: int, is_left_out: np.ndarray) -> Samples:
    rows = rows.take(~is_left_out[rows.labels[:, factor]])
    name, levels = list(rows.schema.factors.items())[factor]
    factors = {**rows.schema.factors, name: tuple(np.array(levels, object)[~is_left_out])}
    labels = rows.labels.copy()
    labels[:, factor] = (np.cumsum(~is_left_out) - 1)[labels[:, factor]]
    return replace(rows, schema=replace(rows.schema, factors=factors), labels=labels)
