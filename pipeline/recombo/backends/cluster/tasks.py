"""Sets up Ray's workers, and runs calls as tasks, which Ray retries when a process or node dies."""

import os
import socket
from contextlib import ExitStack
from functools import cache
from typing import Any

import ray
import torch
from threadpoolctl import threadpool_limits

from recombo.backends.cluster.runtime import (
    MAX_RETRIES,
    WORKER_LOST_ERRORS,
    get_result,
    wait_for_capacity,
)
from recombo.backends.resources import find_cuda_problem
from recombo.core.errors import RecomboError
from recombo.training.backend import Call

_TASK_LOST_ERRORS = (
    *WORKER_LOST_ERRORS,
    ray.exceptions.WorkerCrashedError,
    ray.exceptions.NodeDiedError,
)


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


def _run_call(call: Call, use_gpu: bool, threads: int) -> Any:
    return call.function(*call.arguments, prepare_process(use_gpu, threads))


@cache
def _remote_call(gpus: float) -> Any:
    """With num_gpus in the decorator, each task gets a fresh process, which frees GPU memory."""
    return ray.remote(num_gpus=gpus, max_retries=MAX_RETRIES)(_run_call)


class TaskGroup(ExitStack):
    """A context manager that submits Ray tasks, and cancels those still pending on exit."""

    def __init__(self, name: str, requester: str, timeout: float, threads: int = 1) -> None:
        super().__init__()
        self._name = name
        self._requester = requester
        self._timeout = timeout
        self._threads = threads
        self._max_gpus = 0.0
        # The index of each unfinished task, by Ray's reference to its result.
        self.pending: dict[Any, int] = {}
        self.callback(self._cancel_pending)

    def submit(self, index: int, call: Call, gpus: float) -> None:
        name = f"{self._name}/{call.function.__name__} {call.name}".strip()
        task = _remote_call(gpus).options(name=name, num_cpus=self._threads)
        self.pending[task.remote(call, gpus > 0, self._threads)] = index
        self._max_gpus = max(self._max_gpus, gpus)

    def collect(self) -> dict[int, Any]:
        """Wait up to a second for a task to finish. Return {index: result}, or an empty dict."""
        ready, _ = ray.wait(list(self.pending), timeout=1)
        if not ready:
            # The cluster may have no node that can run these tasks.
            wait_for_capacity(
                self._requester, 1, cpus=self._threads, gpus=self._max_gpus, timeout=self._timeout
            )
            return {}
        try:
            result = get_result(ready[0])
        except _TASK_LOST_ERRORS as error:
            raise RecomboError(
                f"A worker keeps dying ({type(error).__name__}), perhaps for lack of memory. "
                "Lower train.memory_mib or train.batch_size, or when fine-tuning "
                "finetune.micro_batch_size. Then run again: finished work is kept."
            ) from error
        return {self.pending.pop(ready[0]): result}

    def _cancel_pending(self) -> None:
        for task in self.pending:
            ray.cancel(task, force=True)
