"""A `Classifier` with a single factor, and one that needs no network."""

import numpy as np
import pytest

import recombo
from recombo.methods import METHODS
from recombo.methods.networks import NetworkMethod
from recombo.training.loop import Trainer
from support import additive_samples

BRIEF = {"tune.steps": 40, "train.steps": 60, "model.hidden": 16}


@pytest.mark.parametrize("method", [*METHODS, "joined", "auto"])
def test_a_single_factor_is_fitted_predicted_and_stored(tmp_path, method):
    rows = additive_samples((3,))
    X, y = rows.inputs, np.array(["cat", "dog", "eel"])[rows.labels[:, 0]]
    classifier = recombo.Classifier(method, folds=2, settings=BRIEF).fit(X[::2], y[::2])
    predicted, probabilities = classifier.predict(X), classifier.predict_proba(X)
    assert predicted.shape == y.shape and (predicted == y)[1::2].mean() > 0.9
    assert probabilities.shape == (60, 3) and probabilities.sum(1) == pytest.approx(1)
    classifier.save(tmp_path)
    model = recombo.load(tmp_path)
    found = model.predict(X)
    assert list(model.factors) == ["y"] and list(found.y_pred) == list(predicted)
    assert found.confidence.to_numpy() == pytest.approx(probabilities.max(1), abs=1e-4)


def test_the_additive_method_trains_and_stores_no_network(tmp_path, monkeypatch):
    monkeypatch.setattr(Trainer, "__init__", lambda *_, **__: pytest.fail("It trained a network."))
    rows = additive_samples()
    classifier = recombo.Classifier("additive", folds=2).fit(rows.inputs, rows.labels)
    assert classifier.score(rows.inputs, rows.labels) > 0.95
    classifier.save(tmp_path)
    fits = recombo.load(tmp_path).stored.fits
    assert "additive" in fits and not any(isinstance(fit, NetworkMethod) for fit in fits.values())
