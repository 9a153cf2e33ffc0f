"""What a study tells its methods about the test rows, and the predictions that follow."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from recombo.core.journal import Arrays
from recombo.core.results import digest_of
from recombo.data.possible import Possible
from recombo.decision.distribution import Distribution
from recombo.decision.hole_prior import HolePrior, Plausibility
from recombo.methods.grid import Grid
from recombo.steps.infer.selection import SelectedRepeat
from recombo.steps.study_data import load_possible
from recombo.study import Study


@dataclass(frozen=True)
class Assumptions:
    """What a method is told about the test rows, beside that half are of holes."""

    # The combinations of the closed world, or None if that is the whole grid.
    listed: Possible | None
    # Whether the predictions are restricted to those, and not only the closed world's scores.
    is_told: bool
    plausibility: Plausibility | None = None

    def digest(self) -> tuple[Any, ...]:
        parts = [part and digest_of(part.stored()) for part in (self.listed, self.plausibility)]
        return self.is_told, *parts


def study_assumptions(study: Study, selected: SelectedRepeat, grid: Grid) -> Assumptions:
    possible, plausibility = load_possible(study), selected.selection.plausibility
    if possible:
        return Assumptions(possible.including(grid.trained), True, plausibility)
    cells = [cell["levels"] for cell in study.splits.facts()[selected.repeat].get("cells", [])]
    listed = None
    if cells and len(cells) < grid.unordered.grid_size(grid.crossed.levels):
        listed = Possible(tuple(range(len(cells[0]))), np.array(cells)).including(grid.trained)
    return Assumptions(listed, False, plausibility)


def prediction_arrays(
    name: str, evidence: list[Distribution], prior: HolePrior, assumed: Assumptions
) -> Arrays:
    """The first of `evidence` is for the open world, and the last for the closed one."""
    open_world = closed_world = prior.apply(evidence[0])
    if assumed.listed:
        closed_world = prior.apply(evidence[-1], assumed.listed)
    distribution = closed_world if assumed.is_told else open_world
    prediction = distribution.predict()
    arrays = {"predicted": prediction.levels, "confidence": prediction.confidence}
    if distribution.grid.crossed.hole_count:
        for prefix, world in (("", open_world), ("closed_", closed_world)):
            keys = [prefix + key for key in ("best_seen", "best_hole", "margin")]
            arrays |= zip(keys, world.best_seen_and_hole(), strict=True)
    return {f"{name}/{key}": array for key, array in arrays.items()}
