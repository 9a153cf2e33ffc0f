"""The backend of the DVC stages: Ray Tune, Ray Train, actors and tasks, with a journal."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any

import ray

from recombo.cluster.actors import Pool, searcher_on
from recombo.cluster.concurrent_fits import run_concurrently
from recombo.cluster.runtime import RETRIES, Cluster, fetch, require
from recombo.cluster.worker import prepare_process
from recombo.core.errors import RecomboError
from recombo.core.journal import Journal, Result, load_result, save_result
from recombo.core.record import Progress
from recombo.experiment.backend import Call, Trial, TuneJob
from recombo.experiment.checkpoints import TrainJob, finished_fit, steps_done
from recombo.experiment.study import Study
from recombo.models.network import Weights
from recombo.models.spec import ModelSpec
from recombo.search.answers import Searcher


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


def _call(call: Call, use_gpu: bool) -> Result:
    return call.function(*call.arguments, prepare_process(use_gpu))


class RayBackend(ExitStack):
    def __init__(self, study: Study, cluster: Cluster, journal: Journal) -> None:
        super().__init__()
        self._settings, self._cluster, self._journal = study.settings, cluster, journal
        self._pool: Pool | None = None

    def _uses_gpu(self) -> bool:
        if self._pool:
            # Fits are about to start, and idle actors would hold their cores.
            self._pool.release()
        return self._cluster.start().trains_on_gpus(self._settings)

    def _worker_group(self, key: str, workers: int) -> Any:
        # Ray Train takes seconds to import.
        from recombo.cluster.training import WorkerGroup

        train, wait = self._settings.train, self._settings.cluster.wait
        options = (train.checkpoint_every, wait, self._cluster.is_private)
        return WorkerGroup(key, workers, train.threads, self._uses_gpu(), *options)

    def tune(self, jobs: Sequence[TuneJob], progress: Progress) -> list[list[Trial]]:
        from recombo.cluster.tuning import tune_on_ray

        workers = self._settings.tune.workers
        group = self._worker_group("tune.workers", workers) if workers > 1 else None
        return tune_on_ray(jobs, self._settings, self._uses_gpu(), group, self._journal, progress)

    def train(self, jobs: Sequence[TrainJob], progress: Progress) -> list[Result]:
        from recombo.cluster.training import fit_on_ray

        train = self._settings.train
        how = train.model_dump(exclude={"refit"})
        places = [self._journal.place("fit", job, how) for job in jobs]
        if left := [(j, p) for j, p in zip(jobs, places, strict=True) if not finished_fit(p)]:
            group, total = (
                self._worker_group("train.workers", train.workers),
                sum(j.plan.steps for j in jobs),
            )
            run_concurrently(
                [partial(fit_on_ray, job, place, job.plan.steps, group) for job, place in left],
                group.fits_at_once(),
                lambda: progress(sum(map(steps_done, places)), total),
            )
        return [fit for fit in map(finished_fit, places) if fit]

    def searcher(self, spec: ModelSpec, weights: Weights) -> Searcher:
        return searcher_on(self.map, spec, weights, self._settings.infer.precision)

    def map(self, build: Call, items: Iterable[Any]) -> Iterator[Any]:
        # With nothing to do, Ray need not even start.
        for first in (rest := iter(items)):
            if self._pool is None:
                actors, gpus_each = self._cluster.start().search_pool(self._settings)
                self._pool = Pool(actors, gpus_each, self._settings.cluster.wait)
                self.callback(self._pool.release)
            yield from self._pool.map(build, chain([first], rest))

    def run(self, calls: Sequence[Call], progress: Progress) -> list[Result]:
        places = [self._journal.place(call.function.__name__, call.arguments) for call in calls]
        results = {n: result for n, result in enumerate(map(load_result, places)) if result}
        if len(results) < len(calls):
            use_gpu = self._uses_gpu()
            task = ray.remote(num_cpus=1, max_retries=RETRIES)(_call)
            gpus = {n: use_gpu and c.uses_gpu for n, c in enumerate(calls) if n not in results}
            pending = {
                task.options(num_gpus=int(on_gpu)).remote(calls[n], on_gpu): n
                for n, on_gpu in gpus.items()
            }
            while pending:
                progress(len(results), len(calls))
                require("A fit", 1, 1, int(any(gpus.values())), self._settings.cluster.wait)
                for done in ray.wait(list(pending), timeout=5)[0]:
                    number = pending.pop(done)
                    results[number] = fetch(done)
                    save_result(places[number], results[number])
        return [results[number] for number in range(len(calls))]

    def once(self, kind: str, inputs: object, compute: Callable[[], Result]) -> Result:
        place = self._journal.place(kind, inputs, self._settings.infer.precision)
        if (result := load_result(place)) is None:
            save_result(place, result := compute())
        return result
