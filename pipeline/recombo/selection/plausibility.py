"""Learns which holes are plausible, from the combinations that cross-validation left out.

Those are cells that do occur. If the other filled cells tell them from the real holes, the same
pattern should also point to the real holes that will occur.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.optimize import minimize, minimize_scalar
from scipy.special import log_expit

from recombo.data.grid import combination_ids, combination_keys, find_among
from recombo.data.pretrained.weights import EncoderSpec
from recombo.data.schema import Schema
from recombo.decision.distribution import Distribution, log_sum_exp
from recombo.decision.hole_prior import FillPattern, Plausibility
from recombo.execution.backend import Backend
from recombo.execution.embedding import embed_texts
from recombo.methods.grid import Grid

# With fewer filled cells, a pattern among them is more likely the design of an experiment.
_MIN_FILLED = 50
_MIN_LEFT_OUT = 20
# A gain counts if it is so many standard errors above zero.
_MIN_GAIN = 2.0
_MAX_WEIGHT = 3.0
_MAX_BIAS = 20.0
_MAX_COLUMNS = 200
# Each fold's labels and cross-fitted probabilities.
Folds = Sequence[tuple[np.ndarray, Distribution]]
NameVectors = Callable[[], np.ndarray | None]


def is_sparse(grid: Grid) -> bool:
    return grid.is_mostly_holes and len(grid.trained) >= _MIN_FILLED


def level_name_vectors(
    schema: Schema, encoder: EncoderSpec | None, backend: Backend
) -> np.ndarray | None:
    """(all levels, features): a text encoder's features of the levels' names."""
    if encoder is None:
        return None
    names = [name.replace("_", " ") for levels in schema.factors.values() for name in levels]
    return embed_texts(encoder, names, backend).astype(np.float16)


@dataclass(frozen=True)
class _UnseenRows:
    """One fold's rows of left-out combinations, and their likeliest holes."""

    # (rows, holes), and (rows, holes, features). Each row's first hole is its true one.
    log_probabilities: np.ndarray
    features: np.ndarray
    labels: np.ndarray

    @classmethod
    def of(cls, labels: np.ndarray, found: Distribution, pattern: FillPattern) -> "_UnseenRows":
        values = np.where(
            found.grid.find_trained(found.combinations) < 0, found.log_probabilities, -np.inf
        )
        is_true = combination_keys(found.combinations) == combination_keys(labels)[:, None]
        is_true &= values > -np.inf
        rows = is_true.any(1)
        columns = np.argsort(-np.where(is_true, np.inf, values)[rows], 1)[:, :_MAX_COLUMNS]
        combinations = np.broadcast_to(found.combinations, (*values.shape, labels.shape[1]))
        holes = np.take_along_axis(combinations[rows], columns[:, :, None], 1)
        return cls(
            np.take_along_axis(values[rows], columns, 1), pattern.features(holes), labels[rows]
        )

    def log_likelihoods(self, weights: np.ndarray) -> np.ndarray:
        """(rows,): of the true hole among the holes, with the first features weighted so."""
        logits = self.log_probabilities + self.features[:, :, : len(weights)] @ weights
        return np.asarray(logits[:, 0] - log_sum_exp(logits))


def fit_plausibility(folds: Folds, name_vectors: np.ndarray | None) -> Plausibility | None:
    """None unless validation shows a gain. The names are used only if they add a further one."""
    patterns = [FillPattern(d.grid.trained, d.grid.levels, name_vectors) for _, d in folds]
    parts = [_UnseenRows.of(*fold, pattern) for fold, pattern in zip(folds, patterns, strict=True)]
    ids = combination_ids(np.concatenate([part.labels for part in parts]))
    if len(np.unique(ids)) < _MIN_LEFT_OUT:
        return None

    def by_combination(weights: np.ndarray) -> np.ndarray:
        values = np.concatenate([part.log_likelihoods(weights) for part in parts])
        return np.bincount(ids, values) / np.bincount(ids)

    weights = np.zeros(0)
    for count in range(2, parts[0].features.shape[2] + 1):
        bounds = [(0, _MAX_WEIGHT)] * count
        fitted = minimize(lambda w: -by_combination(w).mean(), np.full(count, 0.5), bounds=bounds).x
        gains = by_combination(fitted) - by_combination(weights)
        if gains.mean() > _MIN_GAIN * gains.std() / np.sqrt(len(gains)):
            weights = fitted
    if not len(weights):
        return None

    def plausible(number: int, combinations: np.ndarray) -> np.ndarray:
        return np.asarray(patterns[number].features(combinations)[..., : len(weights)] @ weights)

    return Plausibility(
        weights.tolist(),
        _fit_bias(folds, plausible),
        min(1.0, float(np.exp(_fit_bias(folds, partial(_only_left_out, folds))))),
        name_vectors if len(weights) > 2 else None,
    )


def _only_left_out(folds: Folds, number: int, combinations: np.ndarray) -> np.ndarray:
    """The log weights if the fold's left-out combinations were the only possible holes."""
    labels, distribution = folds[number]
    grid = distribution.grid
    left_out = np.unique(labels[grid.find_trained(labels) < 0], axis=0)
    log_gain = np.log(grid.hole_count / max(len(left_out), 1))
    return np.where(find_among(combinations, left_out) >= 0, log_gain, -np.inf)


def _fit_bias(folds: Folds, log_weights: Callable[[int, np.ndarray], np.ndarray]) -> float:
    """The further log weight for all holes that best tells seen rows from unseen ones."""
    log_odds, is_unseen = [], []
    for number, (labels, distribution) in enumerate(folds):
        combinations, values = distribution.combinations, distribution.log_probabilities
        is_hole = distribution.grid.find_trained(combinations) < 0
        holes = np.where(is_hole, values + log_weights(number, combinations), -np.inf)
        totals = [log_sum_exp(kind) for kind in (holes, np.where(is_hole, -np.inf, values))]
        log_odds.append(np.subtract(*np.clip(totals, -_MAX_BIAS, None)))
        is_unseen.append(distribution.grid.find_trained(labels) < 0)
    odds, unseen = np.concatenate(log_odds), np.concatenate(is_unseen)

    def loss(bias: float) -> float:
        sides = log_expit(odds[unseen] + bias), log_expit(-odds[~unseen] - bias)
        return -sum(float(side.mean()) for side in sides if len(side))

    return float(minimize_scalar(loss, bounds=(-_MAX_BIAS, _MAX_BIAS)).x)
