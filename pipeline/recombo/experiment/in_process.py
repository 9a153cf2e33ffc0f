"""The backend of `recombo.run`: the same work, one piece after another, with no Ray start-up."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from recombo.core.journal import Result
from recombo.core.record import Progress
from recombo.core.settings import Settings
from recombo.experiment.backend import Call, Trial, TuneJob
from recombo.experiment.checkpoints import TrainJob
from recombo.experiment.jobs import curve_steps, trial_stages
from recombo.experiment.resources import Resources
from recombo.experiment.waves import Waves
from recombo.models.build import frozen
from recombo.models.network import Weights
from recombo.models.precision import wants_bf16
from recombo.models.spec import ModelSpec
from recombo.search.answers import LocalSearcher, Searcher
from recombo.training.loop import DivergedError, Fit


class InProcessBackend:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        resources = Resources.detect()
        resources.check(settings)
        self._device = "cuda" if resources.trains_on_gpus(settings) else "cpu"
        self._search_device = torch.device("cuda" if resources.search_pool(settings)[1] else "cpu")

    def tune(self, jobs: Sequence[TuneJob], progress: Progress) -> list[list[Trial]]:
        return [self._tune(job) for job in jobs]

    def _tune(self, job: TuneJob) -> list[Trial]:
        waves = Waves(job, self._settings.tune)
        while (number := waves.propose()) is not None:
            trial = waves.trials[number]
            try:
                for point, fit in trial_stages(trial.plan, job.data, self._device):
                    if fit.step == trial.plan.steps:
                        trial.weights = fit.snapshot().weights()
                    if not waves.should_continue(number, point):
                        break
            except DivergedError as error:
                trial.failure = str(error)
            waves.finish(number)
        return waves.trials

    def train(self, jobs: Sequence[TrainJob], progress: Progress) -> list[Result]:
        trained = []
        for job in jobs:
            fit = Fit(job.plan, job.rows, self._device)
            curve = [{"step": step, **fit.run_until(step)} for step in curve_steps(job.plan)]
            trained.append(Result(fit.snapshot().weights(), curve))
        return trained

    def searcher(self, spec: ModelSpec, weights: Weights) -> Searcher:
        model = frozen(spec, weights).to(self._search_device)
        bf16 = wants_bf16(self._settings.infer.precision, self._search_device)
        return LocalSearcher(model, bf16)

    def run(self, calls: Sequence[Call], progress: Progress) -> list[Result]:
        return [call.function(*call.arguments, self._device) for call in calls]

    def map(self, build: Call, items: Iterable[Any]) -> Iterator[Any]:
        return map(build.function(*build.arguments, self._search_device.type), items)

    def once(self, kind: str, inputs: object, compute: Callable[[], Result]) -> Result:
        return compute()
