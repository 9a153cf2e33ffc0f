import threading
from dataclasses import replace

import numpy as np
import pytest
import torch

from ranks import resume_as_rank
from recombo.core.storage import Journal, Storage
from recombo.training.jobs import Segment, Trained, TrainJob, fit_interleaved
from recombo.training.loop import train_network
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
    fit, steps = Segment("fit", job, Storage(str(tmp_path / "fit")), PLAN.steps), []
    fit_interleaved([replace(fit, stop_step=34)], 10, "cpu")
    checkpoints = sorted((tmp_path / "fit").glob("checkpoint-*"), reverse=True)
    assert len(checkpoints) == 2
    for path in checkpoints[:damaged]:
        path.write_bytes(path.read_bytes()[:-100])
    fit_interleaved([fit], 10, "cpu", lambda: steps.append(fit.curve()[-1]["step"]))
    assert steps[0] == resumes_after + 2
    np.testing.assert_equal(fit.finished_fit().weights, uninterrupted_weights)
    assert [point["step"] for point in fit.finished_fit().curve] == list(range(2, 51, 2))


def test_a_segment_that_died_between_its_checkpoint_and_its_curve_still_ends(tmp_path, job):
    segment = Segment("fit", job, Storage(str(tmp_path)), 30)
    fit_interleaved([segment], 10, "cpu")
    (tmp_path / "curve").unlink()
    assert not segment.is_done()
    fit_interleaved([segment], 10, "cpu")
    assert segment.is_done()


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


def test_a_fit_that_shows_late_is_awaited_and_a_missing_one_is_named(tmp_path, job, monkeypatch):
    place = Storage(str(tmp_path)) / "train" / "fit"
    threading.Timer(0.3, (place / "model").save, [Trained({"w": np.ones(2)}, [])]).start()
    assert Segment("fit", job, place, 1).finished_fit().weights["w"].tolist() == [1, 1]
    monkeypatch.setattr("recombo.core.storage.MAX_WAIT_SECONDS", 0.1)
    with refused(f"{tmp_path}/other", "missing or damaged", "cluster.storage"):
        Segment("fit", job, Storage(str(tmp_path)) / "other", 1).finished_fit()


def test_workers_that_see_different_checkpoints_resume_from_the_same(
    tmp_path, job, uninterrupted_weights, monkeypatch
):
    for rank, steps in enumerate((30, 10)):
        place = Storage(str(tmp_path / f"view-{rank}"))
        fit_interleaved([Segment("fit", job, place, steps)], 10, "cpu")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(resume_as_rank, (job, tmp_path), 2)
    weights = Storage(str(tmp_path / "view-0/model")).load().weights
    for name, expected in uninterrupted_weights.items():
        np.testing.assert_allclose(weights[name], expected, atol=1e-3, err_msg=name)
