import json
import pickle
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.utils.estimator_checks import parametrize_with_checks

import recombo
from reactions import FACTORS, reactions
from recombo import Regressor
from support import refused

TRAIN, TEST = reactions()[:70], reactions()[70:]
COLUMNS = ["yield_pred", "yield_low", "yield_high"]
pytestmark = pytest.mark.filterwarnings("ignore:There are too few measurements")


def quick(**parameters):
    return Regressor(**{"method": "additive", "folds": 2} | parameters)


def as_set(frame, columns=FACTORS):
    return set(frame[columns].itertuples(index=False, name=None))


def test_it_beats_the_forest_and_the_additive_model_and_its_intervals_hold(regressor):
    assert regressor.score(TEST, TEST["yield"]) > 0.98
    r2 = regressor.validation_.r2
    assert r2[regressor.method_] > max(r2.forest, r2.additive) + 0.02
    low, high = regressor.predict_interval(TEST).T
    assert TEST["yield"].between(low, high).mean() > 0.85
    assert (high - low).mean() < TEST["yield"].std()
    assert (np.diff(regressor.predict_interval(TEST, coverage=0.5))[:, 0] < high - low).all()


def test_an_outcome_of_noise_gets_no_validation_score():
    noise = np.random.default_rng(0).normal(size=60)
    # Three repeats of each combination would be easy to predict from each other.
    rows = pd.concat([TRAIN[:60].assign(**{"yield": noise})] * 3)
    assert Regressor(folds=2).fit(rows, "yield").validation_.r2.max() < 0.1


def test_inputs_of_any_form_give_the_same_predictions(regressor, tmp_path):
    TEST.to_csv(tmp_path / "rows.csv", index=False, sep=";")
    rows, expected = TEST[FACTORS], regressor.predict(TEST)
    numbers = rows.assign(heat=rows.heat.str[:-1].astype(float))
    forms = [rows.to_numpy(), rows.to_dict("records"), rows.to_dict("list"), rows.iloc[:, ::-1]]
    for form in (*forms, numbers, tmp_path / "rows.csv"):
        assert regressor.predict(form) == pytest.approx(expected)
    assert regressor.predict(rows.iloc[0]) == pytest.approx(expected[:1], abs=1e-4)


def test_a_numeric_level_is_interpolated_and_any_other_unknown_one_is_refused(regressor):
    rows = pd.DataFrame(
        {"ligand": "L3", "base": "DBU", "heat": ["20C", "40C", "60C", "80C", "100C"]}
    )
    assert regressor.predict(rows) == pytest.approx([24, 28, 32, 36, 40], abs=2.5)
    with pytest.warns(UserWarning, match="heat 300C is outside the measured range of 20 to 100"):
        far = regressor.predict_interval(rows.assign(heat="300C"))
    assert np.diff(far).min() > 2 * np.diff(regressor.predict_interval(rows)).max()
    for bad, words in (
        (rows.assign(base="DBV"), ["row 1", "'DBV' is not a level of base", "Did you mean DBU?"]),
        (rows.assign(heat="300K"), ["'300K'", "Give a number"]),
        (rows.assign(base=None), ["base is empty"]),
        (rows.drop(columns="base"), ["no column base"]),
    ):
        with refused(*words):
            regressor.predict(bad)


def test_descriptors_predict_a_level_that_was_never_measured():
    rows = reactions()
    sizes = pd.DataFrame({"size": range(8)}, [f"L{n}" for n in range(8)])
    train, test = rows[rows.ligand != "L5"][:60], rows[rows.ligand == "L5"]
    model = Regressor(descriptors={"ligand": sizes}, folds=2).fit(train, "yield")
    assert model.score(test, "yield") > 0.9
    low, high = model.predict_interval(test).T
    assert test["yield"].between(low, high).mean() > 0.8


def test_unordered_factors_share_their_levels():
    effects = dict(zip("ABCDEFGH", np.random.default_rng(0).normal(size=8), strict=True))
    pairs = pd.DataFrame(combinations(effects, 2), columns=["first", "second"])
    pairs["y"] = pairs["first"].map(effects) + pairs.second.map(effects)
    train, test = pairs.drop([0, 9, 20]), pairs.loc[[0, 9, 20]]
    model = quick(unordered=["first", "second"]).fit(train, "y")
    # A is only ever in first place.
    mirrored = test.rename(columns={"first": "second", "second": "first"})
    assert model.predict(mirrored) == pytest.approx(test.y.to_numpy(), abs=0.01)
    assert model.model_.predict(
        train.set_axis(["second", "first", "y"], axis=1)
    ).seen_combination.all()
    with pytest.warns(UserWarning, match="Only 3 possible"):
        assert as_set(model.suggest(5), ["first", "second"]) == as_set(test, ["first", "second"])


def test_several_outcomes_with_gaps_and_extreme_scales(few_steps):
    y = pd.DataFrame({"yield": TRAIN["yield"], "mass/g": 1e-30 * TRAIN["yield"], "constant": 7.0})
    y.loc[::3, "yield"] = y.loc[1::3, "mass/g"] = np.nan
    model = quick().fit(TRAIN[FACTORS], y)
    predicted = model.predict(TEST)
    assert predicted.shape == (50, 3) and (predicted[:, 2] == 7).all()
    for column in (predicted[:, 0], 1e30 * predicted[:, 1]):
        assert np.abs(column - TEST["yield"]).mean() < 0.4 * TEST["yield"].std()
    assert (
        model.predict_interval(TEST).shape == (50, 3, 2) and model.score(TRAIN[FACTORS], y) > 0.85
    )
    with refused("Name the outcome", "mass/g"):
        model.suggest(3)
    with pytest.warns(UserWarning, match="Only 50 possible"):
        assert as_set(model.suggest(60, minimize="yield")) == as_set(TEST)


def test_a_series_that_is_named_like_a_factor_leaves_that_factor_in_place(few_steps):
    y = TRAIN.base.map(len) + TRAIN["yield"].to_numpy()
    assert y.name == "base"
    assert list(quick().fit(TRAIN[FACTORS], y).model_.factors) == FACTORS
    assert list(quick().fit(TRAIN, TRAIN["yield"]).model_.factors) == FACTORS


def test_suggestions_are_unmeasured_good_and_varied(regressor):
    batch = regressor.suggest(8)
    assert list(batch) == [*FACTORS, *COLUMNS] and len(as_set(batch)) == 8
    assert as_set(batch) <= as_set(TEST)
    assert as_set(TEST.nlargest(1, "yield")) <= as_set(batch)
    assert batch.merge(TEST)["yield"].mean() > TEST["yield"].quantile(0.75)
    assert regressor.suggest(8, minimize=True).merge(TEST)["yield"].mean() < TEST["yield"].quantile(
        0.25
    )
    greedy = regressor.suggest(8, explore=0)
    assert list(greedy.yield_pred) == pytest.approx(
        np.sort(regressor.predict(TEST))[::-1][:8], abs=1e-4
    )

    def shared_levels(frame):
        return sum((a == b).sum() for a, b in combinations(frame[FACTORS].to_numpy(), 2))

    assert shared_levels(regressor.suggest(8, explore=20)) < shared_levels(greedy)
    assert set(regressor.suggest(5, possible={"base": ["KOAc", "CsF"]}).base) <= {"KOAc", "CsF"}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"n": 0}, ["number of suggestions"]),
        ({"explore": -1}, ["explore"]),
        ({"maximize": "yeild"}, ["Did you mean yield?"]),
        ({"maximize": "yield", "minimize": "yield"}, ["either"]),
    ],
)
def test_a_wrong_request_for_suggestions_names_its_fault(regressor, arguments, words):
    with refused(*words):
        regressor.suggest(**arguments)


def test_a_huge_grid_is_searched_near_its_best_and_keeps_the_types_of_its_levels(few_steps):
    X = np.random.default_rng(0).integers(10, size=(400, 9))
    batch = quick().fit(X, X.sum(1)).suggest(3, explore=0).iloc[:, :9]
    assert (batch.dtypes == np.int64).all() and batch.sum(axis=1).min() > X.sum(1).max()


def test_a_model_survives_saving_and_pickling_and_a_damaged_one_is_refused(regressor, tmp_path):
    expected = regressor.model_.predict(TEST)
    assert list(expected) == ["id", *FACTORS, *COLUMNS, "seen_combination"]
    regressor.save(tmp_path / "model")
    for model in (recombo.load(tmp_path / "model"), pickle.loads(pickle.dumps(regressor)).model_):
        pd.testing.assert_frame_equal(model.predict(TEST), expected)
    (tmp_path / "notes.txt").write_text("mine")
    with refused("is not a model"):
        regressor.save(tmp_path)
    description = json.loads((path := tmp_path / "model/model.json").read_text())
    del description["schema"]["factors"][0]["levels"][-1]
    path.write_text(json.dumps(description))
    with refused("damaged"):
        recombo.load(tmp_path / "model")


def test_a_fit_is_seeded_and_leaves_the_callers_random_state_alone(few_steps):
    state = torch.get_rng_state()
    with torch.no_grad():
        first, again, other = (
            quick(method="network", random_state=seed).fit(TRAIN, "yield").predict(TEST)
            for seed in (0, 0, 1)
        )
    assert list(first) == list(again) != list(other) and torch.equal(state, torch.get_rng_state())


def test_a_users_own_regressor_is_stored_and_a_classifier_is_refused(few_steps, tmp_path):
    quick(method="sklearn.linear_model:Ridge").fit(TRAIN, "yield").save(tmp_path)
    model = recombo.load(tmp_path)
    assert (
        model.method == "sklearn.linear_model:Ridge"
        and model.predict(TEST).yield_pred.corr(TEST["yield"]) > 0.9
    )
    for method, words in (("sklearn.svm:SVC", "it is a classifier"), ("slots", "gaussian_process")):
        with refused(words):
            quick(method=method).fit(TRAIN, "yield")


def expected_failures(estimator):
    two_combinations = "Its data has two distinct rows, and validation needs three."
    return {
        "check_estimators_nan_inf": "A row that lacks a level is skipped, with a warning.",
        "check_estimators_pickle": two_combinations,
        "check_pipeline_consistency": two_combinations,
    }


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks([quick()], expected_failed_checks=expected_failures)
def test_scikit_learns_checks(few_steps, estimator, check):
    check(estimator)
