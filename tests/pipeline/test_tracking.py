import base64
import io
import json
import shutil
import socket
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import mlflow
import pandas as pd
import psutil
import pytest
from PIL import Image

import recombo
from processes import free_port, running, wait_for
from recombo.backends.tracking.runs import StageRun
from recombo.core.files import file_hash
from recombo.core.progress import STATUS, Record
from recombo.data.parquet import read_inputs
from recombo.steps import STAGES
from support import SCRIPTS, refused, study_in


def tracked(folder):
    client = mlflow.MlflowClient(f"sqlite:///{folder}/mlflow.db")
    experiment = client.get_experiment_by_name("recombo").experiment_id
    return client, client.search_runs([experiment], order_by=["start_time"])


def test_a_study_is_one_parent_with_a_child_for_each_stage_and_trial(finished):
    client, (parent, *others) = tracked(finished.folder)
    children = {
        run.info.run_name: run
        for run in others
        if run.data.tags.get("mlflow.parentRunId") == parent.info.run_id
    }
    assert set(children) == {*STAGES, "trial 0.0", "trial 0.1"}
    assert {run.info.status for run in (parent, *others)} == {"FINISHED"}
    metrics = json.loads((finished.folder / "outputs/metrics.json").read_text())
    assert parent.data.metrics["model.unseen"] == metrics["model"]["unseen"]
    assert parent.data.params["data.task"] == "colored-digits"
    tags = parent.data.tags
    assert tags["split_hash.0.train"] == file_hash(finished.folder / "data/splits/train.parquet")
    assert tags["mlflow.source.git.commit"] == finished.command("git", "rev-parse", "HEAD").strip()
    assert "report.html" in [item.path for item in client.list_artifacts(parent.info.run_id)]
    curve = client.get_metric_history(children["train"].info.run_id, "repeat0.loss")
    assert len({point.step for point in curve}) == len(curve) == 25
    for _, trial in pd.read_csv(finished.folder / "outputs/tune/trials.csv").iterrows():
        run = children[f"trial 0.{trial.trial}"]
        assert float(run.data.params["model.alpha"]) == pytest.approx(trial["model.alpha"])
        assert run.data.metrics["score"] == pytest.approx(trial.score)
        assert run.info.end_time - run.info.start_time > 200
    assert "system/cpu_utilization_percentage" in children["tune"].data.metrics


def test_the_parent_has_what_compares_experiments(finished):
    _, (parent, *_) = tracked(finished.folder)
    summary = json.loads((finished.folder / "outputs/summary.json").read_text())
    for name in ("model.validation_unseen", "slots.validation_seen", "tuning.networks_score"):
        section, key = name.split(".")
        assert parent.data.metrics[name] == summary[section][key]
    assert float(parent.data.params["tuned.model.alpha"]) == summary["tuned"]["model.alpha"]
    digests = {item.dataset.name: item.dataset.digest for item in parent.inputs.dataset_inputs}
    assert file_hash(finished.folder / "data/splits/train.parquet").startswith(digests["train.0"])
    assert parent.data.tags["mlflow.source.git.dirty"] == "true"


def test_only_the_tested_model_carries_the_scores(table_study, tmp_path):
    study = study_in(shutil.copytree(table_study, tmp_path / "study"))
    models = dict.fromkeys(["model", "deploy"], study.outputs / "model")
    StageRun(study, "evaluate").finish(Record(study_metrics={"model.unseen": 0.5}, models=models))
    client, (parent, _) = tracked(study.folder)
    logged = client.search_logged_models([parent.info.experiment_id])
    assert {m.name: [metric.value for metric in m.metrics or []] for m in logged} == {
        "model": [0.5],
        "deploy": [],
    }


@pytest.fixture
def served(finished, tmp_path, monkeypatch):
    """The URL of the study's model, registered and then served by MLflow."""
    client, (parent, *_) = tracked(finished.folder)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", client.tracking_uri)
    client.create_registered_model("digits")
    client.create_model_version("digits", parent.data.tags["recombo.model_uri"])
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    serve = f"models serve -m models:/digits/1 --env-manager local -h 127.0.0.1 -p {port}"
    environment = {"MLFLOW_TRACKING_URI": client.tracking_uri, "MLFLOW_DISABLE_TELEMETRY": "true"}
    environment["PATH"] = f"{SCRIPTS}:/usr/bin:/bin"
    server = subprocess.Popen([SCRIPTS / "mlflow", *serve.split()], env=environment, cwd=tmp_path)
    try:
        deadline = time.monotonic() + 300
        while server.poll() is None and time.monotonic() < deadline:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}/invocations"
    finally:
        for process in psutil.Process(server.pid).children(recursive=True):
            process.kill()
        server.kill()
        server.wait()


@pytest.mark.slow
def test_the_served_model_agrees_with_recombo_load(finished, served):
    files = []
    for pixels in read_inputs(finished.folder / "data/splits/test_unseen.parquet")[:20]:
        Image.fromarray(pixels.transpose(1, 2, 0)).save(stream := io.BytesIO(), "PNG")
        files.append(stream.getvalue())
    records = [{"base64": base64.b64encode(content).decode()} for content in files]
    body = json.dumps({"dataframe_records": records}).encode()
    request = urllib.request.Request(served, body, {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        found = pd.DataFrame(json.load(response)["predictions"])
    expected = recombo.load(finished.folder / "outputs/model").predict(files)
    pd.testing.assert_frame_equal(found, expected, atol=1e-4)


def losses(count):
    return {"": [{"step": step, "loss": 1 / step} for step in range(1, count + 1)]}


def logged_steps(client, run):
    return [point.step for point in client.get_metric_history(run.info.run_id, "loss")]


def test_points_arrive_while_a_stage_runs_and_a_resumed_stage_adds_to_them(table_study, tmp_path):
    study = study_in(shutil.copytree(table_study, tmp_path / "study"))
    killed = StageRun(study, "tune")
    killed.log(Record(trials={"trial 0.0": Record(curves=losses(2), is_running=True)}))
    wait_for(lambda: any(run.data.metrics.get("loss") for run in tracked(study.folder)[1]), 60)
    killed._stop_sender()
    assert [run.info.status for run in tracked(study.folder)[1]] == ["RUNNING"] * 3

    record = Record(trials={"trial 0.0": Record(curves=losses(4))}, study_metrics={"unseen": 0.5})
    with pytest.raises(OSError):
        StageRun(study, "tune").finish(replace(record, artifacts=[tmp_path / "gone"]))
    StageRun(study, "tune").finish(record)
    client, (parent, stage, trial) = tracked(study.folder)
    assert [run.info.status for run in (parent, stage, trial)] == ["FINISHED"] * 3
    assert sorted(logged_steps(client, trial)) == [1, 2, 3, 4]
    assert len(client.get_metric_history(parent.info.run_id, "unseen")) == 1


def test_each_experiment_of_a_study_has_its_own_name(table_study, tmp_path):
    folder = shutil.copytree(table_study, tmp_path / "study")
    for size in (8, 16):
        StageRun(study_in(folder, {"model.slot_size": size}), "tune").finish(Record())
    names = {run.info.run_name for run in tracked(folder)[1]} - {"tune"}
    assert len(names) == 2 and all(name.startswith("study ") for name in names)


@pytest.mark.slow
def test_a_server_that_is_down_for_a_while_loses_nothing(table_study, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    port = free_port()
    uri = f"http://127.0.0.1:{port}"
    study = study_in(shutil.copytree(table_study, tmp_path / "study"), {"tracking.uri": uri})
    command = ["mlflow", "server", "--host", "127.0.0.1", "--port", port, "--workers", 1]
    command += ["--backend-store-uri", f"sqlite:///{tmp_path}/server.db"]
    with refused("Cannot track to"):
        StageRun(study, "tune")
    with running(command, tmp_path / "server.log", port, cwd=tmp_path):
        run = StageRun(study, "train")
    run.log(Record(curves=losses(3)))
    with ThreadPoolExecutor() as threads:
        finished = threads.submit(run.finish, Record(curves=losses(5)))
        wait_for(lambda: "waiting for the tracking server" in STATUS, 60)
        with running(command, tmp_path / "server.log", port, cwd=tmp_path):
            finished.result()
            client = mlflow.MlflowClient(uri)
            (stage,) = client.search_runs(["1"], "tags.stage = 'train'")
            assert stage.info.status == "FINISHED"
            assert sorted(logged_steps(client, stage)) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("scheme", "words"),
    [("nosuchstore", "Cannot track to nosuchstore://127.0.0.1/runs"), ("http", "_PASSWORD")],
)
def test_a_password_in_the_environments_address_is_not_shown(
    table_study, monkeypatch, scheme, words
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"{scheme}://name:secret@127.0.0.1/runs")
    with pytest.raises(recombo.RecomboError, match=words) as caught:
        StageRun(study_in(table_study), "tune")
    assert "secret" not in str(caught.value)
