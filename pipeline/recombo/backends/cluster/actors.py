"""A fault-tolerant pool of Ray actors that apply a function to items.

Ray's ActorPool drops the work of a dead actor, and assigns work to actors that may never start.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any, NamedTuple
from uuid import uuid4

import ray

from recombo.backends.cluster.tasks import (
    MAX_RETRIES,
    WORKER_LOST_ERRORS,
    Workers,
    get_result,
    prepare_process,
)
from recombo.core.errors import RecomboError
from recombo.training.backend import Call

# One item runs while the next is being transferred.
ITEMS_PER_ACTOR = 2


class Actor:
    """Builds a function once, and applies it to each item that it receives."""

    _build_ref: Any = None
    _function: Any = None

    def apply(self, wrapped_build_ref: list[Any], use_gpu: bool, item: Any) -> Any:
        """Apply the function that a `Call` builds. The list holds Ray's reference to that call.

        Given a bare reference, Ray would fetch the call, and its weights, again for each item.
        """
        (build_ref,) = wrapped_build_ref
        if self._build_ref != build_ref:
            # Free the previous function's memory before building the next.
            self._build_ref = self._function = None
            build = ray.get(build_ref)
            self._function = build.function(*build.arguments, prepare_process(use_gpu))
            self._build_ref = build_ref
        return self._function(item)


class _SentItem(NamedTuple):
    item: Any
    actor: Any
    result_ref: Any


class Pool:
    """Actors that start when items arrive. A dead actor is replaced, and its items sent again."""

    def __init__(self, workers: Workers, name: str) -> None:
        self.workers = workers
        self._name = name
        self._restarts_remaining = MAX_RETRIES * workers.count
        # Each actor's latest calls. It can take another item once the oldest of them has ended.
        self._calls: dict[Any, deque[Any]] = {}
        self._build: Call | None = None
        self._build_ref: Any = None

    @property
    def is_running(self) -> bool:
        return bool(self._calls)

    def map(self, build: Call, items: Iterable[Any]) -> Iterator[Any]:
        """Lazily apply the function that `build` returns to each item, keeping their order."""
        if build is not self._build:
            self._build, self._build_ref = build, ray.put(build)
        build_ref, items = self._build_ref, iter(items)
        first_items = list(islice(items, self.workers.count))

        def send(item: Any) -> _SentItem:
            actor = self._free_actor(pool_size=len(first_items))
            self._calls[actor].append(actor.apply.remote([build_ref], self.workers.gpus > 0, item))
            return _SentItem(item, actor, self._calls[actor][-1])

        # Twice the actors' capacity, so that one slow item does not leave the other actors idle.
        max_sent = 2 * ITEMS_PER_ACTOR * self.workers.count
        sent: deque[_SentItem] = deque()
        for item in chain(first_items, items):
            sent.append(send(item))
            while sent and (len(sent) == max_sent or _finished([sent[0].result_ref])):
                yield self._pop_result(sent, send)
        while sent:
            yield self._pop_result(sent, send)

    def _free_actor(self, pool_size: int) -> Any:
        """Start any missing actors, and wait for one that can take an item."""
        while len(self._calls) < pool_size:
            actor_class: Any = ray.remote(num_cpus=1, num_gpus=self.workers.gpus)(Actor)
            actor = actor_class.options(name=f"{self._name}/actor {uuid4().hex[:6]}").remote()
            has_started = actor.__ray_ready__.remote()
            self._calls[actor] = deque([has_started] * ITEMS_PER_ACTOR, ITEMS_PER_ACTOR)
        actors = {calls[0]: actor for actor, calls in self._calls.items()}
        self._wait_for_any(list(actors))
        actor = actors[_finished(list(actors))[0]]
        # Move the actor to the end of the dict, so that free actors are used round-robin.
        self._calls[actor] = self._calls.pop(actor)
        return actor

    def _pop_result(self, sent: deque[_SentItem], send: Callable[[Any], _SentItem]) -> Any:
        while True:
            _, actor, result_ref = sent[0]
            self._wait_for_any([result_ref])
            try:
                result = get_result(result_ref)
                sent.popleft()
                return result
            except WORKER_LOST_ERRORS:
                self._remove_dead_actor(actor)
            for index, lost in enumerate(list(sent)):
                if lost.actor is actor:
                    sent[index] = send(lost.item)

    def _wait_for_any(self, references: list[Any]) -> None:
        while not ray.wait(references, timeout=5)[0]:
            # The nodes that could run an actor may all have been lost.
            replace(self.workers, count=1).wait_for_room()

    def _remove_dead_actor(self, actor: Any) -> None:
        ray.kill(actor)
        # An actor that `release` stopped is no longer in the pool, and is no failure.
        if self._calls.pop(actor, None):
            self._restarts_remaining -= 1
        if self._restarts_remaining < 0:
            raise RecomboError("Actors keep dying, perhaps for lack of memory. Lower infer.actors.")

    def release(self) -> None:
        """Stop all actors, which frees their cores and GPUs."""
        while self._calls:
            ray.kill(self._calls.popitem()[0])


def _finished(references: list[Any]) -> list[Any]:
    return ray.wait(references, num_returns=len(references), timeout=0)[0]
