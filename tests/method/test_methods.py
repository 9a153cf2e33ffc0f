"""The checks that every method passes."""

from functools import cache

import numpy as np
import pytest

from recombo.core.params import settings_from
from recombo.core.serialization import from_bytes, to_bytes
from recombo.data.grid import is_among
from recombo.data.projection import View
from recombo.methods import METHODS
from recombo.methods.base import TrainingContext
from recombo.methods.grid import Grid
from recombo.methods.plugins import UserClassifier
from recombo.model.calibration import softmax_of
from recombo.steps.calibrating import fit_calibration
from recombo.steps.context import FeatureSpace, fit_projection, fold_parts
from recombo.steps.validation import score_fold
from recombo.training.targets import TARGETS
from support import QUICK, additive_samples, samples_of

PLUGIN = "sklearn.linear_model:LogisticRegression"
ALL_METHODS = METHODS | {PLUGIN: UserClassifier(path=PLUGIN)}
SMALL, TOO_LARGE = (4, 4), (5,) * 5
# These learn which combinations occur, which is why they are only rivals.
MISLED_BY_HOLES = {"plain"}
SETTINGS = settings_from(
    {**QUICK, "data.path": "rows.csv", "data.factors": "f0,f1", "search.steps": 3}
)


def context_and_tests(rows, is_tested, fold_count=2):
    """What a method may read of the training rows, and the test rows in the same features."""
    training = rows.take(~is_tested)
    features = FeatureSpace(fit_projection(training, View(), None), is_projected=True)
    folds = list(features.holdouts(fold_parts(training, fold_count, 0)))
    context = TrainingContext(
        SETTINGS,
        seed=0,
        training=features.training_set(training),
        tuning_split=folds[0],
        folds=folds,
        seen_rows=features.training_set(training).rows,
    )
    return context, features.training_set(rows.take(is_tested)).rows


@cache
def additive_task(counts):
    """Additive rows. The first two factors never have the same level in training."""
    random = np.random.default_rng(0)
    labels = random.integers(0, counts, (800, len(counts)))
    inputs = sum(random.normal(size=(n, 32))[labels[:, k]] for k, n in enumerate(counts))
    rows = samples_of(labels, inputs + 0.3 * random.normal(size=inputs.shape), counts)
    is_tested = (labels[:, 0] == labels[:, 1]) | (np.arange(len(labels)) % 8 == 0)
    return context_and_tests(rows, is_tested)


def training_and_tests(counts):
    context, tested = additive_task(counts)
    return context.training.rows, tested


@cache
def fit(name, counts):
    context = additive_task(counts)[0]
    return ALL_METHODS[name].candidates(context)[0].fit(context.training, "cpu")


def scorer(name, counts, fitted=None):
    grid = Grid.of(training_and_tests(counts)[0])
    return (fitted or fit(name, counts)).scorer(grid, "cpu", "fp32")


def is_right(name, counts):
    training, tested = training_and_tests(counts)
    grid, scores = Grid.of(training), scorer(name, counts)(tested.inputs)
    assert np.isfinite(scores.values).all()
    return (softmax_of(scores, grid).most_probable() == tested.labels).all(1)


@pytest.mark.parametrize("name", ALL_METHODS)
def test_additive_data_is_learnt(name):
    training, tested = training_and_tests(SMALL)
    is_seen, right = is_among(tested.labels, training.labels), is_right(name, SMALL)
    assert right[is_seen].mean() > 0.95
    assert right[~is_seen].mean() > (0.25 if name in MISLED_BY_HOLES else 0.9)


@pytest.mark.parametrize("name", ALL_METHODS)
def test_a_stored_fit_gives_the_same_scores(name):
    assert fit(name, SMALL).can_be_stored
    rows = training_and_tests(SMALL)[1].inputs
    loaded = scorer(name, SMALL, from_bytes(to_bytes(fit(name, SMALL))))
    np.testing.assert_allclose(loaded(rows).values, scorer(name, SMALL)(rows).values, atol=1e-9)


@pytest.mark.parametrize("name", ALL_METHODS)
def test_a_rows_scores_do_not_depend_on_its_batch(name):
    score, rows = scorer(name, SMALL), training_and_tests(SMALL)[1].inputs
    together, alone = score(rows), score(rows[7:8])
    np.testing.assert_allclose(alone.values, together.values[7:8], rtol=1e-4, atol=1e-4)
    if together.evidence is not None:
        np.testing.assert_allclose(alone.evidence, together.evidence[7:8], atol=1e-6)


@pytest.mark.parametrize("name", ALL_METHODS)
def test_a_second_fit_gives_the_same_scores(name):
    rows, again = training_and_tests(SMALL)[1].inputs, fit.__wrapped__(name, SMALL)
    first, second = (scorer(name, SMALL, fitted)(rows).values for fitted in (None, again))
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("name", ALL_METHODS)
def test_a_grid_too_large_to_list_is_scored_by_every_method(name):
    training = training_and_tests(TOO_LARGE)[0]
    assert not Grid.of(training).is_enumerated
    assert ALL_METHODS[name].applies_to(TARGETS["labels"])
    assert is_right(name, TOO_LARGE).mean() > (0.25 if name in MISLED_BY_HOLES else 0.9)


@pytest.mark.parametrize("name", ["additive", "seen_softmax", "mixed_effects"])
def test_a_calibration_on_few_wide_rows_holds_for_new_ones(name):
    rows = additive_samples((4, 3), rows_each=10, features=1200)
    rows = rows.take(rows.labels[:, 0] != rows.labels[:, 1])
    context, new = context_and_tests(rows, np.arange(len(rows)) % 2 == 0, fold_count=4)
    method, grid = METHODS[name].candidates(context)[0], Grid.of(context.training.rows)
    folds = [score_fold(method, name, fold, "cpu").of_members([name]) for fold in context.folds]
    calibration = fit_calibration([name], folds, is_gated=True)
    assert calibration.gate is not None
    score = method.fit(context.training, "cpu").scorer(grid, "cpu", "fp32")
    assert (
        calibration.distribution({name: score(new.inputs)}, grid).most_probable() == new.labels
    ).all(1).mean() > 0.8


@pytest.mark.parametrize("width", [90, 9])
def test_the_lda_is_scikit_learns(width):
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

    from recombo.methods.linear import _fit_shrinkage_lda

    random = np.random.default_rng(0)
    levels = np.repeat([0, 2, 5, 6], [12, 7, 20, 2])
    features = random.normal(size=(41, width)) * random.uniform(0.1, 9, width) + levels[:, None]
    features[:, 0] = 3
    expected = LinearDiscriminantAnalysis(solver="lsqr", shrinkage="auto").fit(features, levels)
    weights, bias = _fit_shrinkage_lda(features, levels)
    np.testing.assert_allclose(weights, expected.coef_.T, atol=1e-8)
    np.testing.assert_allclose(bias, expected.intercept_, atol=1e-7)
