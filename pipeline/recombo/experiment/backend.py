"""The seam between what a stage computes and where it runs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from recombo.core.journal import Result
from recombo.core.record import Progress
from recombo.experiment.checkpoints import TrainJob
from recombo.experiment.jobs import Curve, TuningData
from recombo.experiment.planner import Planner, Variant
from recombo.models.network import Weights
from recombo.models.spec import ModelSpec
from recombo.search.answers import Searcher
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
class Call:
    """function(*arguments, device)."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    # If not, `run` gives it the CPU. The actors of `map` keep the device that they have.
    uses_gpu: bool = True


class Backend(Protocol):
    def tune(self, jobs: Sequence[TuneJob], progress: Progress) -> list[list[Trial]]: ...

    def train(self, jobs: Sequence[TrainJob], progress: Progress) -> list[Result]:
        """Each fit's weights, with its curve as notes."""

    def searcher(self, spec: ModelSpec, weights: Weights) -> Searcher: ...

    def run(self, calls: Sequence[Call], progress: Progress) -> list[Result]: ...

    def map(self, build: Call, items: Iterable[Any]) -> Iterator[Any]:
        """Each item's outcome, in order. Every actor makes its function once, by `build`.

        Items are drawn a few for each actor ahead of the outcomes. The same `build` object, given
        again, is not built again. `Call(local_searcher, (spec, weights, precision))` builds a
        searcher, which cuts an item of any size into the chunks that suit its device.
        """

    def recall(self, kind: str, inputs: object) -> Result | None:
        """What `once` would give without computing anything."""

    def once(self, kind: str, inputs: object, compute: Callable[[], Result]) -> Result:
        """Computes a result, unless a stopped run has already done so from the same inputs."""
