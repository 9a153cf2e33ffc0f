"""The evaluation protocol, on whole studies run in this process."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import recombo
from recombo.backends.local import InProcessBackend
from recombo.core.params import load_settings
from recombo.core.progress import no_progress
from recombo.data.schema import FINAL_FIT, TESTS
from recombo.methods import METHODS
from recombo.model.files import read_model
from recombo.report.evaluate import evaluate
from recombo.steps.baselines import fit_methods
from recombo.steps.context import network_splits
from recombo.steps.infer import infer
from recombo.steps.project import project
from recombo.steps.slots import train
from recombo.steps.tuning import tune
from recombo.training.search import LocalSearcher, StoppingRule
from support import QUICK, SHAPES, study_in, write_samples, write_table

BRIEF = {"train.steps": 30, "tune.steps": 8}
# Outputs that must change when the validation rows do.
FITTED_OUTPUTS = [
    "tune/choices.json",
    "infer/searches.json",
    "baselines/candidates-0",
    "project/repeats/0/holdout-0.parquet",
    "project/repeats/0/holdout-1.parquet",
    "project/projection-0",
    "model/model.json",
    "model/weights.safetensors",
]
COMPARED_OUTPUTS = [*FITTED_OUTPUTS, "baselines/choices.json", "project/holdouts-0", "metrics.json"]


def rerun_with_scrambled(folder, splits):
    study, random = study_in(folder), np.random.default_rng(0)
    for split in splits:
        samples = study.splits.read(0, [split])
        noise = 50 * random.normal(size=samples.inputs.shape).astype(np.float32)
        scrambled = replace(samples, inputs=noise, labels=random.permutation(samples.labels))
        write_samples(study.splits.path(0, split), scrambled)
    for step in (project, tune, train, fit_methods, infer, evaluate):
        step(study, InProcessBackend(study), no_progress)


@pytest.mark.parametrize(
    ("splits", "changed"),
    [(TESTS, ["metrics.json"]), (["val_unseen"], [*FITTED_OUTPUTS, "metrics.json"])],
    ids=["test files", "validation, to show that scrambling can be seen"],
)
def test_scrambling_the_test_files_changes_no_choice_and_no_weight(
    table_study, tmp_path, splits, changed
):
    copy = shutil.copytree(table_study, tmp_path / "study")
    rerun_with_scrambled(copy, splits)
    differing = {
        name
        for name in COMPARED_OUTPUTS
        if (copy / "outputs" / name).read_bytes() != (table_study / "outputs" / name).read_bytes()
    }
    if splits == TESTS:
        assert differing == set(changed)
    else:
        assert differing >= set(changed)


def test_additive_data_is_predicted_correctly_on_unseen_combinations(table_study):
    metrics = json.loads((table_study / "outputs/metrics.json").read_text())
    assert metrics["model"]["unseen"] > 0.95
    assert metrics["additive"]["unseen"] > 0.95


def test_the_same_seed_gives_the_same_metrics(table_study, tmp_path):
    for name in ("params.yaml", "rows.csv"):
        shutil.copy(table_study / name, tmp_path)
    assert recombo.run(tmp_path) == json.loads((table_study / "outputs/metrics.json").read_text())


@pytest.fixture(scope="module")
def refitted_study(table_study, tmp_path_factory):
    """A study on raw inputs, with a second model of all rows and a search that skips half."""

    def skip_half(search, spec, unseen, seen):
        return StoppingRule(spec, 0.5), []

    folder = shutil.copytree(table_study, tmp_path_factory.mktemp("refitted") / "study")
    search = {"search.steps": 2, "search.early_stop": True, "methods.choose": "slots"}
    with pytest.MonkeyPatch.context() as patch:
        # Whether validation would choose to skip rows is beside the point here.
        patch.setattr("recombo.training.search_tuning.choose_stopping", skip_half)
        recombo.run(folder, {**BRIEF, **search, "model.inputs": "raw", "train.refit": True})
    return folder


def test_the_scaler_and_the_memory_come_from_training_rows(refitted_study):
    training = study_in(refitted_study).splits.read(0, FINAL_FIT)
    model = read_model(refitted_study / "outputs/model").slots.network()
    np.testing.assert_allclose(model.scaler.offset, training.inputs.mean(0), atol=1e-5)
    slots = model.g(model.preprocess(training.inputs))
    np.testing.assert_allclose(np.sort(model.memory, 0), np.sort(slots, 0), atol=1e-5)


@pytest.mark.slow
def test_repeats_ablations_and_a_refit(tmp_path):
    write_table(tmp_path / "rows.csv")
    settings = {"data.path": "rows.csv", "data.factors": "shape,color", "repeats": 2}
    settings |= QUICK | BRIEF
    metrics = recombo.run(tmp_path, settings | {"ablations": "all", "train.refit": True})
    methods = ["model", "encoder_only", "joined", "ceiling", "adapted", *METHODS]
    assert set(metrics) == {*methods, *load_settings(tmp_path / "params.yaml").ablations}
    assert all(list(scores["unseen_by_repeat"]) == ["0", "1"] for scores in metrics.values())
    rows = pd.read_parquet(tmp_path / "outputs/predictions.parquet").query("split == 'test_unseen'")
    is_right = (rows["shape"] == rows.shape_pred) & (rows.color == rows.color_pred)
    assert is_right.groupby(rows["repeat"]).mean().mean() == pytest.approx(
        metrics["model"]["unseen"]
    )
    first, second = (
        set(zip(group["shape"], group.color, strict=True)) for _, group in rows.groupby("repeat")
    )
    assert first != second
    model, deploy = (read_model(tmp_path / "outputs" / name) for name in ("model", "deploy"))
    assert (len(model.training_combinations), len(deploy.training_combinations)) == (12, 16)
    assert len(deploy.slots.weights["memory"]) == 320


@pytest.mark.slow
def test_the_method_beats_the_plain_network_on_handwriting(tmp_path):
    settings = {"data.rows": 10_000, "tune.trials": 0, "tune.steps": 50, "train.steps": 400}
    metrics = recombo.run(tmp_path, {**settings, "search.steps": 0})
    assert metrics["model"]["unseen"] > max(0.74, metrics["plain"]["unseen"] + 0.25)
    assert metrics["ceiling"]["unseen"] > metrics["plain"]["unseen"] + 0.25


@pytest.mark.filterwarnings("ignore:The feature")
def test_a_small_grid_falls_back_to_the_given_settings(tmp_path):
    write_table(tmp_path / "rows.csv", SHAPES[:2], ["red", "blue"])
    settings = {**QUICK, "data.path": "rows.csv", "data.factors": "shape,color", "model.alpha": 0.7}
    with pytest.warns(UserWarning, match="too small for validation"):
        recombo.run(tmp_path, settings | BRIEF)
    slots = read_model(tmp_path / "outputs/model").slots
    assert (slots.config.loss.alpha, slots.search.steps) == (0.7, 0)


def test_the_refitted_model_skips_by_its_own_errors(refitted_study):
    seen_inputs = network_splits(study_in(refitted_study), 0).read(0, ["val_seen"]).inputs
    fits = [read_model(refitted_study / "outputs" / name).slots for name in ("model", "deploy")]
    for fit in fits:
        errors = LocalSearcher(fit.network())(seen_inputs, with_errors=True).errors[0]
        assert fit.search.skip_below == pytest.approx(np.median(errors), rel=1e-4)
    assert fits[0].search.skip_below != pytest.approx(fits[1].search.skip_below, rel=1e-3)


def test_with_nothing_held_out_the_model_is_fitted_on_every_row(table_study, tmp_path):
    folder = shutil.copytree(table_study, tmp_path / "study")
    metrics = recombo.run(folder, {**BRIEF, "split.holdout": "none"})
    assert metrics["model"]["unseen"] is metrics["model"]["seen"] is None
    assert metrics["model"]["validation_unseen"] > 0.9
    assert len(read_model(folder / "outputs/model").slots.weights["memory"]) == 320
    assert "Nothing was held out" in (folder / "outputs/report.html").read_text()
