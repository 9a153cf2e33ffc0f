import json
import shutil
import sys

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import recombo
from recombo.data.writers import write_predictions
from support import CHECKOUT, QUICK, command, refused, write_recordings, write_table

TABLE_DATA = {"data.path": "rows.csv", "data.factors": "shape,color"}
NO_TUNING = {**QUICK, "tune.trials": 0, "tune.steps": 4}


@pytest.fixture
def model(table_study, tmp_path):
    return shutil.copytree(table_study / "outputs/model", tmp_path / "model")


def test_a_table_predicts_the_same_in_any_form(table_study, model, tmp_path):
    predictor, rows = recombo.load(model), pd.read_csv(table_study / "rows.csv")
    expected = predictor.predict(table_study / "rows.csv")
    assert (expected.shape_pred == rows["shape"]).mean() > 0.95
    assert expected.color_confidence.between(0.25, 1).all()
    color_accuracy = (expected.color_pred == rows.color).mean()
    assert color_accuracy > 0.95
    assert expected.color_confidence.mean() == pytest.approx(color_accuracy, abs=0.05)
    features = rows.filter(like="x")
    features.to_csv(tmp_path / "new.csv", sep=";", decimal=",", index=False)
    reordered = features.iloc[:, ::-1].rename(columns=str.upper)
    for given in (tmp_path / "new.csv", reordered, features.to_numpy(), rows.to_dict("records")):
        pd.testing.assert_frame_equal(predictor.predict(given), expected)
    with refused("no column x3"):
        predictor.predict(features.drop(columns="x3"))


def test_a_prediction_says_whether_its_combination_was_in_training(table_study, model):
    for split, was_seen in (("train", True), ("test_unseen", False)):
        path = table_study / f"data/splits/{split}.parquet"
        found, truth = recombo.load(model).predict(path), pd.read_parquet(path)
        is_right = (found.shape_pred == truth["shape"]) & (found.color_pred == truth.color)
        assert set(found.seen_combination[is_right]) == {was_seen}


def test_image_files_predict_as_their_split_does(image_study):
    assert_files_predict_as_their_split(image_study, are_images=True)


@pytest.mark.slow
def test_audio_files_predict_as_their_split_does(tmp_path):
    settings = {**QUICK, "train.steps": 80, "tune.steps": 12}
    recombo.run(tmp_path / "study", settings | write_recordings(tmp_path / "files"))
    assert_files_predict_as_their_split(tmp_path / "study", are_images=False)


def assert_files_predict_as_their_split(study, are_images):
    files = study.parent / "files"
    metrics = json.loads((study / "outputs/metrics.json").read_text())
    assert metrics["model"]["seen"] > 0.8
    predictor = recombo.load(study / "outputs/model")
    split = predictor.predict(study / "data/splits/test_unseen.parquet")
    paths = [files / name for name in split.id]
    forms = [paths, [path.read_bytes() for path in paths], pd.DataFrame({"file_name": paths})]
    if are_images:
        forms.append([Image.open(path).copy() for path in paths])
    expected = split.set_index("id")
    among_all = predictor.predict(files, unseen_share=0.5).set_index("id").loc[split.id]
    alone = predictor.predict(paths, unseen_share=0.5).set_index("id").set_axis(expected.index)
    pd.testing.assert_frame_equal(among_all, alone, atol=1e-3)
    for given in forms:
        pd.testing.assert_frame_equal(
            predictor.predict(given).set_index("id").set_axis(expected.index), expected
        )
    assert (study / "outputs/examples.html").read_text().count("data:image/png") >= 16


def test_words_are_predicted_from_strings(tmp_path):
    with pytest.warns(UserWarning, match="repeats the training rows"):
        recombo.run(tmp_path, {**NO_TUNING, "data.task": "compound-words"})
    predictor = recombo.load(tmp_path / "outputs/model")
    found = predictor.predict(["JanuaryMarch", "aprilapril"])
    assert list(found.first_pred + found.second_pred) == ["januarymarch", "aprilapril"]
    with refused("'may 1st'", "letters"):
        predictor.predict(["may 1st"])


def test_a_model_loads_without_ray_mlflow_or_dvc(table_study, model):
    program = (
        "import sys; sys.modules.update(ray=None, mlflow=None, dvc=None); import recombo\n"
        f"print(len(recombo.load('.').predict({str(table_study / 'rows.csv')!r})))"
    )
    assert command(sys.executable, "-c", program, cwd=model).strip() == "320"


def edit(path, change):
    stored = json.loads(path.read_text())
    change(stored)
    path.write_text(json.dumps(stored))


def narrow_the_networks(stored):
    stored["fits"]["slots"]["config"]["model"]["slot_size"] = 3


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("weights.safetensors", lambda path: path.unlink(), "missing or damaged"),
        ("weights.safetensors", lambda p: p.write_bytes(p.read_bytes()[:-1] + b"!"), "checksum"),
        ("model.json", lambda path: path.unlink(), "not a recombo model"),
        ("model.json", lambda path: path.write_text("{"), "damaged"),
        ("model.json", lambda path: edit(path, lambda s: s.pop("schema")), "damaged"),
        ("model.json", lambda p: edit(p, lambda s: s.update(format_version=99)), "Upgrade recombo"),
        ("model.json", lambda path: edit(path, narrow_the_networks), "not fit"),
    ],
)
def test_a_damaged_or_newer_model_is_refused(model, name, damage, words):
    damage(model / name)
    with refused(words):
        recombo.load(model)


def test_labels_stay_text_in_the_report_and_in_csv(tmp_path):
    shapes = ["<script>alert(1)</script>", "=1+1", "007", "-5"]
    rows = write_table(tmp_path / "rows.csv", shapes)
    recombo.run(tmp_path, {**NO_TUNING, **TABLE_DATA, "train.steps": 10})
    report = (tmp_path / "outputs/report.html").read_text()
    assert "<script>" not in report and "&lt;script&gt;alert(1)" in report
    write_predictions(recombo.load(tmp_path / "outputs/model").predict(rows), tmp_path / "out.csv")
    written = pd.read_csv(tmp_path / "out.csv", dtype=str)
    assert set(written.shape_pred) == {shapes[0], "'=1+1", "007", "-5"}


def test_the_example_plugin_trains_and_travels_with_its_model(tmp_path):
    study = tmp_path / "study"
    (study / "plugins").mkdir(parents=True)
    shutil.copy(CHECKOUT / "examples/gain_decoder.py", study / "plugins")
    rows = write_table(study / "rows.csv")
    settings = {**NO_TUNING, **TABLE_DATA, "methods.choose": "slots"}
    with refused("Cannot import the plug-in gain:Gain", "plugins/"):
        recombo.run(study, {**settings, "model.composition": "gain:Gain"})
    with refused("gain_decoder:LogEncoder failed when called with shape, slots, slot_size"):
        recombo.run(study, {**settings, "model.composition": "gain_decoder:LogEncoder"})
    plugins = {"model.encoder": "gain_decoder:LogEncoder", "model.composition": "gain_decoder:Gain"}
    recombo.run(study, settings | plugins)
    moved = shutil.move(study / "outputs/model", tmp_path / "moved")
    shutil.rmtree(study)
    assert np.mean(recombo.load(moved).predict(rows).color_pred == rows.color) > 0.9
