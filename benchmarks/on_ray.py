"""What Ray gains and costs: actors, Ray Train and Ray Tune, against the same work without it."""

import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from common import FULL, PAPER, mnist_splits, record, timed
from recombo.cluster.actors import SearchPool
from recombo.cluster.on_ray import ray_backend
from recombo.cluster.runtime import Cluster
from recombo.cluster.worker import prepare_process
from recombo.core.params import settings_from
from recombo.core.record import quietly
from recombo.experiment.backend import TuneJob
from recombo.experiment.checkpoints import TrainJob
from recombo.experiment.jobs import score_plan
from recombo.experiment.study import Study
from recombo.experiment.study_data import planner_for, tuning_data
from recombo.search.objective import SearchSpec
from recombo.training.loop import Fit, fit_model

# Both lengths are 30% of the defaults, to keep the baseline to minutes.
SETTINGS = {"train.steps": 900, "tune.steps": 120, "train.gpus": 0}


def actors_ratio(study: Study) -> None:
    weights = fit_model(replace(PAPER, steps=20), tuning_data(study, 0).train).weights()
    inputs, specs, seconds = np.asarray(mnist_splits()["test_unseen"].inputs), [SearchSpec(25)], []
    for actors in (1, 2):
        pool = SearchPool(actors, 0, "auto", 60)
        search = pool.searcher(PAPER.model, weights)
        seconds.append(timed(lambda search=search: search(inputs, specs), 4)[0])
        pool.close()
    rates = " against ".join(f"{len(inputs) / own:.0f}" for own in seconds[::-1])
    record("actors", seconds[0] / seconds[1], f"{rates} rows/s, two actors against one")


def ray_train_ratio(study: Study, cluster: Cluster) -> None:
    """From the first steps after replay starts to the last, so that no start-up counts."""
    plan, rows = replace(FULL, steps=500, precision="auto"), tuning_data(study, 0).train
    written: dict[int, float] = {}

    def note(done: float, total: float) -> None:
        for path in study.scratch.glob("work/train/*/step"):
            at, step = path.stat().st_mtime, int(path.read_text())
            if step > 0.3 * plan.steps and path.stat().st_mtime == at:
                written[step] = at

    with ray_backend(study, cluster, "train") as backend:
        backend.train([TrainJob(plan, rows)], note)
    first, last = min(written), max(written)
    fit = Fit(plan, rows)
    fit.run_until(first)
    alone, on_ray = timed(lambda: fit.run_until(last))[0], written[last] - written[first]
    each = " against ".join(f"{1000 * own / (last - first):.1f}" for own in (on_ray, alone))
    record("ray_train", alone / on_ray, f"{each} ms a step for the same loop without Ray")


def tune_ratio(study: Study) -> None:
    """The baseline gives the same proposals their full length. Ray's start counts against Tune."""
    job = TuneJob(planner_for(study, 0), 0, tuning_data(study, 0), study.settings.tune.trials)
    started = time.perf_counter()
    with Cluster(study) as cluster, ray_backend(study, cluster, "tune") as backend:
        (trials,) = backend.tune([job], quietly)
        fast = time.perf_counter() - started
    plans = [replace(trial.plan, steps=SETTINGS["train.steps"]) for trial in trials]
    slow, scores = timed(
        lambda: [score_plan(p, job.data, "cpu").notes["val_unseen"] for p in plans]
    )
    finished = [number for number, trial in enumerate(trials) if trial.weights]
    ours = scores[max(finished, key=lambda number: trials[number].curve[-1]["val_unseen"])]
    record(
        "tune",
        slow / fast,
        f"{fast:.0f} s against {slow:.0f} s for {len(trials)} full-length trials in turn; at full "
        f"length Tune's winner scores {ours:.1%} on validation, the best {max(scores):.1%} and the "
        f"worst {min(scores):.1%}",
    )
    record("tune_quality_gap", 100 * (ours - max(scores)), "points, Tune's winner minus the best")


def prepared(folder: Path) -> Study:
    prepare_process(use_gpu=False)
    study = Study(folder, settings_from(SETTINGS))
    study.splits.write(
        0, {name: own for name, own in mnist_splits().items() if name.startswith(("train", "val"))}
    )
    return study


def workers(folder: Path) -> None:
    study = prepared(folder)
    with Cluster(study) as cluster:
        cluster.start()
        actors_ratio(study)
        ray_train_ratio(study, cluster)


def tuning(folder: Path) -> None:
    tune_ratio(prepared(folder))
