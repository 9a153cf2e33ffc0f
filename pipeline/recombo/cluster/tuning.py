"""Ray Tune runs the trials of every repeat in one experiment, on reused actors."""

import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import ray
import safetensors.numpy
from ray import tune
from ray.tune.schedulers import FIFOScheduler, TrialScheduler
from ray.tune.search import Searcher

from recombo.backend import Trial, TuneJob
from recombo.cluster.trial import POINT, WEIGHTS_FILE, run_trial
from recombo.cluster.waves import METRIC, Waves
from recombo.config.settings import Tune
from recombo.jobs import TRIAL_STAGES
from recombo.record import Progress


class _Unsaved:
    """Tune snapshots its searcher and scheduler. These are rebuilt from the settings instead."""

    def save(self, checkpoint_path: str) -> None:
        pass

    def __getstate__(self) -> dict[str, Any]:
        return {}


class _WaveSearcher(_Unsaved, Searcher):
    def __init__(self, waves: list[Waves], total: int, progress: Progress) -> None:
        super().__init__(metric=METRIC, mode="max")
        self._waves, self._total, self._progress = waves, total, progress
        self._places: dict[str, tuple[int, int]] = {}
        self._finished = 0

    def suggest(self, trial_id: str) -> dict[str, Any] | None:
        for repeat, waves in enumerate(self._waves):
            if (number := waves.propose()) is not None:
                self._places[trial_id] = repeat, number
                return {
                    "repeat": repeat,
                    "number": number,
                    "plan": asdict(waves.trials[number].plan),
                }
        return None

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        repeat, number = self._places[trial_id]
        self._waves[repeat].finish(number)
        self._finished += 1
        self._progress(self._finished, self._total)


class _WaveScheduler(_Unsaved, FIFOScheduler):
    def __init__(self, waves: list[Waves]) -> None:
        super().__init__()
        self._waves = waves

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        waves, number = self._waves[trial.config["repeat"]], trial.config["number"]
        if "failure" in result:
            waves.trials[number].failure = result["failure"]
            return TrialScheduler.STOP
        # Tune flattens a result, and adds keys of its own.
        point = {key[len(POINT) :]: value for key, value in result.items() if key.startswith(POINT)}
        goes_on = waves.should_continue(number, point)
        return TrialScheduler.CONTINUE if goes_on else TrialScheduler.STOP


def tune_on_ray(
    jobs: Sequence[TuneJob], settings: Tune, gpus: float, scratch: Path, progress: Progress
) -> list[list[Trial]]:
    waves = [Waves(job, settings) for job in jobs]
    total = sum(max(job.trials, 1) for job in jobs)
    trainable = tune.with_parameters(run_trial, data=[ray.put(job.data) for job in jobs])
    with tempfile.TemporaryDirectory(dir=scratch, prefix="tune-") as storage:
        results = tune.Tuner(
            tune.with_resources(trainable, {"cpu": 1, "gpu": gpus}),
            tune_config=tune.TuneConfig(
                search_alg=_WaveSearcher(waves, total, progress),
                scheduler=_WaveScheduler(waves),
                num_samples=total,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(name="tune", storage_path=storage, verbose=0),
        ).fit()
        if results.errors:
            raise results.errors[0]
        for result in results:
            trial = waves[result.config["repeat"]].trials[result.config["number"]]
            if len(trial.curve) == TRIAL_STAGES:
                with result.checkpoint.as_directory() as folder:
                    trial.weights = safetensors.numpy.load_file(Path(folder) / WEIGHTS_FILE)
    return [own.trials for own in waves]
