"""The search against Ray Tune's OptunaSearch with ASHA, and how busy it keeps the cores."""

import json
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from unittest.mock import patch

import numpy as np
import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch

from common import record, timed
from recombo.backends.cluster.backend import RayBackend
from recombo.backends.cluster.runtime import Cluster
from recombo.backends.cluster.workers import prepare_process
from recombo.backends.local import InProcessBackend
from recombo.backends.resources import Resources
from recombo.core.params import settings_from
from recombo.core.progress import no_progress
from recombo.data.study import Study
from recombo.steps import load_step
from recombo.steps.context import load_context
from recombo.steps.tuning import network_search
from recombo.training.halving import Experiment, distributions_of
from recombo.training.jobs import SearchJob, Segment, TrainJob
from recombo.training.loop import Trainer

SETS = json.loads((Path(__file__).parent / "real/suite.json").read_text(encoding="utf-8"))
TABLES = ("gas-drift", "activities", "kang")
SEEDS = range(5)
TRIALS = 32
SPACE = {
    "model.lambda": {"low": 0.01, "high": 5, "log": True},
    "model.alpha": {"low": 0.05, "high": 5, "log": True},
    "model.slot_size": {"low": 8, "high": 64, "log": True},
    "train.learning_rate": {"low": 1e-3, "high": 5e-2, "log": True},
    "train.weight_decay": {"low": 1e-3, "high": 1, "log": True},
}
# After each piece of training: the steps so far, and the score if a trial has reached its end.
History = list[tuple[int, float | None]]


def prepared(folder: Path, overrides: dict) -> tuple[Study, SearchJob]:
    folder.mkdir()
    study = Study(folder, settings_from(overrides | {"tune.trials": TRIALS, "train.gpus": 0}))
    for name in ("generate", "embed", "project"):
        load_step(name, study.settings)(study, InProcessBackend(study), no_progress)
    return study, network_search(load_context(study, 0), 0)


def ours(study: Study, search: SearchJob, cluster: Cluster) -> History:
    history, steps, finish = [], {}, Experiment.finish

    def recording_finish(experiment: Experiment, segment: Segment) -> None:
        curve, failure = segment.result()
        steps[segment.name] = segment.stop_step
        is_end = segment.stop_step == segment.job.plan.steps and not failure
        history.append((sum(steps.values()), curve[-1]["score"] if is_end else None))
        finish(experiment, segment)

    with (
        patch.object(Experiment, "finish", recording_finish),
        RayBackend(study, cluster, "tune") as backend,
    ):
        backend.tune([search], no_progress)
    return history


def rival(search: SearchJob, folder: Path) -> History:
    """The same fits and scores, from the same first trial. It reports after each quarter."""
    history, steps, full = [], {}, search.job(search.planner).plan.steps

    def trial(config: dict) -> None:
        job = search.job(search.planner.with_values(config))
        fit = job.start(prepare_process(use_gpu=False))
        for quarter in range(1, 5):
            fit.run_until(full * quarter // 4)
            tune.report({"step": fit.step, **job.validation(fit).summary()})

    class Recorder(tune.Callback):
        def on_trial_result(self, iteration: int, trials: list, trial, result: dict, **_) -> None:
            steps[trial.trial_id] = result["step"]
            is_end = result["step"] == full
            history.append((sum(steps.values()), result["score"] if is_end else None))

    start = {key: search.planner.resolved()[key] for key in SPACE}
    goal = {"metric": "score", "mode": "max"}
    tune.Tuner(
        trial,
        tune_config=tune.TuneConfig(
            search_alg=OptunaSearch(
                distributions_of(SPACE), points_to_evaluate=[start], seed=search.seed, **goal
            ),
            scheduler=ASHAScheduler(
                "step", max_t=full, grace_period=full // 4, reduction_factor=2, **goal
            ),
            num_samples=TRIALS,
            max_concurrent_trials=Resources.detect().cpus,
            reuse_actors=True,
        ),
        run_config=tune.RunConfig(storage_path=str(folder), callbacks=[Recorder()], verbose=0),
    ).fit()
    return history


def best_of(history: History) -> float:
    return max(score for _, score in history if score is not None)


def steps_to(history: History, target: float) -> float:
    return next((steps for steps, score in history if score and score >= target), np.inf)


def against_asha(folder: Path) -> None:
    data = Path(os.environ["RECOMBO_DATA"]).absolute()
    of_all, of_best, leads = [], [], []
    with Cluster(Study(folder, settings_from({"train.gpus": 0}))) as cluster:
        for name, seed in ((name, seed) for name in TABLES for seed in SEEDS):
            settings = {f"data.{key}": value for key, value in SETS[name]["data"].items()}
            settings |= {"data.path": str(data / settings["data.path"])}
            study, search = prepared(
                folder / f"{name}-{seed}", settings | {"seed": seed, "tune.space": SPACE}
            )
            mine, theirs = ours(study, search, cluster), rival(search, study.folder / "rival")
            target = best_of(theirs)
            of_all.append(steps_to(mine, target) / theirs[-1][0])
            of_best.append(steps_to(mine, target) / steps_to(theirs, target))
            leads.append(best_of(mine) - target)
            print(
                f"{name}, seed {seed}: {best_of(mine):.3f} in {mine[-1][0]} steps, against "
                f"{target:.3f} in {theirs[-1][0]}; reached at {steps_to(mine, target)}",
                flush=True,
            )
    reached = f"{np.isfinite(of_all).sum()} of {len(of_all)} searches reach it"
    record(
        "tune_steps", median(of_all), f"median steps to ASHA's score, of all its steps; {reached}"
    )
    record("tune_steps_to_best", median(of_best), "the same, of its steps up to that score")
    record("tune_score_gap", 100 * np.mean(leads), "points, our best minus ASHA's")


@dataclass(frozen=True)
class TimedJob(TrainJob):
    """Appends the seconds of its training steps, and of nothing else, to a file."""

    log: Path = Path()

    def start(self, *arguments: object) -> Trainer:
        fit = super().start(*arguments)
        steps_until = fit.steps_until

        def timed_steps(step: int) -> Iterator[None]:
            started = time.thread_time()
            yield from steps_until(step)
            with self.log.open("a") as file:
                print(time.thread_time() - started, file=file)

        fit.steps_until = timed_steps
        return fit


def busy_share(folder: Path) -> None:
    """The default study's search, with the start of its actors, and also with that of Ray."""
    study, search = prepared(folder, {})
    log, job = folder / "seconds", search.job
    search = replace(search, job=lambda planner: TimedJob(**vars(job(planner)), log=log))
    ray.cloudpickle.register_pickle_by_value(__import__(__name__))
    with Cluster(study) as cluster, RayBackend(study, cluster, "tune") as backend:
        starting = timed(cluster.start)[0]
        seconds = timed(lambda: backend.tune([search], no_progress))[0]
    cores = min(Resources.detect().cpus, study.settings.tune.wave)
    training = np.loadtxt(log).sum() / cores
    record(
        "tune_busy", training / seconds, f"of {cores} cores' {seconds:.0f} s go to training steps"
    )
    record("tune_busy_with_start", training / (starting + seconds), "with the start of Ray")


def main(folder: Path) -> None:
    prepare_process(use_gpu=False)
    busy_share(folder / "default")
    against_asha(folder)
