"""The files in infra/, checked with the real tools as far as one machine without Docker allows."""

import json
import re
import secrets
import subprocess
from importlib.metadata import version

import kubernetes_validate
import pytest
from ruamel.yaml import YAML

from recombo.core.params import parse_assignments, settings_from
from support import CHECKOUT, command

INFRA = CHECKOUT / "infra"
SECRETS = ("S3_SECRET", "POSTGRES_PASSWORD", "RAY_AUTH_TOKEN")


@pytest.mark.parametrize(
    "line",
    [
        "shellcheck infra/slurm.sh .ci/run tests/offline tests/floors",
        "actionlint .github/workflows/ci.yaml",
    ],
)
def test_its_linter_accepts_each_file(program, line):
    name, *files = line.split()
    command(program(name), *files, cwd=CHECKOUT)


def test_compose_needs_every_secret_and_publishes_on_loopback_alone(program):
    def configured(names):
        line = [
            program("docker-compose"),
            "-f",
            INFRA / "compose.yaml",
            "config",
            "--format",
            "json",
        ]
        given = {name: secrets.token_hex(8) for name in names}
        return subprocess.run(line, env=given, capture_output=True, text=True)

    for missing in SECRETS:
        refusal = configured(set(SECRETS) - {missing})
        assert refusal.returncode and missing in refusal.stderr
    services = json.loads(configured(SECRETS).stdout)["services"].values()
    ports = [port for service in services for port in service.get("ports", [])]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    assert [service["image"] for service in services if "build" in service] == ["recombo"]


def test_the_rayjob_gives_valid_settings_that_its_workers_can_meet():
    job = YAML(typ="safe").load(INFRA / "rayjob.yaml")["spec"]
    settings = settings_from(
        parse_assignments([w for w in job["entrypoint"].split() if "=" in w][1:])
    )
    (group,) = job["rayClusterSpec"]["workerGroupSpecs"]
    limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
    assert settings.train.gpus <= group["maxReplicas"] * int(limits["nvidia.com/gpu"])
    assert job["rayClusterSpec"]["authOptions"] == {"mode": "token"}
    autoscaler = job["rayClusterSpec"]["autoscalerOptions"]
    assert autoscaler["version"] == "v2" and autoscaler["idleTimeoutSeconds"] > 600
    hours = int(re.search(r"timeout \S+ (\d+)h", job["entrypoint"])[1])
    assert 3600 * hours * (1 + job["backoffLimit"]) < job["activeDeadlineSeconds"]
    assert job["rayClusterSpec"]["rayVersion"].split(".")[:2] == version("ray").split(".")[:2]


def test_the_rayjobs_pods_follow_the_kubernetes_schema():
    cluster = YAML(typ="safe").load(INFRA / "rayjob.yaml")["spec"]["rayClusterSpec"]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "ray"}, **group["template"]}
        kubernetes_validate.validate(pod, "1.34", strict=True)
        pod["spec"]["volumez"] = []
        with pytest.raises(kubernetes_validate.ValidationError):
            kubernetes_validate.validate(pod, "1.34", strict=True)
