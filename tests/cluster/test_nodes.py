"""A study as a Ray job: two worker nodes, a real S3 server and a real MLflow server.

The workers' nodes cannot see the study or recombo's source: an empty disk is mounted over each.
"""

import json
import secrets
import shutil
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import pytest

from processes import free_port, running
from recombo.core.files import PACKAGE
from recombo.tracking.runs import mlflow
from support import CHECKOUT, QUICK, command, set_options, write_table

pytestmark = pytest.mark.slow

# Ray would swap 127.0.0.1 for an address that it finds by way of a public one.
HOST = "127.0.0.2"
SETTINGS = {
    **QUICK,
    "train.steps": 900,
    "train.workers": 2,
    "train.checkpoint_every": 50,
    "model.encoder": "gain_decoder:LogEncoder",
    "cluster.storage": "s3://recombo/work",
}


@dataclass
class Site:
    stack: ExitStack
    logs: Path
    study: Path
    address: str
    s3: object = None
    dashboard: str = ""

    def start(self, name, arguments, port=None, **options):
        return self.stack.enter_context(
            running(arguments, self.logs / f"{name}.log", port, **options)
        )

    def add_node(self, name):
        hide = 'mount -t tmpfs none "$1" && mount -t tmpfs none "$2" && shift 2 && exec "$@"'
        blind = ["unshare", "--mount", "sh", "-c", hide, "sh", self.study.parent, PACKAGE.parent]
        start = ["ray", "start", "--block", "--address", self.address, "--num-cpus", "1"]
        node = self.start(name, [*blind, *start, *own_ports()], cwd="/")
        node.wait_until(lambda: "Ray runtime started" in node.log.read_text())
        return node

    def start_mlflow(self, port):
        server = ["mlflow", "server", "--host", "127.0.0.1", "--port", port, "--workers", "1"]
        stores = ["--backend-store-uri", f"sqlite:///{self.logs}/mlflow.db"]
        stores += ["--artifacts-destination", "s3://recombo/mlflow"]
        started = self.start("mlflow", [*server, *stores], port, cwd=self.logs)
        started.wait_until(lambda: "startup complete" in started.log.read_text())
        return started


def own_ports():
    return [
        "--node-ip-address",
        HOST,
        "--dashboard-agent-listen-port",
        free_port(),
        "--min-worker-port",
        0,
        "--max-worker-port",
        0,
    ]


@pytest.fixture(scope="module")
def site(loopback_only, program, tmp_path_factory):
    s3fs = pytest.importorskip("s3fs", reason="needs recombo[cluster]")
    weed, logs = program("weed"), tmp_path_factory.mktemp("site")
    with ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        variables = {
            "AWS_ACCESS_KEY_ID": "recombo",
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
            "AWS_ENDPOINT_URL": "http://127.0.0.1:8333",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "disabled://",
            "GLOO_SOCKET_IFNAME": "lo",
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
            "PYTHONUNBUFFERED": "1",
            "HOME": str(logs),
        }
        patch.delenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", raising=False)
        for name, value in variables.items():
            patch.setenv(name, value)
        # With this file in its home, the dashboard does not ask cloud metadata addresses.
        (logs / "ray_bootstrap_config.yaml").write_text("{}")
        port, dashboard = free_port(), free_port()
        site = Site(stack, logs, tmp_path_factory.mktemp("driver") / "study", f"{HOST}:{port}")
        server = [weed, "server", f"-dir={logs}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"]
        site.start(
            "s3", [*server, "-volume.max=30", "-master.volumeSizeLimitMB=64"], 8333, cwd=logs
        )
        site.s3, site.dashboard = (
            s3fs.S3FileSystem(use_listings_cache=False),
            f"http://{HOST}:{dashboard}",
        )
        site.s3.mkdir("recombo")
        short = stack.enter_context(
            tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True)
        )
        head = [
            "ray",
            "start",
            "--block",
            "--head",
            "--port",
            port,
            "--num-cpus",
            "0",
            "--temp-dir",
            short,
        ]
        started = site.start(
            "head",
            [*head, "--dashboard-host", HOST, "--dashboard-port", dashboard, *own_ports()],
            cwd="/",
        )
        started.wait_until(lambda: "Ray runtime started" in started.log.read_text())
        write_table(site.study.parent / "rows.csv")
        options = ["--data", "rows.csv", "--factors", "shape,color", *set_options(SETTINGS)]
        command("recombo", "init", "study", *options, cwd=site.study.parent)
        shutil.copytree(CHECKOUT / "examples", site.study / "plugins")
        yield site


@pytest.fixture(scope="module")
def nodes(site):
    return [site.add_node(name) for name in ("first", "second")]


@pytest.fixture(scope="module")
def job(site, nodes):
    """What the job printed. While it trained, one node was killed and a new one joined."""
    port = free_port()
    server, uri = site.start_mlflow(port), f"http://127.0.0.1:{port}"
    submit = ["ray", "job", "submit", "--address", site.dashboard, "--"]
    run = f"cd {site.study} && recombo run -S tracking.uri={uri}"
    submitted = site.start("job", [*submit, "sh", "-c", run])
    submitted.wait_until(lambda: site.s3.glob("recombo/work/*/train/*/checkpoint-*"))
    nodes[1].kill()
    assert not site.s3.glob("recombo/work/*/train/*/model")
    nodes[1] = site.add_node("third")
    assert submitted.process.wait(900) == 0, submitted.log.read_text()
    return submitted.log.read_text(), server, port


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("cluster.storage=null", "Set cluster.storage to a shared path or an s3:// URI"),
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
    metrics = json.loads((site.study / "outputs/metrics.json").read_text())
    assert metrics["model"]["unseen"] > 0.9
    client = mlflow.MlflowClient(f"http://127.0.0.1:{port}")
    runs = client.search_runs([client.get_experiment_by_name("recombo").experiment_id])
    assert [run.info.status for run in runs] == ["FINISHED"] * (1 + 6 + QUICK["tune.trials"])
    assert site.s3.glob("recombo/mlflow/**/report.html")


def test_dvc_push_and_pull_restore_the_study_in_a_fresh_clone(site, job, tmp_path):
    identity = ["-c", "user.name=recombo", "-c", "user.email=recombo@localhost"]
    command("dvc", "remote", "add", "--default", "store", "s3://recombo/dvc", cwd=site.study)
    command("dvc", "push", cwd=site.study)
    command("git", "add", "--all", cwd=site.study)
    command("git", *identity, "commit", "-m", "Finish the study", cwd=site.study)
    command("git", "clone", site.study, "clone", cwd=tmp_path)
    command("dvc", "pull", cwd=tmp_path / "clone")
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
    weights = site.study / "outputs/train/0/model/weights.safetensors"
    interrupted = weights.read_bytes()
    site.s3.rm(site.s3.glob("recombo/work/*/train/*/model"))
    params = site.study / "params.yaml"
    params.write_text(params.read_text().replace("address: null", f"address: {site.address}"))
    stage = site.start(
        "stage", ["dvc", "repro", "--force", "--single-item", "train"], cwd=site.study
    )
    stage.wait_until(lambda: site.s3.glob("recombo/work/*/train/*/checkpoint-*"))
    server.kill()
    assert stage.process.wait(600) != 0
    assert f"Cannot track to http://127.0.0.1:{port}" in stage.log.read_text()
    (fit,) = site.s3.glob("recombo/work/*/train/*/model")
    finished_at = site.s3.modified(fit)
    site.start_mlflow(port)
    command("dvc", "repro", "--force", "--single-item", "train", cwd=site.study)
    assert weights.read_bytes() == interrupted and site.s3.modified(fit) == finished_at
    client = mlflow.MlflowClient(f"http://127.0.0.1:{port}")
    runs = client.search_runs([client.get_experiment_by_name("recombo").experiment_id])
    assert "RUNNING" not in {run.info.status for run in runs}
