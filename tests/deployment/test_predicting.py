"""`unseen_share`, `known` and `coverage`: in Python, on the command line and when served."""

import json
import pickle
import warnings
from functools import partial

import mlflow
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

import recombo
from gestures import FACTORS, GESTURES, features, is_right, training_rows
from recombo.backends.tracking.runs import pyfunc_arguments
from recombo.core.sections import Serving
from recombo.data.levels import bin_values, find_level
from support import CHECKOUT, refused

pytestmark = [
    pytest.mark.xdist_group("deployment"),
    pytest.mark.filterwarnings("error::UserWarning"),
]


@pytest.fixture(scope="module")
def model(both_scored):
    return both_scored.model_


@pytest.fixture(scope="module")
def rare_holes(same_day):
    return same_day[~same_day.is_hole | (np.arange(len(same_day)) % 16 == 0)]


def test_a_model_that_is_told_of_rare_holes_makes_fewer_errors(model, rare_holes):
    half, *others = (model.predict(rare_holes, unseen_share=share) for share in (0.5, 0.02, None))
    for found in others:
        assert is_right(found, rare_holes).mean() > is_right(half, rare_holes).mean() + 0.02
    assert model.predict(rare_holes, unseen_share=0).seen_combination.all()
    assert not model.predict(rare_holes, unseen_share=1).seen_combination.any()


def test_the_default_estimates_the_share_and_acts_on_an_extreme_one(model, rare_holes, same_day):
    holes = same_day[same_day.is_hole]
    half = pd.concat([holes, same_day[~same_day.is_hole][::3]])
    for rows in (rare_holes, half, holes):
        found = model.predict(rows)
        (share,) = set(found.pop("unseen_share"))
        assert share == pytest.approx(rows.is_hole.mean(), abs=0.08)
        used = 0.5 if rows is half else share
        pd.testing.assert_frame_equal(found, model.predict(rows, unseen_share=used))


def test_a_few_rows_or_drifted_ones_keep_a_share_of_one_half(model, same_day, next_day):
    for rows in (same_day[~same_day.is_hole][:2], same_day[same_day.is_hole][:1], next_day):
        with warnings.catch_warnings(action="ignore"):
            found, half = model.predict(rows), model.predict(rows, unseen_share=0.5)
        pd.testing.assert_frame_equal(found.drop(columns="unseen_share"), half)


def test_a_classifier_changes_its_share_without_a_fit_and_saves_it(both_scored, same_day, tmp_path):
    rows = features(same_day)
    told = pickle.loads(pickle.dumps(both_scored)).set_params(unseen_share=0.02)
    assert (told.predict(rows) == both_scored.predict(rows, unseen_share=0.02)).all()
    assert (told.predict(rows) != both_scored.predict(rows)).any()
    assert not np.allclose(told.predict_proba(rows)[0], both_scored.predict_proba(rows)[0])
    told.save(tmp_path / "model")
    stored = recombo.load(tmp_path / "model").predict(rows)
    assert (stored.gesture_pred == told.predict(rows)[:, 0]).all()


def test_a_given_level_is_kept_and_helps_with_the_other_factor(model, same_day):
    predict = partial(model.predict, unseen_share=0.5)
    unaided = predict(same_day)
    given = predict(features(same_day), known=same_day[["subject"]])
    assert (given.subject_pred == same_day.subject).all()
    assert given.subject_confidence.to_numpy() == pytest.approx(1)
    hits = [(found.gesture_pred == same_day.gesture).mean() for found in (unaided, given)]
    assert hits[1] > hits[0]
    for known in ({"Subject": list(same_day.subject)}, same_day.subject, "subject", ["subject"]):
        pd.testing.assert_frame_equal(predict(same_day, known=known), given)
    wrong = model.predict(same_day[:20], known={"subject": "person3"})
    assert set(wrong.subject_pred) == {"person3"}
    half = predict(same_day, known={"subject": same_day.subject.where(same_day.index % 2 > 0)})
    pd.testing.assert_frame_equal(half[::2], unaided[::2])
    pd.testing.assert_frame_equal(half[1::2], given[1::2])


def test_a_known_factor_is_read_from_its_column_and_is_not_predicted(subject_known, same_day):
    rows, known = features(same_day), same_day[["subject"]]
    predicted = subject_known.predict(rows, known=known)
    assert predicted.shape == (len(rows), 1) and list(subject_known.model_.factors) == ["gesture"]
    assert (subject_known.predict(rows.join(known)) == predicted).all()
    accuracy = (predicted[:, 0] == same_day.gesture).mean()
    assert subject_known.score(rows, same_day[FACTORS]) == accuracy
    assert subject_known.score(rows.join(known), same_day.gesture) == accuracy
    with pytest.warns(UserWarning, match="expects each row's subject"):
        assert (subject_known.predict(rows)[:, 0] == same_day.gesture).mean() < accuracy
    found = subject_known.model_.predict(same_day)
    assert (found.seen_combination != same_day.is_hole)[is_right(found, same_day)].all()


def test_a_known_factor_may_be_a_column_of_x_or_come_first_in_y(subject_known, same_day):
    rows = training_rows()
    expected = subject_known.predict(same_day)
    in_x = clone(subject_known).fit(features(rows).join(rows.subject), rows.gesture)
    assert (in_x.predict(same_day) == expected[:, 0]).all()
    numbered = rows[FACTORS[::-1]].assign(gesture=rows.gesture.map(GESTURES.index))
    first = clone(subject_known).fit(features(rows), numbered)
    assert (np.array(GESTURES)[first.predict(same_day)] == expected).all()


def test_a_number_is_given_as_the_level_of_its_bin():
    values = np.array([-3.0, -0.5, 0.0, 1.9, 2.0, 1e6])
    names = bin_values(values, [-0.5, 2.0])
    levels = sorted(set(names))
    assert [levels[find_level(value, levels)] for value in values] == list(names)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"unseen_share": 2}, "from 0 to 1"),
        ({"unseen_share": float("nan")}, "from 0 to 1"),
        ({"unseen_share": True}, "from 0 to 1"),
        ({"unseen_share": "Automatic"}, "or auto"),
        ({"coverage": 90}, "such as 0.9"),
        ({"coverage": 1}, "below 1"),
        ({"known": {"subjet": "person1"}}, "Did you mean subject?"),
        ({"known": {"subject": "persn1"}}, "Did you mean person1?"),
        ({"known": {"subject": "\uff50\uff45\uff52son\uff11"}}, "Did you mean person1?"),
        ({"known": {"gesture": "pinhc"}}, "Did you mean pinch?"),
        ({"known": {"subject": ["person1"] * 2}}, "a value for each row"),
        ({"known": "subject"}, "has no column subject"),
        ({"known": np.zeros(5)}, "a frame or a dict"),
    ],
)
def test_a_bad_argument_names_its_remedy(model, subject_known, same_day, arguments, words):
    rows = features(same_day)[:5]
    with refused(words):
        model.predict(rows, **arguments)
    if "subject" in str(arguments):
        with pytest.raises(ValueError, match=words):
            subject_known.predict(rows, **arguments)


@pytest.mark.parametrize(
    ("parameters", "words"),
    [
        ({"known": "subjet"}, "Did you mean subject"),
        ({"known": FACTORS}, "Leave one to predict"),
        ({"known": "subject", "nuisance": "subject"}, "Name it once"),
        ({"nuisance": 1}, "a list of names"),
        ({"unseen_share": -0.1}, "from 0 to 1"),
    ],
)
def test_a_bad_parameter_is_refused_before_the_fit(parameters, words):
    rows = training_rows()
    with pytest.raises(ValueError, match=words):
        recombo.Classifier(**parameters).fit(features(rows), rows[FACTORS])


@pytest.mark.parametrize("known", [None, "subject"])
def test_sets_cover_what_was_asked_and_grow_with_it(model, same_day, known):
    truth, sizes = list(zip(same_day.gesture, same_day.subject, strict=True)), []
    for coverage in (0.8, 0.97):
        sets = model.predict(same_day, known=known, coverage=coverage).prediction_set
        is_covered = np.array([row in members for row, members in zip(truth, sets, strict=True)])
        for is_kind in (same_day.is_hole, ~same_day.is_hole):
            assert is_covered[is_kind].mean() > coverage - 0.05
        sizes.append(sets.map(len).mean())
    assert sizes[0] < sizes[1] < 8
    with pytest.warns(UserWarning, match="too few rows"):
        assert len(model.predict(same_day[:1], coverage=0.99999).prediction_set[0]) == 48


def test_an_older_model_takes_a_share_and_levels_but_has_no_sets():
    folder = CHECKOUT / "tests/fixtures/format-3/table"
    old, rows = recombo.load(folder / "model"), folder / "input.csv"
    assert old.predict(rows, unseen_share=0).seen_combination.all()
    factor, levels = next(iter(old.factors.items()))
    assert set(old.predict(rows, known={factor: levels[1]})[f"{factor}_pred"]) == {levels[1]}
    with refused("Run its study again"):
        old.predict(rows, coverage=0.9)


def test_the_command_and_the_served_model_answer_as_python_does(model, same_day, tmp_path, typed):
    rows = same_day[::8].drop(columns=["gesture", "day", "is_hole"]).reset_index(drop=True)
    rows.to_csv(tmp_path / "new.csv", index=False)
    model.save(tmp_path / "model")
    expected = model.predict(rows, known="subject", unseen_share=0.1, coverage=0.97)
    sets = [list(map(list, members)) for members in expected.prediction_set]
    line = f"predict {tmp_path}/model {tmp_path}/new.csv -o {tmp_path}/out"
    for suffix in ("csv", "jsonl", "parquet"):
        typed(f"{line}.{suffix} --known subject --unseen-share 0.1 --coverage 0.97")
    written = pd.read_csv(tmp_path / "out.csv", converters={"prediction_set": json.loads})
    assert list(written.prediction_set) == sets
    np.testing.assert_allclose(written.confidence, expected.confidence, atol=1e-5)
    assert list(pd.read_json(tmp_path / "out.jsonl", lines=True).prediction_set) == sets
    assert [
        list(map(list, s)) for s in pd.read_parquet(tmp_path / "out.parquet").prediction_set
    ] == sets
    typed(f"{line}.csv --unseen-share auto")
    assert "unseen_share" in pd.read_csv(tmp_path / "out.csv")
    assert "such as 0.02 for 2%" in typed(f"{line}.csv --unseen-share 2%", status=2)

    arguments = pyfunc_arguments(tmp_path / "model", Serving())
    with warnings.catch_warnings(action="ignore"):
        mlflow.pyfunc.save_model(tmp_path / "pyfunc", **arguments)
        served = mlflow.pyfunc.load_model(tmp_path / "pyfunc")
    params = {"known": ["subject"], "unseen_share": 0.1, "coverage": 0.97}
    pd.testing.assert_frame_equal(served.predict(rows, params), expected)
    assert "unseen_share" in served.predict(rows)
    assert "unseen_share" not in served.predict(rows, {"estimate_unseen_share": False})
