"""The backend of `recombo.run`: the same work, one piece after another, with no Ray start-up."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any
from warnings import warn

import scipy.linalg  # noqa: F401  (loads SciPy's BLAS now, so that its threads can be limited)
from threadpoolctl import ThreadpoolController

from recombo.core.journal import Result
from recombo.core.record import Progress, phase_progress
from recombo.core.settings import Settings
from recombo.execution.backend import Call
from recombo.execution.resources import Resources
from recombo.models.network import Weights
from recombo.models.spec import ModelSpec
from recombo.search.answers import Searcher, local_searcher
from recombo.training.loop import MAX_FITS_PER_GPU, DivergedError
from recombo.tuning.jobs import Job, SearchJob
from recombo.tuning.trials import Curve, Trial, curve_steps, run_fits, trial_stages
from recombo.tuning.waves import Waves


class InProcessBackend:
    """A `Backend` without Ray and without a journal."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        resources = Resources.detect()
        resources.check(settings)
        for note in resources.notes:
            warn(note, stacklevel=2)
        self._device = "cuda" if resources.trains_on_gpus(settings) else "cpu"
        self._search_device = "cuda" if resources.inference_pool_size(settings)[1] else "cpu"
        # One thread, as on a Ray worker, so that both round alike.
        self._blas = ThreadpoolController().select(user_api="blas")

    def trains_on_gpu(self) -> bool:
        return self._device == "cuda"

    def tune(self, jobs: Sequence[SearchJob], progress: Progress) -> list[list[Trial]]:
        return [
            self._tune(job, phase_progress(progress, n, len(jobs))) for n, job in enumerate(jobs)
        ]

    def _tune(self, job: SearchJob, progress: Progress) -> list[Trial]:
        waves = Waves(job, self._settings.tune)
        while (number := waves.propose()) is not None:
            trial = waves.trials[number]
            try:
                for point, fit in trial_stages(job.job_factory()(trial.plan), self._device):
                    if fit.step == trial.plan.steps:
                        trial.weights = fit.weights()
                    if not waves.should_continue(number, point):
                        break
            except DivergedError as error:
                trial.failure = str(error)
            waves.finish(number)
            progress(number + 1, max(job.trials, len(waves.trials)))
        return waves.trials

    def train(self, jobs: Sequence[Job], progress: Progress) -> list[Result]:
        results: list[Result] = []

        def steps_of(job: Job) -> Iterator[None]:
            fit = job.start(self._device)
            result = Result({}, Curve())
            results.append(result)
            for step in curve_steps(job.plan):
                yield from fit.steps_until(step)
                result.notes.append({"step": step, **fit.losses()})
                progress(len(results) - 1 + step / job.plan.steps, len(jobs))
            result.arrays.update(fit.weights())

        shares_gpu = self._device == "cuda" and self._settings.train.gpu_share == "auto"
        group_size = MAX_FITS_PER_GPU if shares_gpu else 1
        for start in range(0, len(jobs), group_size):
            group = jobs[start : start + group_size]
            run_fits(group, map(steps_of, group))
        return results

    def searcher(self, spec: ModelSpec, weights: Weights) -> Searcher:
        return local_searcher(spec, weights, self._settings.infer.precision, self._search_device)

    def run(self, calls: Sequence[Call], progress: Progress) -> list[Result]:
        results = []
        with self._blas.limit(limits=1):
            for call in calls:
                device = self._device if call.uses_gpu else "cpu"
                results.append(call.function(*call.arguments, device))
                progress(len(results), len(calls))
        return results

    def map(self, build: Call, items: Iterable[Any]) -> Iterator[Any]:
        with self._blas.limit(limits=1):
            function = build.function(*build.arguments, self._search_device)
        for item in items:
            with self._blas.limit(limits=1):
                outcome = function(item)
            yield outcome

    def recall(self, kind: str, inputs: object) -> Result | None:
        return None

    def once(self, kind: str, inputs: object, compute: Callable[[], Result]) -> Result:
        return compute()
