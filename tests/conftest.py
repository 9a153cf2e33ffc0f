import os
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import recombo
from recombo_stages.cli import main
from support import CHECKOUT, QUICK, command, install, write_images, write_pairs, write_table

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)
# A developer's own tracking server must not receive test runs.
os.environ.pop("MLFLOW_TRACKING_URI", None)
# All the tests of each go to one worker, and early. The first one's servers cannot share a
# network, and the others take long to build.
_COSTLY = ("loopback_only", "wheel_environment", "sequence_study", "image_study")
_LONG = {"cluster", "pipeline", "test_guides"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Groups the tests for xdist. Any others stay with their file, and share its fixtures."""

    def costly(item):
        return next((name for name in _COSTLY if name in item.fixturenames), None)

    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(costly(item) or item.path.stem))
    # The short tests come last, so that the workers end together.
    items.sort(key=lambda i: (not costly(i), _LONG.isdisjoint([i.path.parent.name, i.path.stem])))


@pytest.fixture
def typed(monkeypatch, capsys):
    """Runs a line of the command in this process, and returns all that it printed."""

    def run(line, status=0):
        monkeypatch.setattr(sys, "argv", ["recombo", *line.split()])
        with pytest.raises(SystemExit) as ended:
            main()
        printed = "".join(capsys.readouterr())
        assert ended.value.code == status, printed
        return printed

    return run


@pytest.fixture(scope="session")
def public_data():
    if not os.environ.get("RECOMBO_DATA"):
        pytest.skip("RECOMBO_DATA does not name the folder of public data")
    return Path(os.environ["RECOMBO_DATA"]).absolute()


@pytest.fixture(scope="session")
def table_study(tmp_path_factory):
    """A finished study of a table. Copy it before changing it."""
    folder = tmp_path_factory.mktemp("table")
    write_table(folder / "rows.csv")
    recombo.run(folder, {**QUICK, "data.path": "rows.csv", "data.factors": "shape,color"})
    return folder


@pytest.fixture(scope="session")
def image_study(tmp_path_factory):
    """A finished study of raw images, which are in ../files. Copy it before changing it."""
    folder = tmp_path_factory.mktemp("images")
    settings = {"tune.trials": 0, "tune.steps": 10, "model.composition": "mask_color"}
    recombo.run(folder / "study", QUICK | write_images(folder / "files") | settings)
    return folder / "study"


@pytest.fixture(scope="session")
def sequence_study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sequences")
    settings = {"tune.trials": 0, "train.steps": 1000, "train.batch_size": 64}
    recombo.run(folder / "study", {**write_pairs(folder), **settings, "ablations": "no_entropy"})
    return folder / "study"


@pytest.fixture(scope="session")
def git_environment(tmp_path_factory):
    if not (CHECKOUT / ".git").exists():
        pytest.skip("needs a git checkout")
    return install(f"git+{CHECKOUT.as_uri()}", tmp_path_factory.mktemp("git") / "environment")


@pytest.fixture(scope="session")
def wheel_environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    command("hatchling", "build", "-t", "wheel", "-d", folder, cwd=CHECKOUT)
    return install(*folder.glob("*.whl"), folder / "environment")
