"""Lists the holes of a set of rows, and estimates the accuracy on each."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import softmax, stdtrit

from recombo.calibration import Calibration
from recombo.core.journal import Result
from recombo.core.record import Progress
from recombo.data.holes import find_holes
from recombo.data.possible import Possible
from recombo.data.schema import Samples
from recombo.data.shards import Shards
from recombo.data.splitting.folds import MIN_COMBINATION_PARTS, HoldoutSplit
from recombo.decision.hole_prior import HolePrior, Plausibility
from recombo.decision.known import keep_factors
from recombo.execution.backend import Backend, Call
from recombo.methods import get_method
from recombo.methods.base import Options, TrainingSet
from recombo.methods.ensemble import Ensemble, FittedMethod
from recombo.methods.grid import Grid
from recombo.models.gaussian_process import GaussianProcess
from recombo.selection.calibrating import calibrate, fold_predictions
from recombo.selection.choice import Selection
from recombo.selection.cross_validation import fit_method
from recombo.selection.features import Features

COVERAGE = 0.9
MIN_COMBINATIONS = 3
_MAX_COMBINATIONS = 1000
# Candidates for the variance of a level's effect, as a share of a combination's own variance.
_LEVEL_VARIANCE_SHARES = (0.03, 0.1, 0.3, 1.0)
# Real holes are no random draw of the grid, so this much uncertainty about their mean remains.
_SYSTEMATIC_DEVIATION = 0.025
# All holes share one fitted model, so their errors average out less than the process assumes. On
# real data, the squared error of their mean is twice its predicted variance.
_MEAN_VARIANCE_INFLATION = 2.0
# More folds than selection has, so that each lacks little more than the real holes.
_FOLD_MULTIPLE = 3
_ESTIMATES = ("expected", "low", "high")


@dataclass(frozen=True)
class LeftOut:
    """Combinations that cross-validation left out, with their numbers of rows and accuracy."""

    combinations: np.ndarray
    rows: np.ndarray
    accuracy: np.ndarray


@dataclass(frozen=True)
class Forecast:
    """Expected accuracy, low and high: (holes, 3) for each hole, and (3,) for their mean."""

    each: np.ndarray
    overall: np.ndarray


def forecast(left_out: LeftOut, holes: np.ndarray) -> Forecast:
    """A Gaussian process: accuracy = mean + an effect of each level + the combination's own term.

    The share of the levels is averaged over, by marginal likelihood.
    """
    combinations = left_out.combinations[:_MAX_COMBINATIONS]
    rows, accuracy = left_out.rows[:_MAX_COMBINATIONS], left_out.accuracy[:_MAX_COMBINATIONS]
    count, points = len(combinations), np.concatenate([combinations, holes])
    shared_levels = sum(levels[:, None] == levels for levels in points.T)
    mean = np.average(accuracy, weights=rows)
    sampling_variance = mean * (1 - mean) / rows
    # The second term keeps perfect scores on a few rows from giving a variance of zero.
    variance = accuracy.var(ddof=1) + 0.25 / rows.sum()
    variance = max(variance - sampling_variance.mean(), variance / 2)

    likelihoods, means, covariances = [], [], []
    for share in _LEVEL_VARIANCE_SHARES:
        unit = variance / (1 + share * points.shape[1])
        prior = 1 + unit * (share * shared_levels + np.eye(len(points)))
        process = GaussianProcess(prior[:count, :count] + np.diag(sampling_variance))
        likelihoods.append(process.log_marginal_likelihood(accuracy - mean))
        means.append(mean + process.mean(prior[count:, :count], accuracy - mean))
        covariances.append(process.covariance(prior[count:, :count], prior[count:, count:]))
    weights = softmax(likelihoods)
    expected = np.average(means, 0, weights).clip(0, 1)
    covariance = np.average(covariances, 0, weights)

    offsets = stdtrit(count - 1, (1 + COVERAGE) / 2) * np.array([0, -1, 1])
    each = expected[:, None] + np.sqrt(covariance.diagonal())[:, None] * offsets
    mean_variance = _MEAN_VARIANCE_INFLATION * (covariance.mean() + _SYSTEMATIC_DEVIATION**2)
    overall = expected.mean() + np.sqrt(mean_variance) * offsets
    return Forecast(each.clip(0, 1), overall.clip(0, 1))


def assess_holes(
    rows: Samples | Shards,
    features: Features,
    selection: Selection,
    possible: Possible | None,
    fold_count: int,
    seed: int,
    backend: Backend,
    progress: Progress,
) -> dict[str, Any]:
    """The contents of holes.json, for a model of all the raw `rows`. No choice depends on it."""
    full_grid = Grid.of(rows)
    grid, log_weights = full_grid.crossed, None
    possible = possible and possible.including(full_grid.trained)
    if selection.plausibility and not possible and grid.levels == full_grid.levels:
        log_weights = HolePrior(full_grid, selection.plausibility, True).log_weights
    crossed_possible = possible and possible.of_first(len(grid.levels))
    holes = find_holes(grid.trained, grid.levels, grid.unordered, crossed_possible, log_weights)
    if not holes.count:
        return {"count": 0, "holes": []}
    estimates = np.full((len(holes.combinations), 3), np.nan)
    overall, tried = np.full(3, np.nan), 0
    if selection.calibration and holes.is_reachable.any():
        left_out = _leave_out(
            rows, features, selection, possible, fold_count, seed, backend, progress
        )
        tried = len(left_out.combinations) if left_out else 0
        if left_out and tried >= MIN_COMBINATIONS:
            result = forecast(left_out, holes.combinations[holes.is_reachable])
            estimates[holes.is_reachable], overall = result.each, result.overall
    # Holes that no model can reach come first, and then the lowest expected accuracy.
    order = np.lexsort([estimates[:, 0], holes.is_reachable])
    further: list[dict[str, float]] = [{} for _ in order]
    if log_weights:
        further = [{"plausibility": float(w)} for w in np.exp(log_weights(holes.combinations))]
    return {
        "count": holes.count,
        "prior": "possible" if possible else "learnt" if log_weights else "uniform",
        **_named_estimates(overall),
        "tried": tried,
        "unreachable": holes.unreachable_count,
        "holes": [
            {
                "levels": holes.combinations[index].tolist(),
                "names": rows.schema.crossed.names_of(holes.combinations[index]),
                **_named_estimates(estimates[index]),
                "collect_rank": rank,
                "reachable": bool(holes.is_reachable[index]),
                **further[index],
            }
            for rank, index in enumerate(order, 1)
        ],
    }


def _named_estimates(values: np.ndarray) -> dict[str, float | None]:
    return {k: None if np.isnan(v) else float(v) for k, v in zip(_ESTIMATES, values, strict=True)}


def _leave_out(
    rows: Samples | Shards,
    features: Features,
    selection: Selection,
    possible: Possible | None,
    fold_count: int,
    seed: int,
    backend: Backend,
    progress: Progress,
) -> LeftOut | None:
    """Leaves out each combination once. An ensemble's quick members stand in for all of it."""
    calibration = selection.calibration
    assert calibration is not None
    quick = [name for name in calibration.members if not get_method(name).is_network]
    if quick and quick != calibration.members:
        results = [selection.candidates[name].folds for name in quick]
        calibration = calibrate(quick, fold_predictions(rows.schema, results), is_gated=True)
    options = {name: selection.candidates[name].options for name in calibration.members}
    fold_count = max(fold_count * _FOLD_MULTIPLE if quick else fold_count, MIN_COMBINATION_PARTS)
    calls = [
        Call(
            score_left_out,
            (options, calibration, selection.plausibility, possible, fold),
            uses_gpu=not quick,
            is_thread_safe=all(get_method(name).is_thread_safe for name in options),
        )
        for fold in features.folds(rows, fold_count, seed)
        if len(fold.val_unseen)
    ]
    parts = [result.arrays for result in backend.run(calls, progress)]
    if not parts:
        return None
    return LeftOut(**{key: np.concatenate([part[key] for part in parts]) for key in parts[0]})


def score_left_out(
    options: Mapping[str, Options],
    calibration: Calibration,
    plausibility: Plausibility | None,
    possible: Possible | None,
    fold: HoldoutSplit,
    device: str,
) -> Result:
    """The fields of `LeftOut`, for the combinations that one fold lacks."""
    training, grid = TrainingSet(fold.train, fold.projection), Grid.of(fold.train)
    fits = {n: FittedMethod(n, fit_method(n, o, training, device)) for n, o in options.items()}
    rows = fold.val_unseen.sample()
    scores = Ensemble(fits, grid, fold.projection, device).scores(rows.inputs)
    known = keep_factors(rows.labels, grid.known_factors)
    prior = HolePrior(grid, plausibility, calibration.gate is not None)
    evidence = calibration.distribution(scores, grid, known, possible)
    predicted = prior.apply(evidence, possible).most_probable()
    combinations, index, counts = np.unique(
        rows.crossed.labels, axis=0, return_inverse=True, return_counts=True
    )
    accuracy = np.bincount(index.ravel(), grid.is_correct(predicted, rows.labels)) / counts
    return Result({"combinations": combinations, "rows": counts, "accuracy": accuracy})
