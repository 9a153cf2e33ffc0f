"""A pool of Ray actors that apply a function to items, and outlives any of them.

Ray's own ActorPool drops the work of a dead actor, and gives work to one that may never start.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import ray

from recombo.cluster.runtime import DEATHS, RETRIES, fetch, require
from recombo.cluster.worker import prepare_process
from recombo.core.errors import RecomboError
from recombo.data.lazy import AnyRows
from recombo.experiment.backend import Call
from recombo.models.network import Weights
from recombo.models.spec import ModelSpec
from recombo.search.answers import NO_SEARCH, Answers, Searcher, chunks_of, local_searcher
from recombo.search.objective import SearchSpec

# One item runs while the next is on its way.
_ITEMS_AN_ACTOR = 2


class Actor:
    def __init__(self) -> None:
        self._built: Any = None
        self._function: Callable[[Any], Any] | None = None

    def start(self, use_gpu: bool) -> None:
        self._device = prepare_process(use_gpu)

    def apply(self, build: list[Any], item: Any) -> Any:
        """`build` wraps a reference, so that its weights are fetched once, not with each item."""
        if self._built != build[0] or self._function is None:
            self._function = None
            call = ray.get(build[0])
            self._function = call.function(*call.arguments, self._device)
            self._built = build[0]
        return self._function(item)


@dataclass(eq=False)
class _Job:
    build: list[Any]
    item: Any
    is_done: bool = False
    outcome: Any = None
    error: Exception | None = None


class Pool:
    """Its actors start with the first item, and again with the first after `release`."""

    def __init__(self, actors: int, gpus_each: float, wait: float) -> None:
        self._size, self._gpus_each, self._wait = actors, gpus_each, wait
        self.on_gpus, self._deaths_left = gpus_each > 0, RETRIES * actors
        self._actors: list[Any] = []
        # An actor that has started stands here once for each item that it can take.
        self._free: deque[Any] = deque()
        self._waiting: deque[_Job] = deque()
        # Each unfinished call's actor and job; no job for an actor's start.
        self._calls: dict[Any, tuple[Any, _Job | None]] = {}
        self._latest: tuple[Call | None, list[Any]] = None, []

    def map(self, build: Call, items: Iterable[Any]) -> Iterator[Any]:
        if build is not self._latest[0]:
            self._latest = build, [ray.put(build)]
        shared, ahead = self._latest[1], deque[_Job]()
        jobs = (_Job(shared, item) for item in items)
        try:
            while True:
                # Twice what the actors hold, so that one slow item leaves no other actor idle.
                for job in islice(jobs, 2 * _ITEMS_AN_ACTOR * self._size - len(ahead)):
                    ahead.append(job)
                    self._waiting.append(job)
                    self._send()
                if not ahead:
                    return
                while not ahead[0].is_done:
                    self._receive()
                if (job := ahead.popleft()).error:
                    raise job.error
                yield job.outcome
        finally:
            self._waiting = deque(job for job in self._waiting if job not in ahead)

    def _send(self) -> None:
        while self._waiting and self._free:
            actor, job = self._free.popleft(), self._waiting.popleft()
            self._calls[actor.apply.remote(job.build, job.item)] = actor, job

    def _receive(self) -> None:
        if not self._actors:
            self._require(self._size)
            for _ in range(self._size):
                self._add_actor()
        done, _ = ray.wait(list(self._calls), timeout=5)
        if not done:
            return self._require(1)
        actor, job = self._calls[done[0]]
        try:
            outcome, error = fetch(done[0]), None
        except DEATHS:
            return self._replace(actor)
        except Exception as raised:
            if job is None:
                raise
            outcome, error = None, raised
        del self._calls[done[0]]
        if job:
            job.is_done, job.outcome, job.error, job.item = True, outcome, error, None
        self._free.extend([actor] * (1 if job else _ITEMS_AN_ACTOR))
        self._send()

    def _require(self, actors: int) -> None:
        require("infer.actors", actors, 1, self._gpus_each, self._wait)

    def _add_actor(self) -> None:
        kind: Any = ray.remote(num_cpus=1, num_gpus=self._gpus_each)(Actor)
        self._actors.append(actor := kind.remote())
        self._calls[actor.start.remote(self.on_gpus)] = actor, None

    def _dismiss(self, actor: Any) -> None:
        """What it had not finished waits for another."""
        ray.kill(actor)
        self._actors.remove(actor)
        self._free = deque(other for other in self._free if other != actor)
        for call, (owner, job) in reversed(list(self._calls.items())):
            if owner == actor:
                del self._calls[call]
                self._waiting.extendleft([job] if job else [])

    def _replace(self, actor: Any) -> None:
        self._dismiss(actor)
        self._deaths_left -= 1
        if self._deaths_left < 0:
            raise RecomboError("Actors keep dying, perhaps for lack of memory. Lower infer.actors.")
        self._add_actor()
        self._send()

    def release(self) -> None:
        """Gives the cores and GPUs back."""
        for actor in list(self._actors):
            self._dismiss(actor)


def _chunk_searcher(*arguments: Any) -> Callable[[tuple[Any, ...]], Answers]:
    search = local_searcher(*arguments)
    return lambda item: search(*item)


def searcher_on(pool: Pool, spec: ModelSpec, weights: Weights, precision: str) -> Searcher:
    """Shares the chunks of each search among the actors."""
    build = Call(_chunk_searcher, (spec, weights, precision))

    def search(
        stored: AnyRows,
        specs: Sequence[SearchSpec] = NO_SEARCH,
        with_errors: bool = False,
        may_diverge: bool = False,
    ) -> Answers:
        items = (
            (chunk, specs, with_errors, may_diverge) for chunk in chunks_of(stored, pool.on_gpus)
        )
        return Answers.joined(list(pool.map(build, items)))

    return search
