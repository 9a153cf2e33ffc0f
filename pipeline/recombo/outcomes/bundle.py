"""The stored form of a model of outcomes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from recombo.core.journal import Arrays, Result, pack_results, unpack_results
from recombo.data.design import Design
from recombo.data.possible import Possible
from recombo.data.schema import Schema
from recombo.methods.regressors import get_regressor
from recombo.model_files import description_keys, read_model, write_model
from recombo.outcomes.intervals import Intervals

# Rows with an unmeasured level get separate ensemble weights and intervals.
MEASURED_LEVELS = "measured_levels"
NEW_LEVELS = "new_levels"
_OUTCOMES_KEY = "outcomes"


def to_model_scale(values: np.ndarray, knee: float) -> np.ndarray:
    """arcsinh, which is logarithmic above the knee. A knee of 0 leaves the values as they are."""
    return np.arcsinh(values / knee) if knee else values


@np.errstate(over="ignore")
def to_user_scale(values: np.ndarray, knee: float) -> np.ndarray:
    return knee * np.sinh(values) if knee else values


@dataclass(frozen=True)
class CalibratedAverage:
    """A weighted average of methods, and its intervals. A single method has the weight 1."""

    weights: dict[str, float]
    intervals: Intervals


@dataclass(frozen=True)
class OutcomeFit:
    """The model of one outcome."""

    method: str
    # By MEASURED_LEVELS, and by NEW_LEVELS if whole levels were left out in validation.
    averages: dict[str, CalibratedAverage]
    # Each method's fit. Its predictions are standardised, as `offset` and `scale` say.
    fits: dict[str, Result]
    offset: float
    scale: float
    # The lowest and the highest value that the outcome can have, on the model's scale, or ±inf.
    bounds: np.ndarray
    # The (combinations, factors) that were measured, and each one's mean.
    combinations: np.ndarray
    means: np.ndarray
    # Each method's cross-validated scores, on rows whose levels were all measured.
    validation: dict[str, dict[str, float | None]] | None = None
    # See `to_model_scale`. All but the validation scores are on that scale.
    knee: float = 0.0

    def stored(self) -> Result:
        averages = {
            kind: Result(vars(average.intervals), average.weights)
            for kind, average in self.averages.items()
        }
        summary = Result(
            {"bounds": self.bounds, "combinations": self.combinations, "means": self.means},
            {
                "method": self.method,
                "offset": self.offset,
                "scale": self.scale,
                "validation": self.validation,
                "knee": self.knee,
            },
        )
        return pack_results(
            {
                "summary": summary,
                "averages": pack_results(averages),
                "fits": pack_results(self.fits),
            }
        )

    @classmethod
    def from_stored(cls, stored: Result) -> "OutcomeFit":
        parts = unpack_results(stored)
        averages = {
            kind: CalibratedAverage(part.notes, Intervals(**part.arrays))
            for kind, part in unpack_results(parts["averages"]).items()
        }
        summary, fits = parts["summary"], unpack_results(parts["fits"])
        return cls(averages=averages, fits=fits, **(summary.notes | summary.arrays))


@dataclass(frozen=True)
class OutcomeBundle:
    """Everything that a stored model of outcomes holds."""

    design: Design
    # In the order of `design.outcomes`.
    outcomes: list[OutcomeFit]
    possible: Possible | None = None
    # The (runs, factors) of the user's table, with those that are pending or were held out.
    listed: np.ndarray | None = None


def holds_outcomes(folder: Path) -> bool:
    return _OUTCOMES_KEY in description_keys(folder)


def save_outcome_bundle(folder: Path, bundle: OutcomeBundle) -> None:
    # Keyed by number, because a name may contain "/", the separator of stored keys.
    parts = {str(number): fit.stored() for number, fit in enumerate(bundle.outcomes)}
    if bundle.listed is not None:
        parts["listed"] = Result({"labels": np.unique(bundle.listed, axis=0)})
    packed = pack_results(
        parts | ({"possible": bundle.possible.stored()} if bundle.possible else {})
    )
    description = {
        _OUTCOMES_KEY: bundle.design.outcomes,
        "schema": bundle.design.schema.to_json(),
        "parts": packed.notes,
    }
    write_model(folder, description, packed.arrays)


def load_outcome_bundle(folder: Path) -> OutcomeBundle:
    return read_model(folder, _decode)


def _decode(stored: dict[str, Any], arrays: Arrays) -> OutcomeBundle:
    design = Design(Schema.from_json(stored["schema"]))
    parts = unpack_results(Result(arrays, stored["parts"]))
    outcomes = [OutcomeFit.from_stored(parts[str(n)]) for n in range(len(design.outcomes))]
    for outcome in outcomes:
        if not all(get_regressor(name).can_be_stored(fit) for name, fit in outcome.fits.items()):
            raise ValueError("it holds a pickle, which is never loaded")
        if (outcome.combinations >= design.level_counts).any():
            raise ValueError("the schema lacks levels that were measured")
    possible = Possible.from_stored(parts["possible"]) if "possible" in parts else None
    listed = parts["listed"].arrays["labels"] if "listed" in parts else None
    return OutcomeBundle(design, outcomes, possible, listed)
