"""What a study tells its methods about the test rows, and the predictions that follow."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from recombo.core.journal import Arrays
from recombo.core.results import digest_of
from recombo.data.possible import Possible
from recombo.decision.distribution import Distribution
from recombo.decision.hole_prior import HolePrior, Plausibility
from recombo.decision.unseen_share import CALIBRATED_SHARE
from recombo.methods.grid import Grid
from recombo.steps.infer.selection import SelectedRepeat
from recombo.steps.study_data import load_possible
from recombo.study import Study


@dataclass(frozen=True)
class Assumptions:
    """What a method is told about the test rows."""

    unseen_share: float
    # The combinations of the closed world, or None if that is the whole grid.
    listed: Possible | None
    # Whether the predictions are restricted to those, and not only the closed world's scores.
    is_told: bool
    plausibility: Plausibility | None = None

    def digest(self) -> tuple[Any, ...]:
        parts = [part and digest_of(part.stored()) for part in (self.listed, self.plausibility)]
        return self.unseen_share, self.is_told, *parts


def _tested_share(study: Study) -> float:
    share = study.settings.predict.unseen_share
    # The test rows' own share says nothing of any batch in use.
    return CALIBRATED_SHARE if isinstance(share, str) else share


def expected_unseen_share(study: Study, selected: SelectedRepeat) -> float | None:
    """The share of holes that the model's scores assume, or None if nothing shifts it to them."""
    share, calibration = _tested_share(study), selected.selection.calibration
    if study.settings.split.holdout == "none":
        # Only validation scores are reported, and the setting does not apply to them.
        share = CALIBRATED_SHARE
    return share if share != CALIBRATED_SHARE or (calibration and calibration.gate) else None


def study_assumptions(study: Study, selected: SelectedRepeat, grid: Grid) -> Assumptions:
    share = _tested_share(study)
    possible, plausibility = load_possible(study), selected.selection.plausibility
    if possible:
        return Assumptions(share, possible.including(grid.trained), True, plausibility)
    cells = [cell["levels"] for cell in study.splits.facts()[selected.repeat].get("cells", [])]
    listed = None
    if cells and len(cells) < grid.unordered.grid_size(grid.crossed.levels):
        listed = Possible(tuple(range(len(cells[0]))), np.array(cells)).including(grid.trained)
    return Assumptions(share, listed, False, plausibility)


def prediction_arrays(
    name: str, evidence: list[Distribution], prior: HolePrior, assumed: Assumptions
) -> Arrays:
    """The first of `evidence` is for the open world, and the last for the closed one."""
    open_world = closed_world = prior.apply(evidence[0])
    if assumed.listed:
        closed_world = prior.apply(evidence[-1], assumed.listed)
    distribution = closed_world if assumed.is_told else open_world
    prediction = distribution.with_unseen_share(assumed.unseen_share).predict()
    arrays = {"predicted": prediction.levels, "confidence": prediction.confidence}
    if distribution.grid.crossed.hole_count:
        for prefix, world in (("", open_world), ("closed_", closed_world)):
            keys = [prefix + key for key in ("best_seen", "best_hole", "margin")]
            arrays |= zip(keys, world.best_seen_and_hole(), strict=True)
    return {f"{name}/{key}": array for key, array in arrays.items()}
