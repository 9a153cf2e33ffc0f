"""Outputs without component labels: Y = X, an image, and a sequence."""

import base64
import io
import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import recombo
from recombo.backends.local import InProcessBackend
from recombo.core.progress import no_progress
from recombo.data.kinds.text import encode
from recombo.data.parquet import read_samples
from recombo.data.schema import FINAL_FIT
from recombo.model.files import read_model
from recombo.nn.model import SlotEncoders
from recombo.steps.infer import infer
from recombo.steps.slots import train
from recombo.steps.tuning import tune
from recombo.training.search import LocalSearcher
from support import QUICK, additive_samples, fitted, plan_for, refused, study_in, write_samples

SHORT = {"tune.trials": 2, "tune.steps": 20, "model.hidden": 64}


@pytest.fixture(scope="module")
def unlabelled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unlabelled")
    settings = {"data.task": "colored-digits", "data.rows": 4000, "model.target": "input"}
    return folder, recombo.run(folder, {**settings, **SHORT, "train.steps": 600})


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    settings = {"data.task": "colored-shapes", "data.rows": 400, "train.batch_size": 16}
    # Shorter fits have barely begun to paint, and then rounding decides the comparisons.
    lengths = {"tune.steps": 150, "train.steps": 700}
    return folder, recombo.run(folder, {**settings, **SHORT, **lengths})


def test_slots_that_saw_no_label_tell_unseen_combinations(unlabelled):
    metrics = unlabelled[1]
    assert metrics["model"]["unseen"] > max(0.8, metrics["plain"]["unseen"] + 0.5)


@pytest.mark.parametrize(
    "study_name", ["unlabelled", pytest.param("shapes", marks=pytest.mark.slow)]
)
def test_no_label_reaches_training_or_any_choice(request, tmp_path, study_name):
    folder = shutil.copytree(request.getfixturevalue(study_name)[0], tmp_path / "study")
    study = study_in(
        folder,
        {**QUICK, "train.steps": 20, "tune.steps": 4, "search.steps": 1, "search.weight": 0.1},
    )

    def learnt():
        for step in (tune, train, infer):
            step(study, InProcessBackend(study), no_progress)
        files = [study.outputs / name for name in ("tune/choices.json", "infer/searches.json")]
        return read_model(study.outputs / "model").slots.weights, [f.read_text() for f in files]

    weights, choices = learnt()
    for split in FINAL_FIT:
        samples = study.splits.read(0, [split])
        labels = np.random.default_rng(0).integers(0, 3, samples.labels.shape)
        write_samples(study.splits.path(0, split), replace(samples, labels=labels))
    other_weights, other_choices = learnt()
    changed = {n.partition(".")[0] for n in weights if (weights[n] != other_weights[n]).any()}
    assert choices == other_choices
    assert changed == ({"f"} if study_name == "unlabelled" else set())


def test_a_probe_finds_its_factor_in_whichever_slot_holds_it():
    samples = additive_samples()
    labelled = fitted(plan_for(samples), samples)
    model = fitted(plan_for(samples, {"model.target": "input", "train.steps": 1}), samples)
    model.g = SlotEncoders(reversed(labelled.g))
    model.target.finish(model, samples, 0)
    assert model.f.slot_of.tolist() == [1, 0]
    assert (LocalSearcher(model)(samples.inputs).outputs == samples.labels).mean() > 0.98


@pytest.mark.slow
def test_a_composing_f_paints_unseen_pairs_better_than_an_unstructured_one(shapes):
    folder, metrics = shapes
    model = metrics["model"]
    assert model["unseen_error"] < min(
        2 * model["seen_error"], metrics["plain"]["unseen_error"] / 2
    )
    split = folder / "data/splits/test_unseen.parquet"
    uris = recombo.load(folder / "outputs/model").predict(split).target_pred
    images = [Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2]))) for uri in uris]
    errors = np.stack(images).transpose(0, 3, 1, 2) / 255 - read_samples(split).targets / 255
    assert np.square(errors).mean() == pytest.approx(model["unseen_error"], rel=0.05)


def test_a_word_seen_alone_is_used_in_company(sequence_study):
    metrics = json.loads((sequence_study / "outputs/metrics.json").read_text())
    assert list(metrics) == ["model", "slots", "plain", "no_entropy"]
    assert min(scores["seen"] for scores in metrics.values()) > 0.85
    assert metrics["model"]["unseen"] > 0.9
    assert metrics["plain"]["unseen"] < 0.5
    rows = pd.read_parquet(sequence_study / "outputs/predictions.parquet")
    rows = rows[rows.split == "test_unseen"]
    assert (rows.target == rows.target_pred).mean() == metrics["model"]["unseen"]
    weights = read_model(sequence_study / "outputs/model").slots.weights
    assert not any(name.startswith("h.") for name in weights)


def test_entropy_regularization_merges_like_functions_and_erases_an_unused_one(sequence_study):
    study = study_in(sequence_study)
    verbs = encode(["hop sit nod clap dax"], study.splits.schema().input)

    def functions(name):
        model = study.load(f"train/0/{name}").network()
        return model.split_vectors(model.g(model.preprocess(verbs)))[1][0, :5]

    ours, free = functions("model"), functions("no_entropy")
    assert ours[:4].std(0).mean() < free[:4].std(0).mean() / 4
    # `dax` is only ever alone, so training asks nothing of its function.
    assert ours[4].norm() < free[4].norm() / 4


def test_sequences_are_predicted_from_any_form_and_whatever_their_batch(sequence_study, tmp_path):
    model, texts = recombo.load(sequence_study / "outputs/model"), ["hop", "sit twice after nod"]
    (tmp_path / "new.txt").write_text("IN: hop\nIN: sit twice after nod OUT: WRONG\n")
    pd.DataFrame({"text": texts, "note": 1}).to_csv(tmp_path / "new.csv")
    for given in (texts, tmp_path / "new.txt", tmp_path / "new.csv", {"text": texts}):
        assert list(model.predict(given).target_pred) == ["HOP", "NOD SIT SIT"]
    together, alone = (model.predict(given).target_confidence[0] for given in (texts, "hop"))
    assert together == pytest.approx(alone, abs=1e-5)
    with refused("row 2", "'fly'"):
        model.predict(["hop", "fly"])
    with refused("12 words"):
        model.predict("hop " * 12)
