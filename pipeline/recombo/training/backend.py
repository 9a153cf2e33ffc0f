"""The interface between what a stage computes and where it runs."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, Protocol, TypeVar

from recombo.core.progress import Progress, no_progress
from recombo.core.storage import Journal
from recombo.training.jobs import Job, SearchJob, Trained, Trial

K = TypeVar("K")
T = TypeVar("T")


@dataclass(frozen=True)
class Call:
    """A deferred `function(*arguments, device)`."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    # If not, `run` gives it the CPU. The actors of `map` keep the device that they have.
    uses_gpu: bool = True
    # Whether `run` may give it a thread beside others. It then must use no global random state.
    is_thread_safe: bool = field(default=False, repr=False)
    # What it works on, such as a method and a fold, for the name of its Ray task.
    name: str = field(default="", repr=False)
    # Whether its result is saved for a resumed run. It must then be serializable.
    is_kept: bool = True


class Backend(Protocol):
    """Runs work: in this process, or on Ray."""

    # Keeps finished work, so that a stopped run does not repeat it.
    journal: Journal

    def trains_on_gpu(self) -> bool:
        """Whether `tune` and `train` use GPUs."""

    def maps_on_gpu(self) -> bool:
        """Whether the actors of `map` use GPUs."""

    def tune(self, searches: Sequence[SearchJob], progress: Progress) -> list[list[Trial]]:
        """Runs the hyperparameter searches, and returns the trials of each."""

    def train(self, jobs: Sequence[Job], progress: Progress) -> list[Trained]:
        """Runs long fits, with checkpoints."""

    def run(self, calls: Sequence[Call], progress: Progress) -> list[Any]:
        """Runs independent calls, and returns their results in order."""

    def map(self, build: Call, items: Iterable[Any]) -> Iterator[Any]:
        """Applies a function to each item, in order. Every actor makes it once, by `build`.

        Only a few items for each actor are read ahead of the results. The same `build` object,
        given again, is not built again.
        """


def run_groups(
    backend: Backend, groups: Mapping[K, Sequence[Call]], progress: Progress
) -> dict[K, list[Any]]:
    """Runs the calls of all the groups together, and returns their results by group."""
    results = iter(backend.run(list(chain.from_iterable(groups.values())), progress))
    return {key: list(islice(results, len(calls))) for key, calls in groups.items()}


def side_by_side(backend: Backend, functions: Mapping[K, Callable[[], T]]) -> dict[K, T]:
    """Calls the functions in parallel on CPUs, and returns their results by key.

    They may run in threads or on other nodes, so they must not use local files or a global RNG.
    """
    calls = [
        Call(
            compute, (function,), uses_gpu=False, is_thread_safe=True, name=str(key), is_kept=False
        )
        for key, function in functions.items()
    ]
    return dict(zip(functions, backend.run(calls, no_progress), strict=True))


def compute(function: Callable[[], T], device: str) -> T:
    return function()
