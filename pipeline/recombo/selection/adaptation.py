"""Decides whether a model adapts, and how far, by adapting to each fold's validation rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from recombo.calibration import Calibration
from recombo.core.journal import Result
from recombo.data.splitting.holdout_split import HoldoutSplit
from recombo.decision.distribution import Distribution
from recombo.methods.base import TrainingSet
from recombo.methods.mixed_effects import MixedEffects
from recombo.monitoring.adaptation import Adaptation, AdaptationConfig, adapt
from recombo.monitoring.drift import FoldRows, fit_drift_reference
from recombo.selection.calibrating import FoldPredictions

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
# A point lost on seen or on unseen combinations counts as so many gained on the others.
_LOSS_WEIGHT = 3
_DRIFT_TRAINING_ROWS = 300


@dataclass(frozen=True)
class ValidationBatch:
    """One fold's validation rows, as a batch to adapt to."""

    initial: Adaptation
    # (rows, combinations), before adapting.
    log_probabilities: np.ndarray
    # (rows, features), in the adaptation's basis.
    whitened: np.ndarray
    fold: FoldPredictions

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


def validation_batches(
    splits: Sequence[HoldoutSplit], folds: Sequence[FoldPredictions], calibration: Calibration
) -> list[ValidationBatch]:
    batches = []
    for split, fold in zip(splits, folds, strict=True):
        fit = MixedEffects().fit({}, TrainingSet(split.train, split.projection), "cpu")
        initial = Adaptation.of(fit, fold.grid, AdaptationConfig())
        inputs = split.validation_rows().inputs
        features = split.projection(inputs) if split.projection else inputs
        distribution = calibration.distribution(fold.scores, fold.grid)
        log_probabilities = distribution.given_labels(fold.labels).log_probabilities
        batches.append(ValidationBatch(initial, log_probabilities, features @ initial.basis, fold))
    return batches


def drift_reference(splits: Sequence[HoldoutSplit], batches: list[ValidationBatch]) -> Result:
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
        reach=_SAFETY_MARGIN * float(np.quantile(distances, 1 - _OUTLIER_SHARE)),
        false_share=_SAFETY_MARGIN * float(is_false_hole.sum() / max(len(is_false_hole), 1)),
    )
    with_holes = [batch for batch in batches if not batch.fold.is_seen.all()]
    if not with_holes:
        return config
    # (weights, folds, 2)
    gains = np.array([[batch.gain(weights) for batch in with_holes] for weights in _WEIGHTS])
    means = gains.mean(1)
    standard_errors = gains.sum(2).std(1) / np.sqrt(max(len(with_holes) - 1, 1))
    lower_bounds = np.where(means < 0, _LOSS_WEIGHT * means, means).sum(1) - standard_errors
    if lower_bounds.max() <= 0:
        return config
    return replace(config, weights=_WEIGHTS[int(lower_bounds.argmax())])
