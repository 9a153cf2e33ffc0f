import threading
from dataclasses import replace

import numpy as np
import pytest
import torch

from ranks import resume_as_rank
from recombo.core.storage import Journal, Storage
from recombo.training.jobs import (
    Trained,
    TrainJob,
    await_fit,
    load_finished_fit,
    train_with_checkpoints,
)
from recombo.training.loop import run_interleaved, train_network
from support import additive_samples, as_shards, plan_for, refused

SAMPLES = additive_samples()
PLAN = plan_for(SAMPLES, {"train.steps": 50})


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return TrainJob(PLAN, as_shards(tmp_path_factory.mktemp("rows") / "rows.parquet", SAMPLES))


@pytest.fixture(scope="module")
def uninterrupted_weights(job):
    return train_network(PLAN, job.rows).weights()


@pytest.mark.parametrize(("damaged", "resumes_after"), [(0, 30), (1, 20), (2, 0)])
def test_a_truncated_checkpoint_falls_back_to_the_one_before(
    tmp_path, job, uninterrupted_weights, damaged, resumes_after
):
    place, points = Storage(str(tmp_path / "fit")), []
    run_interleaved([train_with_checkpoints(job, place, 34, 10)])
    checkpoints = sorted((tmp_path / "fit").glob("checkpoint-*"), reverse=True)
    assert len(checkpoints) == 2
    for path in checkpoints[:damaged]:
        path.write_bytes(path.read_bytes()[:-100])
    run_interleaved([train_with_checkpoints(job, place, PLAN.steps, 10, points.append)])
    assert points[0]["step"] == resumes_after + 2
    np.testing.assert_equal(load_finished_fit(place).weights, uninterrupted_weights)
    assert [point["step"] for point in load_finished_fit(place).curve] == list(range(2, 51, 2))


def test_work_is_named_by_its_settings_data_and_code_and_not_by_its_place(tmp_path):
    rows, moved = (as_shards(tmp_path / name, SAMPLES) for name in ("a.parquet", "b.parquet"))
    other_rows = as_shards(tmp_path / "c.parquet", SAMPLES.take(slice(1, None)))

    def name(plan=PLAN, rows=rows, code="one"):
        return (
            Journal(Storage(str(tmp_path)), code).entry_location("fit", TrainJob(plan, rows)).name
        )

    changed = {name(replace(PLAN, learning_rate=0.1)), name(rows=other_rows), name(code="two")}
    assert name(rows=moved) == name() and len(changed - {name()}) == 3


def test_a_storage_that_cannot_be_used_is_named(tmp_path):
    (tmp_path / "file").touch()
    with refused(f"Cannot use {tmp_path}/file/piece", "finished work is kept"):
        (Storage(str(tmp_path / "file")) / "piece").write(b"")


def test_a_fit_that_shows_late_is_awaited_and_a_missing_one_is_named(tmp_path, monkeypatch):
    place = Storage(str(tmp_path)) / "train" / "fit"
    threading.Timer(0.3, (place / "model").save, [Trained({"w": np.ones(2)}, [])]).start()
    assert await_fit(place).weights["w"].tolist() == [1, 1]
    monkeypatch.setattr("recombo.core.storage.MAX_WAIT_SECONDS", 0.1)
    with refused(f"{tmp_path}/other", "missing or damaged", "cluster.storage"):
        await_fit(Storage(str(tmp_path)) / "other")


def test_workers_that_see_different_checkpoints_resume_from_the_same(
    tmp_path, job, uninterrupted_weights, monkeypatch
):
    for rank, steps in enumerate((30, 10)):
        place = Storage(str(tmp_path / f"view-{rank}"))
        run_interleaved([train_with_checkpoints(job, place, steps, 10)])
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(resume_as_rank, (job, tmp_path), 2)
    weights = load_finished_fit(Storage(str(tmp_path / "view-0"))).weights
    for name, expected in uninterrupted_weights.items():
        np.testing.assert_allclose(weights[name], expected, atol=1e-3, err_msg=name)
