"""The seam between what a stage computes and where it runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from recombo.calibration import Searcher
from recombo.data.schema import Samples
from recombo.jobs import Curve, Trained, TuningData
from recombo.models.slot_model import Weights
from recombo.models.spec import ModelSpec
from recombo.presets import Planner, Variant
from recombo.record import Progress
from recombo.training.plan import FitPlan


@dataclass(frozen=True)
class TuneJob:
    planner: Planner
    seed: int
    data: TuningData
    trials: int


@dataclass
class Trial:
    variant: Variant
    plan: FitPlan
    curve: Curve = field(default_factory=list)
    # Only a trial that ran to its end has weights.
    weights: Weights | None = None
    failure: str | None = None


@dataclass(frozen=True)
class TrainJob:
    # A hash of the plan, the data and the code. Checkpoints resume only under the same name.
    name: str
    plan: FitPlan
    samples: Callable[[], Samples]


@dataclass(frozen=True)
class Call:
    """function(*arguments, device). Arguments that several calls share are sent once."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]


class Backend(Protocol):
    def tune(self, jobs: Sequence[TuneJob], progress: Progress) -> list[list[Trial]]: ...

    def train(self, jobs: Sequence[TrainJob], progress: Progress) -> list[Trained]: ...

    def searcher(self, spec: ModelSpec, weights: Weights) -> Searcher: ...

    def run(self, calls: Sequence[Call], progress: Progress) -> list[Any]: ...
