"""Turns the scores of one method, or of an ensemble, into probabilities.

The weights are fitted on out-of-fold predictions (stacking), with the rows of seen and of unseen
combinations weighing the same. With a *gate*, a logistic regression first says whether a row is of
a seen combination or of a hole, and a softmax then says of which:

    p(combination) = p(seen) · p(combination | seen)    or    p(hole) · p(combination | hole)
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_expit, log_softmax

from recombo.data.grid import is_among
from recombo.data.schema import evenly_spaced
from recombo.methods.base import Scores
from recombo.methods.grid import Grid

# The gate needs so many rows of seen combinations, and as many of unseen ones.
MIN_ROWS_FOR_GATE = 10
# Scores are first scaled so that this is the median margin between a row's best two.
_MEDIAN_MARGIN = 4.0
# Added to a probability in the loss, so that a mislabelled row has a bounded cost.
_PROBABILITY_FLOOR = 2e-3
# Rows are subsampled so that rows × columns stays below _MAX_SCORES.
_MAX_SCORES = 400_000
_MIN_ROWS = 500
# Rows of one combination err alike, so for the gate they count as no more than so many.
_EFFECTIVE_ROWS_PER_COMBINATION = 10
_GATE_PENALTY = 0.2
_MARGIN_KNEE = 3.0


@dataclass(frozen=True)
class FoldPredictions:
    """One fold's validation rows, and each method's scores for them."""

    grid: Grid
    # (rows, factors)
    labels: np.ndarray
    scores: Mapping[str, Scores]
    # (rows,): a number for each row's group, which is the same in every fold.
    groups: np.ndarray

    @property
    def is_seen(self) -> np.ndarray:
        return is_among(self.labels, self.grid.trained)

    def take(self, rows: np.ndarray) -> "FoldPredictions":
        scores = {
            name: Scores(s.values[rows], None if s.evidence is None else s.evidence[rows])
            for name, s in self.scores.items()
        }
        return replace(self, labels=self.labels[rows], scores=scores, groups=self.groups[rows])


@dataclass(frozen=True)
class Calibration:
    """The members of a model, and how their scores combine. model.json stores these fields."""

    members: list[str]
    # Each member's weight (inverse temperature) among the holes, and among seen combinations.
    on_holes: list[float]
    on_seen: list[float]
    # The log odds that a row is of a seen combination: weights of `_gate_inputs`, then a bias.
    gate: list[float] | None = None

    @classmethod
    def identity(cls, name: str) -> "Calibration":
        """A plain softmax of one method's scores."""
        return cls([name], [1.0], [1.0])

    def log_probabilities(self, scores: Mapping[str, Scores], grid: Grid) -> np.ndarray:
        """(rows, columns of the grid)."""
        values = np.stack([scores[name].values for name in self.members], 2)
        if self.gate is None or not grid.hole_count:
            return grid.log_softmax(values @ self.on_seen)
        inputs = _gate_inputs([scores[name] for name in self.members], grid)
        *slopes, bias = self.gate
        # A gate of format 3 has no slopes for the last inputs.
        log_odds = (inputs[:, : len(slopes)] @ slopes + bias)[:, None]
        result = np.full(values.shape[:2], -np.inf)
        seen, holes = grid.is_seen & grid.is_valid, grid.is_hole
        result[:, seen] = log_softmax(values[:, seen] @ self.on_seen, 1) + log_expit(log_odds)
        result[:, holes] = log_softmax(values[:, holes] @ self.on_holes, 1) + log_expit(-log_odds)
        return result


def calibrate(members: list[str], folds: Sequence[FoldPredictions], is_gated: bool) -> Calibration:
    """Fits the members' weights, and the gate if it is wanted and there are rows enough."""
    if not sum(len(fold.labels) for fold in folds):
        equal = [1 / len(members)] * len(members)
        return Calibration(members, equal, equal)
    grid = folds[0].grid
    is_seen = np.concatenate([fold.is_seen for fold in folds])
    targets = np.concatenate([grid.column_indices(fold.labels) for fold in folds])
    values = np.concatenate([np.stack([f.scores[m].values for m in members], 2) for f in folds])
    # Swapped unordered levels have the same score, which would make every margin zero.
    best_two = np.sort(values[:, grid.is_valid if grid.is_enumerated else grid.blocks[0]], 1)[
        :, -2:
    ]
    scales = _MEDIAN_MARGIN / np.median(best_two[:, -1] - best_two[:, 0], 0).clip(min=1e-3)
    values = (values - values.max(1, keepdims=True)) * scales
    counts = np.bincount(is_seen, minlength=2)
    row_weights = 1 / counts[is_seen.astype(int)]

    if not (is_gated and grid.is_enumerated and counts.min() >= MIN_ROWS_FOR_GATE):
        if is_seen.all():
            # Seen rows alone would favour a member that knows nothing else, so all count alike.
            values = values.mean(2, keepdims=True)
        is_allowed = np.broadcast_to(
            grid.is_valid if grid.is_enumerated else True, values.shape[:2]
        )
        weights = _fit_weights(values, targets, is_allowed, row_weights, grid.blocks)
        shared = (weights * scales * values.shape[2] / len(members)).tolist()
        return Calibration(members, shared, shared)

    is_seen_column = np.concatenate([np.tile(f.grid.is_seen, (len(f.labels), 1)) for f in folds])
    is_allowed = (is_seen_column == is_seen[:, None]) & grid.is_valid
    on_holes, on_seen = (
        _fit_weights(values[rows], targets[rows], is_allowed[rows], row_weights[rows], grid.blocks)
        for rows in (~is_seen, is_seen)
    )
    inputs = np.concatenate([_gate_inputs([f.scores[m] for m in members], f.grid) for f in folds])
    effective_rows = min(len(inputs), _EFFECTIVE_ROWS_PER_COMBINATION * len(grid.trained))
    gate = _fit_gate(inputs, is_seen, row_weights / row_weights.sum() * effective_rows)
    return Calibration(members, (on_holes * scales).tolist(), (on_seen * scales).tolist(), gate)


def _gate_inputs(members: list[Scores], grid: Grid) -> np.ndarray:
    """(rows, inputs): the members' `evidence`, and the others' margins for a seen combination.

    A margin is the best seen combination's score minus the best hole's. Margins have heavy tails,
    so they go through arcsinh. Where no member has evidence, they also count as they are.
    """
    is_seen = grid.is_seen
    is_hole = grid.is_hole if grid.hole_count else is_seen
    evidence = [scores.evidence for scores in members if scores.evidence is not None]
    margins = [
        scores.values[:, is_seen].max(1) - scores.values[:, is_hole].max(1)
        for scores in members
        if scores.evidence is None
    ]
    compressed = [np.arcsinh(margin / _MARGIN_KNEE) for margin in margins]
    return np.column_stack([*(evidence or margins), *compressed])


def _fit_weights(
    values: np.ndarray,
    targets: np.ndarray,
    is_allowed: np.ndarray,
    row_weights: np.ndarray,
    blocks: list[slice],
) -> np.ndarray:
    """The members' positive weights that maximise the likelihood of the true combinations.

    `values` is (rows, columns, members), and `targets` (rows, blocks). The softmax of a row runs
    over the columns that `is_allowed` marks.
    """
    sample = evenly_spaced(len(values), max(_MIN_ROWS, _MAX_SCORES // values.shape[1]))
    values, targets = values[sample], targets[sample]
    mask = np.where(is_allowed[sample], 0, -np.inf)
    row_weights = row_weights[sample] / row_weights[sample].sum()
    rows, members = np.arange(len(values)), values.shape[2]
    # This keeps the weights finite where validation makes no mistake.
    penalty = 0.05 / len(values)

    def loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = values @ weights + mask
        loss = penalty * weights @ weights
        gradient = 2 * penalty * weights
        for block, target in zip(blocks, targets.T, strict=True):
            probabilities = np.exp(log_softmax(logits[:, block], 1))
            true_probability = probabilities[rows, target - block.start]
            floored = true_probability + _PROBABILITY_FLOOR
            loss -= row_weights @ np.log(floored)
            probabilities[rows, target - block.start] -= 1
            probabilities *= (row_weights * true_probability / floored)[:, None]
            gradient += probabilities.ravel() @ values[:, block].reshape(-1, members)
        return loss, gradient

    start, bounds = np.full(members, 0.5 / members), [(1e-3, None)] * members
    return minimize(loss_and_gradient, start, jac=True, bounds=bounds, options={"maxiter": 30}).x


def _fit_gate(inputs: np.ndarray, is_seen: np.ndarray, row_weights: np.ndarray) -> list[float]:
    """L2-penalised logistic regression. No slope is negative, so odd folds cannot flip a sign."""
    mean, deviation = inputs.mean(0), inputs.std(0) + 1e-9
    design = np.column_stack([(inputs - mean) / deviation, np.ones(len(inputs))])
    signs = np.where(is_seen, 1, -1)

    def loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        margins = signs * (design @ weights)
        loss = _GATE_PENALTY / 2 * weights @ weights - row_weights @ log_expit(margins)
        return loss, _GATE_PENALTY * weights - (row_weights * signs * expit(-margins)) @ design

    bounds = [*[(0, None)] * len(mean), (None, None)]
    weights = minimize(loss_and_gradient, np.zeros(len(bounds)), jac=True, bounds=bounds).x
    slopes = weights[:-1] / deviation
    return [*slopes.tolist(), float(weights[-1] - mean @ slopes)]
