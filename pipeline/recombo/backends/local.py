"""The backend of `recombo.run`: the same work in this process, with no Ray start-up."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any
from warnings import catch_warnings, filterwarnings, warn

import scipy.linalg  # noqa: F401  (loads SciPy's BLAS now, so that its threads can be limited)
import torch
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_limits

from recombo.backends.resources import Resources
from recombo.core.progress import Progress, no_log
from recombo.core.storage import Journal, Storage
from recombo.data.study import Study
from recombo.training.backend import Call
from recombo.training.halving import Experiment
from recombo.training.jobs import (
    Job,
    SearchJob,
    Trained,
    Trial,
    fit_interleaved,
    report_fits,
    whole_fits,
)
from recombo.training.loop import MAX_FITS_PER_GPU

# Each thread holds a fit in memory.
_MAX_THREADS = 2


@contextmanager
def isolated_torch_state(threads: int) -> Iterator[None]:
    """Set the thread counts and enable gradients. On exit, restore those and the random state.

    BLAS gets one thread, as on a Ray worker, so that results do not depend on the cores. With more,
    NumPy's and SciPy's pools also spin against each other, which slows small matrices tenfold.
    """
    previous_threads = torch.get_num_threads()
    # Reading a GPU's random state would create a CUDA context on it.
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    torch.set_num_threads(threads)
    try:
        with torch.random.fork_rng(gpus), torch.enable_grad(), threadpool_limits(1, "blas"):
            yield
    finally:
        torch.set_num_threads(previous_threads)


class InProcessBackend:
    """A `Backend` without Ray."""

    def __init__(self, study: Study) -> None:
        self.journal = Journal(Storage(str(study.scratch / "in-process")), study.code_hash())
        self._settings = settings = study.settings
        resources = Resources.detect()
        resources.check(settings)
        for note in resources.notes:
            warn(note, stacklevel=2)
        self._device = "cuda" if resources.trains_on_gpus(settings) else "cpu"
        self._search_device = "cuda" if resources.inference_pool_size(settings)[1] else "cpu"
        self._threads = min(resources.cpus, _MAX_THREADS)

    def trains_on_gpu(self) -> bool:
        return self._device == "cuda"

    def maps_on_gpu(self) -> bool:
        return self._search_device == "cuda"

    def tune(self, searches: Sequence[SearchJob], progress: Progress) -> list[list[Trial]]:
        wave = self._settings.tune.wave
        with Experiment(searches, self.journal, wave, progress, no_log) as experiment:
            while segment := experiment.propose():
                with segment.recording_divergence():
                    fit_interleaved([segment], segment.stop_step, self._device)
                experiment.finish(segment)
                experiment.report()
            return experiment.results()

    def train(self, jobs: Sequence[Job], progress: Progress) -> list[Trained]:
        train = self._settings.train
        size = MAX_FITS_PER_GPU if self._device == "cuda" and train.gpu_share == "auto" else 1
        fits = whole_fits(jobs, self.journal)
        for start in range(0, len(fits), size):
            arguments = fits[start : start + size], train.checkpoint_every, self._device
            fit_interleaved(*arguments, lambda: report_fits(fits, progress, no_log))
        return [fit.finished_fit() for fit in fits]

    def run(self, calls: Sequence[Call], progress: Progress) -> list[Any]:
        def execute(call: Call) -> Any:
            return call.function(*call.arguments, self._device if call.uses_gpu else "cpu")

        results = {}
        threads = ThreadPoolExecutor(max(self._threads - 1, 1))
        with catch_warnings():
            # Threads share their warning filters, so one that `logistic` sets could be undone.
            filterwarnings("ignore", category=ConvergenceWarning, module=".*_logistic")
            try:
                futures = {
                    number: threads.submit(execute, call)
                    for number, call in enumerate(calls)
                    if call.is_thread_safe and self._threads > 1
                }
                # This thread runs the other calls, and then takes over queued ones from the end.
                others = [number for number in range(len(calls)) if number not in futures]
                for number in [*others, *reversed(futures)]:
                    is_own = number not in futures or futures[number].cancel()
                    results[number] = execute(calls[number]) if is_own else futures[number].result()
                    progress(len(results), len(calls))
            finally:
                threads.shutdown(cancel_futures=True)
        return [results[number] for number in range(len(calls))]

    def map(self, build: Call, items: Iterable[Any]) -> Iterator[Any]:
        return map(build.function(*build.arguments, self._search_device), items)
