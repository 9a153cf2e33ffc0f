"""Ray Tune runs the trials of every repeat in one experiment, on reused actors."""

import os
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

from ray import tune
from ray.tune.schedulers import FIFOScheduler, TrialScheduler
from ray.tune.search import Searcher

from recombo.cluster.loopback import keep_idle_actor
from recombo.cluster.runtime import RETRIES, require
from recombo.cluster.trial import POINT, run_trial
from recombo.core.journal import Journal, Result, load_result, save_result
from recombo.core.record import Progress, status
from recombo.core.settings import Settings
from recombo.core.storage import Storage
from recombo.experiment.backend import Trial, TuneJob
from recombo.experiment.checkpoints import await_fit, steps_done
from recombo.experiment.resources import gpu_share
from recombo.experiment.waves import METRIC, Waves

_OUTCOME = "outcome"


class _Unsaved:
    """Tune snapshots its searcher and scheduler. These are rebuilt from the journal instead."""

    def save(self, checkpoint_path: str) -> None:
        pass

    def __getstate__(self) -> dict[str, Any]:
        return {}


class _WaveSearcher(_Unsaved, Searcher):
    """Proposals repeat from run to run, so a trial that the journal holds is not run again."""

    def __init__(self, waves: list[Waves], journal: Journal, at_once: int) -> None:
        super().__init__(metric=METRIC, mode="max")
        self._waves, self._journal, self._at_once = waves, journal, at_once
        self._running: dict[str, tuple[Waves, int, Storage]] = {}
        self.finished, self._has_failed = 0, False

    def underway(self) -> float:
        """How much of the running trials is done."""
        done = 0.0
        for waves, number, place in self._running.values():
            trial = waves.trials[number]
            step = trial.curve[-1]["step"] if trial.curve else 0
            done += max(step, steps_done(place)) / trial.plan.steps
        return done

    def suggest(self, trial_id: str) -> dict[str, Any] | str | None:
        if self._has_failed:
            return str(Searcher.FINISHED)
        if len(self._running) >= self._at_once:
            return None
        for repeat, waves in enumerate(self._waves):
            while (number := waves.propose()) is not None:
                place = self._journal.place("trial", *waves.history(number))
                if outcome := load_result(place / _OUTCOME):
                    self._settle(waves, number, outcome)
                    continue
                self._running[trial_id] = waves, number, place
                plan = asdict(waves.trials[number].plan)
                return {"repeat": repeat, "number": number, "name": place.name, "plan": plan}
        return str(Searcher.FINISHED) if all(w.is_exhausted for w in self._waves) else None

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        waves, number, place = self._running.pop(trial_id)
        self._has_failed |= error
        if error:
            return
        trial = waves.trials[number]
        has_ended = not trial.failure and trial.curve[-1]["step"] == trial.plan.steps
        weights = await_fit(place).arrays if has_ended else {}
        outcome = Result(weights, {"curve": trial.curve, "failure": trial.failure})
        save_result(place / _OUTCOME, outcome)
        place.keep_only({_OUTCOME})
        self._settle(waves, number, outcome)

    def _settle(self, waves: Waves, number: int, outcome: Result) -> None:
        trial = waves.trials[number]
        trial.curve, trial.failure = outcome.notes["curve"], outcome.notes["failure"]
        trial.weights = outcome.arrays or None
        waves.finish(number)
        self.finished += 1


class _WaveScheduler(_Unsaved, FIFOScheduler):
    def __init__(self, waves: list[Waves]) -> None:
        super().__init__()
        self._waves = waves

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        keep_idle_actor(tune_controller, trial)

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        waves, number = self._waves[trial.config["repeat"]], trial.config["number"]
        if "failure" in result:
            waves.trials[number].failure = result["failure"]
            return TrialScheduler.STOP
        # Tune flattens a result, and adds keys of its own.
        point = {key[len(POINT) :]: value for key, value in result.items() if key.startswith(POINT)}
        goes_on = waves.should_continue(number, point)
        return TrialScheduler.CONTINUE if goes_on else TrialScheduler.STOP


class _Reporter(_Unsaved, tune.Callback):
    def __init__(self, searcher: _WaveSearcher, total: int, progress: Progress) -> None:
        self._searcher, self._total, self._progress = searcher, total, progress
        self.waiting, self._due = ExitStack(), 0.0

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if time.monotonic() < self._due:
            return
        self._due, underway = time.monotonic() + 1, self._searcher.underway()
        self._progress(self._searcher.finished + underway, self._total)
        self.waiting.close()
        if not underway:
            self.waiting.enter_context(status("waiting for a trial's workers and its first steps"))


def tune_on_ray(
    jobs: Sequence[TuneJob],
    settings: Settings,
    gpus: int | None,
    group: Any,
    journal: Journal,
    progress: Progress,
) -> list[list[Trial]]:
    """`gpus` is None for trials on CPUs. `group` is given for trials of several workers."""
    waves = [Waves(job, settings.tune) for job in jobs]
    at_once, use_gpu = sum(min(own.total, settings.tune.wave) for own in waves), gpus is not None
    needs: dict[str, float]
    if group:
        # The trial itself only waits for its workers, and must not take a core from them.
        at_once, needs = group.fits_at_once(), {"cpu": 0, "memory": 1 << 20}
    else:
        needs = {"cpu": 1, "gpu": gpu_share(settings.tune.gpu_share, at_once, gpus or 0) * use_gpu}
        require("A tuning trial", 1, 1, needs["gpu"], settings.cluster.wait)
    # With a searcher of ours, Tune would start one actor at a time.
    os.environ["TUNE_MAX_PENDING_TRIALS_PG"] = str(at_once)
    searcher = _WaveSearcher(waves, journal, at_once)
    reporter = _Reporter(searcher, sum(own.total for own in waves), progress)
    trainable = tune.with_parameters(
        run_trial,
        data=[job.data for job in jobs],
        storage=journal.storage,
        use_gpu=use_gpu,
        group=group,
    )
    # Ray's own storage is a local folder. Given ours, it would send workers this node's view.
    with reporter.waiting, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        results = tune.Tuner(
            tune.with_resources(trainable, needs),
            tune_config=tune.TuneConfig(
                search_alg=searcher,
                scheduler=_WaveScheduler(waves),
                num_samples=-1,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                name="ray",
                storage_path=scratch,
                callbacks=[reporter],
                failure_config=tune.FailureConfig(max_failures=RETRIES),
                verbose=0,
            ),
        ).fit()
    if results.errors:
        raise results.errors[0]
    return [own.trials for own in waves]
