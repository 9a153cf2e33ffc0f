"""Decides whether to adapt, and how far, by adapting to each fold's left-out rows."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from recombo.experiment.contest import Choice, Contest, Entry, tested_rows
from recombo.methods import METHODS
from recombo.methods.adaptation import Adaptation, Extent, adapt
from recombo.methods.base import Training
from recombo.methods.calibration import Tested

# From a light touch to scoring a found hole almost as a seen combination.
_WEIGHTS = (
    (0.9, 0.05, 0.0),
    (0.85, 0.075, 0.3),
    (0.7, 0.15, 0.0),
    (0.7, 0.15, 0.5),
    (0.5, 0.5, 0.5),
)
_FOREIGN_SHARE, _MARGIN = 0.01, 1.2
# A point lost on seen combinations counts as so many gained on holes, and the other way round.
_LOSS_WEIGHT = 3


def choose_adaptation(
    contest: Contest, entries: Mapping[str, Entry], choice: Choice
) -> Extent | None:
    """None if the model cannot adapt at all."""
    calibration = choice.calibrations.get(choice.name)
    if calibration is None or "mixed_effects" not in entries:
        return None
    results = [entries[name].folds for name in calibration.members]
    folds, projection = (
        tested_rows(contest.training.rows.schema, results),
        contest.training.projection,
    )
    parts = (own for fold in contest.folds if len((own := fold.parts())[1]))
    batches = []
    for (rows, tested), fold in zip(parts, folds, strict=True):
        fit = METHODS["mixed_effects"].fit({}, Training(rows, projection), "cpu")
        start = Adaptation.of(fit, fold.grid, Extent())
        whitened = (projection(tested.inputs) if projection else tested.inputs) @ start.basis
        batches.append(
            Batch(start, calibration.log_chances(fold.scores, fold.grid), whitened, fold)
        )
    return best_extent(batches)


@dataclass(frozen=True)
class Batch:
    start: Adaptation
    log_chances: np.ndarray
    whitened: np.ndarray
    fold: Tested

    def gain(self, weights: tuple[float, ...]) -> list[float]:
        """In accuracy, on the holes and on the seen combinations."""
        start, before, grid = (
            replace(self.start, extent=Extent(weights)),
            self.log_chances,
            self.fold.grid,
        )
        state = adapt(start, lambda own, shift, _: [own.sums(before, self.whitened, shift)])[0]
        labels, after = self.fold.labels[:, : grid.scored], state.applied(before, self.whitened)
        old, new = ((grid.answer(own).found == labels).all(1) for own in (before, after))
        change, is_seen = new.astype(float) - old, self.fold.is_seen
        return [change[own].sum() / max(own.sum(), 1) for own in (~is_seen, is_seen)]


def best_extent(batches: list[Batch]) -> Extent:
    if not batches:
        return Extent()
    distances = np.concatenate([own.start.strangeness(own.whitened) for own in batches])
    strays = np.concatenate(
        [~own.start.is_seen[own.log_chances.argmax(1)][own.fold.is_seen] for own in batches]
    )
    reach = _MARGIN * float(np.quantile(distances, 1 - _FOREIGN_SHARE))
    extent = Extent(reach=reach, false_share=_MARGIN * float(strays.sum() / max(len(strays), 1)))
    gains = np.array(
        [[own.gain(w) for own in batches if not own.fold.is_seen.all()] for w in _WEIGHTS]
    )
    if not gains.size:
        return extent
    means = gains.mean(1)
    # The gain must stand clear of the folds' own scatter.
    scatter = gains.sum(2).std(1) / np.sqrt(max(gains.shape[1] - 1, 1))
    sure = np.where(means < 0, _LOSS_WEIGHT * means, means).sum(1) - scatter
    return replace(extent, weights=_WEIGHTS[int(sure.argmax())]) if sure.max() > 0 else extent
