import base64
import json
from dataclasses import asdict, replace
from itertools import product

import anndata
import numpy as np
import pandas as pd
import pytest
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

import recombo
from recombo.methods.networks import Slots
from recombo.model.imagining.sampler import fit_sampler
from recombo.model.migrations import migrate_files
from recombo.model.model import Model
from recombo.model.predictor import Predictor
from recombo.report.charts import imagined_examples
from recombo_stages.model_commands import imagine
from support import (
    CHECKOUT,
    QUICK,
    additive_samples,
    fitted,
    generated,
    plan_for,
    refused,
    write_images,
    write_recordings,
    write_table,
)
from tiny_encoders import write_encoder

FIXTURES = CHECKOUT / "tests/fixtures"
BRIEF = {**QUICK, "tune.trials": 0, "tune.steps": 10, "methods.compare": "additive"}


@pytest.fixture(scope="module")
def model(table_study):
    return recombo.load(table_study / "outputs/model")


def held_out(study):
    return pd.read_parquet(study / "data/splits/test_unseen.parquet")


def exhibits(study):
    return json.loads((study / "outputs/infer/exhibits.json").read_text())


def section(stored):
    loader = PackageLoader("recombo.report", ".")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    values = stored | {"imagined": imagined_examples(stored), "title": "", "target": "sequence"}
    pages = ("imagined.html.jinja", "examples.html.jinja")
    return "".join(environment.get_template(name).render(values, maps=[]) for name in pages)


def test_rows_of_a_hole_are_in_the_users_units_and_are_recognised(table_study, model):
    levels = held_out(table_study)[["shape", "color"]].iloc[0].to_dict()
    rows = pd.read_csv(table_study / "rows.csv")
    real = rows[(rows[list(levels)] == pd.Series(levels)).all(axis=1)].filter(like="x")
    found = model.imagine(levels, 300)
    assert list(found) == list(real) and (found.mean() - real.mean()).abs().max() < 0.5
    assert found.std().between(0.2, 0.42).all()
    predictions = model.predict(found)
    for factor, level in levels.items():
        assert (predictions[f"{factor}_pred"] == level).mean() > 0.95
    assert found.equals(model.imagine(levels, 300))
    assert not found.equals(model.imagine(levels, 300, seed=1))


def test_a_hole_is_not_novel_and_a_row_times_a_thousand_is(table_study, model):
    assert model.predict(table_study / "data/splits/test_unseen.parquet").novelty.median() < 0.15
    rows = pd.read_csv(table_study / "rows.csv").filter(like="x")
    assert model.predict(1000 * rows).novelty.min() > 0.99


@pytest.mark.parametrize(
    "arguments, words",
    [
        (({"shape": "star"}, 1), ["level of color"]),
        (({"shape": "star", "colour": "red"}, 1), ["'colour' is not a factor", "shape, color"]),
        (({"shape": "star", "color": "pink"}, 1), ["'pink' is not a level of color", "green"]),
        ((["star", "red"], 1), ["dict"]),
        *((({"shape": "star", "color": "red"}, n), ["number of rows"]) for n in (0, 2.5, 10**12)),
        (({"shape": "star", "color": "red"}, 1, -1), ["seed"]),
    ],
)
def test_a_wrong_request_names_its_fault(model, arguments, words):
    with refused(*words):
        model.imagine(*arguments)


def test_the_command_writes_the_same_rows_with_their_levels(table_study, model, tmp_path):
    folder, words = table_study / "outputs/model", ["color=red", "shape=star"]
    expected = model.imagine({"shape": "star", "color": "red"}, 7)
    for name in ("rows.csv", "rows.h5ad"):
        imagine(folder, words, tmp_path / name, 7)
    table, cells = pd.read_csv(tmp_path / "rows.csv"), anndata.read_h5ad(tmp_path / "rows.h5ad")
    assert list(table) == ["shape", "color", *expected, "synthetic"] and set(table.color) == {"red"}
    assert table.synthetic.all() and cells.obs.synthetic.all() and expected.attrs["synthetic"]
    assert list(cells.var_names) == list(expected) and set(cells.obs["shape"]) == {"star"}
    for found in (table[list(expected)], cells.to_df()):
        np.testing.assert_allclose(found, expected, atol=1e-5)
    for wrong, message in (("red", "FACTOR=LEVEL"), ("color=blue", "twice")):
        with refused(message):
            imagine(folder, [*words, wrong], tmp_path / "none.csv")


def test_a_study_scores_and_shows_its_imagined_rows(table_study):
    stored = exhibits(table_study)
    scores, page = stored["imagined_scores"], section(stored)
    assert scores["explained"] > 0.9 and 0.8 < scores["spread"] < 1.25
    assert scores["combinations"] == len(held_out(table_study).groupby(["shape", "color"]))
    assert f"<b>{scores['explained']:.0%}</b>" in page and "do not rely" not in page
    chart = base64.b64decode(page.split("base64,")[1].split('"')[0]).decode()
    assert "standard deviations" in chart and stored["imagined"]["shown"][0]["columns"][0] in chart
    assert "do not rely" in section(stored | {"imagined_scores": scores | {"explained": -0.1}})
    assert "Imagined" not in section({})


def test_a_nuisance_need_not_be_named_and_a_level_may_be_a_number(tmp_path):
    frame = write_table(tmp_path / "rows.csv", shapes=("0.5", "1.0", "2.0", "4.0"))
    frame["site"] = np.resize(["east", "west"], len(frame))
    frame["x0"] += 50 * (frame.site == "west")
    frame.to_csv(tmp_path / "rows.csv", index=False)
    data = {"data.path": "rows.csv", "data.factors": "shape,color", "data.nuisance": "site"}
    recombo.run(tmp_path, {**BRIEF, **data, "train.steps": 10})
    model, levels = recombo.load(tmp_path / "outputs/model"), {"shape": 2, "color": "red"}
    assert 0.35 < (model.imagine(levels, 200).x0 > 25).mean() < 0.65
    assert (model.imagine(levels | {"site": "west"}, 200).x0 > 25).all()


def test_h_paints_a_held_out_picture(image_study):
    model = recombo.load(image_study / "outputs/model")
    levels = held_out(image_study)[["place", "color"]].iloc[0].to_dict()
    found = model.imagine(levels, 20)
    assert found.shape == (20, 12, 12, 3) and found.dtype == np.uint8
    bars = found.reshape(20, 4, 36, 3).mean(2).reshape(20, 12)
    assert set(bars.argmax(1)) == {3 * int(levels["place"]) + "rgb".index(levels["color"])}
    assert len(np.unique(found, axis=0)) > 10
    assert model.predict([Image.new("RGB", (12, 12))]).novelty[0] > 0.9
    assert section(exhibits(image_study)).count("data:image/png") >= 9


def test_h_recolours_the_users_own_pictures(image_study):
    model = recombo.load(image_study / "outputs/model")
    files = [image_study.parent / f"files/{place}_r_0.png" for place in range(4)]
    found = model.imagine({"color": "b"}, like=files)
    bars = found.reshape(4, 4, 36, 3).mean(2).reshape(4, 12)
    assert list(bars.argmax(1)) == [3 * place + 2 for place in range(4)]
    unchanged = model.imagine({"color": "r"}, like=files)
    np.testing.assert_array_equal(unchanged, [np.asarray(Image.open(file)) for file in files])
    with refused("no features to compare"):
        model.effect({"place": 0, "color": "b"}, {"color": "r"})


@pytest.mark.slow
def test_a_spectrogram_is_imagined_and_shown_with_axes(tmp_path):
    settings = {**BRIEF, **write_recordings(tmp_path / "files"), "embed.model": "none"}
    recombo.run(tmp_path / "study", {**settings, "train.steps": 10})
    found = recombo.load(tmp_path / "study/outputs/model").imagine({"low": 200, "high": 3000}, 4)
    stored = exhibits(tmp_path / "study")
    assert found.shape == (4, 40, 32) and stored["imagined_scores"]["explained"] > 0.8
    chart = imagined_examples(stored)["shown"][0]["chart"].partition(",")[2]
    assert b"mel band" in base64.b64decode(chart)


@pytest.mark.slow
def test_a_model_of_pretrained_features_says_so_and_gives_them(tmp_path):
    encoder = write_encoder(tmp_path / "encoder", "image")
    settings = {**BRIEF, **write_images(tmp_path / "files"), **encoder, "train.steps": 10}
    recombo.run(tmp_path / "study", settings)
    model = recombo.load(tmp_path / "study/outputs/model")
    with pytest.warns(UserWarning, match="cannot draw pixels"):
        found = model.imagine({"place": 0, "color": "r"}, 5)
    assert len(found) == 5 and found.columns[0].startswith("layer")
    predicted = model.predict(found)
    assert set(zip(predicted.place_pred, predicted.color_pred, strict=True)) == {("0", "r")}
    # Such a frame is read back: the features of real files give those files' predictions.
    _, features = model._reader.convert(tmp_path / "files")
    pd.testing.assert_frame_equal(
        model.predict(pd.DataFrame(features, columns=found.columns)).drop(columns="id"),
        model.predict(tmp_path / "files").drop(columns="id"),
        atol=1e-4,
    )
    assert model.predict(tmp_path / "files").novelty.median() < 0.15
    assert model.predict([Image.new("RGB", (12, 12), "white")]).novelty[0] > 0.9


@pytest.mark.slow
def test_h_spells_some_held_out_words_to_the_letter():
    splits = generated({"data.task": "compound-words"}).splits
    training, schema = splits["train"], splits["train"].schema
    plan = plan_for(training, {"train.steps": 1000, "model.hidden": 128})
    fits = {"slots": Slots(plan, weights=fitted(plan, training).weights())}
    stored = Model(schema, "labels", np.unique(training.labels, axis=0), "slots", fits)
    model = Predictor(replace(stored, sampler=fit_sampler(stored, training)))
    names = [schema.names_of(row) for row in splits["test_unseen"].labels]
    found = [model.imagine(dict(zip(schema.factors, row, strict=True)))[0] for row in names]
    assert np.mean(np.array(found) == list(map("".join, names))) > 0.25


def test_an_old_model_of_networks_alone_imagines_from_its_memory(tmp_path):
    samples = additive_samples()
    is_held = (samples.labels == [1, 2]).all(1)
    training = samples.take(~is_held)
    plan = plan_for(training, {"train.steps": 200})
    old = {"schema": training.schema.to_json(), "plan": asdict(plan), "search": {}}
    old["training_combinations"] = np.unique(training.labels, axis=0)
    model = Predictor(migrate_files(old, fitted(plan, training).weights(), tmp_path))
    with pytest.warns(UserWarning, match="earlier release"):
        found = np.stack(model.imagine({"f0": 1, "f1": 2}, 50).iloc[:, 0])
    assert found.mean(0) == pytest.approx(samples.inputs[is_held].mean(0), abs=0.6)


@pytest.mark.filterwarnings("ignore:This model is from an earlier")
@pytest.mark.parametrize("kind", ["table", "image", "audio", "text"])
def test_a_model_of_the_first_format_imagines_what_it_remembers(kind):
    model = recombo.load(FIXTURES / f"format-1/{kind}/model")
    outcomes = set()
    for levels in product(*model.factors.values()):
        try:
            outcomes.add(len(model.imagine(dict(zip(model.factors, levels, strict=True)), 3)))
        except recombo.RecomboError as error:
            outcomes.add(str(error)[:32])
    assert outcomes == {3, "This model holds no training row"}


def test_a_model_of_sequences_says_that_it_cannot():
    with refused("whole sequence", "cannot imagine"):
        recombo.load(FIXTURES / "format-2/sequence/model").imagine({}, 1)
