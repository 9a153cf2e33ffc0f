"""The backend of the DVC stages: Ray Tune, Ray Train, actors and tasks, with a journal."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any

import ray

from recombo.cluster.actors import Pool, searcher_on
from recombo.cluster.concurrent_fits import run_concurrently
from recombo.cluster.runtime import Cluster
from recombo.cluster.tasks import Tasks, fit_in_turns
from recombo.core.errors import RecomboError
from recombo.core.journal import Journal, Result, load_result, save_result
from recombo.core.record import Progress, status
from recombo.core.storage import Storage
from recombo.experiment.backend import Call, Trial, TuneJob
from recombo.experiment.checkpoints import TrainJob, await_fit, finished_fit, steps_done
from recombo.experiment.resources import gpu_share
from recombo.experiment.study import Study
from recombo.models.network import Weights
from recombo.models.spec import ModelSpec
from recombo.search.answers import Searcher
from recombo.training.loop import FITS_TOGETHER


@contextmanager
def ray_backend(study: Study, cluster: Cluster, stage: str) -> Iterator["RayBackend"]:
    """After a success, the stage's journal keeps only what this run used."""
    journal = Journal(study.storage / stage, study.code_hash())
    try:
        with RayBackend(study, cluster, journal) as backend:
            yield backend
    except ray.exceptions.RayTaskError as error:
        raise error.cause if isinstance(error.cause, RecomboError) else error from None
    journal.forget_the_rest()


class RayBackend(ExitStack):
    def __init__(self, study: Study, cluster: Cluster, journal: Journal) -> None:
        super().__init__()
        self._settings, self._cluster, self._journal = study.settings, cluster, journal
        self._pool: Pool | None = None

    def _gpus_for_fits(self) -> int | None:
        """How many there are now, or None where fits run on CPUs."""
        if self._pool:
            # Fits are about to start, and idle actors would hold their cores.
            self._pool.release()
        resources = self._cluster.start()
        return resources.gpus if resources.trains_on_gpus(self._settings) else None

    def _worker_group(self, key: str, workers: int) -> Any:
        # Ray Train takes seconds to import.
        from recombo.cluster.training import WorkerGroup

        train, wait = self._settings.train, self._settings.cluster.wait
        options = (train.checkpoint_every, wait, self._cluster.is_private)
        return WorkerGroup(key, workers, train.threads, self._gpus_for_fits() is not None, *options)

    def tune(self, jobs: Sequence[TuneJob], progress: Progress) -> list[list[Trial]]:
        from recombo.cluster.tuning import tune_on_ray

        workers, gpus = self._settings.tune.workers, self._gpus_for_fits()
        group = self._worker_group("tune.workers", workers) if workers > 1 else None
        return tune_on_ray(jobs, self._settings, gpus, group, self._journal, progress)

    def train(self, jobs: Sequence[TrainJob], progress: Progress) -> list[Result]:
        """A fit is named by its plan and rows alone, so other workers or devices may resume it."""
        places = [self._journal.place("fit", job) for job in jobs]
        resumed_at = sum(map(steps_done, places))
        with ExitStack() as starting:

            def poll() -> None:
                if (done := sum(map(steps_done, places))) != resumed_at:
                    starting.close()
                progress(done, sum(job.plan.steps for job in jobs))

            if left := [fit for fit in zip(jobs, places, strict=True) if not finished_fit(fit[1])]:
                starting.enter_context(status("waiting for the workers and their first steps"))
                fit_all = self._fit_by_ddp if self._settings.train.workers > 1 else self._fit_alone
                fit_all(left, poll)
        return [await_fit(place) for place in places]

    def _fit_by_ddp(self, fits: list[tuple[TrainJob, Storage]], poll: Callable[[], None]) -> None:
        from recombo.cluster.training import fit_on_ray

        group = self._worker_group("train.workers", self._settings.train.workers)
        works = [partial(fit_on_ray, job, place, job.plan.steps, group) for job, place in fits]
        run_concurrently(works, group.fits_at_once(), poll)

    def _fit_alone(self, fits: list[tuple[TrainJob, Storage]], poll: Callable[[], None]) -> None:
        """Plain tasks, since Ray Train's start-up would gain one worker nothing."""
        train, gpus = self._settings.train, self._gpus_for_fits()
        count, share = len(fits), 0.0
        if gpus is not None:
            share = gpu_share(train.gpu_share, 1, gpus)
            if train.gpu_share == "auto":
                # One process a GPU, in which the fits' streams run side by side.
                count = max(min(count, gpus), -(-count // FITS_TOGETHER))
        with Tasks("train.workers", self._settings.cluster.wait, train.threads) as tasks:
            for first in range(count):
                tasks.start(Call(fit_in_turns, (fits[first::count], train.checkpoint_every)), share)

            def watch(*_: float) -> None:
                tasks.collect(0)
                poll()

            if self._cluster.idle_work and tasks.room() > count:
                self._cluster.idle_work(watch)
            while tasks.pending:
                tasks.collect(1)
                poll()

    def _actors(self) -> Pool:
        if self._pool is None:
            actors, gpus_each = self._cluster.start().search_pool(self._settings)
            self._pool = Pool(actors, gpus_each, self._settings.cluster.wait)
            self.callback(self._pool.release)
        return self._pool

    def searcher(self, spec: ModelSpec, weights: Weights) -> Searcher:
        return searcher_on(self._actors(), spec, weights, self._settings.infer.precision)

    def map(self, build: Call, items: Iterable[Any]) -> Iterator[Any]:
        # With nothing to do, Ray need not even start.
        for first in (rest := iter(items)):
            yield from self._actors().map(build, chain([first], rest))

    def run(self, calls: Sequence[Call], progress: Progress) -> list[Result]:
        places = [self._journal.place(call.function.__name__, call.arguments) for call in calls]
        results = {n: result for n, result in enumerate(map(load_result, places)) if result}
        if left := [number for number in range(len(calls)) if number not in results]:
            gpus, sharers = self._gpus_for_fits(), sum(calls[number].uses_gpu for number in left)
            setting = self._settings.train.gpu_share
            share = gpu_share(setting, sharers, gpus) if sharers and gpus is not None else 0.0
            with Tasks("A fit", self._settings.cluster.wait) as tasks:
                for number in left:
                    tasks.start(calls[number], share * calls[number].uses_gpu)
                while tasks.pending:
                    progress(len(results), len(calls))
                    for order, result in tasks.collect(1).items():
                        results[left[order]] = result
                        save_result(places[left[order]], result)
        return [results[number] for number in range(len(calls))]

    def recall(self, kind: str, inputs: object) -> Result | None:
        return load_result(self._journal.place(kind, inputs, self._settings.infer.precision))

    def once(self, kind: str, inputs: object, compute: Callable[[], Result]) -> Result:
        place = self._journal.place(kind, inputs, self._settings.infer.precision)
        if (result := load_result(place)) is None:
            save_result(place, result := compute())
        return result
