"""The checks that every method passes."""

from functools import cache

import numpy as np
import pytest

from recombo.core.params import settings_from
from recombo.core.results import read_result, write_result
from recombo.data.grid import is_among
from recombo.data.projection import Projection, View
from recombo.data.splitting.folds import folds_of
from recombo.experiment.contest import grid_of, score_fold, validated
from recombo.experiment.planner import Planner
from recombo.experiment.view_choice import projected
from recombo.methods import METHODS, method_named
from recombo.methods.base import Training
from recombo.methods.slots import options_of
from recombo.search.objective import SearchSpec
from support import QUICK, additive_samples, plan_for, samples_of

NAMES = [*METHODS, "sklearn.linear_model:LogisticRegression"]
SMALL, TOO_LARGE = (4, 4), (5,) * 5
# These learn which combinations occur, which is why they are only rivals.
MISLED_BY_HOLES = {"plain"}


@cache
def training_and_tests(counts):
    """Additive rows. The first two factors never have the same level in training."""
    random = np.random.default_rng(0)
    labels = random.integers(0, counts, (800, len(counts)))
    inputs = sum(random.normal(size=(n, 32))[labels[:, k]] for k, n in enumerate(counts))
    rows = samples_of(labels, inputs + 0.3 * random.normal(size=inputs.shape), counts)
    projection = Projection.fit(View(), rows.inputs, True)
    rows = projected(rows, lambda own, _: own.inputs, projection).sample()
    is_tested = (labels[:, 0] == labels[:, 1]) | (np.arange(len(labels)) % 8 == 0)
    return rows.take(~is_tested), rows.take(is_tested)


def candidates(name, rows):
    if name == "slots":
        return [options_of(plan_for(rows), SearchSpec(steps=3))]
    return method_named(name).candidates(Planner(settings_from(QUICK), rows).setting(0))


@cache
def fit(name, counts):
    rows = training_and_tests(counts)[0]
    return method_named(name).fit(candidates(name, rows)[0], Training(rows), "cpu")


def scorer(name, counts, fitted=None):
    grid = grid_of(training_and_tests(counts)[0])
    return method_named(name).scorer(fitted or fit(name, counts), grid, "cpu", "fp32")


def is_right(name, counts):
    training, tested = training_and_tests(counts)
    grid, scores = grid_of(training), scorer(name, counts)(tested.inputs).values
    assert np.isfinite(scores).all()
    return (grid.answer(grid.normalised(scores)).found == tested.labels).all(1)


@pytest.mark.parametrize("name", NAMES)
def test_additive_data_is_learnt(name):
    training, tested = training_and_tests(SMALL)
    is_seen, right = is_among(tested.labels, training.labels), is_right(name, SMALL)
    assert right[is_seen].mean() > 0.95
    assert right[~is_seen].mean() > (0.25 if name in MISLED_BY_HOLES else 0.9)


@pytest.mark.parametrize("name", NAMES)
def test_a_stored_fit_gives_the_same_scores(name, tmp_path):
    assert method_named(name).can_be_stored(fit(name, SMALL))
    write_result(tmp_path / "fit", fit(name, SMALL))
    rows = training_and_tests(SMALL)[1].inputs
    loaded = scorer(name, SMALL, read_result(tmp_path / "fit"))
    np.testing.assert_allclose(loaded(rows).values, scorer(name, SMALL)(rows).values, atol=1e-9)


@pytest.mark.parametrize("name", NAMES)
def test_a_rows_scores_do_not_depend_on_its_batch(name):
    score, rows = scorer(name, SMALL), training_and_tests(SMALL)[1].inputs
    together, alone = score(rows), score(rows[7:8])
    np.testing.assert_allclose(alone.values, together.values[7:8], rtol=1e-4, atol=1e-4)
    if together.evidence is not None:
        np.testing.assert_allclose(alone.evidence, together.evidence[7:8], atol=1e-6)


@pytest.mark.parametrize("name", NAMES)
def test_a_second_fit_gives_the_same_scores(name):
    rows, again = training_and_tests(SMALL)[1].inputs, fit.__wrapped__(name, SMALL)
    first, second = (scorer(name, SMALL, own)(rows).values for own in (None, again))
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("name", NAMES)
def test_a_grid_too_large_to_list_is_scored_by_levels(name):
    training = training_and_tests(TOO_LARGE)[0]
    assert not grid_of(training).is_listed
    if name == "mixed_effects":
        # It keeps a mean for each combination, so it stands aside.
        assert not candidates(name, training)
    else:
        assert is_right(name, TOO_LARGE).mean() > (0.25 if name in MISLED_BY_HOLES else 0.9)


@pytest.mark.parametrize("name", ["additive", "seen_softmax", "mixed_effects"])
def test_a_calibration_on_few_wide_rows_holds_for_new_ones(name):
    rows = additive_samples((4, 3), rows_each=10, features=1200)
    rows = rows.take(rows.labels[:, 0] != rows.labels[:, 1])
    is_new = np.arange(len(rows)) % 2 == 0
    projection = Projection.fit(View(), rows.inputs[~is_new], False)
    rows = projected(rows, lambda own, _: own.inputs, projection).sample()
    training, new = rows.take(~is_new), rows.take(is_new)
    method, options, grid = method_named(name), candidates(name, training)[0], grid_of(training)
    folds = [score_fold(name, options, fold, None, "cpu") for fold in folds_of(training, 4, 0)]
    calibration = validated(rows.schema, [name], [folds])[0]
    score = method.scorer(method.fit(options, Training(training), "cpu"), grid, "cpu", "fp32")
    found = grid.answer(calibration.log_chances({name: score(new.inputs)}, grid)).found
    assert (found == new.labels).all(1).mean() > 0.8
