"""recombo.run and recombo.load: data in memory, wrong arguments, and what a failure leaves."""

import shutil

import numpy as np
import pandas as pd
import pytest

import recombo
from recombo.core.files import file_hash
from support import CHECKOUT, QUICK, refused, study_in, write_table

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
def test_a_run_that_fails_on_its_data_changes_nothing(study, settings, data, words):
    before = contents(study)
    with refused(words):
        recombo.run(study, settings, **data)
    assert contents(study) == before


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_a_run_that_stops_late_keeps_the_earlier_data_settings_and_results(
    study, monkeypatch, error
):
    def fail(*arguments):
        raise error

    monkeypatch.setattr("recombo.report.evaluate.evaluate", fail)
    (study / "given").mkdir()
    (study / "given/rows.parquet").write_text("the data of an earlier run")
    before, table = contents(study), pd.read_csv(study / "rows.csv")
    with pytest.raises(error):
        recombo.run(
            study, {**TINY, "seed": 1}, X=table.filter(like="x"), y=table[["shape", "color"]]
        )
    finished_work = contents(study / ".recombo/in-process")
    assert finished_work
    assert contents(study) == before | finished_work


def test_a_finished_run_replaces_its_results_and_keeps_other_files(study):
    (study / "outputs/notes.txt").write_text("mine")
    (study / "data/raw.txt").write_text("mine too")
    recombo.run(study, {**TINY, "methods.choose": "linear"})
    assert recombo.load(study / "outputs/model").method == "linear"
    assert (study / "outputs/notes.txt").read_text() == "mine"
    assert (study / "data/raw.txt").read_text() == "mine too"
    assert not (study / ".recombo/draft").exists()


@pytest.mark.parametrize(
    "name", ["outputs/model/best.pt", "outputs/embed/x.npy", "data/splits/a.csv", "given/x.npy"]
)
def test_a_folder_that_is_no_study_keeps_files_with_the_names_of_results(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True)
    (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    with refused(str((tmp_path / name).parent)):
        recombo.run(tmp_path, TINY, X=np.eye(4), y=np.eye(4))
    assert contents(tmp_path) == before


@pytest.mark.parametrize("description", [None, "{}", "[]", '{"format": "layers-model"}', "\xff"])
def test_save_refuses_the_folder_of_another_programs_model(table_study, tmp_path, description):
    (tmp_path / "weights.safetensors").write_text("other weights")
    if description:
        (tmp_path / "model.json").write_text(description)
    before = contents(tmp_path)
    with refused("is not a model"):
        recombo.load(table_study / "outputs/model").save(tmp_path)
    assert contents(tmp_path) == before


def test_save_replaces_a_model_and_keeps_the_files_beside_it(table_study, tmp_path):
    folder = shutil.copytree(CHECKOUT / "tests/fixtures/format-1/image/model", tmp_path / "model")
    (folder / "notes").mkdir()
    (folder / "notes/runs.txt").write_text("a week of work")
    recombo.load(table_study / "outputs/model").save(folder)
    assert list(recombo.load(folder).factors) == ["shape", "color"]
    assert {str(path.relative_to(folder)) for path in contents(folder)} == {
        "model.json",
        "weights.safetensors",
        "notes/runs.txt",
    }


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
