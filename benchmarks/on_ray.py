"""What Ray gains and costs, and what each of recombo's workarounds for those costs saves."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from common import FULL, PAPER, mnist_splits, record, timed
from recombo.backends.cluster.backend import RayBackend
from recombo.backends.cluster.runtime import Cluster
from recombo.backends.cluster.workers import prepare_process
from recombo.core.params import settings_from
from recombo.core.progress import no_progress
from recombo.data.study import Study
from recombo.steps.context import PARTS
from recombo.training.config import SearchSpec
from recombo.training.jobs import TrainJob
from recombo.training.loop import train_network
from recombo.training.search import parallel_searcher

SETTINGS = {"train.gpus": 0}


def actors_ratio(study: Study, cluster: Cluster) -> None:
    weights = train_network(replace(PAPER, steps=20), study.splits.shards(0, ["train"])).weights()
    inputs, specs, seconds = np.asarray(mnist_splits()["test_unseen"].inputs), [SearchSpec(25)], []
    for actors in (1, 2):
        settings = settings_from(SETTINGS | {"infer.actors": actors, "infer.gpus": 0})
        with RayBackend(replace(study, settings=settings), cluster, "infer") as backend:
            search = parallel_searcher(PAPER.model, weights, settings.infer.precision, backend)
            seconds.append(timed(lambda search=search: search(inputs, specs), 4)[0])
    rates = " against ".join(f"{len(inputs) / elapsed:.0f}" for elapsed in seconds[::-1])
    record("actors", seconds[0] / seconds[1], f"{rates} rows/s, two actors against one")


def fit_start(study: Study, cluster: Cluster) -> None:
    """A fit of one step is all start-up."""
    rows = study.splits.shards(0, ["train"])

    def seconds(workers: int, seeds: range) -> float:
        jobs = [TrainJob(replace(FULL, steps=1, seed=seed), rows) for seed in seeds]
        settings = settings_from(SETTINGS | {"train.workers": workers})
        with RayBackend(replace(study, settings=settings), cluster, "train") as backend:
            return timed(lambda: backend.train(jobs, no_progress))[0]

    task, first = seconds(1, range(1)), seconds(2, range(1, 2))
    record("task_saving", first - task, f"s: {task:.1f} as a task, {first:.1f} by Ray Train")
    # The first fit also imported Ray Train, which would flatter the ratio.
    one, four = seconds(2, range(2, 3)), seconds(2, range(3, 7))
    record(
        "group_start", four / one, f"{four:.1f} s for four fits on two workers, {one:.1f} for one"
    )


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
        actors_ratio(study, cluster)
