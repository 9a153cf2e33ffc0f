"""Tune, Train and the actors, on one shared Ray."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from recombo.backend import TrainJob, TuneJob
from recombo.bundle import load_bundle
from recombo.cluster.actors import SearchPool
from recombo.cluster.in_process import InProcessBackend
from recombo.cluster.on_ray import RayBackend
from recombo.cluster.runtime import local_ray
from recombo.config.params import load_settings
from recombo.data.schema import FINAL_FIT
from recombo.presets import Planner
from recombo.resources import Resources
from recombo.search import SearchSpec, predict
from recombo.steps.shared import tuning_data
from recombo.steps.train import train
from recombo.steps.tune import tune
from recombo.study import Study
from recombo.training.loop import fit_model
from support import additive_samples, plan_for, refused

TWO_CORES = Resources(cpus=2, gpus=0)


def quietly(done, total):
    pass


@pytest.fixture(scope="module", autouse=True)
def _ray(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Resources, "detect", lambda: TWO_CORES)
        with local_ray(TWO_CORES, [], tmp_path_factory.mktemp("logs")):
            yield


@pytest.fixture
def study_with(table_study, tmp_path):
    folder = shutil.copytree(table_study, tmp_path / "study")
    return lambda overrides: Study(folder, load_settings(folder / "params.yaml", overrides))


def test_two_ddp_workers_match_one(study_with):
    samples = additive_samples()
    plan = plan_for(samples, {"train.steps": 30, "train.batch_size": 22})
    with RayBackend(study_with({"train.workers": 2})) as backend:
        (two,) = backend.train([TrainJob("ddp", plan, lambda: samples)], quietly)
    one = fit_model(plan, samples.inputs, samples.labels).weights()
    for name, weight in one.items():
        np.testing.assert_allclose(two.weights[name], weight, atol=1e-3, err_msg=name)


def test_repeats_train_side_by_side(study_with):
    samples = additive_samples()
    jobs = [TrainJob(f"s{n}", plan_for(samples, seed=n), lambda: samples) for n in range(2)]
    with RayBackend(study_with({})) as backend:
        results = backend.train(jobs, quietly)
    for job, result in zip(jobs, results, strict=True):
        alone = fit_model(job.plan, samples.inputs, samples.labels)
        np.testing.assert_equal(result.weights, alone.weights())


def test_a_checkpoint_is_resumed_under_its_own_settings_alone(study_with):
    def trained(overrides):
        study = study_with({"train.checkpoint_every": 50, **overrides})
        tune(study, InProcessBackend(study.settings), quietly)
        with RayBackend(study) as backend:
            train(study, backend, quietly)
        saved = study.scratch.glob("checkpoints/*/checkpoint_*/state.safetensors")
        return study, load_bundle(study.outputs / "train/0/model"), set(saved)

    _, first, checkpoints = trained({})
    _, again, same_checkpoints = trained({})
    assert checkpoints and same_checkpoints == checkpoints
    np.testing.assert_equal(again.weights, first.weights)
    study, changed, new_checkpoints = trained({"train.learning_rate": 0.001})
    assert changed.plan.learning_rate == 0.001 and not new_checkpoints & checkpoints
    samples = study.splits.read(0, FINAL_FIT)
    fresh = fit_model(changed.plan, samples.inputs, samples.labels)
    np.testing.assert_equal(changed.weights, fresh.weights())


def test_a_diverged_worker_gives_the_advice(study_with):
    samples = additive_samples()
    job = TrainJob("wild", replace(plan_for(samples), learning_rate=1e6), lambda: samples)
    with refused("diverged", "train.learning_rate"), RayBackend(study_with({})) as backend:
        backend.train([job], quietly)


def test_ray_tune_makes_the_choices_of_a_serial_search(study_with):
    study = study_with({"tune.trials": 6})
    data = tuning_data(study, 0)
    jobs = [TuneJob(Planner(study.settings, data.train), seed, data, 6) for seed in (0, 1)]
    with RayBackend(study) as backend:
        parallel = backend.tune(jobs, quietly)
    serial = InProcessBackend(study.settings).tune(jobs, quietly)
    for ours, theirs in zip(parallel, serial, strict=True):
        assert len({trial.plan.loss for trial in ours}) == 6
        np.testing.assert_equal(list(map(vars, ours)), list(map(vars, theirs)))


def test_one_actor_and_two_give_identical_answers(table_study):
    bundle = load_bundle(table_study / "outputs/model")
    inputs = np.random.default_rng(0).normal(size=(900, 12)).astype(np.float32)
    expected = predict(bundle.model(), inputs, [SearchSpec(5)])
    for actors in (1, 2):
        pool = SearchPool(actors, 0, "fp32")
        found = pool.searcher(bundle.plan.model, bundle.weights)(inputs, [SearchSpec(5)])
        pool.close()
        np.testing.assert_equal(vars(found), vars(expected))
