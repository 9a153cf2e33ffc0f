"""A class and one line in a registry are all that a new method needs."""

import json
from dataclasses import dataclass, replace

import numpy as np
import pytest

import recombo
from recombo.methods import METHODS, REGRESSORS
from recombo.methods.base import ClassificationMethod, learnt
from recombo.methods.outcomes.base import RegressionMethod
from recombo.methods.scores import Scores
from support import QUICK, additive_samples


@dataclass(frozen=True)
class LeastSquares(ClassificationMethod):
    description = "Least squares on one-hot levels."

    weights: np.ndarray = learnt()

    def fit(self, training, device):
        features, labels = training.features()
        counts = zip(training.rows.schema.level_counts, labels.T, strict=True)
        targets = np.hstack([np.eye(count)[levels] for count, levels in counts])
        return replace(self, weights=np.linalg.lstsq(features, targets)[0])

    def scorer(self, grid, device, precision):
        return lambda inputs: Scores(grid.from_level_logits(inputs @ self.weights))


@dataclass(frozen=True)
class LevelEffects(RegressionMethod):
    description = "Least squares with one effect for each level."

    effects: np.ndarray = learnt()

    def fit(self, training, device):
        effects = np.linalg.lstsq(training.features().toarray(), training.targets, 1e-6)[0]
        return replace(self, effects=effects, levels=training.design.level_counts)

    def predictor(self, design):
        return lambda labels: design.features(labels, self.levels) @ self.effects


def test_a_new_method_is_validated_tested_reported_and_stored(tmp_path, monkeypatch):
    monkeypatch.setitem(METHODS, "least_squares", LeastSquares())
    samples = additive_samples()
    settings = QUICK | {"tune.trials": 0, "train.steps": 20, "methods.choose": "least_squares"}
    metrics = recombo.run(tmp_path, settings, X=samples.inputs, y=samples.labels)
    scores = metrics["least_squares"]
    assert scores["role"] == "rival" and min(scores["area"], scores["validation_unseen"]) > 0.7
    assert scores["seen"] > 0.8 and metrics["model"]["area"] == scores["area"]
    page = (tmp_path / "outputs/report.html").read_text()
    assert f"<dt>least_squares</dt><dd>{LeastSquares.description}" in page
    (choices,) = json.loads((tmp_path / "outputs/infer/choices.json").read_text())
    assert "least_squares" in choices["methods"]["joined"]["description"]
    model = recombo.load(tmp_path / "outputs/model")
    assert model.method == "least_squares"
    assert (model.predict(samples.inputs).y0_pred.astype(int) == samples.labels[:, 0]).mean() > 0.9


@pytest.mark.filterwarnings("ignore:There are too few measurements")
def test_a_new_method_for_outcomes_is_too(tmp_path, monkeypatch):
    monkeypatch.setitem(REGRESSORS, "level_effects", LevelEffects())
    monkeypatch.setattr("recombo.methods.outcomes.gaussian_process._STEPS", 3)
    monkeypatch.setattr("recombo.methods.outcomes.network._MIN_STEPS", 3)
    X = np.indices((6, 6)).reshape(2, -1).T
    y = X[:, 0] ** 2 - 3.0 * X[:, 1]
    settings = {"data.outcome": "y", "methods.folds": 2, "methods.choose": "level_effects"}
    metrics = recombo.run(tmp_path, settings, X=X, y=y)
    scores = metrics["level_effects"]
    assert scores["role"] == "rival" and min(scores["r2"], scores["validation_r2"]) > 0.99
    assert metrics["model"]["r2"] == scores["r2"]
    assert LevelEffects.description in (tmp_path / "outputs/report.html").read_text()
    model = recombo.load(tmp_path / "outputs/model")
    assert model.method == "level_effects"
    assert model.predict(X).y_pred.to_numpy() == pytest.approx(y, abs=0.01)
