"""The backend of the DVC stages. It uses Ray Tune, Ray Train, actors and tasks."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from multiprocessing import TimeoutError as NoResultYet
from multiprocessing.pool import ThreadPool
from typing import Any

from recombo.backends.cluster.runtime import Cluster
from recombo.backends.cluster.workers import (
    ITEMS_PER_ACTOR,
    WORKER_LOST_ERRORS,
    Pool,
    Workers,
    prepare_process,
    run_tasks,
)
from recombo.backends.resources import Resources
from recombo.core.progress import Log, Progress, no_log, status
from recombo.core.storage import Journal
from recombo.data.study import Study
from recombo.training.backend import Call
from recombo.training.halving import Experiment
from recombo.training.jobs import (
    Job,
    SearchJob,
    Segment,
    Trained,
    Trial,
    fit_interleaved,
    report_fits,
    whole_fits,
)
from recombo.training.loop import MAX_FITS_PER_GPU


class RayBackend(AbstractContextManager["RayBackend"]):
    """Implements `Backend` on Ray. Finished work is cached in the journal, so a stage resumes."""

    def __init__(self, study: Study, cluster: Cluster, stage: str, log: Log = no_log) -> None:
        self.journal = Journal(study.storage / stage, study.code_hash())
        # The prefix of task and actor names in Ray's dashboard.
        self._name = f"{study.name}/{stage}"
        self._log = log
        self._settings = study.settings
        self._cluster = cluster
        self._pool: Pool | None = None

    def __exit__(self, error_type: object, *_: object) -> None:
        """Stop the actors. On success, delete the cached results that the stage did not use."""
        if self._pool:
            self._pool.release()
        if error_type is None:
            self.journal.remove_unused()

    def _training_resources(self) -> Resources:
        if self._pool:
            # Idle actors would hold the cores that the fits need.
            self._pool.release()
        return self._cluster.start()

    def trains_on_gpu(self) -> bool:
        return self._training_resources().trains_on_gpus(self._settings)

    def _workers(
        self, requester: str, count: int, threads: int, gpu_share: float | str, tasks: int = 1
    ) -> Workers:
        """The workers of one fit. Only fits of one worker share GPUs, `tasks` of them at once."""
        resources, gpus = self._training_resources(), 0.0
        if tasks and resources.trains_on_gpus(self._settings):
            gpus = resources.share(gpu_share, tasks) if count == 1 else 1
        return Workers(requester, count, threads, gpus, self._settings.cluster.wait)

    def _ddp_fit(self, workers: Workers) -> Callable[[Sequence[Segment]], None]:
        # Ray Train takes seconds to import.
        from recombo.backends.cluster.training import DdpFit

        checkpoint_every = self._settings.train.checkpoint_every
        return DdpFit(self._name, workers, checkpoint_every, self._cluster.is_local)

    def tune(self, searches: Sequence[SearchJob], progress: Progress) -> list[list[Trial]]:
        try:
            return self._tune(searches, progress)
        except WORKER_LOST_ERRORS:
            # Tune does not retry a trial whose actor died with two calls pending. A second
            # search reuses the cached trials.
            return self._tune(searches, progress)

    def _tune(self, searches: Sequence[SearchJob], progress: Progress) -> list[list[Trial]]:
        from recombo.backends.cluster.tuning import tune_on_ray

        tune, is_ddp = self._settings.tune, self._settings.tune.workers > 1
        threads = self._settings.train.threads if is_ddp else 1
        with Experiment(searches, self.journal, tune.wave, progress, self._log) as experiment:
            workers = self._workers(
                "tune.workers", tune.workers, threads, tune.gpu_share, experiment.width
            )
            fit = self._ddp_fit(workers) if is_ddp else partial(_fit_trial, workers.gpus > 0)
            tune_on_ray(experiment, self._name, self._cluster, workers, fit)
            return experiment.results()

    def train(self, jobs: Sequence[Job], progress: Progress) -> list[Trained]:
        fits, train = whole_fits(jobs, self.journal), self._settings.train
        initial_steps = report_fits(fits, progress, self._log)
        with ExitStack() as startup_status:

            def poll(*_: object) -> None:
                self._cluster.watch_nodes()
                if report_fits(fits, progress, self._log) != initial_steps:
                    startup_status.close()

            if unfinished := [fit for fit in fits if not fit.is_done()]:
                startup_status.enter_context(status("waiting for the workers' first steps"))
                workers = self._workers(
                    "train.workers", train.workers, train.threads, train.gpu_share
                )
                run_fits = self._fit_with_ddp if workers.count > 1 else self._fit_as_tasks
                run_fits(unfinished, workers, poll)
        results = [fit.finished_fit() for fit in fits]
        report_fits(fits, progress, self._log)
        return results

    def _fit_with_ddp(
        self, fits: list[Segment], workers: Workers, poll: Callable[..., None]
    ) -> None:
        """Run as many worker groups as the cluster can hold, each from a thread of its own."""
        groups = min(self._cluster.wait_for(workers), len(fits))
        # ThreadPool uses daemon threads, so a failure or Ctrl-C can end the stage at once.
        with ThreadPool(groups) as threads:
            shares = [fits[index::groups] for index in range(groups)]
            ends = threads.imap_unordered(self._ddp_fit(workers), shares)
            while groups:
                try:
                    ends.next(timeout=1)
                    groups -= 1
                except NoResultYet:
                    poll()

    def _fit_as_tasks(
        self, fits: list[Segment], worker: Workers, poll: Callable[..., None]
    ) -> None:
        """Run single-worker fits as plain Ray tasks, which avoids Ray Train's start-up time."""
        train, task_count, calls = self._settings.train, len(fits), {}
        if worker.gpus and train.gpu_share == "auto":
            # One process per GPU, in which several fits run on concurrent CUDA streams.
            gpus = self._cluster.resources.gpus
            task_count = max(min(len(fits), gpus), math.ceil(len(fits) / MAX_FITS_PER_GPU))
        for index in range(task_count):
            share = fits[index::task_count]
            name = ", ".join(fit.name for fit in share)
            calls[index] = Call(fit_interleaved, (share, train.checkpoint_every), name=name)
        run_tasks(calls, worker, self._name, poll)

    def _actor_pool(self) -> Pool:
        if self._pool is None:
            actors, gpus = self._cluster.start().inference_pool_size(self._settings)
            workers = Workers("infer.actors", actors, 1, gpus, self._settings.cluster.wait)
            self._cluster.wait_for(workers)
            self._pool = Pool(workers, self._name)
        return self._pool

    def maps_on_gpu(self) -> bool:
        return self._actor_pool().workers.gpus > 0

    def map(self, build: Call, items: Iterable[Any]) -> Iterator[Any]:
        remaining = iter(items)
        # Ray is not started if there are no items.
        if not (first := list(islice(remaining, 1))):
            return
        pool = self._actor_pool()
        count = pool.workers.count
        first += islice(remaining, ITEMS_PER_ACTOR * count)
        is_short = len(first) <= ITEMS_PER_ACTOR * count
        results: Iterable[Any]
        if is_short and not pool.is_running and self._settings.infer.actors == "auto":
            results = self._map_as_tasks(build, first, pool.workers)
        else:
            results = pool.map(build, chain(first, remaining))
        for result in results:
            self._cluster.watch_nodes()
            yield result

    def _map_as_tasks(self, build: Call, items: list[Any], workers: Workers) -> list[Any]:
        """Ray's running workers finish a few items sooner than actors could start."""
        size, results = math.ceil(len(items) / workers.count), dict[int, list[Any]]()
        calls = {
            start: Call(apply_to_all, (build, items[start : start + size]))
            for start in range(0, len(items), size)
        }
        run_tasks(calls, replace(workers, count=1), self._name, results.update)
        return [result for start in calls for result in results[start]]

    def run(self, calls: Sequence[Call], progress: Progress) -> list[Any]:
        files = {
            index: self.journal.entry_location(call.function.__name__, call.arguments)
            for index, call in enumerate(calls)
            if call.is_kept
        }
        results = {index: r for index, file in files.items() if (r := file.load()) is not None}

        def collect(finished: dict[int, Any]) -> None:
            self._cluster.watch_nodes()
            results.update(finished)
            for index in finished.keys() & files.keys():
                files[index].save(finished[index])
            progress(len(results), len(calls))

        if missing := {index: call for index, call in enumerate(calls) if index not in results}:
            gpu_calls = sum(call.uses_gpu for call in missing.values())
            worker = self._workers("A fit", 1, 1, self._settings.train.gpu_share, gpu_calls)
            run_tasks(missing, worker, self._name, collect)
        return [results[index] for index in range(len(calls))]


def _fit_trial(use_gpu: bool, segments: Sequence[Segment]) -> None:
    fit_interleaved(segments, segments[0].stop_step, prepare_process(use_gpu))


def apply_to_all(build: Call, items: list[Any], device: str) -> list[Any]:
    return list(map(build.function(*build.arguments, device), items))
