"""Runs a stage's searches as one Ray Tune experiment, on reused actors.

Each of Tune's trials is one segment: a trial of ours, from its checkpoint to its next rung.
"""

import logging
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import ray
from ray import tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from recombo.backends.cluster.loopback import keep_idle_actor
from recombo.backends.cluster.runtime import MAX_RETRIES, wait_for_capacity
from recombo.backends.cluster.tasks import prepare_process
from recombo.backends.resources import Resources
from recombo.core.settings import Settings
from recombo.training.halving import Experiment
from recombo.training.jobs import Segment, fit_interleaved

if TYPE_CHECKING:
    from recombo.backends.cluster.training import WorkerGroup


def run_segment(config: dict[str, Any]) -> None:
    segment, use_gpu, group = ray.get(config["arguments"])
    with segment.recording_divergence():
        if group:
            from recombo.backends.cluster.training import fit_on_ray

            fit_on_ray([segment], group)
        else:
            fit_interleaved([segment], segment.stop_step, prepare_process(use_gpu))


class _NoSnapshotMixin:
    """Keeps an object out of Tune's snapshots. A resumed run rebuilds it from the journal."""

    def save(self, checkpoint_path: str) -> None:
        pass

    def __getstate__(self) -> dict[str, Any]:
        return {}


class _SegmentSearcher(_NoSnapshotMixin, Searcher):
    """Passes the experiment's segments to Tune, which gets no metric: it does not rank them."""

    def __init__(self, experiment: Experiment, max_concurrent: int, *arguments: Any) -> None:
        super().__init__()
        self._experiment = experiment
        self._max_concurrent = max_concurrent
        self._arguments = arguments
        # By Tune's trial id.
        self._running: dict[str, Segment] = {}
        self._has_failed = False

    def suggest(self, trial_id: str) -> dict[str, Any] | str | None:
        """Return the next trial's config, FINISHED, or None to make Tune ask again later."""
        if self._has_failed:
            return str(Searcher.FINISHED)
        if len(self._running) >= self._max_concurrent:
            return None
        if segment := self._experiment.propose():
            self._running[trial_id] = segment
            return {"name": segment.name, "arguments": ray.put((segment, *self._arguments))}
        return str(Searcher.FINISHED) if self._experiment.is_finished else None

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        self._has_failed |= error
        self._experiment.finish(self._running.pop(trial_id))


class _ActorKeeper(FIFOScheduler):
    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        keep_idle_actor(tune_controller, trial)


class _Reporter(_NoSnapshotMixin, tune.Callback):
    """Once a second, logs the progress and checks that some node can still run a trial."""

    def __init__(self, experiment: Experiment, await_capacity: Callable[[], int]) -> None:
        self._await_capacity = await_capacity
        self._experiment = experiment
        self._next_report = 0.0

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if time.monotonic() >= self._next_report:
            self._next_report = time.monotonic() + 1
            self._experiment.report()
            self._await_capacity()


def tune_on_ray(
    experiment: Experiment,
    name: str,
    settings: Settings,
    gpus: Resources | None,
    group: "WorkerGroup | None",
) -> None:
    """`gpus` is None if trials run on CPUs. `group` is None if each trial has a single worker."""
    trial_resources: dict[str, float]
    await_capacity: Callable[[], int]
    if group:
        await_capacity = group.max_concurrent_fits
        # The trial itself only waits for its workers, and must not take a core from them.
        trial_resources = {"cpu": 0, "memory": 1 << 20}
    else:
        share = gpus.share(settings.tune.gpu_share, experiment.width) if gpus else 0.0
        trial_resources = {"cpu": 1, "gpu": share}
        await_capacity = partial(
            wait_for_capacity,
            "A tuning trial",
            1,
            cpus=1,
            gpus=share,
            timeout=settings.cluster.wait,
        )
    capacity = await_capacity()
    # Keep one extra trial pending, so that no actor idles and an autoscaler sees demand.
    max_concurrent = capacity if group else min(experiment.width, capacity + 1)
    # With a custom searcher, Tune would otherwise start one actor at a time.
    os.environ["TUNE_MAX_PENDING_TRIALS_PG"] = str(max_concurrent)
    # Tune's result files are turned off, so silence its warning that they are missing.
    logging.getLogger("ray.tune.analysis.experiment_analysis").setLevel(logging.ERROR)
    searcher = _SegmentSearcher(experiment, max_concurrent, gpus is not None, group)
    # Tune gets a local folder. Given the shared storage, it would send the workers this node's
    # view of it.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temp:
        results = tune.Tuner(
            tune.with_resources(run_segment, trial_resources),
            tune_config=tune.TuneConfig(
                search_alg=searcher,
                scheduler=_ActorKeeper(),
                num_samples=-1,
                reuse_actors=True,
                trial_name_creator=lambda trial: f"{name}/{trial.config['name']}",
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                name="ray",
                storage_path=temp,
                callbacks=[_Reporter(experiment, await_capacity)],
                failure_config=tune.FailureConfig(max_failures=MAX_RETRIES),
                verbose=0,
            ),
        ).fit()
    if results.errors:
        raise results.errors[0]
