"""The cluster guide, followed on a Ray cluster of one node."""

import json

import pytest

from servers import Site
from support import follow_guide


@pytest.mark.slow
def test_running_on_a_cluster(loopback_only, temporary_home, tmp_path):
    with Site(tmp_path, temporary_home) as site:
        # Ray would swap 127.0.0.1 for an address that it finds by way of a public one.
        site.start_head("127.0.0.2", "--num-cpus", 2, "--include-dashboard", "false")
        temporary_home.setenv("RAY_ADDRESS", site.address)
        temporary_home.setenv("STORAGE", str(tmp_path / "storage"))
        printed = follow_guide("cluster.md", tmp_path)
    assert "Every node runs this recombo" in printed and any((tmp_path / "storage").iterdir())
    metrics = json.loads((tmp_path / "study/outputs/metrics.json").read_text())
    assert metrics["model"]["unseen"] > 0.8
