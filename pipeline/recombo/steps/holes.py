"""Lists the holes of a study's data, with the accuracy that cross-validation expects on them."""

from typing import Any

import numpy as np
from scipy.special import stdtrit

from recombo.data.grid import combination_ids
from recombo.data.holes import find_holes
from recombo.data.possible import Possible
from recombo.data.study import Study
from recombo.methods.grid import Grid
from recombo.model.hole_prior import HolePrior
from recombo.steps.context import all_splits, load_possible, raw_rows
from recombo.steps.selection import Selection

_COVERAGE = 0.9
_MIN_COMBINATIONS = 3
# Real holes are no random draw of the grid, so this much uncertainty about their mean remains.
_SYSTEMATIC_DEVIATION = 0.025
# All holes share one fitted model, so their errors average out less than independent ones would.
_MEAN_VARIANCE_INFLATION = 2.0
_ESTIMATES = ("expected", "low", "high")
# The number of `rows` and the `accuracy` of each combination that a fold left out.
LeftOut = dict[str, list[float]]


def left_out_accuracies(selection: Selection, possible: Possible | None) -> LeftOut:
    """`possible` must include the combinations of training."""
    left_out: LeftOut = {"rows": [], "accuracy": []}
    is_gated = bool(selection.calibration and selection.calibration.gate)
    for labels, distribution in selection.out_of_fold:
        grid, is_unseen = distribution.grid, ~distribution.grid.has_seen(labels)
        prior = HolePrior(grid, selection.plausibility, is_gated)
        predicted = prior.apply(distribution.given_labels(labels), possible).most_probable()
        ids = combination_ids(labels[is_unseen, : len(grid.crossed.levels)])
        counts, is_correct = np.bincount(ids), grid.is_correct(predicted, labels)[is_unseen]
        left_out["rows"] += counts.tolist()
        left_out["accuracy"] += (np.bincount(ids, is_correct) / counts).tolist()
    return left_out


def forecast(left_out: LeftOut, hole_count: int) -> dict[str, float | None]:
    """The expected mean accuracy of so many holes, with Student's prediction interval."""
    rows, accuracy = np.array(left_out["rows"]), np.array(left_out["accuracy"])
    if len(rows) < _MIN_COMBINATIONS or not hole_count:
        return dict.fromkeys(_ESTIMATES)
    # The second term keeps perfect scores on a few rows from giving a variance of zero.
    mean, observed = accuracy.mean(), accuracy.var(ddof=1) + 0.25 / rows.sum()
    between_holes = max(observed - (mean * (1 - mean) / rows).mean(), observed / 2)
    of_mean = observed / len(rows) + _SYSTEMATIC_DEVIATION**2
    deviation = np.sqrt(_MEAN_VARIANCE_INFLATION * of_mean + between_holes / hole_count)
    offsets = stdtrit(len(rows) - 1, (1 + _COVERAGE) / 2) * np.array([0, -1, 1])
    return dict(zip(_ESTIMATES, (mean + deviation * offsets).clip(0, 1).tolist(), strict=True))


def assess_holes(study: Study, selection: Selection, left_out: LeftOut) -> dict[str, Any]:
    """The contents of holes.json, for a model of all the rows. No choice depends on it."""
    # A built-in task has a full grid, and sequences have none.
    if not study.settings.data.path:
        return {"count": 0, "holes": []}
    rows, possible = raw_rows(study, 0, all_splits(study)), load_possible(study)
    full_grid = Grid.of(rows)
    grid, log_weights = full_grid.crossed, None
    if selection.plausibility and not possible and grid.levels == full_grid.levels:
        log_weights = HolePrior(full_grid, selection.plausibility, True).log_weights
    allowed = possible and possible.including(full_grid.trained).of_first(len(grid.levels))
    holes = find_holes(grid.trained, grid.levels, grid.unordered, allowed, log_weights)
    if not holes.count:
        return {"count": 0, "holes": []}
    columns = zip(grid.trained.T, holes.combinations.T, grid.levels, strict=True)
    filled = np.min([np.bincount(known, minlength=n)[levels] for known, levels, n in columns], 0)
    listed = []
    # Holes that no model can reach come first, and then those of the level with the fewest cells.
    for rank, index in enumerate(np.lexsort([filled, holes.is_reachable]), 1):
        levels, is_reachable = holes.combinations[index], bool(holes.is_reachable[index])
        hole = {"levels": levels.tolist(), "names": rows.schema.crossed.names_of(levels)}
        hole |= {"collect_rank": rank, "reachable": is_reachable}
        if log_weights:
            hole["plausibility"] = float(np.exp(log_weights(levels)))
        listed.append(hole | forecast(left_out, int(is_reachable)))
    return {
        "count": holes.count,
        "prior": "possible" if possible else "learnt" if log_weights else "uniform",
        **forecast(left_out, holes.count - holes.unreachable_count),
        "tried": len(left_out["rows"]),
        "unreachable": holes.unreachable_count,
        "holes": listed,
    }
