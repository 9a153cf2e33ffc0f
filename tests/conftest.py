import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import recombo
from support import QUICK, write_pairs, write_table

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)
# A developer's own tracking server must not receive test runs.
os.environ.pop("MLFLOW_TRACKING_URI", None)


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
def sequence_study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sequences")
    settings = {"tune.trials": 0, "train.steps": 1000, "train.batch_size": 64}
    recombo.run(folder / "study", {**write_pairs(folder), **settings, "ablations": "no_entropy"})
    return folder / "study"
