"""Nodes join and leave a Ray cluster while a study is being tuned on it."""

import pytest

from processes import wait_for
from servers import Site
from support import QUICK, command, set_options, write_table

pytestmark = pytest.mark.slow

# Ray would swap 127.0.0.1 for an address that it finds by way of a public one.
HOST = "127.0.0.2"
# No trial ends before the test does.
ENDLESS = {**QUICK, "tune.steps": 10**6}


@pytest.fixture
def site(loopback_only, temporary_home, tmp_path_factory):
    """A head without cores, and a folder that its nodes share unless it is hidden from them."""
    with Site(tmp_path_factory.mktemp("site"), temporary_home) as site:
        site.storage = tmp_path_factory.mktemp("storage")
        site.start_head(HOST, "--include-dashboard", "false")
        yield site


def start_tuning(site, folder, settings):
    write_table(folder / "rows.csv")
    cluster = {"cluster.address": site.address, "cluster.storage": site.storage}
    data = ["--data", "rows.csv", "--factors", "shape,color"]
    command("recombo", "init", "study", *data, *set_options(settings | cluster), cwd=folder)
    return site.start("tune", ["recombo", "tune"], cwd=folder / "study")


def wait_for_a_trial(site, run):
    run.wait_until(lambda: any(site.storage.glob("*/tune/trial-*/curve")))


def assert_stops_with(run, *words):
    wait_for(lambda: run.process.poll() is not None, 200)
    status, printed = run.status(), run.log.read_text()
    assert status == 2 and "Traceback" not in printed, printed
    (error,) = [line for line in printed.splitlines() if line.startswith("Error in tune: ")]
    assert all(word in error for word in words), error


@pytest.mark.parametrize("workers", [1, 2])
def test_a_node_that_joins_late_is_checked_like_the_first(site, tmp_path, workers):
    """A trial of one worker is running when it joins, and a trial of two is waiting for it."""
    site.start_node("first", HOST, [tmp_path])
    run = start_tuning(site, tmp_path, ENDLESS | {"tune.workers": workers})
    if workers == 1:
        wait_for_a_trial(site, run)
    else:
        run.printed("waiting for nodes with room for 2 worker(s)")
    site.start_node("late", HOST, [tmp_path, site.storage])
    assert_stops_with(run, "On the node", "is not visible", "Set cluster.storage to a shared path")


@pytest.mark.parametrize("workers", [1, 2])
def test_tuning_stops_with_an_error_when_its_capacity_is_lost(site, tmp_path, workers):
    nodes = [site.start_node(f"node{number}", HOST, [tmp_path]) for number in range(workers)]
    run = start_tuning(site, tmp_path, ENDLESS | {"tune.workers": workers, "cluster.wait": 3})
    wait_for_a_trial(site, run)
    nodes[-1].kill()
    request = f"tune.workers asks for {workers} worker(s)"
    assert_stops_with(run, request, f"After 3 s the cluster has {workers - 1} core(s)")
