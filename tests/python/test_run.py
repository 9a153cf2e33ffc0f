"""recombo.run and recombo.load: data in memory, wrong arguments, and what a failure leaves."""

import shutil

import numpy as np
import pandas as pd
import pytest

import recombo
from recombo.core.files import file_hash
from support import QUICK, refused, study_in, write_table

TINY = {**QUICK, "tune.trials": 0, "tune.steps": 4, "train.steps": np.int64(4), "search.steps": 0}


def contents(folder):
    return {path: file_hash(path) for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def study(table_study, tmp_path):
    return shutil.copytree(table_study, tmp_path / "study")


def test_data_in_memory_becomes_the_studys_own_and_nothing_is_printed(tmp_path, capfd):
    table = write_table(tmp_path / "rows.csv")
    X, y = table.drop(columns=["shape", "color"]), table[["shape", "color"]]
    groups, folder = np.arange(len(table)) // 2, tmp_path / "study"
    metrics = recombo.run(folder, TINY, X=X, y=y, groups=groups)
    assert metrics["model"]["unseen"] > 0.8 and capfd.readouterr() == ("", "")
    assert (recombo.load(folder / "outputs/model").predict(X).shape_pred == y["shape"]).mean() > 0.8
    # What params.yaml now says is enough to read the same rows, wherever the folder goes.
    moved = study_in(folder.rename(tmp_path / "moved"))
    saved = pd.read_parquet(moved.folder / moved.settings.data.path)
    assert saved["color"].tolist() == y["color"].tolist()
    assert saved[moved.settings.data.group].nunique() == len(table) // 2


@pytest.mark.parametrize(
    ("settings", "data", "words"),
    [
        ({"data.path": "gone.csv"}, {}, "gone.csv"),
        ({"data.factors": "shape,size"}, {}, "size"),
        ({}, {"X": np.zeros((5, 2)), "y": np.zeros((4, 2))}, "5 rows"),
    ],
)
def test_a_run_that_fails_on_its_data_leaves_no_old_results(study, settings, data, words):
    with refused(words):
        recombo.run(study, settings, **data)
    assert {path.name for path in (study / "outputs").iterdir()} == {"embed", "inputs.json"}


@pytest.mark.parametrize(
    ("settings", "data", "words"),
    [
        ({"train.steps": -1}, {}, "train.steps"),
        ({"train.steps": -1}, {"X": np.eye(4), "y": np.eye(4)}, "train.steps"),
        ({"data.path": "outputs/predictions.parquet"}, {}, "overlaps"),
        ({"data.path": "rows.csv"}, {"X": np.eye(4), "y": np.eye(4)}, "only one"),
        ({}, {"X": np.eye(4)}, "both X and y"),
        ({"methods.compare": "forest"}, {}, "forest is not a method"),
        ({"methods.compare": "sklearn.svm:Missing"}, {}, "Cannot import"),
        ({"methods.choose": "sklearn.svm:SVC"}, {}, "methods.compare too"),
        ({1: 2}, {}, "should be a dict"),
        ("train.steps=5", {}, "of type str"),
    ],
)
def test_refused_settings_lose_nothing(study, settings, data, words):
    before = contents(study)
    with refused(words):
        recombo.run(study, settings, **data)
    assert contents(study) == before


def test_a_folder_of_the_users_is_not_replaced_by_the_data(tmp_path):
    (tmp_path / "given").mkdir()
    (tmp_path / "given/notes.txt").write_text("mine")
    with refused("other files"):
        recombo.run(tmp_path, X=np.eye(4), y=np.eye(4))
    assert (tmp_path / "given/notes.txt").read_text() == "mine"


@pytest.mark.parametrize("entry", [recombo.run, recombo.load])
def test_what_is_no_folder_is_refused(entry, tmp_path):
    for wrong in (None, 3, b"study", {"train.steps": 1}, "a\0b"):
        with refused("should be a path"):
            entry(wrong)
    (tmp_path / "file").touch()
    with refused(str(tmp_path / "file")):
        entry(tmp_path / "file")
