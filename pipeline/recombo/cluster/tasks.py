"""Calls as Ray tasks. Ray itself runs one again when its process or its node dies."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import ray

from recombo.cluster.runtime import DEATHS, RETRIES, fetch, require
from recombo.cluster.worker import prepare_process
from recombo.core.errors import RecomboError
from recombo.core.storage import Storage
from recombo.experiment.backend import Call
from recombo.experiment.checkpoints import TrainJob, continuing_fit, finished_fit
from recombo.training.loop import take_turns


def _call(call: Call, use_gpu: bool, threads: int) -> Any:
    return call.function(*call.arguments, prepare_process(use_gpu, threads))


def fit_in_turns(
    fits: Sequence[tuple[TrainJob, Storage]], checkpoint_every: int, device: str
) -> None:
    take_turns(
        continuing_fit(job, place, job.plan.steps, checkpoint_every, device=device)
        for job, place in fits
        if not finished_fit(place)
    )


class Tasks(ExitStack):
    """Those that are still pending at its end are cancelled."""

    def __init__(self, what: str, wait: float, threads: int = 1) -> None:
        super().__init__()
        self._what, self._wait, self._threads = what, wait, threads
        self._started, self._largest_share = 0, 0.0
        self.pending: dict[Any, int] = {}
        self.callback(self._cancel)

    def start(self, call: Call, gpu_share: float) -> None:
        # Decorated with its GPUs, a task gets a fresh process, which then frees their memory.
        task: Any = ray.remote(num_cpus=self._threads, num_gpus=gpu_share, max_retries=RETRIES)
        named = task(_call).options(name=call.function.__name__)
        self.pending[named.remote(call, gpu_share > 0, self._threads)] = self._started
        self._started, self._largest_share = self._started + 1, max(self._largest_share, gpu_share)

    def room(self) -> int:
        return require(self._what, 1, self._threads, self._largest_share, self._wait)

    def collect(self, seconds: float) -> dict[int, Any]:
        """A result that arrives in so long, by the order in which its task was started."""
        done = ray.wait(list(self.pending), timeout=seconds)[0]
        if self.pending and not done:
            self.room()
        try:
            results = [fetch(own) for own in done]
        except (*DEATHS, ray.exceptions.WorkerCrashedError, ray.exceptions.NodeDiedError) as error:
            raise RecomboError(
                f"A worker keeps dying ({type(error).__name__}), perhaps for lack of memory. "
                "Lower train.memory_mib or train.batch_size, then run again: finished work is kept."
            ) from error
        return {self.pending.pop(own): result for own, result in zip(done, results, strict=True)}

    def _cancel(self) -> None:
        for task in self.pending:
            ray.cancel(task, force=True)
