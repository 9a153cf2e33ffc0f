"""Evidence about the holes: combinations that are left out of all the rows, and imitations.

An imitation of a hole is made of other combinations' rows, each moved by the difference between
the hole's predicted mean and the mean that would have been predicted for its own combination.
"""

from collections.abc import Mapping

import numpy as np

from recombo.core.journal import Result
from recombo.data.grid import combinations_of
from recombo.data.projection import Projection
from recombo.data.splitting.folds import Fold
from recombo.experiment.contest import fit_method, grid_of
from recombo.methods import METHODS
from recombo.methods.base import Options, Training
from recombo.methods.calibration import Calibration
from recombo.methods.committee import Committee, Fitted
from recombo.methods.grid import Grid

_IMITATIONS, _MOST_IMITATIONS = 200, 30_000
# A row is so many times likelier to be borrowed for each level that it shares with the hole.
_KINSHIP = 6.0


def try_fold(
    options: Mapping[str, Options],
    answering: Calibration,
    imitating: Calibration | None,
    fold: Fold,
    projection: Projection | None,
    device: str,
) -> Result:
    """Each left-out combination's rows, its accuracy, and that of its imitation."""
    rows, tested = fold.parts()
    training, grid = Training(rows, projection), grid_of(rows)
    fits = {
        name: Fitted(name, fit_method(name, own, training, device)) for name, own in options.items()
    }
    scores = Committee(fits, grid, projection, device).scores(tested.inputs)
    labels = tested.scored.labels
    is_right = (grid.answer(answering.log_chances(scores, grid)).found == labels).all(1)
    present = set(map(tuple, combinations_of(labels).tolist()))
    held = np.array([own for own in fold.held if own in present], np.int64).reshape(-1, grid.scored)
    members = (labels == held[:, None]).all(2)
    imitated = np.zeros(len(held))
    if imitating:
        imitated = confusions(
            fits["mixed_effects"].result, imitating, grid, training, held
        ).diagonal()
    counts = members.sum(1)
    return Result(
        {
            "held": held,
            "rows": counts,
            "accuracy": members @ is_right.astype(float) / counts,
            "imitated": imitated,
        }
    )


def try_holes(
    imitating: Calibration, training: Training, holes: list[list[int]], device: str
) -> Result:
    fit = fit_method("mixed_effects", {}, training, device)
    found = confusions(fit, imitating, grid_of(training.rows), training, np.array(holes))
    return Result({"confusions": found})


def confusions(
    fit: Result, calibration: Calibration, grid: Grid, training: Training, holes: np.ndarray
) -> np.ndarray:
    """Entry [i, j] is the chance that `mixed_effects` gives hole j, on imitations of hole i."""
    score = METHODS["mixed_effects"].scorer(fit, grid, "cpu", "fp32")
    features, labels = training.features()
    own, places = grid.places(labels)[:, 0], grid.places(holes)[:, 0]
    # Each combination lends as much, however many rows it has.
    evenly, random = 1 / np.bincount(own)[own], np.random.default_rng(0)
    count, found = (
        min(_IMITATIONS, _MOST_IMITATIONS // max(len(holes), 1)),
        np.zeros((len(holes),) * 2),
    )
    for at, hole in enumerate(holes):
        weights = evenly * _KINSHIP ** (labels == hole).sum(1)
        lent = random.choice(len(labels), count, p=weights / weights.sum())
        rows = features[lent] - fit.arrays["as_holes"][own[lent]] + fit.arrays["means"][places[at]]
        found[at] = np.exp(calibration.log_chances({"mixed_effects": score(rows)}, grid))[
            :, places
        ].mean(0)
    return found
