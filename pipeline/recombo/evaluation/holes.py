"""Lists the holes of a set of rows, and estimates the accuracy on each."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from recombo.calibration import Calibration
from recombo.core.journal import Result
from recombo.core.record import Progress
from recombo.data.holes import find_holes
from recombo.data.possible import Possible
from recombo.data.schema import Samples
from recombo.data.shards import Shards
from recombo.data.splitting.folds import MIN_COMBINATION_PARTS
from recombo.data.splitting.holdout_split import HoldoutSplit
from recombo.decision.hole_prior import HolePrior, Plausibility
from recombo.decision.known import keep_factors
from recombo.evaluation.forecast import MIN_COMBINATIONS, LeftOut, forecast
from recombo.execution.backend import Backend, Call
from recombo.methods import get_method
from recombo.methods.base import Options, TrainingSet
from recombo.methods.ensemble import Ensemble, FittedMethod
from recombo.methods.grid import Grid
from recombo.selection.calibrating import calibrate
from recombo.selection.choice import Selection
from recombo.selection.cross_validation import fit_method
from recombo.selection.features import Features
from recombo.selection.scores import fold_predictions

# More folds than selection has, so that each lacks little more than the real holes.
_FOLD_MULTIPLE = 3
_ESTIMATES = ("expected", "low", "high")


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
