"""The backend of the DVC stages: Ray Tune, Ray Train, actors and tasks."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import ray

from recombo.backend import Call, TrainJob, Trial, TuneJob
from recombo.calibration import Searcher
from recombo.cluster.actors import SearchPool
from recombo.cluster.runtime import local_ray
from recombo.errors import RecomboError
from recombo.jobs import Trained, prepare_process
from recombo.models.slot_model import Weights
from recombo.models.spec import ModelSpec
from recombo.record import Progress
from recombo.resources import Resources
from recombo.study import Study


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments, prepare_process())


class RayBackend(ExitStack):
    """Ray starts at the first use, so bad input is refused before that wait, and stops on exit."""

    def __init__(self, study: Study) -> None:
        super().__init__()
        self._study, self._settings = study, study.settings
        self._resources = Resources.detect()
        self._resources.check(study.settings)
        self._use_gpu = self._resources.trains_on_gpus(study.settings)
        self._pool: SearchPool | None = None

    def _start(self) -> None:
        self._study.scratch.mkdir(exist_ok=True)
        logs = self._study.scratch / "logs/ray"
        self.enter_context(local_ray(self._resources, self._study.plugin_folders, logs))

    def tune(self, jobs: Sequence[TuneJob], progress: Progress) -> list[list[Trial]]:
        from recombo.cluster.tuning import tune_on_ray

        self._start()
        gpus = float(self._use_gpu)
        return tune_on_ray(jobs, self._settings.tune, gpus, self._study.scratch, progress)

    def train(self, jobs: Sequence[TrainJob], progress: Progress) -> list[Trained]:
        from recombo.cluster.training import train_on_ray

        self._start()
        storage = self._study.scratch / "checkpoints"
        return train_on_ray(
            jobs, self._settings.train, self._resources, self._use_gpu, storage, progress
        )

    def searcher(self, spec: ModelSpec, weights: Weights) -> Searcher:
        if self._pool is None:
            self._start()
            actors, gpus_each = self._resources.search_pool(self._settings)
            self._pool = SearchPool(actors, gpus_each, self._settings.infer.precision)
            self.callback(self._pool.close)
        return self._pool.searcher(spec, weights)

    def run(self, calls: Sequence[Call], progress: Progress) -> list[Any]:
        self._start()
        task = ray.remote(num_cpus=1, num_gpus=int(self._use_gpu))(_call)
        shared = {id(argument): argument for call in calls for argument in call.arguments}
        stored = {key: ray.put(argument) for key, argument in shared.items()}
        pending = results = [
            task.remote(call.function, *(stored[id(argument)] for argument in call.arguments))
            for call in calls
        ]
        try:
            while pending:
                progress(len(calls) - len(pending), len(calls))
                done, pending = ray.wait(pending)
                ray.get(done)
        except ray.exceptions.RayTaskError as error:
            raise error.cause if isinstance(error.cause, RecomboError) else error from None
        return ray.get(results)
