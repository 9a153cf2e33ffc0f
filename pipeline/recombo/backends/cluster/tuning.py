"""Runs the trials of every repeat as one Ray Tune experiment, on reused actors."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from ray import tune
from ray.tune.schedulers import FIFOScheduler, TrialScheduler
from ray.tune.search import Searcher

from recombo.backends.cluster.loopback import keep_idle_actor
from recombo.backends.cluster.runtime import MAX_RETRIES, wait_for_capacity
from recombo.backends.cluster.tasks import prepare_process
from recombo.backends.resources import gpu_share
from recombo.core.progress import Progress, status
from recombo.core.settings import Settings
from recombo.core.storage import Journal, Storage, await_result
from recombo.training.jobs import (
    DECIDING_STAGE,
    TRIAL_STAGES,
    Job,
    SearchJob,
    Trained,
    Trial,
    await_fit,
    curve_steps,
    load_finished_fit,
    load_latest_checkpoint,
    read_steps_done,
    save_finished_fit,
    trial_stages,
)
from recombo.training.loop import DivergedError
from recombo.training.waves import Waves

if TYPE_CHECKING:
    from recombo.backends.cluster.training import WorkerGroup

# Marks the values of a learning-curve point among the keys that Tune adds to a result.
POINT_PREFIX = "point/"
_OUTCOME_FILE = "outcome"


def run_trial(
    config: dict[str, Any],
    job_factories: list[Callable[[Any], Job]],
    storage: Storage,
    use_gpu: bool,
    group: "WorkerGroup | None",
) -> None:
    """Train one trial, and report each point of its learning curve, or its failure, to Tune."""
    job = job_factories[config["repeat"]](config["plan"])
    folder = storage / config["name"]
    points = _train_with_ddp(job, folder, group) if group else _train_alone(job, folder, use_gpu)
    try:
        for point in points:
            tune.report({POINT_PREFIX + name: value for name, value in point.items()})
    except DivergedError as error:
        tune.report({"failure": str(error)})


def _train_alone(job: Job, folder: Storage, use_gpu: bool) -> Iterator[dict[str, float]]:
    for point, fit in trial_stages(job, prepare_process(use_gpu)):
        if fit.step == job.plan.steps:
            save_finished_fit(folder, fit, curve=[])
        yield point


def _train_with_ddp(job: Job, folder: Storage, group: "WorkerGroup") -> Iterator[dict[str, float]]:
    """Run Ray Train up to the early-stopping decision, and again if the trial continues."""
    from recombo.backends.cluster.training import fit_on_ray

    # A slice, because a very short trial has too few stages to reach the decision.
    decision_steps = curve_steps(job.plan, TRIAL_STAGES)[DECIDING_STAGE - 1 : DECIDING_STAGE]
    points_reported = 0
    for stop_step in sorted({*decision_steps, job.plan.steps}):
        if not _load_if_reached(stop_step, folder):
            fit_on_ray(job, folder, stop_step, group)
        curve = await_result(folder, partial(_load_if_reached, stop_step)).curve
        yield from curve[points_reported:]
        points_reported = len(curve)


def _load_if_reached(step: int, folder: Storage) -> Trained | None:
    """Load the finished fit or the latest checkpoint, if its learning curve reaches `step`."""
    saved = load_finished_fit(folder) or load_latest_checkpoint(folder)
    # A single-worker trial saves an empty curve.
    return saved if saved and saved.curve and saved.curve[-1]["step"] >= step else None


class _NoSnapshotMixin:
    """Keeps an object out of Tune's snapshots. A resumed run rebuilds it from the journal."""

    def save(self, checkpoint_path: str) -> None:
        pass

    def __getstate__(self) -> dict[str, Any]:
        return {}


class _WaveSearcher(_NoSnapshotMixin, Searcher):
    """Passes the trials that each repeat's `Waves` proposes to Tune, and records their outcomes.

    Proposals are the same in every run, so a trial that is in the journal is not run again.
    """

    def __init__(self, repeats: list[Waves], journal: Journal, max_concurrent: int) -> None:
        # Tune is given no metric, because `Waves` ranks the trials itself.
        super().__init__()
        self._repeats = repeats
        self._journal = journal
        self._max_concurrent = max_concurrent
        # The repeat, trial number and folder of each running trial, by Tune's trial id.
        self._running: dict[str, tuple[Waves, int, Storage]] = {}
        self._has_failed = False
        self.finished_trials = 0

    def running_progress(self) -> float:
        """Sum the completed fractions of the running trials."""
        total = 0.0
        for waves, number, folder in self._running.values():
            trial = waves.trials[number]
            step = trial.curve[-1]["step"] if trial.curve else 0
            total += max(step, read_steps_done(folder)) / trial.plan.steps
        return total

    def suggest(self, trial_id: str) -> dict[str, Any] | str | None:
        """Return the next trial's config, FINISHED, or None to make Tune ask again later."""
        if self._has_failed:
            return str(Searcher.FINISHED)
        if len(self._running) >= self._max_concurrent:
            return None
        for repeat, waves in enumerate(self._repeats):
            while (number := waves.propose()) is not None:
                folder = self._journal.entry_location("trial", *waves.history(number))
                if finished := (folder / _OUTCOME_FILE).load():
                    waves.trials[number] = finished
                    self._finish(waves, number)
                    continue
                self._running[trial_id] = waves, number, folder
                plan = waves.trials[number].plan
                return {"repeat": repeat, "number": number, "name": folder.name, "plan": plan}
        if all(waves.is_exhausted for waves in self._repeats):
            return str(Searcher.FINISHED)
        return None

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        waves, number, folder = self._running.pop(trial_id)
        if error:
            self._has_failed = True
            return
        trial = waves.trials[number]
        ran_all_steps = not trial.failure and trial.curve[-1]["step"] == trial.plan.steps
        trial.weights = await_fit(folder).weights if ran_all_steps else None
        (folder / _OUTCOME_FILE).save(trial)
        folder.keep_only({_OUTCOME_FILE})
        self._finish(waves, number)

    def _finish(self, waves: Waves, number: int) -> None:
        waves.finish(number)
        self.finished_trials += 1


class _WaveScheduler(_NoSnapshotMixin, FIFOScheduler):
    """Stops a trial when it diverges, or when its repeat's `Waves` says to stop it."""

    def __init__(self, repeats: list[Waves]) -> None:
        super().__init__()
        self._repeats = repeats

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        keep_idle_actor(tune_controller, trial)

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        waves = self._repeats[trial.config["repeat"]]
        number = trial.config["number"]
        if "failure" in result:
            waves.trials[number].failure = result["failure"]
            return TrialScheduler.STOP
        # Tune flattens a nested result and adds its own keys, hence the prefix.
        point = {
            key.removeprefix(POINT_PREFIX): value
            for key, value in result.items()
            if key.startswith(POINT_PREFIX)
        }
        should_continue = waves.should_continue(number, point)
        return TrialScheduler.CONTINUE if should_continue else TrialScheduler.STOP


class _ProgressCallback(_NoSnapshotMixin, tune.Callback):
    """Updates the stage's progress and status text, at most once a second."""

    def __init__(self, searcher: _WaveSearcher, total_trials: int, progress: Progress) -> None:
        self._searcher = searcher
        self._total_trials = total_trials
        self._progress = progress
        self._next_update = 0.0
        self.waiting_status = ExitStack()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if time.monotonic() < self._next_update:
            return
        self._next_update = time.monotonic() + 1
        running_progress = self._searcher.running_progress()
        self._progress(self._searcher.finished_trials + running_progress, self._total_trials)
        self.waiting_status.close()
        if not running_progress:
            message = "waiting for a trial's workers and its first steps"
            self.waiting_status.enter_context(status(message))


def tune_on_ray(
    jobs: Sequence[SearchJob],
    settings: Settings,
    gpus: int | None,
    group: "WorkerGroup | None",
    journal: Journal,
    progress: Progress,
) -> list[list[Trial]]:
    """Run each job's hyperparameter search, and return the trials of each.

    `gpus` is None if trials run on CPUs. `group` is None if each trial has a single worker.
    """
    repeats = [Waves(job, settings.tune) for job in jobs]
    trial_resources: dict[str, float]
    if group:
        max_concurrent = group.max_concurrent_fits()
        # The trial itself only waits for its workers, and must not take a core from them.
        trial_resources = {"cpu": 0, "memory": 1 << 20}
    else:
        max_concurrent = sum(min(waves.total, settings.tune.wave) for waves in repeats)
        share = 0.0 if gpus is None else gpu_share(settings.tune.gpu_share, max_concurrent, gpus)
        trial_resources = {"cpu": 1, "gpu": share}
        wait_for_capacity("A tuning trial", 1, cpus=1, gpus=share, timeout=settings.cluster.wait)
    # With a custom searcher, Tune would otherwise start one actor at a time.
    os.environ["TUNE_MAX_PENDING_TRIALS_PG"] = str(max_concurrent)
    searcher = _WaveSearcher(repeats, journal, max_concurrent)
    callback = _ProgressCallback(searcher, sum(waves.total for waves in repeats), progress)
    trainable = tune.with_parameters(
        run_trial,
        job_factories=[job.job_factory() for job in jobs],
        storage=journal.storage,
        use_gpu=gpus is not None,
        group=group,
    )
    # Tune gets a local folder. Given the shared storage, it would send the workers this node's
    # view of it.
    with callback.waiting_status, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temp:
        results = tune.Tuner(
            tune.with_resources(trainable, trial_resources),
            tune_config=tune.TuneConfig(
                search_alg=searcher,
                scheduler=_WaveScheduler(repeats),
                num_samples=-1,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                name="ray",
                storage_path=temp,
                callbacks=[callback],
                failure_config=tune.FailureConfig(max_failures=MAX_RETRIES),
                verbose=0,
            ),
        ).fit()
    if results.errors:
        raise results.errors[0]
    return [waves.trials for waves in repeats]
