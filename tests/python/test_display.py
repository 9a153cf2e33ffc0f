"""What a model shows of itself: its repr, and its progress during a fit."""

import sys
from pathlib import Path

import pandas as pd
import pytest
from IPython.core.formatters import DisplayFormatter
from sklearn.base import clone
from sklearn.pipeline import make_pipeline

import recombo
from support import additive_samples, refused

FACTORS = ["<b>drug</b>", "line"]


@pytest.fixture(scope="module")
def rows():
    samples = additive_samples((4, 3), noise=1.5)
    is_kept = samples.labels.sum(1) != 1
    return samples.inputs[is_kept], pd.DataFrame(samples.labels[is_kept], columns=FACTORS)


def quick(**parameters):
    return recombo.Classifier(folds=2, settings={"train.steps": 20}, **parameters)


@pytest.fixture(scope="module")
def classifier(rows):
    return quick(method="joined").fit(*rows)


def test_a_fitted_classifier_shows_its_method_its_grid_and_its_scores(classifier, tmp_path):
    title, *lines = repr(classifier).splitlines()
    assert title == repr(clone(classifier)) and title.startswith("Classifier(folds=2")
    assert lines[0].startswith("  method: joined, an ensemble of slots, encoder_only")
    assert "<b>drug</b> (4) × line (3), with 10 of 12 combinations seen in training" in lines[1]
    for method, scores in classifier.validation_.iterrows():
        assert [method, f"{scores.unseen:.3f}", f"{scores.seen:.3f}"] in map(str.split, lines)
    classifier.save(tmp_path)
    assert repr(recombo.load(tmp_path)).splitlines() == ["Predictor", *lines]
    assert repr(make_pipeline(classifier)).startswith("Pipeline(")


def test_a_notebook_shows_the_same_and_names_stay_text(classifier):
    shown, of_model = (DisplayFormatter().format(m)[0] for m in (classifier, classifier.model_))
    assert shown["text/plain"] == repr(classifier)
    assert "&lt;b&gt;drug&lt;/b&gt; (4)" in shown["text/html"]
    assert f"{classifier.validation_.unseen['joined']:.3f}" in shown["text/html"]
    assert of_model == {"text/plain": repr(classifier.model_)}
    assert "Classifier" in DisplayFormatter().format(recombo.Classifier())[0]["text/html"]


def test_a_fitted_regressor_shows_the_same(rows, tmp_path, capsys):
    X, y = rows
    regressor = recombo.Regressor("additive", verbose=True).fit(y, pd.Series(X[:, 0], name="size"))
    assert "Cross-validating: 100%" in capsys.readouterr().err
    _, *lines = repr(regressor).splitlines()
    assert lines[:2] == ["  outcomes: size", "  method: additive"]
    assert "with 10 of 12 combinations measured" in lines[2]
    assert f"{regressor.validation_.r2['additive']:.3f}" in repr(regressor)
    regressor.save(tmp_path)
    assert repr(recombo.load(tmp_path)).splitlines() == ["OutcomePredictor", *lines]


@pytest.mark.parametrize("name", ["format-1/table", "format-2/sequence", "format-3/table"])
def test_a_model_of_an_earlier_release_says_that_it_has_no_scores(name):
    model = recombo.load(Path(__file__).parents[1] / "fixtures" / name / "model")
    assert f"method: {model.method}" in repr(model) and "no scores are stored" in repr(model)


@pytest.mark.parametrize(
    ("verbose", "is_terminal", "is_shown"),
    [("auto", True, True), ("auto", False, False), (True, False, True), (False, True, False)],
)
def test_a_fit_shows_its_progress_where_someone_watches(
    rows, capsys, monkeypatch, verbose, is_terminal, is_shown
):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    quick(method="additive", verbose=verbose).fit(*rows)
    printed = capsys.readouterr().err
    assert "Cross-validating: 100%" in printed if is_shown else printed == ""


def test_another_value_of_verbose_is_refused(rows):
    with refused("verbose", "'loud'"):
        quick(verbose="loud").fit(*rows)
