"""The seam between what a stage computes and where it runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from recombo.checkpoints import TrainJob
from recombo.inference import Searcher
from recombo.jobs import Curve, TuningData
from recombo.journal import Piece
from recombo.models.network import Weights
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
class Call:
    """function(*arguments, device)."""

    function: Callable[..., Piece]
    arguments: tuple[Any, ...]


class Backend(Protocol):
    def tune(self, jobs: Sequence[TuneJob], progress: Progress) -> list[list[Trial]]: ...

    def train(self, jobs: Sequence[TrainJob], progress: Progress) -> list[Piece]:
        """Each fit's weights, with its curve as notes."""

    def searcher(self, spec: ModelSpec, weights: Weights) -> Searcher: ...

    def run(self, calls: Sequence[Call], progress: Progress) -> list[Piece]: ...

    def once(self, kind: str, inputs: object, compute: Callable[[], Piece]) -> Piece:
        """Computes a piece, unless a stopped run has already done so from the same inputs."""
