"""Fits a `Calibration` on out-of-fold predictions (stacking).

The rows of seen and of unseen combinations weigh the same.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from recombo.calibration import Calibration, gate_inputs
from recombo.data.schema import evenly_spaced
from recombo.methods.grid import Grid
from recombo.methods.member_scores import MemberScores
from recombo.methods.scores import Scores
from recombo.selection.calibration_weights import fit_gate, fit_member_weights

# The gate needs so many rows of seen combinations, and as many of unseen ones.
MIN_ROWS_FOR_GATE = 10
# Scores are first scaled so that this is the median margin between a row's best two.
_MEDIAN_MARGIN = 4.0
# Rows are subsampled so that rows × columns stays below this, on a small and on a large grid.
_MAX_SCORES = 400_000
_MAX_SHORTLIST_SCORES = 150_000
_MIN_ROWS = 500
# Rows of one combination err alike, so for the gate they count as no more than so many.
_EFFECTIVE_ROWS_PER_COMBINATION = 10
# A softmax regression: (rows, columns, members) values, (rows, blocks) targets, allowed columns.
_Problem = tuple[np.ndarray, np.ndarray, np.ndarray]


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


def calibrate(members: list[str], folds: Sequence[FoldPredictions], is_gated: bool) -> Calibration:
    """Fits the members' weights, and the gate if it is wanted and there are rows enough."""
    return fit_calibration(members, [fold.of_members(members) for fold in folds], is_gated)


def fit_calibration(
    members: list[str], folds: Sequence[CalibrationRows], is_gated: bool
) -> Calibration:
    """`calibrate`, for folds that `FoldPredictions.of_members` has prepared."""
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
        weights = fit_member_weights(values, targets, is_allowed, row_weights[rows], blocks)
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
