"""One way to fit a model, and validation that has not seen its rows."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

import recombo
from recombo.data.projection import View
from recombo.data.splitting.folds import HoldoutSplit, make_folds
from recombo.methods.base import TrainingSet
from recombo.methods.grid import Grid
from recombo.methods.linear import Logistic
from recombo.model.calibration import softmax_of
from recombo.steps.context import FeatureSpace, fit_projection, fold_parts
from recombo.steps.trial_scores import NetworkValidation
from recombo.training.jobs import TrainJob
from support import additive_samples, plan_for

BRIEF = {"tune.steps": 8, "train.steps": 20, "model.hidden": 16}


def noisy_table(features):
    """Rows with four holes, hard enough that another fit would give other probabilities."""
    rows = additive_samples(rows_each=12, features=features, noise=0.7 * features**0.4)
    X, y = pd.DataFrame(rows.inputs).add_prefix("x"), pd.DataFrame(rows.labels, columns=["a", "b"])
    return X, y, y["a"] != y["b"]


@pytest.mark.parametrize(
    ("features", "method", "trials"), [(12, "auto", 2), (300, "joined", 0), (12, "additive", 0)]
)
@pytest.mark.filterwarnings("error:These rows have drifted")
def test_a_study_and_a_classifier_are_the_same_model(tmp_path, features, method, trials):
    X, y, is_seen = noisy_table(features)
    data = {"X": X[is_seen], "y": y[is_seen], "groups": np.arange(is_seen.sum()) // 2}
    settings = {**BRIEF, "tune.trials": trials}
    classifier = recombo.Classifier(method, folds=3, settings=settings, random_state=7).fit(**data)
    settings |= {"methods.choose": method, "methods.folds": 3, "seed": 7, "split.holdout": "none"}
    metrics = recombo.run(tmp_path, settings, **data)
    expected = recombo.load(tmp_path / "outputs/model").predict(X)
    pd.testing.assert_frame_equal(classifier.model_.predict(X), expected, atol=1e-4)
    assert expected["confidence"].quantile(0.25) < 0.9
    for side, score in classifier.validation_.loc[classifier.method_].items():
        assert score == pytest.approx(metrics["model"][f"validation_{side}"])


def test_a_folds_features_owe_nothing_to_its_validation_rows():
    rows = additive_samples(rows_each=10, features=300, noise=2)
    features = FeatureSpace(fit_projection(rows, View(), None), is_projected=True)
    fold, changed = make_folds(rows, 8, 0)[0], rows.inputs.copy()
    changed[np.concatenate([fold.val_unseen, fold.val_seen])] *= 3
    before, after = (
        next(features.holdouts(fold_parts(replace(rows, inputs=inputs), 8, 0)))
        for inputs in (rows.inputs, changed)
    )
    np.testing.assert_array_equal(before.train.inputs, after.train.inputs)
    assert after.val_seen.inputs.std() > 2 * before.val_seen.inputs.std()


def test_few_folds_each_leave_out_as_little_as_eight_do():
    rows = additive_samples((8, 6), rows_each=8)
    few, eight = make_folds(rows, 3, 0), make_folds(rows, 8, 0)
    assert [len(np.unique(rows.labels[fold.train], axis=0)) for fold in few] == [42] * 3
    assert [list(fold.train) for fold in few] == [list(fold.train) for fold in eight[:3]]


@pytest.mark.parametrize("is_gated", [False, True])
def test_a_trial_is_scored_on_seen_rows_too_and_not_on_a_nuisance_factor(is_gated):
    rows, random = additive_samples((4, 4, 3), rows_each=6), np.random.default_rng(0)
    # No input tells the nuisance factor, and every input of the seen rows is another row's.
    labels = np.column_stack([rows.labels[:, :2], random.integers(0, 3, len(rows))])
    rows = replace(rows, labels=labels, schema=replace(rows.schema, nuisance=1))
    is_hole = labels[:, 0] == labels[:, 1]
    train, unseen = rows.take(np.flatnonzero(~is_hole)), rows.take(np.flatnonzero(is_hole))
    split = HoldoutSplit(train, unseen, replace(train, inputs=train.inputs[::-1].copy()))
    fit = TrainJob(plan_for(train), train).start("cpu")
    fit.run_until(fit.plan.steps)
    scores = NetworkValidation("balanced", split, is_gated)(fit).summary()
    assert scores == pytest.approx({"val_unseen": 1, "val_seen": 0, "score": 0.5}, abs=0.1)
    assert NetworkValidation("unseen", split, is_gated)(fit).summary()["score"] > 0.9


def test_logistic_is_scikit_learns_logistic_regression():
    rows = additive_samples((4, 2), noise=3)
    fit, grid = Logistic(C=0.1).fit(TrainingSet(rows), "cpu"), Grid.of(rows)
    scores = fit.scorer(grid, "cpu", "fp32")(rows.inputs)
    marginals = softmax_of(scores, grid).predict().marginals
    for probabilities, y in zip(marginals, rows.labels.T, strict=True):
        expected = LogisticRegression(C=0.1).fit(rows.inputs, y).predict_proba(rows.inputs)
        np.testing.assert_allclose(probabilities, expected, atol=1e-4)


def test_a_grid_that_is_too_large_to_enumerate_draws_a_note():
    rows = additive_samples((45, 45), rows_each=1, features=4).subsample(400)
    classifier = recombo.Classifier("additive", folds=2, settings={"train.steps": 2})
    with pytest.warns(UserWarning, match="2,025 combinations. Above 2,000"):
        classifier.fit(rows.inputs, rows.labels)
