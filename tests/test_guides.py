"""Each guide, followed to the letter: from this checkout, and from a wheel."""

import json
import re

import anndata
import mlflow
import pandas as pd
import pytest

from support import CHECKOUT, SCRIPTS, command, follow_guide, study_in


@pytest.fixture(params=["checkout", pytest.param("wheel", marks=pytest.mark.slow)])
def follow(request, tmp_path):
    is_installed = request.param == "wheel"
    scripts = request.getfixturevalue("wheel_environment")[0] if is_installed else SCRIPTS
    return lambda name: follow_guide(name, tmp_path, scripts)


@pytest.mark.slow
@pytest.mark.parametrize("follow", ["wheel"], indirect=True)
@pytest.mark.xdist_group("first guides")
def test_recognising_missing_combinations(follow, tmp_path):
    printed = follow("recognise.md")
    (shown,) = re.findall(r"```text\n(.*?)```", (CHECKOUT / "docs/recognise.md").read_text(), re.S)
    assert shown in printed and "ordinary practice" in printed
    predictions = pd.read_csv(tmp_path / "study/predictions.csv")
    names = predictions.digit_pred.astype(str) + "_" + predictions.colour_pred
    assert len(names) == 180 and "topic (5) × rating (2), with 9 of 10" in printed
    if "is not available" in printed:
        pytest.skip("the accuracy needs the pretrained encoders: run `make encoders`")
    assert (names == predictions.id.str.rpartition("_")[0]).mean() > 0.8
    metrics = json.loads((tmp_path / "study/outputs/metrics.json").read_text())
    assert metrics["model"]["unseen"] > 0.75 > 0.4 > metrics["logistic"]["unseen"]
    assert "[['view' 'bad']]" in printed


def test_the_readmes_python_recognises_pairs_that_it_never_saw(capsys):
    (code,) = re.findall(r"```python\n(.*?)```", (CHECKOUT / "README.md").read_text(), re.S)
    exec(code, {})
    assert float(capsys.readouterr().out) > 0.8


@pytest.mark.slow
def test_putting_a_model_to_use(follow, tmp_path):
    printed = follow("deployment.md")
    truth = pd.read_csv(tmp_path / "new.csv")
    plain, rare, known, sets, adapted = (
        pd.read_csv(tmp_path / f"study/{name}.csv")
        for name in ("plain", "rare", "known", "sets", "adapted")
    )
    assert plain.unseen_share[0] < 0.1 and "unseen_share" not in rare
    assert (known.subject_pred == truth.subject).all()
    assert sets.prediction_set.map(json.loads).map(len).min() >= 1
    assert (adapted.gesture_pred == truth.gesture).mean() > 0.85
    assert "Read 500 row(s)" in printed and "gesture_pred" in printed


@pytest.mark.slow
def test_predicting_yields(follow, tmp_path):
    printed = follow("outcomes.md")
    assert "with 60 of 240 combinations measured" in printed and "random forest" in printed
    factors = ["ligand", "base", "temperature"]
    measured, suggested = (pd.read_csv(tmp_path / n) for n in ("yields.csv", "study/next.csv"))
    assert len(suggested) == 5 and suggested.merge(measured, on=factors).empty
    assert suggested.yield_pred.min() > measured["yield"].median()
    assert len(pd.read_csv(tmp_path / "study/outputs/holes.csv")) == 180


@pytest.mark.slow
@pytest.mark.xdist_group("first guides")
def test_imagining_treated_cells(follow, tmp_path):
    printed = follow("imagine.md")
    called = set(re.findall(r"^gene(\d+) ", printed, re.M))
    assert set("01234") <= called and len(called) < 10
    cells = anndata.read_h5ad(tmp_path / "imagined.h5ad")
    assert cells.shape == (500, 40) and cells.obs.synthetic.all()


def test_the_method_in_pytorch_beats_an_ordinary_network_on_unseen_digits(follow):
    printed = follow("pytorch.md")
    accuracy = {name: float(value) for name, value in re.findall(r"^(.*): (.*)%$", printed, re.M)}
    assert accuracy["with the search, unseen"] > accuracy["ordinary network, unseen"] + 20
    assert accuracy["with the search, unseen"] > accuracy["without the search, unseen"] + 10
    assert min(accuracy["ordinary network, seen"], accuracy["with the search, seen"]) > 85
    errors = [float(error) for error in re.findall(r"\d\.\d+", printed.partition("tensor")[2])]
    assert len(errors) == 26 and errors[-1] < 0.8 * errors[0]


@pytest.mark.slow
def test_searching_hyperparameters(tmp_path):
    printed = follow_guide("tuning.md", tmp_path)
    assert "0, start" in printed and "where chance could give" in printed
    assert len(pd.read_csv(tmp_path / "digits/outputs/tune/trials.csv")) == 10
    assert not (tmp_path / "digits/outputs/train").exists()
    assert study_in(tmp_path / "final").settings.train.learning_rate != "auto"


@pytest.mark.slow
def test_reproducing_a_study_in_a_clone(wheel_environment, tmp_path, monkeypatch):
    for role in ("AUTHOR", "COMMITTER"):
        monkeypatch.setenv(f"GIT_{role}_NAME", "recombo")
        monkeypatch.setenv(f"GIT_{role}_EMAIL", "recombo@localhost")
    scripts, package = wheel_environment
    printed = follow_guide("reproduce.md", tmp_path, scripts)
    assert "slots.validation_unseen" in printed and "[narrow]" in printed
    study = tmp_path / "study"
    tracked = [study / name for name in command("git", "ls-files", cwd=study).split()]
    assert study / "raw.dvc" in tracked and not any(path.is_symlink() for path in tracked)
    texts = "".join(path.read_text() for path in tracked)
    assert str(tmp_path) not in texts and str(package) not in texts
    client = mlflow.MlflowClient(f"sqlite:///{study}/mlflow.db")
    parents = client.search_runs(["1"], "params.repeats = '1'", order_by=["start_time"])
    assert [run.data.tags["mlflow.source.git.dirty"] for run in parents] == ["false", "true"]
    assert parents[1].info.run_name == "study narrow"
    for log in study.glob(".recombo/logs/*.log"):
        assert "Traceback" not in log.read_text(), log
