"""The backend of the DVC stages. It uses Ray Tune, Ray Train, actors and tasks."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from recombo.backends.cluster.actors import Pool, make_pool_searcher
from recombo.backends.cluster.runtime import Cluster, unwrap_recombo_errors
from recombo.backends.cluster.tasks import TaskGroup
from recombo.backends.resources import Resources
from recombo.core.progress import Log, Progress, no_log, status
from recombo.core.storage import Journal
from recombo.data.study import Study
from recombo.training.architectures import Weights
from recombo.training.backend import Call
from recombo.training.config import ModelSpec
from recombo.training.halving import Experiment
from recombo.training.jobs import Job, Segment, Trained, fit_interleaved, report_fits, whole_fits
from recombo.training.loop import MAX_FITS_PER_GPU
from recombo.training.search import Searcher
from recombo.training.trials import SearchJob, Trial

if TYPE_CHECKING:
    from recombo.backends.cluster.training import WorkerGroup


def run_concurrently(functions: Sequence[Callable[[], None]], poll: Callable[[], None]) -> None:
    """Call each function in a thread, and `poll` once a second. The first error is raised."""
    futures: list[Future[None]] = [Future() for _ in functions]

    def call(function: Callable[[], None], future: Future[None]) -> None:
        try:
            function()
            future.set_result(None)
        except BaseException as error:
            future.set_exception(error)

    # Daemon threads, unlike an executor's, let a failure or Ctrl-C end the stage immediately.
    for arguments in zip(functions, futures, strict=True):
        threading.Thread(target=call, args=arguments, daemon=True).start()
    while True:
        done, pending = wait(futures, timeout=1, return_when=FIRST_EXCEPTION)
        for future in done:
            future.result()
        if not pending:
            return
        poll()


@contextmanager
def ray_backend(
    study: Study, cluster: Cluster, stage: str, log: Log = no_log
) -> Iterator["RayBackend"]:
    """Yield the backend for a stage. On success, delete the cached results that it did not use."""
    journal = Journal(study.storage / stage, study.code_hash())
    with unwrap_recombo_errors(), RayBackend(study, cluster, journal, stage, log) as backend:
        yield backend
    journal.remove_unused()


class RayBackend(ExitStack):
    """Implements `Backend` on Ray. Finished work is cached in the journal, so a stage resumes."""

    def __init__(
        self, study: Study, cluster: Cluster, journal: Journal, stage: str, log: Log
    ) -> None:
        super().__init__()
        # The prefix of task and actor names in Ray's dashboard.
        self._name = f"{study.name}/{stage}"
        self._log = log
        self._settings = study.settings
        self._cluster = cluster
        self._journal = journal
        self._pool: Pool | None = None

    def _prepare_for_training(self) -> Resources | None:
        """Start Ray. Return its current resources, or None if training runs on CPUs."""
        if self._pool:
            # Idle actors would hold the cores that the fits need.
            self._pool.release()
        resources = self._cluster.start()
        return resources if resources.trains_on_gpus(self._settings) else None

    def _worker_group(self, setting_name: str, workers: int) -> "WorkerGroup":
        # Ray Train takes seconds to import.
        from recombo.backends.cluster.training import WorkerGroup

        return WorkerGroup(
            name=self._name,
            setting_name=setting_name,
            workers=workers,
            threads=self._settings.train.threads,
            use_gpu=self._prepare_for_training() is not None,
            checkpoint_every=self._settings.train.checkpoint_every,
            timeout=self._settings.cluster.wait,
            is_local=self._cluster.is_local,
        )

    def trains_on_gpu(self) -> bool:
        return self._prepare_for_training() is not None

    def tune(self, searches: Sequence[SearchJob], progress: Progress) -> list[list[Trial]]:
        from recombo.backends.cluster.tuning import tune_on_ray

        gpus = self._prepare_for_training()
        workers = self._settings.tune.workers
        group = self._worker_group("tune.workers", workers) if workers > 1 else None
        wave = self._settings.tune.wave
        with Experiment(searches, self._journal, wave, progress, self._log) as experiment:
            tune_on_ray(experiment, self._name, self._settings, gpus, group)
            return experiment.results()

    def train(self, jobs: Sequence[Job], progress: Progress) -> list[Trained]:
        fits = whole_fits(jobs, self._journal)
        initial_steps = report_fits(fits, progress, self._log)
        with ExitStack() as startup_status:

            def poll() -> None:
                if report_fits(fits, progress, self._log) != initial_steps:
                    startup_status.close()

            if unfinished := [fit for fit in fits if not fit.is_done()]:
                startup_status.enter_context(status("waiting for the workers' first steps"))
                is_ddp = self._settings.train.workers > 1
                (self._fit_with_ddp if is_ddp else self._fit_as_tasks)(unfinished, poll)
        results = [fit.finished_fit() for fit in fits]
        report_fits(fits, progress, self._log)
        return results

    def _fit_with_ddp(self, fits: list[Segment], poll: Callable[[], None]) -> None:
        from recombo.backends.cluster.training import fit_on_ray

        group = self._worker_group("train.workers", self._settings.train.workers)
        groups = min(group.max_concurrent_fits(), len(fits))
        run_concurrently([partial(fit_on_ray, fits[k::groups], group) for k in range(groups)], poll)

    def _fit_as_tasks(self, fits: list[Segment], poll: Callable[[], None]) -> None:
        """Run single-worker fits as plain Ray tasks, which avoids Ray Train's start-up time."""
        train = self._settings.train
        gpus = self._prepare_for_training()
        task_count = len(fits)
        gpus_per_task = 0.0
        if gpus is not None:
            gpus_per_task = gpus.share(train.gpu_share, 1)
            if train.gpu_share == "auto":
                # One process per GPU, in which several fits run on concurrent CUDA streams.
                task_count = max(min(len(fits), gpus.gpus), math.ceil(len(fits) / MAX_FITS_PER_GPU))
        with TaskGroup(
            self._name, "train.workers", self._settings.cluster.wait, train.threads
        ) as tasks:
            for index in range(task_count):
                share = fits[index::task_count]
                name = ", ".join(fit.name for fit in share)
                call = Call(fit_interleaved, (share, train.checkpoint_every), name=name)
                tasks.submit(index, call, gpus_per_task)
            while tasks.pending:
                tasks.collect()
                poll()

    def _actor_pool(self) -> Pool:
        if self._pool is None:
            actors, gpus_per_actor = self._cluster.start().inference_pool_size(self._settings)
            self._pool = Pool(actors, gpus_per_actor, self._settings.cluster.wait, self._name)
            self.callback(self._pool.release)
        return self._pool

    def searcher(self, spec: ModelSpec, weights: Weights) -> Searcher:
        return make_pool_searcher(self._actor_pool(), spec, weights, self._settings.infer.precision)

    def map(self, build: Call, items: Iterable[Any]) -> Iterator[Any]:
        remaining = iter(items)
        # Ray is not started if there are no items.
        if first := list(islice(remaining, 1)):
            yield from self._actor_pool().map(build, chain(first, remaining))

    def run(self, calls: Sequence[Call], progress: Progress) -> list[Any]:
        files = {
            index: self._journal.entry_location(call.function.__name__, call.arguments)
            for index, call in enumerate(calls)
            if call.is_kept
        }
        results = {index: r for index, file in files.items() if (r := file.load()) is not None}
        missing = {index: call for index, call in enumerate(calls) if index not in results}
        if missing:
            gpus = self._prepare_for_training()
            gpu_calls = sum(call.uses_gpu for call in missing.values())
            gpus_per_task = 0.0
            if gpu_calls and gpus is not None:
                gpus_per_task = gpus.share(self._settings.train.gpu_share, gpu_calls)
            with TaskGroup(self._name, "A fit", self._settings.cluster.wait) as tasks:
                for index, call in missing.items():
                    tasks.submit(index, call, gpus_per_task if call.uses_gpu else 0.0)
                while tasks.pending:
                    progress(len(results), len(calls))
                    for index, result in tasks.collect().items():
                        results[index] = result
                        if index in files:
                            files[index].save(result)
        return [results[index] for index in range(len(calls))]

    def recall(self, kind: str, inputs: object) -> Any:
        return self._journal.entry_location(kind, inputs, self._settings.infer.precision).load()

    def once(self, kind: str, inputs: object, compute: Callable[[], Any]) -> Any:
        file = self._journal.entry_location(kind, inputs, self._settings.infer.precision)
        if (result := file.load()) is None:
            file.save(result := compute())
        return result
