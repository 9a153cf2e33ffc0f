"""Classifier, as a user of scikit-learn expects it."""

import pickle
import random
import sys

import anndata
import numpy as np
import pandas as pd
import pytest
import torch
from scipy.sparse import csr_array
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from threadpoolctl import threadpool_info

import recombo
from recombo import Classifier, CombinationKFold
from support import (
    COLORS,
    SHAPES,
    additive_samples,
    command,
    refused,
    write_encoder,
    write_images,
)

ROWS = additive_samples(rows_each=30)
CODES, IS_HOLE = ROWS.labels, ROWS.labels[:, 0] == ROWS.labels[:, 1]
X = pd.DataFrame(ROWS.inputs).add_prefix("x")
# As text, 10 would come before 2.
Y = pd.DataFrame(
    {"shape": np.array(SHAPES)[CODES[:, 0]], "dose": np.array([2, 10, 5, 1])[CODES[:, 1]]}
)


def quick(method="additive", **parameters):
    defaults = {"encoder": "none", "folds": 2, "settings": {"train.steps": 2}}
    return Classifier(method, **defaults | parameters)


@pytest.fixture(scope="module")
def fitted():
    return quick("auto", folds=4, settings={"train.steps": 30}).fit(X[~IS_HOLE], Y[~IS_HOLE])


def test_it_names_combinations_that_it_never_saw(fitted):
    assert fitted.score(X[IS_HOLE], Y[IS_HOLE]) > 0.9 and fitted.score(X, Y) > 0.9
    assert fitted.validation_.loc[fitted.method_].mean() == fitted.validation_.mean(axis=1).max()
    assert {"slots", "plain", "linear", "joined"} <= set(fitted.validation_.index)
    assert list(fitted.feature_names_in_) == list(X) and fitted.n_features_in_ == 12


def test_probabilities_follow_the_sorted_classes(fitted):
    assert [classes.tolist() for classes in fitted.classes_] == [list(SHAPES), [1, 2, 5, 10]]
    for classes, probabilities, factor in zip(
        fitted.classes_, fitted.predict_proba(X), Y, strict=True
    ):
        np.testing.assert_allclose(probabilities.sum(1), 1)
        assert (classes[probabilities.argmax(1)] == Y[factor]).mean() > 0.9


def test_the_score_needs_every_factor_and_matches_columns_by_name(fitted):
    found = pd.DataFrame(fitted.predict(X), columns=Y.columns)
    assert fitted.score(X[X.columns[::-1]], found[["dose", "shape"]]) == 1
    found.loc[:119, "dose"] = 99
    assert fitted.score(X, found) == 0.75
    assert fitted.score(X, found, sample_weight=found.index >= 120) == 1
    found.loc[:119, "shape"] = None
    assert fitted.score(X, found) == 1
    with refused("480 row(s) of 2"):
        fitted.score(X, Y["shape"])


@pytest.mark.parametrize(
    "y",
    [
        CODES.astype(np.int8) - 2,
        np.float32(CODES / 10),
        np.array(COLORS)[CODES],
        CODES < 2,
        CODES[:, :1],
        np.datetime64("2024-01-01") + CODES[:, 0],
        Y["shape"].astype("category"),
        Y.assign(dose=np.float32(Y["dose"] / 10)),
    ],
    ids=["int8", "float32", "text", "bool", "one column", "dates", "categories", "mixed"],
)
def test_predictions_have_the_dtype_and_shape_of_y(y):
    found, wanted = quick().fit(ROWS.inputs, y).predict(X), np.asarray(y)
    assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
    assert (found == wanted).mean() > 0.95


def test_every_form_of_a_table_gives_the_same_answers(tmp_path):
    y, table = Y.astype(str), pd.concat([X, Y.astype(str)], axis=1)
    cells = anndata.AnnData(csr_array(ROWS.inputs), y.set_axis(y.index.astype(str)))
    table.to_parquet(path := tmp_path / "rows.parquet")
    wanted = quick().fit(ROWS.inputs, y).predict_proba(ROWS.inputs)
    for given, labels in (
        (csr_array(ROWS.inputs), y),
        (ROWS.inputs.tolist(), y.to_numpy().tolist()),
        (table, list(y)),
        (cells, list(y)),
        (path, list(y)),
    ):
        model = quick().fit(given, labels)
        np.testing.assert_allclose(model.predict_proba(given), wanted, atol=1e-4)
        assert model.score(given, y) > 0.9


@pytest.mark.parametrize("has_encoder", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_it_takes_paths_and_texts(tmp_path, has_encoder):
    write_images(tmp_path / "images")
    paths = sorted((tmp_path / "images").iterdir())
    texts = [f"take {n} of a {COLORS[c]} {SHAPES[s]}" for n, (s, c) in enumerate(CODES[::4])]
    for kind, given, y in (
        ("image", paths, [path.stem.split("_")[:2] for path in paths]),
        ("document", texts, CODES[::4]),
    ):
        encoder = write_encoder(tmp_path / kind, kind)["embed.model"] if has_encoder else "none"
        model = quick(encoder=encoder).fit(given, y)
        assert model.score(given, y) > 0.9
        copied = pickle.loads(pickle.dumps(model))
        np.testing.assert_equal(copied.predict_proba(given), model.predict_proba(given))


def test_rows_that_lack_a_label_are_reported():
    y = CODES.astype(float)
    y[::10, 0] = np.nan
    with pytest.warns(UserWarning, match="48 row"):
        model = quick().fit(X, y)
    assert model.classes_[0].tolist() == [0, 1, 2, 3] and model.score(X, CODES) > 0.9


@pytest.mark.filterwarnings("ignore:Only one sample")
@pytest.mark.parametrize(("method", "selected"), [("auto", "joined"), ("additive", "additive")])
def test_data_too_small_for_any_fold_is_still_fitted(method, selected):
    inputs, y = np.random.default_rng(0).normal(size=(3, 4)), [[0, 0], [0, 1], [1, 1]]
    model = quick(method).fit(inputs, y)
    assert model.method_ == selected and model.predict(inputs).tolist() == y


def test_saved_and_pickled_copies_answer_alike(fitted, tmp_path):
    fitted.save(tmp_path / "model")
    pd.testing.assert_frame_equal(
        recombo.load(tmp_path / "model").predict(X), fitted.model_.predict(X)
    )
    copied = pickle.loads(pickle.dumps(fitted))
    np.testing.assert_array_equal(copied.predict_proba(X), fitted.predict_proba(X))


def test_adapting_gives_a_new_classifier_that_knows_the_holes(fitted):
    adapted = pickle.loads(pickle.dumps(fitted.adapt(X)))
    (batch,) = adapted.model_.adaptations
    holes = {(hole["levels"]["shape"], hole["levels"]["dose"]) for hole in batch["holes"]}
    assert holes == set(Y[IS_HOLE].astype(str).itertuples(index=False, name=None))
    assert adapted.score(X, Y) > 0.9
    assert not fitted.model_.adaptations


def test_imagined_rows_are_like_real_ones_and_have_the_form_of_x(fitted):
    rows = fitted.imagine({"shape": SHAPES[1], "dose": 10}, 200)
    real = X[(CODES == 1).all(1)]
    assert list(rows) == list(X) and (rows.mean() - real.mean()).abs().max() < 0.3
    lone = quick().fit(ROWS.inputs, CODES[:, 0])
    rows = lone.imagine({"y": 2}, 50)
    assert rows.shape == (50, 12) and lone.score(rows, [2] * 50) > 0.9


def test_it_works_in_a_pipeline_under_a_grid_search():
    pipeline = make_pipeline(StandardScaler(), quick(settings={"train.steps": 2}))
    grid = {"classifier__method": ["plain", "additive"]}
    search = GridSearchCV(clone(pipeline), grid, cv=CombinationKFold(2), error_score="raise")
    # Two steps of training teach a network next to nothing.
    assert search.fit(X, Y).best_params_ == {"classifier__method": "additive"}
    assert search.best_score_ > 0.8


def test_groups_keep_a_fold_from_recognising_its_rows():
    generator, groups = np.random.default_rng(0), np.arange(len(X)) // 10
    fingerprints = generator.normal(size=(48, 60))[groups] + 0.05 * generator.normal(size=(480, 60))
    grouped, ungrouped = (
        quick().fit(fingerprints, CODES[:, 0], row_groups).validation_.loc["mixed_effects", "seen"]
        for row_groups in (groups, None)
    )
    assert grouped < 0.6 and ungrouped > 0.9


def test_a_fit_is_seeded_and_leaves_the_process_as_it_was(tmp_path, monkeypatch):
    def state():
        pools = {pool["filepath"]: pool["num_threads"] for pool in threadpool_info()}
        randoms = (random.getstate(), np.random.get_state(), torch.get_rng_state().numpy())
        return pickle.dumps(randoms), torch.get_num_threads(), pools

    def probabilities(seed):
        return quick("slots", random_state=seed).fit(X[::5], Y[::5]).predict_proba(X)[0]

    monkeypatch.chdir(tmp_path)
    first = probabilities(1)
    torch.set_num_threads(2)
    try:
        before = state()
        assert (probabilities(1) == first).all() and (probabilities(None) != first).any()
        assert state() == before and not list(tmp_path.iterdir())
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize(
    ("parameters", "words"),
    [
        ({"method": "best"}, "best is not in this study"),
        ({"method": "sklearn.svm:SVR"}, "regressor"),
        ({"method": 3}, "3 is not in this study"),
        ({"folds": 1}, "folds is 1"),
        ({"random_state": "x"}, "random_state"),
        ({"settings": {"train.step": 1}}, "train.steps"),
        ({"settings": {"split.share": 0.5}}, "does not take"),
        ({"settings": {"methods.folds": 3}}, "parameter folds"),
        ({"settings": ["train.steps"]}, "should be a dict"),
    ],
)
def test_a_bad_parameter_is_refused_by_name(parameters, words):
    with refused(words):
        quick(**parameters).fit(X, Y)


@pytest.mark.slow
def test_the_import_is_light_and_a_fit_needs_no_ray_mlflow_or_dvc(tmp_path):
    script = """
import sys, recombo
assert not {"numpy", "pandas", "sklearn", "torch"} & set(sys.modules)
recombo.CombinationKFold
assert "torch" not in sys.modules
X = [[n % 2 + n % 7 / 30, n % 3 - n % 5 / 30, n % 11 / 20] for n in range(60)]
y = [[n % 2, n % 3] for n in range(60)]
recombo.Classifier(settings={"train.steps": 2}).fit(X, y).save("model")
assert not {"ray", "mlflow", "dvc"} & set(sys.modules)
"""
    assert command(sys.executable, "-c", script, cwd=tmp_path) == ""
    np.save(tmp_path / "new.npy", [[1, 2, 0.3]])
    command("recombo", "predict", "model", "new.npy", "-o", "found.csv", cwd=tmp_path)
    assert pd.read_csv(tmp_path / "found.csv")[["y0_pred", "y1_pred"]].values.tolist() == [[1, 2]]


@pytest.mark.filterwarnings("ignore::UserWarning")
@parametrize_with_checks(
    [quick()],
    expected_failed_checks=lambda _: {
        "check_classifier_multioutput": "predict gives the likeliest combination, which need not "
        "consist of each factor's likeliest level"
    },
)
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)
