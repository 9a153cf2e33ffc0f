import base64
import io
import json
import shutil
import socket
import subprocess
import time
import urllib.request
from dataclasses import replace

import mlflow
import pandas as pd
import psutil
import pytest
from PIL import Image

import recombo
from recombo.backends.tracking.runs import StageRun
from recombo.core.files import file_hash
from recombo.core.progress import Record
from recombo.data.parquet import read_inputs
from recombo.steps import STAGES
from support import SCRIPTS, study_in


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
    (choice,) = json.loads((finished.folder / "outputs/tune/choices.json").read_text())
    for number, trial in enumerate(choice["trials"]):
        logged = children[f"trial 0.{number}"].data.params
        for name in ("lambda", "alpha"):
            assert float(logged[name]) == trial[name]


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


def test_the_next_run_closes_a_run_that_was_killed(table_study, tmp_path):
    folder = shutil.copytree(table_study, tmp_path / "study")
    study = study_in(folder)
    StageRun(study, "tune")
    StageRun(study, "tune").finish(Record())
    assert [run.info.status for run in tracked(folder)[1]] == ["FINISHED", "KILLED", "FINISHED"]


def test_a_stage_that_dies_while_it_logs_leaves_no_point_twice(table_study, tmp_path):
    study = study_in(shutil.copytree(table_study, tmp_path / "study"))
    trials = {"trial 0.0": Record(curves={"": [{"step": 1, "loss": 2.0}]})}
    record = Record(trials=trials, study_metrics={"unseen": 0.5})
    with pytest.raises(OSError):
        StageRun(study, "tune").finish(replace(record, artifacts=[tmp_path / "gone"]))
    StageRun(study, "tune").finish(record)
    client, runs = tracked(study.folder)
    assert [run.info.run_name for run in runs] == ["study", "tune", "trial 0.0"]
    assert len(client.get_metric_history(runs[0].info.run_id, "unseen")) == 1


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
