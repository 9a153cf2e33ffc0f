"""Studies on a pretrained encoder's features."""

import base64
import json
import shutil
from itertools import product

import mlflow
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import recombo
from recombo.backends.local import InProcessBackend
from recombo.core.params import settings_from
from recombo.core.progress import Record, no_progress
from recombo.data.pretrained import ENCODERS
from recombo.data.pretrained.store import FeatureStore
from recombo.data.projection import View
from recombo.data.study import Study
from recombo.steps.context import load_features, network_splits
from recombo.steps.prepare import embed, generate
from recombo.steps.project import project
from recombo.training.embedding import find_encoder
from support import QUICK, refused, study_in, write_encoder, write_images, write_recordings

SHORT = {**QUICK, "tune.trials": 0, "tune.steps": 4, "train.steps": 30, "embed.precision": "fp32"}


def write_texts(folder, takes=6):
    folder.mkdir()
    words = product(("cat", "dog", "horse", "fish"), ("runs", "sleeps", "eats"), range(takes))
    rows = [(f"the {animal} {verb} {take}", animal, verb) for animal, verb, take in words]
    pd.DataFrame(rows, columns=["said", "animal", "verb"]).to_csv(folder / "rows.csv", index=False)
    return {"data.path": str(folder / "rows.csv"), "data.text": "said"} | {
        "data.factors": "animal,verb"
    }


WRITERS = {"image": write_images, "audio": write_recordings, "document": write_texts}


def run_on_features(folder, kind, settings):
    """These made-up inputs are so plain that validation might well prefer them raw."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "recombo.steps.project.candidate_views", lambda spec, layers, _: [View(tuple(layers))]
        )
        return recombo.run(folder / "study", SHORT | WRITERS[kind](folder / "files") | settings)


@pytest.fixture(scope="module")
def studies(tmp_path_factory):
    """The folder of a finished study of each kind, with its files and its encoder beside it."""
    made = {}

    def study_of(kind):
        if kind not in made:
            made[kind] = folder = tmp_path_factory.mktemp(kind)
            run_on_features(folder, kind, write_encoder(folder / "encoder", kind))
        return made[kind] / "study"

    return study_of


def raw_forms(folder, kind, ids):
    files = folder.parent / "files"
    if kind == "document":
        rows = pd.read_csv(files / "rows.csv").set_axis(FeatureStore(folder / "outputs/embed")._ids)
        return [list(rows.said[ids]), rows.loc[ids]]
    paths = [files / name for name in ids]
    return [paths, [path.read_bytes() for path in paths]]


def assert_predicts_as_its_study(folder, kind):
    stored = pd.read_parquet(folder / "outputs/predictions.parquet")
    stored = stored[stored.split == "test_unseen"]
    model = recombo.load(folder / "outputs/model")
    for given in [folder / "data/splits/test_unseen.parquet", *raw_forms(folder, kind, stored.id)]:
        # A study tests with this share, where the default estimates it from the batch.
        found = model.predict(given, unseen_share=0.5)
        assert (
            found.filter(like="_pred").values.tolist()
            == stored.filter(like="_pred").values.tolist()
        )
        np.testing.assert_allclose(found.confidence, stored.confidence, atol=0.02)


@pytest.mark.parametrize("kind", ENCODERS)
def test_the_features_reach_the_methods(studies, kind):
    study = study_in(studies(kind))
    store, rows = FeatureStore(study.outputs / "embed"), network_splits(study, 0).read(0, ["train"])
    projection = load_features(study, 0).projection
    assert projection.view.layers[:2] == ("1", "2")
    expected = projection(store.rows(rows.ids, projection.view.layers))
    np.testing.assert_allclose(rows.inputs, expected, atol=1e-5)
    metrics = json.loads((study.outputs / "metrics.json").read_text())
    # Chance is one in twelve.
    assert metrics["mixed_effects"]["seen"] > 0.9


@pytest.mark.parametrize("kind", ENCODERS)
def test_raw_inputs_and_a_split_give_the_studys_own_predictions(studies, kind):
    assert_predicts_as_its_study(studies(kind), kind)


@pytest.mark.parametrize("has_bf16", [False, True])
def test_a_model_keeps_its_precision_on_other_hardware(tmp_path, monkeypatch, recwarn, has_bf16):
    def set_native_bf16(value):
        for check in ("_is_avx512_bf16_supported", "_is_amx_tile_supported"):
            monkeypatch.setattr(torch.cpu, check, lambda: value)

    set_native_bf16(has_bf16)
    settings = {"embed.precision": "auto", "infer.gpus": 0}
    run_on_features(tmp_path, "image", write_encoder(tmp_path / "encoder", "image") | settings)
    folder = tmp_path / "study/outputs/model"
    options = json.loads((folder / "model.json").read_text())["encoder"]["options"]
    assert options["precision"] == ("bf16" if has_bf16 else "fp32")
    here = recombo.load(folder).predict(tmp_path / "files")
    set_native_bf16(not has_bf16)
    elsewhere = recombo.load(folder).predict(tmp_path / "files")
    pd.testing.assert_frame_equal(here, elsewhere, check_exact=True)
    assert sum("emulate bf16" in str(warning.message) for warning in recwarn) == has_bf16


@pytest.mark.slow
@pytest.mark.parametrize("kind", ENCODERS)
def test_the_default_encoders(tmp_path, kind):
    spec = find_encoder("auto", kind, tmp_path)[0] or pytest.skip("needs `make encoders`")
    metrics = run_on_features(tmp_path, kind, {"embed.model": "auto"})
    assert metrics["model"]["seen"] > 0.7
    encoder = json.loads((tmp_path / "study/outputs/model/model.json").read_text())["encoder"]
    assert (encoder["name"], len(encoder["revision"])) == (spec.name, 40)
    assert_predicts_as_its_study(tmp_path / "study", kind)


def test_the_model_names_its_encoder_and_refuses_another(studies, tmp_path):
    model = shutil.copytree(studies("image") / "outputs/model", tmp_path / "model")
    stored, photos = (
        json.loads((model / "model.json").read_text()),
        studies("image").parent / "files",
    )
    spec = find_encoder("../encoder", "image", studies("image"))[0]
    assert (stored["encoder"]["name"], stored["encoder"]["revision"]) == (spec.name, spec.revision)
    stored["encoder"]["name"] = str(tmp_path / "encoder")
    (model / "model.json").write_text(json.dumps(stored))
    with refused("does not exist", "at this path"):
        recombo.load(model).predict(photos)
    write_encoder(tmp_path / "encoder", "image", seed=1)
    with refused("no longer holds the encoder"):
        recombo.load(model).predict(photos)


def test_a_split_away_from_its_study_is_refused(studies, tmp_path):
    split = shutil.copy(studies("image") / "data/splits/test_unseen.parquet", tmp_path)
    with refused("raw files"):
        recombo.load(studies("image") / "outputs/model").predict(split)


def test_only_other_inputs_or_another_encoder_are_embedded_again(tmp_path):
    settings = write_images(tmp_path / "files", 3) | write_encoder(tmp_path / "encoder", "image")

    def after(change):
        """The rows that were embedded, and what DVC compares to decide whether to call."""
        study, done = Study(tmp_path / "study", settings_from(settings | change)), [0]
        study.folder.mkdir(exist_ok=True)
        generate(study, None, no_progress)
        embed(study, InProcessBackend(study), lambda rows, _: done.append(rows))
        return done[-1], (study.outputs / "inputs.json").read_text()

    rows, inputs = after({})
    assert rows == 36
    assert after({"seed": 1, "split.holdout": "corner"}) == (0, inputs)
    assert after({"data.factors": "color,place"})[0] == 0
    Image.new("RGB", (12, 12)).save(tmp_path / "files/0_r_0.png")
    assert after({})[0] == 36
    write_encoder(tmp_path / "encoder", "image", seed=1)
    assert after({})[0] == 36


def test_validation_weighs_the_encoders_layers_against_the_raw_input(studies, tmp_path):
    study = study_in(shutil.copytree(studies("image"), tmp_path / "study"))
    project(study, InProcessBackend(study), no_progress)
    (choice,) = json.loads((study.outputs / "project/choices.json").read_text())
    views = ["layers 1 + 2", "layers 1 + 2 + colors", "the raw input"]
    assert [scores["view"] for scores in choice["tried"]] == views


@pytest.mark.slow
def test_the_mlflow_model_reads_raw_files(studies, tmp_path):
    from recombo.backends.tracking.runs import StageRun

    folder = shutil.copytree(studies("image"), tmp_path / "study")
    StageRun(study_in(folder), "evaluate").finish(
        Record(models={"model": folder / "outputs/model"})
    )
    (logged,) = folder.rglob("MLmodel")
    assert "transformers" in (logged.parent / "requirements.txt").read_text()
    files = [path.read_bytes() for path in sorted((studies("image").parent / "files").iterdir())]
    served = mlflow.pyfunc.load_model(str(logged.parent))
    found = served.predict(pd.DataFrame({"base64": [base64.b64encode(f).decode() for f in files]}))
    expected = recombo.load(folder / "outputs/model").predict(files)
    pd.testing.assert_frame_equal(found.drop(columns="id"), expected.drop(columns="id"))
