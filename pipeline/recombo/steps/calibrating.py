"""Fits a `Calibration` on out-of-fold predictions (stacking).

The rows of seen and of unseen combinations weigh the same.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_expit

from recombo.core.serialization import Storable
from recombo.data.grid import combination_keys
from recombo.data.schema import evenly_spaced
from recombo.methods.grid import Grid
from recombo.methods.scores import MemberScores, Scores
from recombo.model.calibration import Calibration, gate_inputs
from recombo.model.distribution import Distribution

# The gate needs this many rows of seen combinations, and as many of unseen ones.
MIN_ROWS_FOR_GATE = 10
# Scores are first scaled so that this is the median margin between a row's best two.
_MEDIAN_MARGIN = 4.0
# Rows are subsampled so that rows × columns stays below this, on a small and on a large grid.
_MAX_SCORES = 400_000
_MAX_SHORTLIST_SCORES = 150_000
_MIN_ROWS = 500
# Rows of one combination err alike, so for the gate they count as no more than this many.
_EFFECTIVE_ROWS_PER_COMBINATION = 10
# A softmax regression: (rows, columns, members) values, (rows, blocks) targets, allowed columns.
_Problem = tuple[np.ndarray, np.ndarray, np.ndarray]
# Added to a probability in the loss, so that a mislabelled row has a bounded cost.
_PROBABILITY_FLOOR = 2e-3
# Below this, exp is slow and its result negligible.
_MIN_LOGIT = -100.0
_GATE_PENALTY = 0.2
# These members can be sure and wrong on a whole hole, and the folds have only a few holes to show
# it, however many rows those have. So among holes, their weights get a ridge penalty for each hole.
_AUXILIARY_MEMBERS = ("encoder_only", "seen_softmax", "additive", "plain")
_AUXILIARY_PENALTY = 1.0
# The accuracy on "unseen" and on "seen" combinations. None where there are no such rows.
Accuracies = dict[str, float | None]


@dataclass(frozen=True)
class FoldPredictions(Storable):
    """One fold's validation rows, and each method's scores for them."""

    grid: Grid
    # (rows, factors)
    labels: np.ndarray
    scores: Mapping[str, Scores]
    # (rows,): a number for each row's group, which is the same in every fold.
    groups: np.ndarray

    @property
    def is_seen(self) -> np.ndarray:
        return self.grid.find_trained(self.labels) >= 0

    def of_members(self, members: list[str]) -> "CalibrationRows":
        scores = MemberScores.of([self.scores[name] for name in members], self.grid)
        # Swapped unordered levels have the same score, which would make every margin zero.
        valid = np.where(scores.is_valid[:, :, None], scores.values, scores.values.min(1)[:, None])
        best_two = np.partition(valid, max(valid.shape[1] - 2, 0), axis=1)[:, -2:]
        columns, inputs = scores.columns_of(self.labels), gate_inputs(scores)
        return CalibrationRows(
            scores,
            self.labels,
            self.groups,
            self.is_seen,
            columns,
            np.ptp(best_two, axis=1),
            inputs,
        )


@dataclass(frozen=True)
class CalibrationRows:
    """A fold's rows, with all that calibrating one set of members reads."""

    scores: MemberScores
    labels: np.ndarray
    groups: np.ndarray
    is_seen: np.ndarray
    # (rows,): the true column, or −1 if it is not shortlisted.
    targets: np.ndarray
    # (rows, members): the best score minus the second best.
    margins: np.ndarray
    gate_inputs: np.ndarray

    def take(self, rows: np.ndarray) -> "CalibrationRows":
        _, *arrays = vars(self).values()
        return CalibrationRows(self.scores.take(rows), *(array[rows] for array in arrays))


def fit_calibration(
    members: list[str], folds: Sequence[CalibrationRows], is_gated: bool
) -> Calibration:
    """Fits the members' weights, and the gate if it is wanted and there are rows enough."""
    if not sum(len(fold.labels) for fold in folds):
        equal = [1 / len(members)] * len(members)
        return Calibration(members, equal, equal, None, equal)
    grid = folds[0].scores.grid
    is_seen = np.concatenate([fold.is_seen for fold in folds])
    is_listed = np.concatenate([fold.targets for fold in folds]) >= 0
    margins = np.concatenate([fold.margins for fold in folds])
    scales = _MEDIAN_MARGIN / np.median(margins, 0).clip(min=1e-3)
    counts = np.bincount(is_seen, minlength=2)
    row_weights = 1 / counts[is_seen.astype(int)]
    keys = np.concatenate([combination_keys(fold.labels) for fold in folds])
    is_auxiliary = np.isin(members, _AUXILIARY_MEMBERS)
    max_scores = _MAX_SCORES if grid.is_enumerated else _MAX_SHORTLIST_SCORES

    def fit(
        is_used: np.ndarray, problem: Callable[[CalibrationRows], _Problem], columns: int
    ) -> list[float]:
        rows = np.flatnonzero(is_used)
        rows = rows[evenly_spaced(len(rows), max(_MIN_ROWS, max_scores // columns))]
        values, targets, is_allowed = _gather(folds, rows, problem)
        values = (values - values.max(1, keepdims=True)) * scales
        if is_seen.all():
            # Seen rows alone would favour a member that knows nothing else, so all count alike.
            values = values.mean(2, keepdims=True)
        blocks = grid.blocks if problem is _by_level else [slice(0, None)]
        # This keeps the weights finite where validation makes no mistake.
        penalties = np.full(values.shape[2], 0.05 / len(rows))
        if not (is_seen[rows].any() or is_auxiliary.all()):
            penalties += is_auxiliary * _AUXILIARY_PENALTY / len(np.unique(keys[rows]))
        weights = fit_member_weights(
            values, targets, is_allowed, row_weights[rows], blocks, penalties
        )
        return list((weights * scales * values.shape[2] / len(members)).tolist())

    on_levels = None
    if not grid.is_enumerated:
        on_levels = fit(np.ones_like(is_seen), _by_level, sum(grid.levels))

    def fit_columns(
        is_used: np.ndarray, problem: Callable[[CalibrationRows], _Problem]
    ) -> list[float]:
        # Where few true combinations are shortlisted, the levels tell the weights better.
        if on_levels and (is_used & is_listed).sum() < MIN_ROWS_FOR_GATE:
            return on_levels
        return fit(is_used & is_listed, problem, folds[0].scores.values.shape[1])

    if not (is_gated and counts.min() >= MIN_ROWS_FOR_GATE):
        shared = fit_columns(np.ones_like(is_seen), _among_all)
        return Calibration(members, shared, shared, None, on_levels)
    on_holes, on_seen = (fit_columns(rows, _within_kind) for rows in (~is_seen, is_seen))
    inputs = np.concatenate([fold.gate_inputs for fold in folds])
    effective_rows = min(len(inputs), _EFFECTIVE_ROWS_PER_COMBINATION * len(grid.trained))
    gate = fit_gate(inputs, is_seen, row_weights / row_weights.sum() * effective_rows)
    return Calibration(members, on_holes, on_seen, gate, on_levels)


def _among_all(rows: CalibrationRows) -> _Problem:
    return rows.scores.values, rows.targets[:, None], rows.scores.is_valid


def _within_kind(rows: CalibrationRows) -> _Problem:
    is_own_kind = rows.scores.is_seen == rows.is_seen[:, None]
    return rows.scores.values, rows.targets[:, None], rows.scores.is_valid & is_own_kind


def _by_level(rows: CalibrationRows) -> _Problem:
    assert rows.scores.level_values is not None
    starts = [block.start for block in rows.scores.grid.blocks]
    return rows.scores.level_values, rows.labels + starts, np.ones((1, 1), bool)


def _gather(
    folds: Sequence[CalibrationRows],
    rows: np.ndarray,
    problem: Callable[[CalibrationRows], _Problem],
) -> _Problem:
    """One problem from the `rows`, which count through the folds. Shortlists are padded."""
    starts = np.cumsum([0, *(len(fold.labels) for fold in folds)])
    parts = [
        problem(fold.take(rows[(start <= rows) & (rows < stop)] - start))
        for fold, start, stop in zip(folds, starts, starts[1:], strict=False)
    ]
    width = max(values.shape[1] for values, _, _ in parts)
    padded = []
    for values, targets, is_allowed in parts:
        padding = ((0, 0), (0, width - values.shape[1]))
        is_allowed = np.pad(np.broadcast_to(is_allowed, values.shape[:2]), padding)
        padded.append((np.pad(values, (*padding, (0, 0)), "edge"), targets, is_allowed))
    values, targets, is_allowed = map(np.concatenate, zip(*padded, strict=True))
    return values, targets, is_allowed


def fit_member_weights(
    values: np.ndarray,
    targets: np.ndarray,
    is_allowed: np.ndarray,
    row_weights: np.ndarray,
    blocks: list[slice],
    penalties: np.ndarray,
) -> np.ndarray:
    """The members' positive weights that maximise the likelihood of the true combinations.

    `values` is (rows, columns, members), and `targets` (rows, blocks). The softmax of a row runs
    over the columns that `is_allowed` marks. Each member has its own L2 penalty.
    """
    row_weights = row_weights / row_weights.sum()
    rows, members = np.arange(len(values)), values.shape[2]
    by_member = np.ascontiguousarray(np.moveaxis(values, 2, 0), float).reshape(members, -1)
    mask = np.where(is_allowed, 0, -np.inf)

    def loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        loss = penalties @ np.square(weights)
        # The logits become their own gradient, in place.
        logits = np.dot(weights, by_member).reshape(mask.shape)
        logits += mask
        for block, target in zip(blocks, targets.T, strict=True):
            part, true_column = logits[:, block], (rows, target - block.start)
            part -= part.max(1, keepdims=True)
            np.exp(part.clip(min=_MIN_LOGIT, out=part), out=part)
            totals = part.sum(1)
            true_probability = part[true_column] / totals
            floored = true_probability + _PROBABILITY_FLOOR
            loss -= row_weights @ np.log(floored)
            part[true_column] -= totals
            part *= (row_weights * true_probability / floored / totals)[:, None]
        return loss, 2 * penalties * weights + by_member @ logits.ravel()

    start, bounds = np.full(members, 0.5 / members), [(1e-3, None)] * members
    return minimize(loss_and_gradient, start, jac=True, bounds=bounds, options={"maxiter": 30}).x


def fit_gate(inputs: np.ndarray, is_seen: np.ndarray, row_weights: np.ndarray) -> list[float]:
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


def join_folds(by_method: Iterable[Sequence[FoldPredictions]]) -> list[FoldPredictions]:
    """The folds in which every method was scored, each with the scores of all."""
    return [
        replace(folds[0], scores={name: s for fold in folds for name, s in fold.scores.items()})
        for folds in zip(*by_method, strict=False)
    ]


def validation_scores(
    members: list[str], folds: Sequence[FoldPredictions], is_gated: bool
) -> Accuracies:
    """The accuracy of these members together, on rows that had no part in their calibration."""
    return accuracies(cross_fitted(members, folds, is_gated))


def accuracies(folds: Iterable[tuple[np.ndarray, Distribution]]) -> Accuracies:
    correct: dict[str, list[bool]] = {"unseen": [], "seen": []}
    for labels, distribution in folds:
        grid, predicted = distribution.grid, distribution.given_labels(labels).most_probable()
        is_correct, is_seen = grid.is_correct(predicted, labels), grid.has_seen(labels)
        correct["unseen"] += is_correct[~is_seen].tolist()
        correct["seen"] += is_correct[is_seen].tolist()
    return {name: float(np.mean(rows)) if rows else None for name, rows in correct.items()}


def cross_fitted(
    members: list[str], folds: Sequence[FoldPredictions], is_gated: bool
) -> Iterator[tuple[np.ndarray, Distribution]]:
    """Each fold's labels and probabilities, calibrated on the other folds alone."""
    return cross_fit(members, [fold.of_members(members) for fold in folds], is_gated)


def cross_fit(
    members: list[str], folds: Sequence[CalibrationRows], is_gated: bool
) -> Iterator[tuple[np.ndarray, Distribution]]:
    for fold, others in _leave_one_out(folds):
        yield fold.labels, fit_calibration(members, others, is_gated).apply(fold.scores)


def _leave_one_out(
    folds: Sequence[CalibrationRows],
) -> Iterator[tuple[CalibrationRows, list[CalibrationRows]]]:
    """Each fold with the others, less the rows of its own groups. A single fold is cut in two."""
    if len(folds) == 1:
        folds = [folds[0].take(folds[0].groups % 2 == half) for half in (0, 1)]
    for fold in folds:
        # A row can be unseen in one fold, and set aside as a seen row in another.
        others = [other.take(~np.isin(other.groups, fold.groups)) for other in folds]
        if len(fold.labels):
            yield fold, [other for other in others if len(other.labels)]
