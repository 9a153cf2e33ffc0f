"""Studies and classifiers that fine-tune their encoder."""

import json
import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
import torch

import recombo
from recombo.backends.local import InProcessBackend
from recombo.core.params import settings_from
from recombo.methods import FINETUNED_METHODS, JOINED_FROZEN
from recombo.model.files import read_model
from recombo.steps.context import load_context
from recombo.steps.finetune import FinetuneDecision
from recombo.training.finetuning.jobs import FinetuneJob
from support import (
    QUICK,
    command,
    refused,
    set_options,
    study_in,
    write_encoder,
    write_images,
    write_recordings,
)

SHORT = QUICK | {"tune.trials": 0, "tune.steps": 4, "train.steps": 10, "embed.precision": "fp32"}
TRAINED = {"model.finetune": 1, "finetune.learning_rate": 3e-3, "finetune.epochs": 12}


def write_reviews(folder):
    """One word names each factor's level, among twelve others."""
    random = np.random.default_rng(0)
    labels = random.integers(0, 4, (700, 2))
    frame = pd.DataFrame(labels, columns=["food", "service"])
    frame["text"] = [
        " ".join(
            random.permutation(["abcd"[a], "efgh"[b], *random.choice(list("ijklmnopqrs"), 12)])
        )
        for a, b in labels
    ]
    frame.to_csv(folder / "reviews.csv", index=False)
    data = {"data.path": str(folder / "reviews.csv"), "data.text": "text"}
    return data | {"data.factors": "food,service", **write_encoder(folder / "encoder", "document")}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """The folder of a finished study, and the jobs that it trained."""
    folder, jobs, train = tmp_path_factory.mktemp("reviews"), [], InProcessBackend.train

    def recording_train(self, batch, progress):
        jobs.extend(job for job in batch if isinstance(job, FinetuneJob))
        return train(self, batch, progress)

    more = {"methods.choose": "joined", "methods.folds": 3, "finetune.folds": 2}
    more |= {"tune.trials": 2, "train.refit": True}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(InProcessBackend, "train", recording_train)
        recombo.run(folder / "study", SHORT | write_reviews(folder) | TRAINED | more)
    return folder / "study", jobs


def metrics_of(folder):
    return json.loads((folder / "outputs/metrics.json").read_text())


def reviews_of(folder):
    frame = pd.read_csv(folder.parent / "reviews.csv")
    return frame.set_axis([f"row-{number + 1}" for number in frame.index])


def test_fine_tuning_is_a_candidate_and_a_member_of_the_ensemble(study):
    metrics = metrics_of(study[0])
    assert {"finetuned", "finetuned_mixed_effects", "joined_frozen"} < set(metrics)
    assert metrics["finetuned"]["seen"] > 0.8 and metrics["finetuned"]["validation_seen"] > 0.5
    assert metrics["model"]["area"] > 0.9
    members = read_model(study[0] / "outputs/model").calibration.members
    assert {"finetuned", "slots", "mixed_effects"} < set(members)
    assert "finetuned" in (study[0] / "outputs/report.html").read_text()


def test_no_row_is_scored_by_an_encoder_that_it_trained(study):
    folder, (final, refit, *fold_jobs) = study
    ids = reviews_of(folder).index
    folds = load_context(study_in(folder), 0).folds
    assert len(folds) == 3 and len(fold_jobs) == 2
    for fold, job in zip(folds, fold_jobs, strict=False):
        assert not set(ids[job.rows.indices]) & set(fold.validation_rows().ids)
        held_out = {tuple(labels) for labels in fold.val_unseen.sample().labels}
        assert held_out and not held_out & set(map(tuple, job.rows.labels))
    tested = set(pd.read_parquet(folder / "outputs/predictions.parquet").id)
    assert not tested & set(ids[final.rows.indices]) and tested < set(ids[refit.rows.indices])


def test_the_trials_and_the_curve_are_recorded(study):
    (choice,) = json.loads((study[0] / "outputs/finetune/choices.json").read_text())
    trials = pd.read_csv(study[0] / "outputs/tune/trials.csv").query("search == 'finetune'")
    assert list(trials["finetune.alpha"]) == [0.1, 0] and set(trials.outcome) == {"finished"}
    assert [choice["finetune.alpha"]] == list(trials["finetune.alpha"][trials.is_winner])
    assert choice["curve"][-1]["loss"] < choice["curve"][0]["loss"]
    assert not list(study[0].glob(".recombo/work/finetune-inputs"))


@pytest.mark.filterwarnings("error")
def test_raw_texts_and_a_split_give_the_studys_own_predictions(study):
    folder = study[0]
    stored = pd.read_parquet(folder / "outputs/predictions.parquet").query("split == 'test_unseen'")
    model, texts = recombo.load(folder / "outputs/model"), list(reviews_of(folder).text[stored.id])
    for inputs in (texts, folder / "data/splits/test_unseen.parquet"):
        predicted = model.predict(inputs)
        np.testing.assert_allclose(predicted.confidence, stored.confidence, atol=0.02)
        assert (predicted.food_pred.values == stored.food_pred.values).mean() > 0.98
        assert predicted.novelty.between(0, 1).all()


def test_the_refit_has_an_encoder_of_its_own(study):
    model, deploy = (
        read_model(study[0] / "outputs" / name).finetuned.weights for name in ("model", "deploy")
    )
    np.testing.assert_equal(deploy, study_in(study[0]).load("finetune/0/deploy/encoder").weights)
    assert any(not np.array_equal(model[name], deploy[name]) for name in model)


def test_an_adapted_and_saved_model_keeps_its_encoder(study, tmp_path):
    reviews = reviews_of(study[0])
    adapted = recombo.load(study[0] / "outputs/model").adapt(list(reviews.text))
    adapted.save(tmp_path / "copy", training_rows=False)
    predicted = recombo.load(tmp_path / "copy").predict(list(reviews.text))
    assert adapted.adaptations[0]["rows"] == len(reviews)
    assert (predicted.food_pred.astype(int).values == reviews.food.values).mean() > 0.9


@pytest.mark.filterwarnings("ignore:.*features")
def test_imagined_features_are_predicted_without_the_fine_tuned_encoder(study):
    model = recombo.load(study[0] / "outputs/model")
    rows = model.imagine({"food": "0", "service": "1"}, 5)
    with pytest.warns(UserWarning, match="fine-tuned encoder cannot read them"):
        assert len(model.predict(rows)) == 5


def test_the_space_can_name_settings_of_fine_tuning(tmp_path):
    space = {"finetune.learning_rate": [3e-3], "finetune.batch_size": [16]}
    settings = TRAINED | {"finetune.learning_rate": 1e-9, "tune.space": space, "tune.trials": 3}
    settings |= {"finetune.lambda": 0.001}
    recombo.run(tmp_path / "study", SHORT | write_reviews(tmp_path) | settings)
    study = study_in(tmp_path / "study")
    _, search = study.load("tune/choices.json")
    start, other = search["trials"]
    assert [other[key] for key in space] == [3e-3, 16] and other["score"] > start["score"]
    assert other["steps"] > 1.9 * start["steps"]
    (choice,) = study.load("finetune/choices.json")
    assert {key: choice[key] for key in space} == search["values"]
    assert "finetune:\n  learning_rate:" in (study.outputs / "tune/best.yaml").read_text()


def test_a_range_of_epochs_is_searched_from_an_auto_start(tmp_path):
    space = {"finetune.epochs": {"low": 0.5, "high": 1}}
    settings = {"model.finetune": 1, "tune.space": space, "tune.trials": 6, "tune.wave": 1}
    recombo.run(tmp_path / "study", SHORT | write_reviews(tmp_path) | settings)
    start, *others = study_in(tmp_path / "study").load("tune/choices.json")[1]["trials"]
    assert start["finetune.epochs"] == 10 and all(t["finetune.epochs"] <= 1 for t in others)


def test_a_classifier_is_the_model_of_a_study_without_test_rows(tmp_path, capsys):
    data, frame = write_reviews(tmp_path), pd.read_csv(tmp_path / "reviews.csv")[:300]
    frame.to_csv(tmp_path / "reviews.csv", index=False)
    settings = SHORT | TRAINED | {"finetune.epochs": 2, "methods.choose": "finetuned"}
    recombo.run(tmp_path / "study", settings | data | {"split.holdout": "none"})
    for key in ("embed.model", "methods.folds", "methods.choose", "model.finetune"):
        del settings[key]
    classifier = recombo.Classifier(
        "finetuned", encoder=data["embed.model"], finetune=1, folds=2, settings=settings
    )
    capsys.readouterr()
    classifier.fit(list(frame.text), frame[["food", "service"]])
    assert "Fine-tuning: 100%" in capsys.readouterr().err and classifier.method_ == "finetuned"
    ours = pickle.loads(pickle.dumps(classifier)).model_.predict(list(frame.text))
    theirs = recombo.load(tmp_path / "study/outputs/model").predict(list(frame.text))
    np.testing.assert_allclose(ours.confidence, theirs.confidence, atol=1e-3)


@pytest.mark.parametrize("rows", [6, 120])
def test_a_classifier_of_one_factor_or_very_few_rows_still_fits(tmp_path, rows):
    encoder, frame = write_reviews(tmp_path)["embed.model"], pd.read_csv(tmp_path / "reviews.csv")
    settings = {"train.steps": 10, "tune.steps": 4, "finetune.epochs": 1}
    classifier = recombo.Classifier(encoder=encoder, folds=2, settings=settings)
    classifier.fit(list(frame.text[:rows]), frame.food[:rows])
    assert "finetuned" in classifier.validation_.index
    assert set(classifier.predict(list(frame.text[:20]))) <= set(frame.food[:rows])


@pytest.mark.parametrize(("kind", "write"), [("image", write_images), ("audio", write_recordings)])
def test_photos_and_recordings_train_with_augmentation(tmp_path, kind, write):
    settings = {"model.finetune": True, "finetune.augment": True, "finetune.epochs": 20}
    settings |= {"finetune.learning_rate": 1e-3, "finetune.batch_size": 8}
    settings |= write(tmp_path / "files") | write_encoder(tmp_path / "encoder", kind)
    recombo.run(tmp_path / "study", SHORT | settings | {"methods.choose": "finetuned"})
    model = recombo.load(shutil.move(tmp_path / "study/outputs/model", tmp_path))
    predicted = model.predict(tmp_path / "files")
    # The colour, or the higher pitch, which augmentation must not hide. Chance is a third.
    second = predicted.filter(like="_pred").iloc[:, 1]
    assert (second == predicted.id.str.split("_").str[1]).mean() > 0.8


def test_check_says_what_fine_tuning_would_cost(tmp_path, typed, monkeypatch):
    options = " ".join(f"-S {key}={value}" for key, value in write_reviews(tmp_path).items())
    monkeypatch.chdir(tmp_path)
    typed(f"init study -S train.gpus=0 {options}")
    monkeypatch.chdir(tmp_path / "study")
    assert "Fine-tuning trains all 2 layers in about" in typed("check")
    printed = " ".join(typed("check -S finetune.epochs=100000").split())
    assert "stays frozen" in printed and "set model.finetune to true" in printed


WITH_A_GPU = """
from recombo.backends.cluster.backend import RayBackend
from recombo.backends.resources import Resources
from recombo_stages import cli, runner
runner.Resources = type("OneGpu", (), {"detect": lambda: Resources(cpus=2, gpus=1)})
RayBackend.trains_on_gpu = lambda self: True
cli.app(["tune"])
"""


@pytest.mark.slow
def test_a_study_that_was_frozen_for_lack_of_a_gpu_is_planned_again_on_one(tmp_path):
    settings = SHORT | write_reviews(tmp_path) | {"finetune.epochs": 1e6, "model.finetune": "auto"}
    command("recombo", "init", "study", *set_options(settings), cwd=tmp_path)
    folder = tmp_path / "study"
    command("recombo", "tune", cwd=folder)
    decision = study_in(folder).load("tune/encoder")
    assert isinstance(decision, FinetuneDecision) and decision.layers == 0
    assert "tune (" not in command("recombo", "tune", cwd=folder)
    assert "There is now a GPU" in command("python", "-c", WITH_A_GPU, cwd=folder)
    assert study_in(folder).load("tune/encoder").layers == 2
    assert "tune (" not in command("recombo", "tune", cwd=folder)


def test_asking_for_it_without_an_encoder_is_refused(tmp_path):
    settings = SHORT | write_images(tmp_path / "files") | {"model.finetune": True}
    with refused("no pretrained encoder", "model.finetune"):
        recombo.run(tmp_path / "study", settings)


@pytest.mark.parametrize("finetune", ["auto", False])
@pytest.mark.parametrize("method", [*FINETUNED_METHODS, JOINED_FROZEN])
def test_a_method_that_may_not_be_fitted_cannot_be_chosen(finetune, method):
    with refused(method, "set model.finetune to true"):
        settings_from({"model.finetune": finetune, "methods.choose": method})


@pytest.mark.slow
def test_a_run_that_ran_out_of_memory_keeps_its_finished_trials_and_fits(study, tmp_path):
    folder, jobs, start = tmp_path / "study", [], FinetuneJob.start
    folder.mkdir()
    shutil.copy(study[0] / "params.yaml", folder)

    def start_or_run_out_of_memory(job, *arguments):
        jobs.append(job)
        fit = start(job, *arguments)
        # The first trial, three segments of the second, and the final fit come first.
        if len(jobs) == 6:
            fit.head.f.register_forward_hook(lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
        return fit

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FinetuneJob, "start", start_or_run_out_of_memory)
        with refused("out of memory", "keeps its finished work"):
            recombo.run(folder)
        metrics = recombo.run(folder, {"finetune.micro_batch_size": 32})
    assert list(map(repr, jobs[6:])) == list(map(repr, study[1][1:]))
    assert metrics == metrics_of(study[0])
    assert not (folder / ".recombo/in-process").exists()
