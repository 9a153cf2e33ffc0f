"""A study as a Ray job: two worker nodes, a real S3 server and a real MLflow server.

The workers' nodes cannot see the study or recombo's source: an empty disk is mounted over each.
"""

import json
import secrets
import shutil

import mlflow
import pytest

from processes import free_port
from recombo.steps import STAGES
from servers import Site
from support import CHECKOUT, QUICK, command, set_options, write_table

pytestmark = pytest.mark.slow

# Ray would swap 127.0.0.1 for an address that it finds by way of a public one.
HOST = "127.0.0.2"
SETTINGS = {
    **QUICK,
    "train.steps": 600,
    "train.workers": 2,
    "train.checkpoint_every": 50,
    "model.encoder": "gain_decoder:LogEncoder",
    "cluster.storage": "s3://recombo/work",
}


def add_node(site, name):
    """It claims a GPU that does not work, as under a driver that is too old."""
    how = {"variables": {"CUDA_VISIBLE_DEVICES": "GPU-none"}}
    return site.start_node(name, HOST, [site.study.parent], "--num-gpus", 1, **how)


def start_mlflow(site, port):
    server = ["mlflow", "server", "--host", "127.0.0.1", "--port", port, "--workers", "1"]
    stores = ["--backend-store-uri", f"sqlite:///{site.logs}/mlflow.db"]
    stores += ["--artifacts-destination", "s3://recombo/mlflow"]
    started = site.start("mlflow", [*server, *stores], port, cwd=site.logs)
    started.printed("startup complete")
    return started


@pytest.fixture(scope="module")
def site(loopback_only, module_home, program, tmp_path_factory):
    pytest.importorskip("s3fs", reason="needs recombo[cluster]")
    weed, port = program("weed"), free_port()
    with Site(tmp_path_factory.mktemp("site"), module_home) as site:
        site.study = tmp_path_factory.mktemp("driver") / "study"
        site.dashboard = f"http://{HOST}:{port}"
        site.start_s3(weed)
        site.start_head(HOST, "--dashboard-host", HOST, "--dashboard-port", port)
        write_table(site.study.parent / "rows.csv")
        options = ["--data", "rows.csv", "--factors", "shape,color", *set_options(SETTINGS)]
        command("recombo", "init", "study", *options, cwd=site.study.parent)
        shutil.copytree(CHECKOUT / "examples", site.study / "plugins")
        yield site


@pytest.fixture(scope="module")
def nodes(site):
    return [add_node(site, name) for name in ("first", "second")]


@pytest.fixture(scope="module")
def job(site, nodes):
    """What the job printed. While it trained, one node was killed and a new one joined."""
    port = free_port()
    server, uri = start_mlflow(site, port), f"http://127.0.0.1:{port}"
    submit = ["ray", "job", "submit", "--address", site.dashboard, "--"]
    run = f"cd {site.study} && recombo run -S tracking.uri={uri}"
    submitted = site.start("job", [*submit, "sh", "-c", run])
    submitted.wait_until(lambda: site.s3.glob("recombo/work/*/train/*/checkpoint-*"))
    nodes[1].kill()
    assert not site.s3.glob("recombo/work/*/train/*/model")
    nodes[1] = add_node(site, "third")
    assert submitted.status() == 0, submitted.log.read_text()
    return submitted.log.read_text(), server, port


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("cluster.storage=null", "Set cluster.storage to a shared path or an s3:// URI"),
        ("infer.gpus=2", "infer.gpus asks for 2 GPU(s), but on the node"),
        ("cluster.code=image", "cannot run recombo"),
        ("cluster.address=127.0.0.1:1", "No Ray cluster answers at 127.0.0.1:1"),
    ],
)
def test_check_finds_what_a_node_lacks(site, nodes, setting, words):
    check = ["recombo", "check", "-S", f"cluster.address={site.address}", "-S", setting]
    # A check leaves folders that the job must not make. The copy is hidden from the nodes too.
    copy = shutil.copytree(site.study, site.study.with_name(secrets.token_hex(4)), symlinks=True)
    assert words in command(*check, cwd=copy, status=2)


def test_a_job_outlives_a_node_and_is_tracked_on_the_server(site, job):
    printed, _, port = job
    assert "outputs/report.html" in printed and not (site.study / ".recombo/work").exists()
    assert printed.count("No GPU is used: on the node") == 1
    metrics = json.loads((site.study / "outputs/metrics.json").read_text())
    assert metrics["model"]["unseen"] > 0.9
    client = mlflow.MlflowClient(f"http://127.0.0.1:{port}")
    runs = client.search_runs([client.get_experiment_by_name("recombo").experiment_id])
    assert [run.info.status for run in runs] == ["FINISHED"] * (
        1 + len(STAGES) + QUICK["tune.trials"]
    )
    assert site.s3.glob("recombo/mlflow/**/report.html")


def test_dvc_push_and_pull_restore_the_study_in_a_fresh_clone(site, job, tmp_path):
    identity = ["-c", "user.name=recombo", "-c", "user.email=recombo@localhost"]
    command("dvc", "remote", "add", "--default", "store", "s3://recombo/dvc", cwd=site.study)
    command("dvc", "push", cwd=site.study)
    command("git", "add", "--all", cwd=site.study)
    command("git", *identity, "commit", "-m", "Finish the study", cwd=site.study)
    command("git", "clone", site.study, "clone", cwd=tmp_path)
    command("dvc", "pull", cwd=tmp_path / "clone")
    # The study refers to ../rows.csv, which neither git nor DVC stores.
    shutil.copy(site.study.parent / "rows.csv", tmp_path)
    assert json.loads(command("dvc", "status", "--json", cwd=tmp_path / "clone")) == {}
    for name in (
        "outputs/model/weights.safetensors",
        "outputs/report.html",
        "data/splits/train.parquet",
    ):
        assert (tmp_path / "clone" / name).read_bytes() == (site.study / name).read_bytes()


def test_a_fit_by_address_matches_the_jobs_and_outlives_its_tracking_server(site, job):
    """This fit loses no node, so it shows what the interrupted one should have given."""
    _, server, port = job
    weights = site.study / "outputs/train/0/model"
    interrupted = weights.read_bytes()
    site.s3.rm(site.s3.glob("recombo/work/*/train/*/model"))
    params = site.study / "params.yaml"
    params.write_text(params.read_text().replace("address: null", f"address: {site.address}"))
    stage = site.start(
        "stage", ["dvc", "repro", "--force", "--single-item", "train"], cwd=site.study
    )
    stage.wait_until(lambda: site.s3.glob("recombo/work/*/train/*/checkpoint-*"))
    server.kill()
    stage.wait_until(lambda: site.s3.glob("recombo/work/*/train/*/model"))
    stage.printed("waiting for the tracking server")
    start_mlflow(site, port)
    assert stage.status() == 0, stage.log.read_text()
    assert weights.read_bytes() == interrupted
    client = mlflow.MlflowClient(f"http://127.0.0.1:{port}")
    runs = client.search_runs([client.get_experiment_by_name("recombo").experiment_id])
    assert "RUNNING" not in {run.info.status for run in runs}
