"""Turns the scores of one method, or of several together, into probabilities.

It is fitted on folds, with the rows of seen and of unseen combinations weighing the same. Where it
has a gate, p(combination) = p(its side) · p(combination given its side), and the sides are the
seen combinations and the holes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_expit, log_softmax

from recombo.data.grid import is_among
from recombo.data.schema import evenly_spaced
from recombo.methods.base import Scores
from recombo.methods.grid import Grid

# Scores are first scaled so that the median gap between a row's best two is this.
_GAP = 4.0
# A mislabelled row may cost no more than the logarithm of this.
_FLOOR = 2e-3
# Rows of one combination err alike, so the gate takes them for no more than so many.
_ROWS_A_COMBINATION, _GATE_RIDGE = 10, 0.2
LEAST_SIDE_ROWS, _MOST_SCORES = 10, 400_000


@dataclass(frozen=True)
class Tested:
    """Rows that one fold left out, and what each method made of them."""

    grid: Grid
    labels: np.ndarray
    scores: Mapping[str, Scores]

    @property
    def is_seen(self) -> np.ndarray:
        return is_among(self.labels, self.grid.trained)


@dataclass(frozen=True)
class Calibration:
    members: list[str]
    # Each member's weight among the holes, and among the seen combinations.
    on_holes: list[float]
    on_seen: list[float]
    # The log odds that a row's combination was seen: weights of `_evidence`, then a bias.
    gate: list[float] | None = None

    @classmethod
    def untouched(cls, name: str) -> "Calibration":
        return cls([name], [1.0], [1.0])

    def log_chances(self, scores: Mapping[str, Scores], grid: Grid) -> np.ndarray:
        values = np.stack([scores[name].values for name in self.members], 2)
        if self.gate is None or grid.is_seen.all():
            return grid.normalised(values @ self.on_seen)
        evidence = _evidence([scores[name] for name in self.members], grid)
        odds = (evidence @ self.gate[:-1] + self.gate[-1])[:, None]
        found, seen = np.empty(values.shape[:2]), grid.is_seen
        found[:, seen] = log_softmax(values[:, seen] @ self.on_seen, 1) + log_expit(odds)
        found[:, ~seen] = log_softmax(values[:, ~seen] @ self.on_holes, 1) + log_expit(-odds)
        return found


def calibrate(members: list[str], folds: Sequence[Tested], is_gated: bool) -> Calibration:
    if not sum(len(fold.labels) for fold in folds):
        return Calibration(members, *[[1 / len(members)] * len(members)] * 2)
    grid, seen = folds[0].grid, np.concatenate([fold.is_seen for fold in folds])
    values = np.concatenate([np.stack([f.scores[m].values for m in members], 2) for f in folds])
    places = np.concatenate([grid.places(fold.labels) for fold in folds])
    ranked = np.sort(values[:, grid.blocks[0]], 1)[:, -2:]
    scales = _GAP / (np.median(ranked[:, -1] - ranked[:, 0], 0).clip(min=1e-3))
    values = (values - values.max(1, keepdims=True)) * scales
    counts = np.array([(~seen).sum(), seen.sum()])
    balance = 1 / counts[seen.astype(int)]
    if not (is_gated and grid.is_listed and counts.min() >= LEAST_SIDE_ROWS):
        # Seen rows alone would favour a member that knows nothing else, so all count alike.
        values = values if counts[0] else values.mean(2, keepdims=True)
        weights = _weights(values, places, np.ones(values.shape[:2], bool), balance, grid.blocks)
        weights = (weights * scales * values.shape[2] / len(members)).tolist()
        return Calibration(members, weights, weights)
    is_known = np.concatenate([np.tile(f.grid.is_seen, (len(f.labels), 1)) for f in folds])
    sides = [
        _weights(values[own], places[own], is_known[own] == side, balance[own], grid.blocks)
        * scales
        for side, own in ((False, ~seen), (True, seen))
    ]
    evidence = np.concatenate([_evidence([f.scores[m] for m in members], f.grid) for f in folds])
    return Calibration(
        members,
        sides[0].tolist(),
        sides[1].tolist(),
        _gate(evidence, seen, balance, len(grid.trained)),
    )


def _evidence(members: list[Scores], grid: Grid) -> np.ndarray:
    """What members offer as such, or else how far each one's best seen combination leads."""
    offered = [own.evidence for own in members if own.evidence is not None]
    seen = grid.is_seen
    holes = seen if seen.all() else ~seen
    leads = (own.values[:, seen].max(1) - own.values[:, holes].max(1) for own in members)
    return np.column_stack(offered or list(leads))


def _weights(
    values: np.ndarray,
    places: np.ndarray,
    is_open: np.ndarray,
    balance: np.ndarray,
    blocks: list[slice],
) -> np.ndarray:
    """The members' weights that make the true combinations likeliest among the open ones."""
    kept = evenly_spaced(len(values), max(500, _MOST_SCORES // values.shape[1]))
    values, places, closed = values[kept], places[kept], np.where(is_open[kept], 0, -np.inf)
    rows, shares = np.arange(len(values)), balance[kept] / balance[kept].sum()
    # It keeps the weights finite where validation makes no mistake.
    ridge = 0.05 / len(values)

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        scores, total, slope = (
            values @ weights + closed,
            ridge * weights @ weights,
            2 * ridge * weights,
        )
        for block, place in zip(blocks, places.T, strict=True):
            chances = np.exp(log_softmax(scores[:, block], 1))
            own = chances[rows, place - block.start]
            chances[rows, place - block.start] -= 1
            total -= shares @ np.log(own + _FLOOR)
            chances *= (shares * own / (own + _FLOOR))[:, None]
            slope += chances.ravel() @ values[:, block].reshape(-1, len(weights))
        return total, slope

    count = values.shape[2]
    start, bounds = np.full(count, 0.5 / count), [(1e-3, None)] * count
    return minimize(loss, start, jac=True, bounds=bounds, options={"maxiter": 30}).x


def _gate(
    evidence: np.ndarray, is_seen: np.ndarray, balance: np.ndarray, combinations: int
) -> list[float]:
    """Logistic regression. No weight is negative, so that a few odd folds cannot invert a sign."""
    centre, deviation = evidence.mean(0), evidence.std(0) + 1e-9
    inputs = np.column_stack([(evidence - centre) / deviation, np.ones(len(evidence))])
    shares = balance / balance.sum() * min(len(balance), _ROWS_A_COMBINATION * combinations)
    signs = np.where(is_seen, 1, -1)

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        margins = signs * (inputs @ weights)
        value = _GATE_RIDGE / 2 * weights @ weights - shares @ log_expit(margins)
        return value, _GATE_RIDGE * weights - (shares * signs * expit(-margins)) @ inputs

    bounds = [*[(0, None)] * len(centre), (None, None)]
    weights = minimize(loss, np.zeros(inputs.shape[1]), jac=True, bounds=bounds).x
    slopes = weights[:-1] / deviation
    return [*slopes.tolist(), float(weights[-1] - centre @ slopes)]


def accuracies(calibration: Calibration, folds: Sequence[Tested]) -> dict[str, float | None]:
    """On the folds' rows of unseen and of seen combinations. None where there are none."""
    right, seen = [np.zeros(0, bool)], [np.zeros(0, bool)]
    for fold in folds:
        found = fold.grid.answer(calibration.log_chances(fold.scores, fold.grid)).found
        labels, trained = (own[:, : fold.grid.scored] for own in (fold.labels, fold.grid.trained))
        right.append((found == labels).all(1))
        seen.append(is_among(labels, trained))
    is_right, is_seen = np.concatenate(right), np.concatenate(seen)
    sides = {"unseen": is_right[~is_seen], "seen": is_right[is_seen]}
    return {name: float(own.mean()) if len(own) else None for name, own in sides.items()}
