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
from recombo.model.distribution import NEW_LEVEL, NOT_GIVEN, Distribution
from recombo.model.shifts.adaptation import Adaptation, AdaptationConfig, adapt
from recombo.model.shifts.drift import FoldRows, fit_drift_reference
from recombo.model.shifts.new_levels import NewLevelConfig, NewLevelScorer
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
_DRIFT_TRAINING_ROWS = 300
# The first wins a tie.
_SCALES = (0.3, 0.1, 1.0, 0.03)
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
        batch = cls(initial, log_probabilities, features @ initial.basis, fold)
        return (
            batch if fold.is_seen.all() else replace(batch, gains=list(map(batch.gain, _WEIGHTS)))
        )

    def gain(self, weights: tuple[float, ...]) -> list[float]:
        """What adapting with these weights adds to the accuracy on unseen and on seen rows."""
        before, grid = self.log_probabilities, self.fold.grid
        adapted, _ = adapt(
            replace(self.initial, config=AdaptationConfig(weights)),
            lambda state, shift, is_last: [
                state.sufficient_statistics(before, self.whitened, shift)
            ],
        )
        after = adapted.adapt_log_probabilities(before, self.whitened)
        was_correct, is_correct = (
            grid.is_correct(Distribution.enumerated(grid, values).most_probable(), self.fold.labels)
            for values in (before, after)
        )
        change, is_seen = is_correct.astype(float) - was_correct, self.fold.is_seen
        return [change[rows].sum() / max(rows.sum(), 1) for rows in (~is_seen, is_seen)]


def drift_reference(splits: Sequence[HoldoutSplit], batches: list[ValidationBatch]) -> Arrays:
    validation, training = [], []
    for split, batch in zip(splits, batches, strict=True):
        model, fold = batch.initial, batch.fold
        validation.append(FoldRows(model, fold.grid, batch.whitened, fold.labels))
        rows = TrainingSet(split.train.sample().subsample(_DRIFT_TRAINING_ROWS), split.projection)
        features, labels = rows.features()
        training.append(FoldRows(model, fold.grid, features @ model.basis, labels))
    return fit_drift_reference(validation, training)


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


@dataclass(frozen=True)
class _LeftOutRows:
    """One fold's validation rows of the levels that were left out."""

    factor: int
    # (scales, rows, candidates), and each row's true candidate.
    scores: np.ndarray
    targets: np.ndarray
    # (scales,): the number of rows that have every scored factor right.
    correct_counts: np.ndarray


def tune_new_levels(splits: Sequence[HoldoutSplit]) -> tuple[NewLevelConfig, float | None]:
    """The best configuration, and its cross-fitted accuracy. None if no level can be left out."""
    parts = list(_leave_levels_out(splits))
    if not parts:
        return NewLevelConfig(), None
    counts = np.array([part.correct_counts for part in parts])
    best = int(counts.sum(0).argmax())
    chosen_by_others = (counts.sum(0) - counts).argmax(1)
    correct = counts[np.arange(len(parts)), chosen_by_others].sum()

    def log_likelihood(inverse_temperature: float) -> float:
        return sum(
            np.take_along_axis(
                log_softmax(inverse_temperature * part.scores[best], 1), part.targets[:, None], 1
            ).sum()
            for part in parts
        )

    inverse_temperature = float(max(_INVERSE_TEMPERATURES, key=log_likelihood))
    factors = tuple(sorted({part.factor for part in parts}))
    config = NewLevelConfig(_SCALES[best], inverse_temperature, factors)
    return config, float(correct / sum(len(part.targets) for part in parts))


def _leave_levels_out(splits: Sequence[HoldoutSplit]) -> Iterator[_LeftOutRows]:
    """Each fold leaves out another part of each unscored factor's levels."""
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
                yield _score(TrainingSet(training, split.projection), rows, factor)


def _without_levels(rows: Samples, factor: int, is_left_out: np.ndarray) -> Samples:
    rows = rows.take(~is_left_out[rows.labels[:, factor]])
    name, levels = list(rows.schema.factors.items())[factor]
    factors = {**rows.schema.factors, name: tuple(np.array(levels, object)[~is_left_out])}
    labels = rows.labels.copy()
    labels[:, factor] = (np.cumsum(~is_left_out) - 1)[labels[:, factor]]
    return replace(rows, schema=replace(rows.schema, factors=factors), labels=labels)


def _score(training: TrainingSet, rows: Samples, factor: int) -> _LeftOutRows:
    grid = Grid.of(training.rows)
    model = Adaptation.of(MixedEffects().fit(training, "cpu"), grid, AdaptationConfig())
    features = training.projection(rows.inputs) if training.projection else rows.inputs
    levels = np.where(np.arange(len(grid.levels)) == factor, NEW_LEVEL, NOT_GIVEN)
    whitened = features @ model.basis
    scores = np.stack([NewLevelScorer(model, grid, levels, s)(whitened) for s in _SCALES])
    shape = tuple(np.delete(grid.levels, factor))
    labels = np.delete(rows.labels, factor, 1)
    predicted = [np.stack(np.unravel_index(values.argmax(1), shape), 1) for values in scores]
    correct_counts = np.array([grid.is_correct(p, labels).sum() for p in predicted])
    return _LeftOutRows(
        factor, scores, np.ravel_multi_index(tuple(labels.T), shape), correct_counts
    )
