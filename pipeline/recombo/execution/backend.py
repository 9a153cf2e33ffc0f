"""The interface between what a stage computes and where it runs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from recombo.core.journal import Result
from recombo.core.record import Progress
from recombo.models.network import Weights
from recombo.models.spec import ModelSpec
from recombo.search.answers import Searcher
from recombo.tuning.jobs import Job, SearchJob
from recombo.tuning.trials import Trial


@dataclass(frozen=True)
class Call:
    """A deferred `function(*arguments, device)`."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    # If not, `run` gives it the CPU. The actors of `map` keep the device that they have.
    uses_gpu: bool = True
    # Whether `run` may give it a thread beside others. It then must use no global random state.
    is_thread_safe: bool = field(default=False, repr=False)


class Backend(Protocol):
    """Runs work: in this process, or on Ray."""

    def trains_on_gpu(self) -> bool:
        """Whether `tune` and `train` use GPUs."""

    def tune(self, jobs: Sequence[SearchJob], progress: Progress) -> list[list[Trial]]:
        """Runs each job's hyperparameter search, and returns its trials."""

    def train(self, jobs: Sequence[Job], progress: Progress) -> list[Result]:
        """Runs long fits, and returns each one's weights, with its loss curve as the notes."""

    def searcher(self, spec: ModelSpec, weights: Weights) -> Searcher:
        """A function that runs this model's latent search."""

    def run(self, calls: Sequence[Call], progress: Progress) -> list[Result]:
        """Runs independent calls, and returns their results in order."""

    def map(self, build: Call, items: Iterable[Any]) -> Iterator[Any]:
        """Applies a function to each item, in order. Every actor makes it once, by `build`.

        Only a few items for each actor are read ahead of the results. The same `build` object,
        given again, is not built again.
        """

    def recall(self, kind: str, inputs: object) -> Result | None:
        """What `once` would return, if that needs no computing."""

    def once(self, kind: str, inputs: object, compute: Callable[[], Result]) -> Result:
        """Computes a result, unless a stopped run has already done so from the same inputs."""
