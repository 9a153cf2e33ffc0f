"""Waits for Ray's workers and sets them up. Runs calls as tasks, which Ray retries if they die."""

import os
import socket
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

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
