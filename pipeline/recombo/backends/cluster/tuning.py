"""Runs a stage's searches as one Ray Tune experiment, on reused actors.

Each of Tune's trials is one segment: a trial of ours, from its checkpoint to its next rung.
"""

import logging
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any

import ray
from ray import tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from recombo.backends.cluster.loopback import keep_idle_actor
from recombo.backends.cluster.runtime import Cluster
from recombo.backends.cluster.workers import MAX_RETRIES, Workers, unwrapped
from recombo.training.halving import Experiment
from recombo.training.jobs import Segment

# Trains segments in a trial's actor, or on workers that it starts.
Fit = Callable[[Sequence[Segment]], None]


def run_segment(config: dict[str, Any]) -> None:
    fit, segment = ray.get(config["arguments"])
    with segment.recording_divergence():
        fit([segment])


class _NoSnapshotMixin:
    """Keeps an object out of Tune's snapshots. A resumed run rebuilds it from the journal."""

    def save(self, checkpoint_path: str) -> None:
        pass

    def __getstate__(self) -> dict[str, Any]:
        return {}


class _SegmentSearcher(_NoSnapshotMixin, Searcher):
    """Passes the experiment's segments to Tune, which gets no metric: it does not rank them."""

    def __init__(self, experiment: Experiment, max_concurrent: int, fit: Fit) -> None:
        super().__init__()
        self._experiment = experiment
        self._max_concurrent = max_concurrent
        self._fit = fit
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
            return {"name": segment.name, "arguments": ray.put((self._fit, segment))}
        return None if self._running else str(Searcher.FINISHED)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        self._has_failed |= error
        self._experiment.finish(self._running.pop(trial_id))


class _ActorKeeper(FIFOScheduler):
    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        keep_idle_actor(tune_controller, trial)


class _Reporter(_NoSnapshotMixin, tune.Callback):
    """Once a second, logs the progress and checks that the nodes can still run a trial."""

    def __init__(self, experiment: Experiment, check_nodes: Callable[[], object]) -> None:
        self._check_nodes = check_nodes
        self._experiment = experiment
        self._next_report = 0.0

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if time.monotonic() >= self._next_report:
            self._next_report = time.monotonic() + 1
            self._experiment.report()
            self._check_nodes()


def tune_on_ray(
    experiment: Experiment, name: str, cluster: Cluster, workers: Workers, fit: Fit
) -> None:
    """Run the experiment to its end. `workers` are those of one trial."""
    max_concurrent = cluster.wait_for(workers)
    if workers.count > 1:
        # The trial itself only waits for its workers, and must not take a core from them.
        trial_resources: dict[str, float] = {"cpu": 0, "memory": 1 << 20}
    else:
        trial_resources = {"cpu": 1, "gpu": workers.gpus}
        # Keep one extra trial pending, so that no actor idles and an autoscaler sees demand.
        max_concurrent = min(experiment.width, max_concurrent + 1)
    # With a custom searcher, Tune would otherwise start one actor at a time.
    os.environ["TUNE_MAX_PENDING_TRIALS_PG"] = str(max_concurrent)
    # Tune's result files are turned off, so silence its warning that they are missing.
    logging.getLogger("ray.tune.analysis.experiment_analysis").setLevel(logging.ERROR)
    # Tune's storage_path is a local folder. With cluster.storage, Ray would send the workers
    # this node's filesystem settings, which may be wrong on other nodes.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temp:
        results = tune.Tuner(
            tune.with_resources(run_segment, trial_resources),
            tune_config=tune.TuneConfig(
                search_alg=_SegmentSearcher(experiment, max_concurrent, fit),
                scheduler=_ActorKeeper(),
                num_samples=-1,
                reuse_actors=True,
                trial_name_creator=lambda trial: f"{name}/{trial.config['name']}",
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                name="ray",
                storage_path=temp,
                callbacks=[_Reporter(experiment, lambda: cluster.wait_for(workers))],
                failure_config=tune.FailureConfig(max_failures=MAX_RETRIES),
                verbose=0,
            ),
        ).fit()
    if results.errors:
        raise unwrapped(results.errors[0])
