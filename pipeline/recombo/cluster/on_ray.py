"""The backend of the DVC stages: Ray Tune, Ray Train, actors and tasks, with a journal."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import ray

from recombo.backend import Call, Trial, TuneJob
from recombo.checkpoints import TrainJob, finished_fit, steps_done
from recombo.cluster.actors import SearchPool
from recombo.cluster.lanes import run_in_lanes
from recombo.cluster.runtime import RETRIES, Cluster, require
from recombo.errors import RecomboError
from recombo.inference import Searcher
from recombo.jobs import prepare_process
from recombo.journal import Journal, Piece, load_piece, save_piece
from recombo.models.network import Weights
from recombo.models.spec import ModelSpec
from recombo.record import Progress
from recombo.study import Study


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


def _call(call: Call, use_gpu: bool) -> Piece:
    return call.function(*call.arguments, prepare_process(use_gpu))


class RayBackend(ExitStack):
    def __init__(self, study: Study, cluster: Cluster, journal: Journal) -> None:
        super().__init__()
        self._settings, self._cluster, self._journal = study.settings, cluster, journal
        self._pool: SearchPool | None = None

    def _uses_gpu(self) -> bool:
        return self._cluster.start().trains_on_gpus(self._settings)

    def _team(self, key: str, workers: int) -> Any:
        # Ray Train takes seconds to import.
        from recombo.cluster.training import Team

        train, wait = self._settings.train, self._settings.cluster.wait
        options = (train.checkpoint_every, wait, self._cluster.is_private)
        return Team(key, workers, train.threads, self._uses_gpu(), *options)

    def tune(self, jobs: Sequence[TuneJob], progress: Progress) -> list[list[Trial]]:
        from recombo.cluster.tuning import tune_on_ray

        workers = self._settings.tune.workers
        team = self._team("tune.workers", workers) if workers > 1 else None
        return tune_on_ray(jobs, self._settings, self._uses_gpu(), team, self._journal, progress)

    def train(self, jobs: Sequence[TrainJob], progress: Progress) -> list[Piece]:
        from recombo.cluster.training import fit_on_ray

        train = self._settings.train
        how = train.model_dump(exclude={"refit"})
        places = [self._journal.place("fit", job, how) for job in jobs]
        if left := [(j, p) for j, p in zip(jobs, places, strict=True) if not finished_fit(p)]:
            team, total = (
                self._team("train.workers", train.workers),
                sum(j.plan.steps for j in jobs),
            )
            run_in_lanes(
                [partial(fit_on_ray, job, place, job.plan.steps, team) for job, place in left],
                team.fits_at_once(),
                lambda: progress(sum(map(steps_done, places)), total),
            )
        return [fit for fit in map(finished_fit, places) if fit]

    def searcher(self, spec: ModelSpec, weights: Weights) -> Searcher:
        if self._pool is None:
            actors, gpus_each = self._cluster.start().search_pool(self._settings)
            infer, wait = self._settings.infer, self._settings.cluster.wait
            self._pool = SearchPool(actors, gpus_each, infer.precision, wait)
            self.callback(self._pool.close)
        return self._pool.searcher(spec, weights)

    def run(self, calls: Sequence[Call], progress: Progress) -> list[Piece]:
        places = [self._journal.place(call.function.__name__, call.arguments) for call in calls]
        pieces = {n: piece for n, piece in enumerate(map(load_piece, places)) if piece}
        if len(pieces) < len(calls):
            use_gpu = self._uses_gpu()
            task = ray.remote(num_cpus=1, num_gpus=int(use_gpu), max_retries=RETRIES)(_call)
            pending = {task.remote(c, use_gpu): n for n, c in enumerate(calls) if n not in pieces}
            while pending:
                progress(len(pieces), len(calls))
                require("A fit", 1, 1, int(use_gpu), self._settings.cluster.wait)
                for done in ray.wait(list(pending), timeout=5)[0]:
                    number = pending.pop(done)
                    pieces[number] = ray.get(done)
                    save_piece(places[number], pieces[number])
        return [pieces[number] for number in range(len(calls))]

    def once(self, kind: str, inputs: object, compute: Callable[[], Piece]) -> Piece:
        place = self._journal.place(kind, inputs, self._settings.infer.precision)
        if (piece := load_piece(place)) is None:
            save_piece(place, piece := compute())
        return piece
