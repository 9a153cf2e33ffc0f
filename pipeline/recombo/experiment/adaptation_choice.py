"""Decides whether to adapt, and how far, by adapting to each fold's left-out rows."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from recombo.core.journal import Result
from recombo.data.grid import is_among
from recombo.experiment.contest import Choice, Contest, Entry, tested_rows
from recombo.methods import METHODS
from recombo.methods.adaptation import Adaptation, adapt
from recombo.methods.base import Training
from recombo.methods.calibration import Tested

STRENGTHS = (0.05, 0.15, 0.4)
_FOREIGN_SHARE, _MARGIN = 0.01, 1.2
# A point lost on seen combinations counts as so many gained on holes.
_SEEN_WEIGHT = 2


def choose_adaptation(
    contest: Contest, entries: Mapping[str, Entry], choice: Choice
) -> dict[str, float] | None:
    """The `strength` and `reach`, and the `gain` that validation found. None if it cannot adapt."""
    calibration = choice.calibrations.get(choice.name)
    if calibration is None or "mixed_effects" not in entries:
        return None
    results = [entries[name].folds for name in calibration.members]
    folds = tested_rows(contest.training.rows.schema, results)
    gains, distances, projection = [], [], contest.training.projection
    parts = (fold.parts() for fold in contest.folds)
    for (rows, tested), fold in zip((own for own in parts if len(own[1])), folds, strict=True):
        fit: Result = METHODS["mixed_effects"].fit({}, Training(rows, projection), "cpu")
        start = Adaptation.of(fit, fold.grid)
        features = projection(tested.inputs) if projection else tested.inputs
        distances.append(start.distances(features @ start.basis).min(1))
        before = calibration.log_chances(fold.scores, fold.grid)
        if not fold.is_seen.all():
            gains.append(
                [_gain(replace(start, strength=s), before, features, fold) for s in STRENGTHS]
            )
    if not gains:
        return {"strength": 0.0, "reach": 1e300, "gain": 0.0}
    # The gain must stand clear of the folds' own scatter.
    means = np.mean(gains, 0)
    sure = means - np.std(gains, 0) / np.sqrt(max(len(gains) - 1, 1))
    best = int(sure.argmax())
    reach = _MARGIN * float(np.quantile(np.concatenate(distances), 1 - _FOREIGN_SHARE))
    return {
        "strength": STRENGTHS[best] * bool(sure[best] > 0),
        "reach": reach,
        "gain": float(means[best]),
    }


def _gain(start: Adaptation, before: np.ndarray, features: np.ndarray, fold: Tested) -> float:
    state = adapt(start, lambda own, shift, _: [own.sums(before, features, shift)])[0]
    labels, trained = (own[:, : fold.grid.scored] for own in (fold.labels, fold.grid.trained))
    old, new = (
        (fold.grid.answer(own).found == labels).all(1)
        for own in (before, state.applied(before, features))
    )
    change, is_seen = new.astype(float) - old, is_among(labels, trained)
    on_holes, on_seen = (change[own].sum() / max(own.sum(), 1) for own in (~is_seen, is_seen))
    return float(on_holes + (_SEEN_WEIGHT if on_seen < 0 else 1) * on_seen)
