"""Tune, Train and the actors, on one shared Ray. Some of their processes are killed on the way."""

import os
import shutil
import threading
from dataclasses import replace
from itertools import count, islice
from uuid import uuid4

import numpy as np
import psutil
import pytest
from threadpoolctl import threadpool_info

from finetuning_task import assert_same_weights, text_task, trained
from processes import wait_for
from recombo import RecomboError
from recombo.backends.cluster.backend import RayBackend
from recombo.backends.cluster.runtime import Cluster
from recombo.backends.local import InProcessBackend
from recombo.backends.resources import Resources
from recombo.core.params import settings_from
from recombo.core.progress import STATUS, no_progress
from recombo.data.shards import Shards
from recombo.data.study import Study
from recombo.model.files import read_model
from recombo.steps.context import load_context
from recombo.steps.prepare import generate
from recombo.steps.trial_scores import EncoderValidation
from recombo.steps.tuning import network_search
from recombo.training.backend import Call
from recombo.training.config import SearchSpec
from recombo.training.finetuning.jobs import FinetuneJob, FinetunePlanner
from recombo.training.jobs import SearchJob, TrainJob
from recombo.training.loop import train_network
from recombo.training.search import LocalSearcher, parallel_searcher
from support import additive_samples, as_shards, plan_for, refused, study_in, write_images

pytestmark = pytest.mark.slow

SAMPLES = additive_samples()


@pytest.fixture(scope="module")
def cluster(table_study, tmp_path_factory):
    study = study_in(shutil.copytree(table_study, tmp_path_factory.mktemp("ray") / "study"))
    with pytest.MonkeyPatch.context() as patch, Cluster(study) as started:
        patch.setattr(Resources, "detect", lambda: Resources(cpus=2, gpus=0))
        started.start()
        yield started


@pytest.fixture
def study(table_study, tmp_path):
    return study_in(shutil.copytree(table_study, tmp_path / "study"))


@pytest.fixture
def backend_with(study, cluster):
    return lambda overrides: RayBackend(study_in(study.folder, overrides), cluster, "stage")


@pytest.fixture
def rows(tmp_path):
    return as_shards(tmp_path / "rows.parquet", SAMPLES)


def tune_job(study, seed, trials):
    context = replace(load_context(study, 0), seed=seed)
    return replace(network_search(context, seed), trials=trials)


def ray_processes(title):
    """The processes with this title, in the Ray cluster that these tests started."""
    found = []
    for child in psutil.Process().children(recursive=True):
        try:
            if child.cmdline()[0].startswith(f"ray::{title}"):
                found.append(child)
        except (psutil.Error, IndexError):
            continue
    return found


def kill_when(condition, title):
    """Returns a list, which holds the process once it has been killed."""
    killed = []

    def watch():
        process = wait_for(lambda: condition() and ray_processes(title))[0]
        process.kill()
        killed.append(process)

    threading.Thread(target=watch, daemon=True).start()
    return killed


def test_two_ddp_workers_on_uneven_streamed_shards_match_one(backend_with, study, tmp_path):
    samples = additive_samples(rows_each=600)
    shuffled = np.random.default_rng(0).permutation(9600)
    parts = [
        as_shards(tmp_path / f"{number}.parquet", samples.take(indices))
        for number, indices in enumerate(np.split(shuffled, [9000, 9003]))
    ]
    rows = Shards(*(sum((getattr(p, key) for p in parts), ()) for key in ("files", "hashes")), 1)
    plan = plan_for(samples, {"train.steps": 20, "train.batch_size": 422})
    assert rows.window_count == 5
    with backend_with({"train.workers": 2}) as backend:
        (two,) = backend.train([TrainJob(plan, rows)], no_progress)
    (one,) = InProcessBackend(study).train([TrainJob(plan, rows)], no_progress)
    for name, weight in one.weights.items():
        np.testing.assert_allclose(two.weights[name], weight, atol=1e-3, err_msg=name)
    assert two.curve == [pytest.approx(point, rel=1e-4) for point in one.curve]


def test_fits_run_side_by_side_and_outlive_a_killed_worker(backend_with, study, rows):
    jobs = [TrainJob(plan_for(SAMPLES, {"train.steps": 700}, seed), rows) for seed in range(2)]
    killed = kill_when(
        lambda: any(study.scratch.glob("work/stage/*/checkpoint-*0")), "study/stage/fit_in"
    )
    with backend_with({"train.checkpoint_every": 50}) as backend:
        results = backend.train(jobs, no_progress)
    assert killed
    for job, result in zip(jobs, results, strict=True):
        np.testing.assert_equal(result.weights, train_network(job.plan, rows).weights())
        assert len({point["step"] for point in result.curve}) == len(result.curve)


def test_two_workers_fine_tune_as_one_does_and_outlive_a_kill(backend_with, study, tmp_path):
    plan, rows = text_task(tmp_path, steps=80)
    job = FinetuneJob(replace(plan, learning_rate=1e-4), rows, micro_batch_size=4)
    killed = kill_when(lambda: any(study.scratch.glob("work/stage/*/checkpoint-*")), "RayTrainW")
    with backend_with({"train.workers": 2, "train.checkpoint_every": 5}) as backend:
        (two,) = backend.train([job], no_progress)
    assert killed
    assert_same_weights(two.weights, trained(job.plan, rows).weights(), 2e-3)


def test_ray_tune_searches_fine_tuning_as_this_process_does(backend_with, study, tmp_path):
    plan, rows = text_task(tmp_path)
    is_held_out = (rows.labels == 0).all(1)
    train = replace(rows, indices=rows.indices[~is_held_out], labels=rows.labels[~is_held_out])
    schema = additive_samples((3, 3)).schema
    planner = FinetunePlanner(study.settings, schema, plan.encoder, 2, 32, is_cached=False)
    validation = EncoderValidation("balanced", train, rows, schema)

    def job(tuned):
        return FinetuneJob(tuned.trial_plan(0, len(train)), train, validation)

    search = SearchJob("trial 0", 0, 6, planner, job)
    with backend_with({}) as backend:
        (on_ray,) = backend.tune([search], no_progress)
    (here,) = InProcessBackend(study).tune([search], no_progress)
    assert [(t.plan, t.outcome) for t in on_ray] == [(t.plan, t.outcome) for t in here]
    assert len({trial.plan.learning_rate for trial in here}) > 2
    assert "stopped" in {trial.outcome for trial in here}


def test_a_finished_fit_serves_other_workers_and_devices(backend_with, rows):
    job = TrainJob(plan_for(SAMPLES, {"train.steps": 20}), rows)
    with backend_with({}) as backend:
        (first,) = backend.train([job], no_progress)
    # There is no room for this, so it can only come from the journal.
    other = {"train.workers": 3, "train.gpus": 3, "train.checkpoint_every": 7, "cluster.wait": 0}
    with backend_with(other) as backend:
        np.testing.assert_equal(vars(backend.train([job], no_progress)[0]), vars(first))


@pytest.mark.parametrize("workers", [1, 2])
def test_a_diverged_worker_gives_the_advice(backend_with, rows, workers):
    job = TrainJob(replace(plan_for(SAMPLES), learning_rate=1e6), rows)
    with (
        refused("diverged", "train.learning_rate"),
        backend_with({"train.workers": workers}) as backend,
    ):
        backend.train([job], no_progress)


def test_more_workers_than_will_ever_come_are_refused_after_the_wait(backend_with, rows):
    words = ("train.workers asks for 3 worker(s)", "After 1 s", "has 2 core(s)", "cluster.wait")
    with refused(*words), backend_with({"train.workers": 3, "cluster.wait": 1}) as backend:
        backend.train([TrainJob(plan_for(SAMPLES), rows)], no_progress)


def test_ray_tune_makes_the_choices_of_a_serial_search_and_resumes(backend_with, study):
    def jobs(trials):
        return [tune_job(study, seed, trials) for seed in (0, 1)]

    def outcomes():
        return {(path, os.stat(path).st_mtime_ns) for path in study.scratch.glob("work/*/*/model")}

    with backend_with({}) as backend:
        backend.tune(jobs(3), no_progress)
        earlier = outcomes()
        killed = kill_when(lambda: any(study.scratch.glob("work/*/*/checkpoint-*")), "ImplicitFunc")
        parallel = backend.tune(jobs(7), no_progress)
    assert killed and len(earlier) == 4 and earlier <= outcomes()
    serial = InProcessBackend(study).tune(jobs(7), no_progress)
    for ours, theirs in zip(parallel, serial, strict=True):
        assert len({trial.plan.loss for trial in ours}) == 7
        np.testing.assert_equal(list(map(vars, ours)), list(map(vars, theirs)))


def test_a_search_goes_on_although_tune_gives_up_on_a_killed_trial(
    backend_with, study, monkeypatch
):
    monkeypatch.setattr("recombo.backends.cluster.tuning.MAX_RETRIES", 0)
    job = tune_job(study, seed=0, trials=4)
    with backend_with({}) as backend:
        killed = kill_when(lambda: any(study.scratch.glob("work/*/*/checkpoint-*")), "ImplicitFunc")
        (resumed,) = backend.tune([job], no_progress)
    (serial,) = InProcessBackend(study).tune([job], no_progress)
    assert killed
    np.testing.assert_equal(list(map(vars, resumed)), list(map(vars, serial)))


def test_a_trial_of_two_workers_learns_what_one_does(backend_with, study):
    job = tune_job(study, seed=0, trials=1)
    shown = set()
    with backend_with({"tune.workers": 2}) as backend:
        ((shared,),) = backend.tune([job], lambda done, _: shown.add((done, *STATUS)))
    assert any(not done and "waiting for" in "".join(status) for done, *status in shown)
    ((alone,),) = InProcessBackend(study).tune([job], no_progress)
    assert [point["step"] for point in shared.curve if "score" in point] == [10, 20, 40]
    for name, weight in alone.weights.items():
        np.testing.assert_allclose(shared.weights[name], weight, atol=1e-2, err_msg=name)


@pytest.mark.parametrize("actors", [1, 2])
def test_actors_answer_each_row_once_though_one_is_killed(backend_with, table_study, actors):
    slots, specs = read_model(table_study / "outputs/model").slots, [SearchSpec(150)]
    inputs = np.random.default_rng(0).normal(size=(2900, 12)).astype(np.float32)
    killed = kill_when(lambda: True, "Actor.apply")
    with backend_with({"infer.actors": actors, "infer.precision": "fp32"}) as backend:
        found = parallel_searcher(slots.config.model, slots.weights, "fp32", backend)(inputs, specs)
    assert killed
    np.testing.assert_equal(vars(found), vars(LocalSearcher(slots.network())(inputs, specs)))


def test_map_is_lazy_and_ordered_and_leaves_its_cores_to_other_work(backend_with):
    def build(device):
        made = uuid4()

        def square(number):
            if number == 60:
                raise RecomboError("Sixty.")
            return number**2, (os.getpid(), made)

        return square

    def blas_threads(device):
        import scipy.linalg  # noqa: F401

        pools = [pool for pool in threadpool_info() if pool["user_api"] == "blas"]
        return [device, *{pool["num_threads"] for pool in pools}]

    numbers = count()
    with backend_with({}) as backend:
        outcomes = backend.map(Call(build, ()), numbers)
        found = list(islice(outcomes, 20))
        assert backend.run([Call(blas_threads, (), False)], no_progress) == [["cpu", 1]]
        found += islice(outcomes, 40)
        with refused("Sixty."):
            next(outcomes)
    squares, makers = zip(*found, strict=True)
    assert squares == tuple(number**2 for number in range(60)) and next(numbers) < 70
    assert len(set(makers)) == len(dict(makers))


def test_tasks_decode_files_as_the_driver_does_and_name_a_broken_one(
    cluster, tmp_path, monkeypatch
):
    study = Study(tmp_path, settings_from(write_images(tmp_path / "files")))
    generate(study, None, no_progress)
    serial = study.splits.facts()
    monkeypatch.setattr("recombo.data.kinds.base._CHUNK_BYTES", 500)
    with RayBackend(study, cluster, "generate") as backend:
        # Only this process loses the method.
        monkeypatch.setattr("recombo.data.kinds.image.ImageKind.to_array", None)
        generate(study, backend, no_progress)
        assert study.splits.facts() == serial
        broken = tmp_path / "files/2_g_3.png"
        broken.write_bytes(broken.read_bytes()[:200])
        with refused("2_g_3.png"):
            generate(study, backend, no_progress)
