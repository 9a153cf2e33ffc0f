import base64
import json
import re
import shutil

import mlflow
import numpy as np
import pandas as pd
import pytest
from ruamel.yaml import YAML

import recombo
from reactions import FACTORS, reactions, write_reactions
from recombo.backends.local import InProcessBackend
from recombo.core.files import file_hash
from recombo.core.progress import no_progress
from recombo.data.parquet import read_samples
from recombo.steps import STAGES, load_step
from recombo_stages.graph import refresh_graph
from support import command, study_in, write_samples

SETTINGS = {"data.path": "rows.csv", "data.factors": FACTORS, "data.outcome": "yield"}
SETTINGS["methods.folds"] = 2
pytestmark = pytest.mark.filterwarnings("ignore:There are too few measurements")


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Run from the command line, on Ray, DVC and MLflow. 100C is not possible."""
    folder = tmp_path_factory.mktemp("outcomes")
    frame = reactions()[:90].replace({"DBU": "<b>=DBU"})
    frame.to_csv(folder / "rows.csv", index=False)
    pd.DataFrame({"heat": [20, 60]}).to_csv(folder / "possible.csv", index=False)
    pd.DataFrame({"ligand": [f"L{n}" for n in range(8)], "size": range(8)}).to_csv(
        folder / "sizes.csv", index=False
    )
    flags = "--data rows.csv --factors ligand,base,heat --outcome yield --possible possible.csv"
    flags += " --descriptors ligand=sizes.csv -S methods.folds=2"
    command("recombo", "init", "study", *flags.split(), cwd=folder)
    printed = command("recombo", "run", cwd=folder / "study")
    assert "An ordinary random forest gets" in printed and "--maximize yield" in printed
    return folder / "study"


@pytest.mark.slow
def test_the_metrics_are_those_of_the_predictions_and_of_the_stored_model(study):
    metrics = json.loads((study / "outputs/metrics.json").read_text())
    rows = pd.read_parquet(study / "outputs/method_predictions.parquet")
    assert set(rows.method) == set(metrics) and len(metrics) == 7
    for method, part in rows.groupby("method"):
        errors = part.yield_pred - part["yield"]
        assert metrics[method]["r2"] == pytest.approx(
            1 - (errors**2).mean() / part["yield"].var(ddof=0)
        )
    tested, model = pd.read_parquet(study / "outputs/predictions.parquet"), metrics["model"]
    assert model["coverage"] == tested["yield"].between(tested.yield_low, tested.yield_high).mean()
    assert model["r2"] > 0.95 and metrics["additive"]["model_lead_interval"][0] > 0
    stored = recombo.load(study / "outputs/model").predict(tested)
    pd.testing.assert_frame_equal(stored.filter(like="yield_"), tested.filter(like="yield_"))
    assert not stored.seen_combination.any()
    assert recombo.load(study / "outputs/deploy").predict(tested).seen_combination.all()


@pytest.mark.slow
def test_the_holes_are_the_possible_unmeasured_combinations(study, typed, tmp_path):
    truth = reactions()[90:].query("heat != '100C'").replace({"DBU": "<b>=DBU"})
    holes = pd.read_csv(study / "outputs/holes.csv")
    assert list(holes) == [*FACTORS, "yield_pred", "yield_low", "yield_high"]
    merged = holes.merge(truth)
    assert len(holes) == len(merged) == len(truth)
    assert (merged.yield_pred - merged["yield"]).abs().mean() < 2
    model, output = study / "outputs/deploy", tmp_path / "out.csv"
    typed(f"predict {model} {study}/outputs/holes.csv -o {output}")
    pd.testing.assert_frame_equal(pd.read_csv(output)[list(holes)], holes)
    typed(f"suggest {model} -n 4 --maximize yield -o {output}")
    assert len(pd.read_csv(output)[FACTORS].merge(holes)) == 4
    assert "yield_pred" in typed(f"suggest {model} -n 2")
    assert "predicts outcomes" in typed(f"imagine {model} base=CsF -o {output}", status=2)


@pytest.mark.slow
def test_the_report_has_its_charts_and_keeps_the_users_text_as_text(study):
    page = (study / "outputs/report.html").read_text()
    charts = [base64.b64decode(data).decode() for data in re.findall(r'base64,(.*?)"', page)]
    assert len(charts) == 5 and "measured yield" in charts[0] and "predicted yield" in charts[1]
    assert re.findall(r">(\d+C)<", charts[4]) == ["20C", "60C", "100C"]
    assert "<b>=DBU" not in page + "".join(charts) and "&lt;b&gt;=DBU" in charts[3]


@pytest.mark.slow
def test_mlflow_has_the_scores_and_serves_the_model(study):
    client = mlflow.MlflowClient(f"sqlite:///{study}/mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name("recombo").experiment_id])
    (parent,) = [run for run in runs if "mlflow.parentRunId" not in run.data.tags]
    metrics = json.loads((study / "outputs/metrics.json").read_text())
    assert parent.data.metrics["forest.r2"] == metrics["forest"]["r2"]
    rows = pd.read_csv(study.parent / "rows.csv")[:5]
    for description in study.glob("mlruns/**/MLmodel"):
        bundle = next(description.parent.rglob("model.json")).parent
        served = mlflow.pyfunc.load_model(description.parent).predict(rows, {"coverage": 0.5})
        pd.testing.assert_frame_equal(served, recombo.load(bundle).predict(rows, coverage=0.5))
    assert len(list(study.glob("mlruns/**/MLmodel"))) == 2


@pytest.mark.slow
def test_check_describes_the_factors_and_a_change_of_kind_changes_the_stages(
    study, typed, monkeypatch, tmp_path
):
    monkeypatch.chdir(study)
    printed = typed("check")
    assert "ligand: 8 levels, with descriptors" in printed and "numbers from 20 to 100" in printed
    write_reactions(tmp_path / "rows.csv")
    shutil.copy(study / "params.yaml", tmp_path)
    without = {"data.outcome": [], "data.descriptors": {}, "predict.possible": None}
    for overrides, stages in ((without, STAGES), ({}, ("generate", "train", "infer", "evaluate"))):
        refresh_graph(study_in(tmp_path, overrides | {"data.path": "rows.csv"}))
        assert tuple(YAML().load(tmp_path / "dvc.yaml")["stages"]) == stages


def test_a_study_and_a_regressor_give_the_same_model(few_steps, tmp_path):
    rows = reactions()[:60]
    settings = {"data.outcome": "yield", "methods.folds": 2, "split.holdout": "none"}
    metrics = recombo.run(tmp_path, settings, X=rows[FACTORS], y=rows["yield"].to_numpy())
    regressor = recombo.Regressor(folds=2).fit(rows, "yield")
    expected = regressor.model_.predict(reactions())
    pd.testing.assert_frame_equal(
        recombo.load(tmp_path / "outputs/model").predict(reactions()), expected
    )
    assert metrics["model"]["r2"] is None
    assert metrics["forest"]["validation_r2"] == regressor.validation_.r2.forest


def test_scrambling_the_test_outcomes_changes_no_weight(few_steps, tmp_path):
    frame = reactions()[:50].assign(
        purity=lambda rows: 100 - rows["yield"].where(rows.index % 4 > 0)
    )
    frame.to_csv(tmp_path / "rows.csv", index=False)
    settings = {"data.outcome": "yield,purity", "repeats": 2, "train.refit": False}
    metrics = recombo.run(tmp_path, SETTINGS | settings)
    by_outcome = [scores["r2"] for scores in metrics["model"]["outcomes"].values()]
    assert metrics["model"]["r2"] == pytest.approx(np.mean(by_outcome))
    before, study = file_hash(tmp_path / "outputs/model/weights.safetensors"), study_in(tmp_path)
    test = read_samples(path := study.splits.path(0, "test_unseen"))
    test.inputs[:] = -test.inputs[::-1]
    write_samples(path, test)
    for name in ("train", "infer"):
        load_step(name, study.settings)(study, InProcessBackend(study), no_progress)
    assert file_hash(tmp_path / "outputs/model/weights.safetensors") == before


def test_repeats_are_fitted_side_by_side_with_the_same_results(few_steps, tmp_path, monkeypatch):
    batches, run = [], InProcessBackend.run

    def recording(backend, calls, progress):
        batches.append([call.name for call in calls])
        return run(backend, calls, progress)

    def results(name):
        batches.clear()
        settings = {"data.outcome": "yield", "methods.folds": 2, "repeats": 2, "train.refit": False}
        metrics = recombo.run(tmp_path / name, settings, X=reactions()[:40], y="yield")
        return metrics, max(names.count("forest") for names in batches)

    monkeypatch.setattr(InProcessBackend, "run", recording)
    metrics, at_once = results("together")
    monkeypatch.setattr("recombo.steps.baselines._COMPARISONS_AT_ONCE", 1)
    assert at_once == 2 and results("in turn") == (metrics, 1)


def test_a_factor_may_be_named_like_an_output_column(few_steps, tmp_path):
    rows = reactions()[:30].rename(columns={"ligand": "method", "base": "yield_low"})
    recombo.run(tmp_path, {"data.outcome": "yield", "methods.folds": 2}, X=rows, y="yield")
    tested = pd.read_parquet(tmp_path / "outputs/method_predictions.parquet")
    assert set(tested.yield_low_level) <= set(rows.yield_low) and "forest" in set(tested.method)
    assert set(tested.method_level) <= set(rows.method)
