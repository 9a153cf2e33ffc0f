"""A new day and a new person: the warning, adapting, and validation across both."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import recombo
from gestures import FACTORS, features, gesture_rows, is_right, training_rows
from recombo.core.params import settings_from
from recombo.data.loading.in_memory import dataset_from_memory
from recombo.data.splitting.folds import make_folds
from support import QUICK, refused

pytestmark = pytest.mark.xdist_group("deployment")
no_warning = pytest.mark.filterwarnings("error::UserWarning")
DRIFT = "drifted as a whole"


def accuracy(model, rows, **arguments):
    return is_right(model.predict(rows, **arguments), rows).mean()


@no_warning
@pytest.mark.parametrize("name", ["both_scored", "subject_known"])
def test_a_new_day_draws_a_warning_and_holes_alone_do_not(request, name, same_day, next_day):
    model = request.getfixturevalue(name).model_
    for seed in range(5):
        with pytest.warns(UserWarning, match=DRIFT):
            model.predict(next_day.sample(100, random_state=seed))
        model.predict(same_day.sample(100, random_state=seed))
    model.predict(same_day[same_day.is_hole])
    model.predict(next_day[:5])


@no_warning
@pytest.mark.parametrize("sessions", [None, "day"])
def test_adapting_to_a_new_day_helps_its_later_rows_and_keeps_the_old(
    subject_known, same_day, next_day, sessions, tmp_path
):
    model, later = subject_known.model_, gesture_rows(day=1, rows_each=10, seed=3)
    with pytest.warns(UserWarning, match=DRIFT):
        before = accuracy(model, later)
    model.adapt(next_day.drop(columns="gesture"), sessions=sessions).save(tmp_path / "model")
    adapted = recombo.load(tmp_path / "model")
    found = adapted.predict(later)
    assert is_right(found, later).mean() > before + 0.05
    assert found.confidence.mean() == pytest.approx(is_right(found, later).mean(), abs=0.12)
    assert accuracy(adapted, same_day) > accuracy(model, same_day) - 0.01
    first, among = (adapted.predict(r, unseen_share=0.5).confidence[0] for r in (later[:1], later))
    assert first == pytest.approx(among)
    (record,) = adapted.adaptations
    assert record["is_changed"] and "8 new session(s)" in record["outcome"]
    assert "has drifted" in record["outcome"]
    assert record["sessions"][0]["levels"] == {"subject": "person0"}
    assert record["sessions"][0]["session"] == (sessions and "day1")


def test_a_new_level_is_a_draw_from_the_levels(both_scored, subject_known, subject_nuisance):
    rows = gesture_rows(day=0, rows_each=40, seed=4, subjects=[8, 9])
    with pytest.warns(UserWarning, match="no subject called person8, person9"):
        told = subject_known.model_.predict(rows)
        adapted = accuracy(subject_known.model_.adapt(rows), rows)
    with pytest.warns(UserWarning, match=DRIFT):
        forced = (both_scored.predict(rows)[:, 0] == rows.gesture).mean()
        untold = accuracy(subject_nuisance.model_, rows)
    assert min(is_right(told, rows).mean(), untold) > forced + 0.03
    assert adapted > is_right(told, rows).mean() + 0.03
    assert not told.seen_combination.any()
    with refused("is not a level of subject"):
        both_scored.predict(rows, known="subject")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("sessions", [None, 7])
@pytest.mark.parametrize("kind", ["blank", "shuffled", "foreign", "constant", "scaled", "mixed"])
def test_a_bad_batch_does_no_harm_and_says_what_happened(both_scored, same_day, kind, sessions):
    model, good = both_scored.model_, features(same_day)
    random = np.random.default_rng(0)
    values = {
        "blank": np.full(good.shape, np.nan),
        "shuffled": random.permuted(good, axis=0),
        "foreign": random.normal(1, 2, good.shape),
        "constant": np.tile(good.mean(), (len(good), 1)),
        "scaled": 5 * good,
        "mixed": good.where(
            np.broadcast_to(good.index.to_numpy()[:, None] % 4 > 0, good.shape), 5 * good
        ),
    }
    batch = pd.DataFrame(values[kind], columns=good.columns)
    adapted = model.adapt(batch, sessions=sessions)
    for rows in (same_day[same_day.is_hole], same_day[~same_day.is_hole]):
        assert accuracy(adapted, rows) >= accuracy(model, rows) - 0.02
    (record,) = adapted.adaptations
    assert record["foreign_rows"] >= (model.predict(batch).novelty > 0.5).sum()
    assert ("stays as it was" in record["outcome"]) != record["is_changed"]
    assert not (kind in ("blank", "scaled") and record["is_changed"])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("sessions", [None, 7])
@pytest.mark.parametrize("day", [0, 1])
def test_a_batch_of_few_combinations_does_no_harm(both_scored, same_day, day, sessions):
    model, rows = both_scored.model_, gesture_rows(day, rows_each=100, seed=5)
    cell, holes = rows.gesture + rows.subject, rows[rows.is_hole]
    batches = [batch for _, batch in holes.groupby(cell)][::2]
    batches += [holes, rows[rows.gesture == "fist"], rows[cell == cell[100]]]
    before = accuracy(model, same_day)
    for batch in batches:
        adapted = model.adapt(features(batch), sessions=sessions)
        assert accuracy(adapted, batch) >= accuracy(model, batch) - 0.02
        assert accuracy(adapted, same_day) >= before - 0.02


def session_samples(days, groups=None):
    rows = training_rows(days, rows_each=6)
    return dataset_from_memory(
        features(rows), rows[FACTORS], groups and rows[groups], rows.day
    ).samples


def test_each_fold_validates_on_a_session_that_it_lacks():
    rows, left_out = session_samples(range(3)), set()
    for fold in make_folds(rows, 8, seed=0):
        trained = set(map(tuple, rows.labels[fold.train]))
        assert trained >= set(map(tuple, rows.labels[fold.val_seen]))
        assert not trained & set(map(tuple, rows.labels[fold.val_unseen]))
        (session,) = set(rows.sessions[fold.val_seen]) | set(rows.sessions[fold.val_unseen])
        assert session not in rows.sessions[fold.train] and len(fold.val_unseen)
        left_out.add(session)
    assert len(left_out) == 3


@pytest.mark.parametrize("case", ["one session", "a session for each subject", "groups span them"])
def test_sessions_that_cannot_be_left_out_give_ordinary_folds(case):
    rows = session_samples(
        [0] if case == "one session" else [0, 1], "subject" * ("groups" in case) or None
    )
    if "subject" in case:
        rows = replace(rows, sessions=rows.labels[:, 1].astype(str))
    ordinary = make_folds(replace(rows, sessions=None), 4, seed=0)
    for fold, expected in zip(make_folds(rows, 4, seed=0), ordinary, strict=True):
        assert np.array_equal(fold.train, expected.train)


def test_a_classifier_says_when_it_could_not_validate_across_sessions(both_scored):
    rows = training_rows(rows_each=6)
    classifier = recombo.Classifier(**both_scored.get_params())
    with pytest.warns(UserWarning, match="could not leave a session out"):
        classifier.fit(features(rows), rows[FACTORS], sessions=rows.day)


@pytest.fixture(scope="module")
def session_study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sessions")
    training_rows(range(3), rows_each=12).to_csv(folder / "rows.csv", index=False)
    data = {"path": "rows.csv", "factors": "gesture", "known": "subject", "session": "day"}
    settings = {f"data.{key}": value for key, value in data.items()} | {"tune.trials": 0}
    settings |= {"split.share": 0.1, "methods.folds": 3, "predict.unseen_share": 0.2}
    return folder, recombo.run(folder, QUICK | settings)


def test_a_study_reports_accuracy_on_a_new_session_and_a_new_level(session_study):
    folder, metrics = session_study
    model, scores = recombo.load(folder / "outputs/model"), metrics["model"]
    later = pd.concat([gesture_rows(day, 3, seed=day) for day in range(10, 16)])
    assert scores["new_session"] < scores["seen"]
    assert scores["new_session"] == pytest.approx(accuracy(model, later), abs=0.15)
    strangers = pd.concat([gesture_rows(day, 9, seed=day, subjects=[8, 9]) for day in range(6)])
    with pytest.warns(UserWarning, match="new subject"):
        assert scores["new_level"] == pytest.approx(accuracy(model, strangers), abs=0.15)
    assert "a session that it was not trained on" in (folder / "outputs/report.html").read_text()
    assert {"new_session", "new_level"} < set(
        json.loads((folder / "outputs/summary.json").read_text())["model"]
    )


@pytest.mark.filterwarnings("ignore:These rows have drifted")
def test_a_study_tests_at_a_share_of_one_half_and_stores_the_given_one(session_study):
    folder, metrics = session_study
    assert list(metrics["model"]["unseen_by_factor"]) == ["gesture"]
    tested = pd.read_parquet(folder / "outputs/predictions.parquet").query("split == 'test_unseen'")
    model, split = (
        recombo.load(folder / "outputs/model"),
        folder / "data/splits/test_unseen.parquet",
    )
    found = model.predict(split, unseen_share=0.5)
    assert "subject_pred" not in tested and list(found.gesture_pred) == list(tested.gesture_pred)
    np.testing.assert_allclose(found.confidence, tested.confidence, atol=0.02)
    pd.testing.assert_frame_equal(model.predict(split), model.predict(split, unseen_share=0.2))
    assert metrics["model"]["unseen"] == (tested.gesture == tested.gesture_pred).mean()
    assert list(pd.read_csv(folder / "outputs/holes.csv"))[:2] == FACTORS


def test_the_command_adapts_to_the_sessions_in_its_input(session_study, next_day, tmp_path, typed):
    gesture_rows(day=9, rows_each=5, seed=0).to_csv(tmp_path / "new.csv", index=False)
    line = f"adapt {session_study[0]}/outputs/deploy {tmp_path}/new.csv -o {tmp_path}/adapted"
    assert "Adapted to 8 new session(s)" in typed(line)
    assert "Did you mean day?" in typed(f"{line} --session days", status=2)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ({"factors": "a"}, "two or more"),
        ({"factors": "a", "known": "a", "nuisance": "b"}, "a factor to predict"),
        ({"factors": "a,b", "known": "a"}, "put the known last"),
        ({"factors": "a", "known": "b", "nuisance": "b"}, "twice"),
        ({"factors": "a,b", "session": "b"}, "as the session and as a factor"),
    ],
)
def test_factors_that_contradict_each_other_are_refused(data, words):
    with refused(words):
        settings_from({"data.path": "rows.csv", **{f"data.{k}": v for k, v in data.items()}})
