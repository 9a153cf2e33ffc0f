"""Tunes and scores the prediction of new levels, by leaving levels out of each fold."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import log_softmax

from recombo.data.schema import Samples
from recombo.data.splitting.holdout_split import HoldoutSplit
from recombo.decision.known import NEW_LEVEL, NOT_GIVEN
from recombo.methods.base import TrainingSet
from recombo.methods.grid import Grid
from recombo.methods.mixed_effects import MixedEffects
from recombo.monitoring.adaptation import Adaptation, AdaptationConfig
from recombo.monitoring.new_levels import NewLevelConfig, NewLevelScorer

# The first wins a tie.
_SCALES = (0.3, 0.1, 1.0, 0.03)
_INVERSE_TEMPERATURES = np.geomspace(0.005, 1, 24)
# Two levels must stay, to show how levels differ.
_MIN_LEVELS = 3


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
    model = Adaptation.of(MixedEffects().fit({}, training, "cpu"), grid, AdaptationConfig())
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
