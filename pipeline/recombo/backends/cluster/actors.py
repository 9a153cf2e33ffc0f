"""A fault-tolerant pool of Ray actors that apply a function to items.

Ray's ActorPool drops the work of a dead actor, and assigns work to actors that may never start.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any
from uuid import uuid4

import ray

from recombo.backends.cluster.runtime import (
    MAX_RETRIES,
    WORKER_LOST_ERRORS,
    get_result,
    wait_for_capacity,
)
from recombo.backends.cluster.tasks import prepare_process
from recombo.core.errors import RecomboError
from recombo.data.lazy import AnyRows
from recombo.training.architectures import Weights
from recombo.training.backend import Call
from recombo.training.config import ModelSpec
from recombo.training.search import (
    Searcher,
    SearchPredictions,
    local_searcher,
    search_chunks,
)

# One item runs while the next is being transferred.
_ITEMS_PER_ACTOR = 2


class Actor:
    """Builds a function once, and applies it to each item that it receives."""

    def __init__(self) -> None:
        self._build_ref: Any = None
        self._function: Callable[[Any], Any] | None = None

    def start(self, use_gpu: bool) -> None:
        self._device = prepare_process(use_gpu)

    def apply(self, wrapped_build_ref: list[Any], item: Any) -> Any:
        """Apply the function that a `Call` builds. The list holds Ray's reference to that call.

        Given a bare reference, Ray would fetch the call, and its weights, again for each item.
        """
        (build_ref,) = wrapped_build_ref
        if self._build_ref != build_ref or self._function is None:
            # Free the previous function's memory before building the next.
            self._function = None
            build = ray.get(build_ref)
            self._function = build.function(*build.arguments, self._device)
            self._build_ref = build_ref
        return self._function(item)


@dataclass(eq=False)
class _Job:
    build_ref: Any
    item: Any
    is_done: bool = False
    result: Any = None
    error: Exception | None = None


class Pool:
    """An actor pool that replaces dead actors and resubmits their work.

    The actors start when the first item arrives, and start again if needed after `release`.
    """

    def __init__(self, actors: int, gpus_per_actor: float, timeout: float, name: str) -> None:
        self._name = name
        self.uses_gpu = gpus_per_actor > 0
        self._size = actors
        self._gpus_per_actor = gpus_per_actor
        self._timeout = timeout
        self._restarts_remaining = MAX_RETRIES * actors
        self._actors: list[Any] = []
        # A started actor appears here once for each further item that it can accept.
        self._available: deque[Any] = deque()
        self._unassigned: deque[_Job] = deque()
        # The actor and job of each unfinished remote call. The job is None for `Actor.start`.
        self._pending: dict[Any, tuple[Any, _Job | None]] = {}
        self._build: Call | None = None
        self._build_ref: Any = None

    def map(self, build: Call, items: Iterable[Any]) -> Iterator[Any]:
        """Lazily apply the function that `build` returns to each item, keeping their order."""
        if build is not self._build:
            self._build_ref = ray.put(build)
            self._build = build
        build_ref = self._build_ref
        jobs = (_Job(build_ref, item) for item in items)
        # Twice the actors' capacity, so that one slow item does not leave the other actors idle.
        max_prefetched = 2 * _ITEMS_PER_ACTOR * self._size
        prefetched: deque[_Job] = deque()
        try:
            while True:
                for job in islice(jobs, max_prefetched - len(prefetched)):
                    prefetched.append(job)
                    self._unassigned.append(job)
                    self._assign_jobs()
                if not prefetched:
                    return
                while not prefetched[0].is_done:
                    self._receive_result()
                job = prefetched.popleft()
                if job.error:
                    raise job.error
                yield job.result
        finally:
            self._unassigned = deque(job for job in self._unassigned if job not in prefetched)

    def _assign_jobs(self) -> None:
        while self._unassigned and self._available:
            actor = self._available.popleft()
            job = self._unassigned.popleft()
            self._pending[actor.apply.remote([job.build_ref], job.item)] = actor, job

    def _receive_result(self) -> None:
        """Wait a few seconds for one remote call to end. Starts actors for items that wait."""
        if not self._actors:
            self._wait_for_capacity(self._size)
        for _ in range(min(len(self._unassigned), self._size) - len(self._actors)):
            self._add_actor()
        ready, _ = ray.wait(list(self._pending), timeout=5)
        if not ready:
            # The nodes that could run an actor may all have been lost.
            self._wait_for_capacity(1)
            return
        (reference,) = ready
        actor, job = self._pending[reference]
        try:
            result = get_result(reference)
        except WORKER_LOST_ERRORS:
            self._replace_actor(actor)
            return
        except Exception as error:
            if job is None:
                raise
            job.error = error
            result = None
        del self._pending[reference]
        if job is None:
            self._available.extend([actor] * _ITEMS_PER_ACTOR)
        else:
            job.is_done = True
            job.result = result
            job.item = None
            self._available.append(actor)
        self._assign_jobs()

    def _wait_for_capacity(self, actors: int) -> None:
        wait_for_capacity(
            "infer.actors", actors, cpus=1, gpus=self._gpus_per_actor, timeout=self._timeout
        )

    def _add_actor(self) -> None:
        actor_class: Any = ray.remote(num_cpus=1, num_gpus=self._gpus_per_actor)(Actor)
        actor = actor_class.options(name=f"{self._name}/actor {uuid4().hex[:6]}").remote()
        self._actors.append(actor)
        self._pending[actor.start.remote(self.uses_gpu)] = actor, None

    def _remove_actor(self, actor: Any) -> None:
        """Kill an actor, and put its unfinished jobs back at the front of the queue."""
        ray.kill(actor)
        self._actors.remove(actor)
        self._available = deque(other for other in self._available if other != actor)
        for reference, (owner, job) in reversed(list(self._pending.items())):
            if owner == actor:
                del self._pending[reference]
                if job:
                    self._unassigned.appendleft(job)

    def _replace_actor(self, actor: Any) -> None:
        self._remove_actor(actor)
        self._restarts_remaining -= 1
        if self._restarts_remaining < 0:
            raise RecomboError("Actors keep dying, perhaps for lack of memory. Lower infer.actors.")
        self._add_actor()
        self._assign_jobs()

    def release(self) -> None:
        """Stop all actors, which frees their cores and GPUs."""
        for actor in list(self._actors):
            self._remove_actor(actor)


def _build_chunk_searcher(*arguments: Any) -> Callable[[tuple[Any, ...]], SearchPredictions]:
    search = local_searcher(*arguments)
    return lambda item: search(item[0], *item[1], **item[2])


def make_pool_searcher(pool: Pool, spec: ModelSpec, weights: Weights, precision: str) -> Searcher:
    """Return a latent searcher that splits its rows into chunks and runs them on the pool."""
    build = Call(_build_chunk_searcher, (spec, weights, precision))

    def search(stored: AnyRows, *arguments: Any, **options: Any) -> SearchPredictions:
        items = ((chunk, arguments, options) for chunk in search_chunks(stored, pool.uses_gpu))
        return SearchPredictions.concatenate(list(pool.map(build, items)))

    return search
