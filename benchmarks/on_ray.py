"""What Ray gains and costs, and what each of recombo's workarounds for those costs saves."""

import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import repeat
from multiprocessing import get_context
from pathlib import Path
from unittest.mock import patch

import numpy as np

from common import FULL, PAPER, mnist_splits, record, timed
from recombo.backends.cluster.actors import Pool, make_pool_searcher
from recombo.backends.cluster.backend import ray_backend
from recombo.backends.cluster.runtime import Cluster
from recombo.backends.cluster.tasks import prepare_process
from recombo.backends.cluster.training import WorkerGroup, fit_on_ray
from recombo.backends.resources import Resources
from recombo.core.params import settings_from
from recombo.core.progress import no_progress
from recombo.data.splitting.folds import HoldoutSplit
from recombo.data.study import Study
from recombo.steps.context import PARTS
from recombo.training.config import SearchSpec
from recombo.training.jobs import TrainJob, TuneJob, score_plan
from recombo.training.loop import train_network
from recombo.training.planner import Planner

# Both lengths are 30% of the defaults, to keep the baseline to minutes.
SETTINGS = {"train.steps": 900, "tune.steps": 120, "train.gpus": 0}


def tune_job(study: Study, seed: int, trials: int) -> TuneJob:
    """Build a hyperparameter search on the study's raw training and validation splits."""
    shards = [study.splits.shards(0, [name]) for name in PARTS]
    split = HoldoutSplit(*shards, is_balanced=study.settings.is_cross_validated)
    return TuneJob(Planner(study.settings, split.train.sample()), seed, split, trials)


def actors_ratio(study: Study) -> None:
    weights = train_network(replace(PAPER, steps=20), study.splits.shards(0, ["train"])).weights()
    inputs, specs, seconds = np.asarray(mnist_splits()["test_unseen"].inputs), [SearchSpec(25)], []
    for actors in (1, 2):
        pool = Pool(actors, 0, 60)
        search = make_pool_searcher(pool, PAPER.model, weights, "auto")
        seconds.append(timed(lambda search=search: search(inputs, specs), 4)[0])
        pool.release()
    rates = " against ".join(f"{len(inputs) / elapsed:.0f}" for elapsed in seconds[::-1])
    record("actors", seconds[0] / seconds[1], f"{rates} rows/s, two actors against one")


def fit_start(study: Study, cluster: Cluster) -> None:
    """A fit of one step is all start-up."""
    job = TrainJob(replace(FULL, steps=1), study.splits.shards(0, ["train"]))
    with ray_backend(study, cluster, "train") as backend:
        task = timed(lambda: backend.train([job], no_progress))[0]
    group = WorkerGroup("train.workers", 1, 1, False, 1, 60, True)
    trainer = timed(lambda: fit_on_ray(job, study.storage / "trainer", 1, group))[0]
    record("task_saving", trainer - task, f"s: {task:.1f} as a task, {trainer:.1f} by Ray Train")


def kept_actors(study: Study, cluster: Cluster) -> None:
    """Six trials of four steps are all start-up."""
    short = Study(study.folder, settings_from({**SETTINGS, "tune.steps": 4}))

    def seconds(seed: int) -> float:
        job = tune_job(short, seed, trials=6)
        with ray_backend(short, cluster, "tune") as backend:
            return timed(lambda: backend.tune([job], no_progress))[0]

    with patch("recombo.backends.cluster.tuning.keep_idle_actor"):
        restarted = seconds(0)
    kept = seconds(1)
    record("kept_actors_saving", restarted - kept, f"s: {kept:.1f} against {restarted:.1f}")


def tune_ratio(study: Study) -> None:
    """The baseline gives the same proposals their full length, in a plain pool on the same cores.

    The start of Ray counts against Tune, and that of the pool against the baseline.
    """
    job = tune_job(study, seed=0, trials=study.settings.tune.trials)
    started = time.perf_counter()
    with Cluster(study) as cluster, ray_backend(study, cluster, "tune") as backend:
        (trials,) = backend.tune([job], no_progress)
        fast = time.perf_counter() - started
    plans = [replace(trial.plan, steps=SETTINGS["train.steps"]) for trial in trials]
    cores = min(Resources.detect().cpus, study.settings.tune.wave)
    with ProcessPoolExecutor(cores, get_context("spawn"), prepare_process, (False,)) as pool:
        slow, results = timed(
            lambda: list(pool.map(score_plan, plans, repeat(job.data), repeat("cpu")))
        )
    scores = [result["score"] for result in results]
    finished = [number for number, trial in enumerate(trials) if trial.weights]
    ours = scores[max(finished, key=lambda number: trials[number].score)]
    record(
        "tune",
        slow / fast,
        f"{fast:.0f} s against {slow:.0f} s for {len(trials)} full-length trials on {cores} cores; "
        f"at full length Tune's winner scores {ours:.1%} on validation, the best "
        f"{max(scores):.1%} and the worst {min(scores):.1%}",
    )
    record("tune_quality_gap", 100 * (ours - max(scores)), "points, Tune's winner minus the best")


def prepared(folder: Path) -> Study:
    prepare_process(use_gpu=False)
    study = Study(folder, settings_from(SETTINGS))
    for name in PARTS:
        study.splits.write(0, name, iter([mnist_splits()[name]]))
    return study


def workers(folder: Path) -> None:
    study = prepared(folder)
    with Cluster(study) as cluster:
        cluster.start()
        fit_start(study, cluster)
        actors_ratio(study)
        kept_actors(study, cluster)


def tuning(folder: Path) -> None:
    tune_ratio(prepared(folder))
