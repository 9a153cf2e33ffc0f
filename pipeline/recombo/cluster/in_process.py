"""The backend of `recombo.run`: the same work, one piece after another, with no Ray start-up."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from recombo.backend import Call, TrainJob, Trial, TuneJob
from recombo.calibration import Searcher
from recombo.cluster.waves import Waves
from recombo.config.settings import Settings
from recombo.jobs import TRIAL_STAGES, Trained, curve_steps, trial_stages
from recombo.models.slot_model import SlotModel, Weights
from recombo.models.spec import ModelSpec
from recombo.record import Progress
from recombo.resources import Resources
from recombo.search import predict, wants_bf16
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
                for point, model in trial_stages(trial.plan, job.data, self._device):
                    if point["stage"] == TRIAL_STAGES:
                        trial.weights = model.weights()
                    if not waves.should_continue(number, point):
                        break
            except DivergedError as error:
                trial.failure = str(error)
            waves.finish(number)
        return waves.trials

    def train(self, jobs: Sequence[TrainJob], progress: Progress) -> list[Trained]:
        trained = []
        for job in jobs:
            samples = job.samples()
            fit = Fit(job.plan, samples.inputs, samples.labels, self._device)
            curve = [{"step": step, **fit.run_until(step)} for step in curve_steps(job.plan)]
            trained.append(Trained(fit.snapshot().weights(), curve))
        return trained

    def searcher(self, spec: ModelSpec, weights: Weights) -> Searcher:
        model = SlotModel.frozen(spec, weights).to(self._search_device)
        bf16 = wants_bf16(self._settings.infer.precision, self._search_device)
        return partial(predict, model, bf16=bf16)

    def run(self, calls: Sequence[Call], progress: Progress) -> list[Any]:
        return [call.function(*call.arguments, self._device) for call in calls]
