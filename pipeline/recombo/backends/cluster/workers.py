"""Runs calls on Ray's workers, as tasks or on a pool of actors, and repeats those that die.

Ray's ActorPool drops the work of a dead actor, and assigns work to actors that may never start.
"""

import os
import socket
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, islice
from typing import Any, NamedTuple
from uuid import uuid4

import ray
import torch
from ray.util.placement_group import placement_group, remove_placement_group
from threadpoolctl import threadpool_limits

from recombo.backends.resources import find_cuda_problem
from recombo.core.errors import RecomboError
from recombo.core.progress import status
from recombo.training.backend import Call

# How often work is retried after its process or its node has died.
MAX_RETRIES = 3
WORKER_LOST_ERRORS = (
    ray.exceptions.RayActorError,
    ray.exceptions.WorkerCrashedError,
    ray.exceptions.NodeDiedError,
    ray.exceptions.ObjectLostError,
    # Ray's memory monitor has killed the process.
    ray.exceptions.OutOfMemoryError,
)

# One item runs while the next is being transferred.
ITEMS_PER_ACTOR = 2


@dataclass(frozen=True)
class Workers:
    """A request for a group of workers. `cpus` and `gpus` are per worker."""

    # The name of the setting that gave the worker count, for error messages.
    requester: str
    count: int
    cpus: int
    gpus: float
    # Seconds to wait for the cluster to have enough nodes.
    timeout: float

    def wait_for_room(self) -> int:
        """Wait until the cluster can hold this group, and return how many such groups it can hold.

        Ray would wait forever. This raises an error after `timeout`.
        """
        if groups := self._room():
            return groups
        deadline = time.monotonic() + self.timeout
        # A pending placement group tells an autoscaler to add nodes.
        request = placement_group([{"CPU": self.cpus, "GPU": self.gpus}] * self.count)
        try:
            while not (groups := self._room()):
                if time.monotonic() >= deadline:
                    totals = ray.cluster_resources()
                    raise RecomboError(
                        f"{self.requester} asks for {self.count} worker(s), each with {self.cpus} "
                        f"CPU core(s) and {self.gpus:g} GPU(s). After {self.timeout:g} s the "
                        f"cluster has {totals.get('CPU', 0):g} core(s) and "
                        f"{totals.get('GPU', 0):g} GPU(s) on {len(live_nodes())} node(s). "
                        "Ask for less, add nodes, or raise cluster.wait."
                    )
                with status(f"waiting for nodes with room for {self.count} worker(s)"):
                    time.sleep(0.5)
        finally:
            remove_placement_group(request)
        return groups

    def _room(self) -> int:
        """Count the groups that the live nodes could hold if they were idle."""
        needs = [(name, size) for name, size in (("CPU", self.cpus), ("GPU", self.gpus)) if size]
        workers = sum(
            min(int(node["Resources"].get(name, 0) / size + 1e-9) for name, size in needs)
            for node in live_nodes()
        )
        return workers // self.count


def live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def prepare_process(use_gpu: bool, threads: int = 1) -> str:
    """Configure this process for fast, reproducible arithmetic, and return its device name."""
    if use_gpu and (problem := find_cuda_problem()):
        raise RecomboError(
            f"The node {socket.gethostname()} cannot use its GPU: {problem}. Fix that, or set "
            "train.gpus and infer.gpus to 0."
        )
    # The variable limits a BLAS library that is loaded later, such as SciPy's.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    threadpool_limits(1, "blas")
    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)
    return "cuda" if use_gpu else "cpu"


def unwrapped(error: Exception) -> Exception:
    """Return a worker's RecomboError without the RayTaskError around it, or else `error`."""
    cause = getattr(error, "cause", None)
    return cause if isinstance(cause, RecomboError) else error


def get_result(reference: Any) -> Any:
    try:
        return ray.get(reference)
    except ray.exceptions.RayTaskError as error:
        raise unwrapped(error) from None


def _run_call(call: Call, use_gpu: bool, threads: int) -> Any:
    return call.function(*call.arguments, prepare_process(use_gpu, threads))


@cache
def _remote_call(gpus: float) -> Any:
    """With num_gpus in the decorator, each task gets a fresh process, which frees GPU memory."""
    return ray.remote(num_gpus=gpus, max_retries=MAX_RETRIES)(_run_call)


def run_tasks(
    calls: Mapping[int, Call], worker: Workers, prefix: str, poll: Callable[[dict[int, Any]], None]
) -> None:
    """Run each call as a task. At least once a second, `poll` gets the new results by index."""
    pending = {}
    try:
        for index, call in calls.items():
            gpus = worker.gpus if call.uses_gpu else 0
            name = f"{prefix}/{call.function.__name__} {call.name}".strip()
            task = _remote_call(gpus).options(name=name, num_cpus=worker.cpus)
            pending[task.remote(call, gpus > 0, worker.cpus)] = index
        while pending:
            ready, _ = ray.wait(list(pending), timeout=1)
            if not ready:
                # Ray would wait forever if no node could run these tasks, so check for one.
                worker.wait_for_room()
            poll({pending.pop(task): get_result(task) for task in ready})
    except WORKER_LOST_ERRORS as error:
        raise RecomboError(
            f"A worker keeps dying ({type(error).__name__}), perhaps for lack of memory. "
            "Lower train.memory_mib or train.batch_size, or when fine-tuning "
            "finetune.micro_batch_size. Then run again: finished work is kept."
        ) from error
    finally:
        for task in pending:
            ray.cancel(task, force=True)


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
            # Raise an error, rather than wait forever, if no live node can run an actor.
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
