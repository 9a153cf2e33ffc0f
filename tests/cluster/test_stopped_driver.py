"""A run is stopped in every way, again and again, and must end as if it never was."""

import json
import os
import shutil
import signal
import subprocess
from collections import Counter

import mlflow
import pandas as pd
import pytest

import recombo
from processes import running, wait_for
from recombo.steps import STAGES
from support import QUICK, command, set_options, write_table

pytestmark = pytest.mark.slow

SETTINGS = {
    "data.rows": 5000,
    "model.hidden": 24,
    "tune.trials": 40,
    "tune.steps": 100,
    # Enough that the fit outlasts three stops on a fast machine.
    "train.steps": 6000,
    "train.batch_size": 16,
    "train.checkpoint_every": 50,
    "methods.folds": 2,
    # One, so that shards end one at a time and each stop leaves some to do.
    "infer.actors": 1,
    "search.steps": 100,
    "search.weight": 0.2,
    "search.learning_rate": 0.2,
}
FINISHED_WORK = {"tune": "*/model", "train": "*/checkpoint-*0", "infer": "*-????????????????"}
# Ctrl-C reaches every process of the terminal's group. The others reach the driver alone.
STOPS = [
    (os.kill, signal.SIGKILL, -9),
    (os.kill, signal.SIGTERM, 130),
    (os.killpg, signal.SIGINT, 130),
]


@pytest.fixture
def interruptible():
    """A shell's background job ignores Ctrl-C, and its child processes would inherit that."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def tracked_runs(folder):
    client = mlflow.MlflowClient(f"sqlite:///{folder}/mlflow.db")
    return client, client.search_runs([client.get_experiment_by_name("recombo").experiment_id])


def stop_after_more_work(folder, stage, send, number, status):
    """Returns the pieces of work that were finished by then, with their times."""

    def finished():
        return set(folder.glob(f".recombo/work/{stage}/{FINISHED_WORK[stage]}"))

    before = finished()
    with running(["recombo", "run"], folder.parent / "run.log", cwd=folder) as run:
        fresh = run.wait_until(lambda: finished() - before)
        assert len(run.family()) > 5
        send(run.process.pid, number)
        assert run.status() == status, run.log.read_text()
        wait_for(lambda: not run.family(), 100)
    if status == 130:
        assert (
            f"Stopped in {stage}" in run.log.read_text() and "Traceback" not in run.log.read_text()
        )
        assert "RUNNING" not in {run.info.status for run in tracked_runs(folder)[1]}
    if stage == "train":
        assert not before or min(fresh) > max(before)
        return {}
    return {path: path.stat().st_mtime_ns for path in finished()}


@pytest.mark.usefixtures("interruptible")
def test_a_run_stopped_nine_times_gives_the_uninterrupted_result(temporary_home, tmp_path):
    folder, whole = tmp_path / "study", tmp_path / "whole"
    command("recombo", "init", folder, *set_options(SETTINGS), cwd=tmp_path)
    kept = {}
    for stage in FINISHED_WORK:
        for stop in STOPS:
            kept = stop_after_more_work(folder, stage, *stop) | kept
    command("recombo", "run", cwd=folder)
    assert len(kept) >= 6 and kept == {path: path.stat().st_mtime_ns for path in kept}

    recombo.run(whole, SETTINGS)
    for name in ("metrics.json", "tune/choices.json", "model/weights.safetensors"):
        assert (folder / "outputs" / name).read_bytes() == (whole / "outputs" / name).read_bytes()
    ours, theirs = (
        pd.read_parquet(root / "outputs/predictions.parquet") for root in (folder, whole)
    )
    pd.testing.assert_frame_equal(ours, theirs)
    assert ours.id.is_unique and len(ours) == 10_000

    client, runs = tracked_runs(folder)
    statuses = Counter(run.info.status for run in runs)
    assert statuses == {"FINISHED": 1 + len(STAGES) + SETTINGS["tune.trials"]}
    for run in runs:
        for name in run.data.metrics:
            steps = [point.step for point in client.get_metric_history(run.info.run_id, name)]
            assert len(set(steps)) == len(steps)


def test_a_full_disk_is_named_and_loses_no_finished_work(tmp_path):
    """The checkpoints lie on a small disk of the test's own, which shrinks and then grows again."""
    in_namespace = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*in_namespace, "true"]).returncode:
        pytest.skip("needs a mount namespace")
    write_table(tmp_path / "rows.csv")
    (tmp_path / "disk").mkdir()
    settings = {**QUICK, "model.hidden": 128, "cluster.storage": tmp_path / "disk"}
    # The default networks are linear, and too small to fill it.
    settings |= {"train.checkpoint_every": 40, "model.composition": "sum"}
    options = ["--data", "rows.csv", "--factors", "shape,color", *set_options(settings)]
    command("recombo", "init", "study", *options, cwd=tmp_path)
    script = """
        mount -t tmpfs -o size=100m none ../disk
        recombo tune
        mount -o remount,size=1500k ../disk
        recombo run; echo "status $?"
        stat -c 'kept %n %y' ../disk/*/tune/*/model
        mount -o remount,size=100m ../disk
        recombo run && stat -c 'kept %n %y' ../disk/*/tune/*/model
    """
    printed = command(*in_namespace, "sh", "-c", script, cwd=tmp_path / "study")
    first, second = printed.split("status 2")
    assert "No space left on device" in first and "finished work is kept" in first
    assert "Error in train" in first and "tune (" not in second
    for stage in ("train", "baselines"):
        assert f"{stage} (" not in first and f"{stage} (" in second
    kept = Counter(line for line in second.splitlines() if line.startswith("kept"))
    assert list(kept.values()) == [2] * QUICK["tune.trials"]
    assert json.loads((tmp_path / "study/outputs/metrics.json").read_text())["model"]["seen"] > 0.9
