"""A study across three hosts: network namespaces of the test's own, joined by veth to a bridge.

The workers share no study, source or Ray folder with the head. They reach S3 by another address.
"""

import json
import re
import subprocess
from pathlib import Path

import psutil
import pytest

import recombo
from processes import wait_for
from servers import Site
from support import QUICK, command, set_options, write_encoder, write_images

pytestmark = pytest.mark.slow

HEAD, WORKERS = "192.0.2.1", ("192.0.2.2", "192.0.2.3")
SETTINGS = {**QUICK, "train.steps": 400, "train.workers": 2, "train.checkpoint_every": 50}
# The model is the one that the hosts train together.
SETTINGS |= {"cluster.storage": "s3://recombo/work", "methods.choose": "slots"}
# With `auto`, tasks would search these few rows, and no actor would cross a host.
SETTINGS |= {"infer.actors": 2}
# So that the head gives a silent node up in seconds.
IMPATIENT = {"RAY_health_check_period_ms": "1000", "RAY_health_check_timeout_ms": "3000"}


def ip(words, inside=()):
    subprocess.run([*inside, "ip", *words.split()], check=True)


class Host:
    def __init__(self, site, number, hidden):
        self._site, self._hidden, self._starts = site, hidden, 0
        self.address, self.link = WORKERS[number], f"link{number}"
        holder = site.start(self.link, ["sleep", "infinity"], inside=["unshare", "--net"])
        holder.wait_until(lambda: holder.process.name() == "sleep")
        self._inside = ["nsenter", f"--net=/proc/{holder.process.pid}/ns/net"]
        ip(f"link add name {self.link} type veth peer name eth0 netns {holder.process.pid}")
        ip(f"link set {self.link} master hub up")
        for words in (f"address add {self.address}/24 dev eth0", "link set eth0 up"):
            ip(words, self._inside)
        ip("link set lo up", self._inside)

    def join(self):
        site, self._starts = self._site, self._starts + 1
        variables = {"AWS_ENDPOINT_URL": f"http://{HEAD}:{site.s3_port}"}
        self.node = site.start_node(
            f"{self.link}-{self._starts}",
            self.address,
            [self._hidden, site.ray_folder],
            inside=self._inside,
            variables=variables,
        )

    def titles(self):
        """Of what its Ray workers are running now."""
        found = set()
        for process in self.node.family():
            try:
                found |= set(re.findall(r"^ray::(\w+)", " ".join(process.cmdline())))
            except psutil.Error:
                continue
        return found


@pytest.fixture
def site(loopback_only, temporary_home, program, tmp_path_factory):
    pytest.importorskip("s3fs", reason="needs recombo[cluster]")
    weed = program("weed")
    with Site(tmp_path_factory.mktemp("site"), temporary_home) as site:
        ip("link add name hub type bridge")
        site.callback(ip, "link delete hub")
        ip(f"address add {HEAD}/24 dev hub")
        ip("link set hub up")
        site.start_s3(weed, "0.0.0.0")
        site.start_head(HEAD, "--include-dashboard", "false", variables=IMPATIENT)
        yield site


def test_a_study_crosses_hosts_and_outlives_a_cut_link(site, tmp_path):
    hosts = [Host(site, number, tmp_path) for number in range(2)]
    seen = {host: set() for host in hosts}
    for host in hosts:
        host.join()
    # A node needs the encoder's folder, as it would need a hub's cache.
    settings = (
        SETTINGS | write_images(tmp_path / "photos", 30) | write_encoder(site.logs / "e", "image")
    )
    options = set_options({**settings, "cluster.address": site.address})
    command("recombo", "init", "study", *options, cwd=tmp_path)
    study = tmp_path / "study"

    def watching(condition):
        for host in hosts:
            seen[host] |= host.titles()
        return condition()

    run = site.start("run", ["recombo", "run"], cwd=study)
    run.wait_until(lambda: watching(lambda: "embed (" in run.log.read_text()))
    assert "rows through" in run.log.read_text()
    assert any("Actor" in titles for titles in seen.values())
    for titles in seen.values():
        titles.clear()
    run.wait_until(lambda: watching(lambda: site.s3.glob("recombo/work/*/train/*/checkpoint-*")))
    ip(f"link set {hosts[1].link} down")
    assert not site.s3.glob("recombo/work/*/train/*/model")
    run.printed("waiting for nodes with room for 2 worker(s)")
    ip(f"link set {hosts[1].link} up")
    # A node that was given up ends itself, and its supervisor starts it again.
    assert hosts[1].node.status() != 0
    hosts[1].join()
    wait_for(lambda: watching(lambda: run.process.poll() is not None))
    assert run.status() == 0, run.log.read_text()

    for titles in seen.values():
        assert {"ImplicitFunc", "RayTrainWorker"} <= titles
    # The first actor to start may take all the rows.
    assert any("Actor" in titles for titles in seen.values())
    assert not (study / ".recombo/work").exists()
    metrics = json.loads((study / "outputs/metrics.json").read_text())
    # A colour times a bar is no sum, so no method gets every unseen photo right.
    assert metrics["model"]["seen"] > 0.9
    alone = recombo.run(
        tmp_path / "alone", settings | {"cluster.storage": None, "train.workers": 1}
    )
    assert metrics["model"]["unseen"] == pytest.approx(alone["model"]["unseen"], abs=0.03)
    assert metrics["model"]["unseen"] > metrics["plain"]["unseen"]

    weights = Path(study, "outputs/train/0/model")
    interrupted = weights.read_bytes()
    site.s3.rm(site.s3.glob("recombo/work/*/train/*/model"))
    command("dvc", "repro", "--force", "--single-item", "train", cwd=study)
    assert weights.read_bytes() == interrupted
