"""methods.compare: any scikit-learn classifier is scored, and none is ever stored as a pickle."""

import json
import pickle
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import skops.io

import recombo
from recombo.core.plugins import importable_from
from recombo.methods.base import TrainingSet
from recombo.methods.grid import Grid
from recombo.methods.plugins import UserClassifier
from recombo.model.calibration import softmax_of
from recombo.model.files import read_model, save_model
from support import CHECKOUT, QUICK, additive_samples, command, refused, set_options, write_table

MINE = """
import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.multioutput import MultiOutputClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import SVC

pipeline = make_pipeline(StandardScaler(copy=False), LogisticRegression())
pairwise = lambda: SVC(decision_function_shape="ovo")
joint = lambda: make_pipeline(StandardScaler(), MultiOutputClassifier(SVC()))
with_lambda = lambda: make_pipeline(FunctionTransformer(lambda x: -x), LogisticRegression())

class Bare:
    def fit(self, X, y):
        assert set(y) == set(range(y.max() + 1))
        self.means = np.stack([X[y == level].mean(0) for level in range(y.max() + 1)])
    def predict(self, X):
        return np.square(X[:, None] - self.means).sum(2).argmin(1)

class Unsure(Bare):
    def predict_proba(self, X):
        return np.full((len(X), len(self.means)), np.nan)

class Failing(Bare):
    def fit(self, X, y):
        raise OSError("no licence")
"""
LOGISTIC, EXAMPLE = "sklearn.linear_model:LogisticRegression", "partialled_out:PartialledOut"
SETTINGS = QUICK | {
    **{"data.path": "rows.csv", "data.factors": "shape,color", "search.steps": 0},
    **{"tune.trials": 0, "tune.steps": 4, "train.steps": 4},
    **{"methods.compare": f"linear,{LOGISTIC},{EXAMPLE}", "methods.choose": LOGISTIC},
}


@pytest.fixture
def plugins(tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    with importable_from([tmp_path]):
        yield


def fit_and_predict(path, rows, tested):
    fit, grid = UserClassifier(path).fit(TrainingSet(rows), "cpu"), Grid.of(rows)
    scores = fit.scorer(grid, "cpu", "fp32")(tested.inputs)
    return softmax_of(scores, grid).most_probable(), fit.can_be_stored


@pytest.mark.parametrize(
    ("path", "can_be_stored"),
    [
        (LOGISTIC, True),
        ("sklearn.svm:LinearSVC", True),
        ("sklearn.tree:DecisionTreeClassifier", False),
        ("mine:pipeline", True),
        ("mine:pairwise", True),
        ("mine:with_lambda", False),
        ("mine:Bare", False),
    ],
)
def test_every_form_of_classifier_answers_whatever_levels_a_fold_has(plugins, path, can_be_stored):
    rows = additive_samples((5, 2, 2))
    part = rows.take((rows.labels[:, 0] != 1) & (rows.labels[:, 2] == 1))
    before = part.inputs.copy()
    found, is_stored = fit_and_predict(path, part, part)
    assert (found == part.labels).all(1).mean() > 0.8 and is_stored == can_be_stored
    np.testing.assert_array_equal(part.inputs, before)


def test_one_vs_one_margins_are_not_read_as_the_scores_of_three_levels(plugins):
    """Three levels have three pairs, so the number of columns cannot tell the two apart."""
    rows = additive_samples((3, 3))
    assert (fit_and_predict("mine:pairwise", rows, rows)[0] == rows.labels).all(1).mean() > 0.95


def test_one_that_takes_only_a_table_of_labels_gets_every_factor(plugins):
    rows = additive_samples()
    assert (fit_and_predict("mine:joint", rows, rows)[0] == rows.labels).all(1).mean() > 0.95


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("mine:Failing", "no licence"),
        ("mine:Unsure", "not all finite"),
        ("mine:StandardScaler", "predict"),
        ("mine:MultiOutputClassifier", "without arguments"),
    ],
)
def test_a_fault_names_the_method(plugins, path, words):
    with refused(path, words):
        fit_and_predict(path, additive_samples(), additive_samples())


def prepare(folder):
    (folder / "plugins").mkdir()
    shutil.copy(CHECKOUT / "examples/partialled_out.py", folder / "plugins")
    write_table(folder / "rows.csv")
    return folder


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = prepare(tmp_path_factory.mktemp("compared"))
    recombo.run(folder, SETTINGS)
    return folder


def assert_scored_and_selected(folder):
    metrics = json.loads((folder / "outputs/metrics.json").read_text())
    kept = pd.read_parquet(folder / "outputs/method_predictions.parquet")
    tested = pd.read_parquet(folder / "outputs/predictions.parquet")
    ids = {method: sorted(rows["id"]) for method, rows in kept.groupby("method")}
    assert ids == dict.fromkeys(metrics, sorted(tested["id"]))
    for name in (LOGISTIC, EXAMPLE):
        scores = metrics[name]
        assert scores.keys() == metrics["additive"].keys() and scores["role"] == "rival"
        assert scores["seen"] > 0.9 and scores["unseen"] > 0.9
        assert scores["validation_seen"] > 0.9 and scores["validation_unseen"] > 0.9
        assert name in (folder / "outputs/report.html").read_text()
    for key in ("seen", "unseen", "validation_seen", "validation_unseen"):
        assert metrics["model"][key] == metrics[LOGISTIC][key]
    assert not (folder / "outputs/model/plugins").exists()
    model = recombo.load(folder / "outputs/model")
    found = model.predict(folder / "rows.csv").set_index("id").loc[tested["id"]]
    assert model.method == LOGISTIC and list(found["color_pred"]) == list(tested["color_pred"])


def test_it_is_scored_reported_and_selected_as_built_in_methods_are(study):
    assert_scored_and_selected(study)


@pytest.mark.slow
def test_it_runs_on_ray(tmp_path):
    command("recombo", "init", ".", cwd=tmp_path)
    command("recombo", "run", *set_options(SETTINGS), cwd=prepare(tmp_path))
    assert_scored_and_selected(tmp_path)
    assert "-packages" not in (tmp_path / "dvc.yaml").read_text()
    printed = command("recombo", "run", "-S", "methods.compare=forest", cwd=tmp_path, status=2)
    assert "forest is not a method" in printed
    assert "forest" not in (tmp_path / "params.yaml").read_text()


class Marker:
    """Makes a file if it is ever unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def save_with(study, folder, content, **changes):
    """Saves the study's model with other bytes in place of its estimators."""
    model = read_model(study / "outputs/model")
    fit = replace(model.fits[LOGISTIC], content=np.frombuffer(content, np.uint8), **changes)
    save_model(folder, replace(model, fits={LOGISTIC: fit}))


@pytest.mark.parametrize(
    ("is_pickled", "words"), [(True, "holds a pickle"), (False, "cannot be loaded")]
)
def test_a_stored_model_is_never_unpickled(study, tmp_path, is_pickled, words):
    content = pickle.dumps(Marker(tmp_path / "made"))
    save_with(study, tmp_path / "model", content, is_pickled=is_pickled)
    with refused(words):
        recombo.load(tmp_path / "model")
    assert not (tmp_path / "made").exists()


def test_a_stored_model_imports_no_class_that_it_names(study, tmp_path):
    (tmp_path / "named.py").write_text("open(__file__ + '.ran', 'w').close()\nclass Own: pass")
    with importable_from([tmp_path]):
        content = skops.io.dumps([__import__("named").Own()])
    (tmp_path / "named.py.ran").unlink()
    save_with(study, tmp_path / "model", content, path="named:Own")
    with importable_from([tmp_path]), refused("named.Own"):
        recombo.load(tmp_path / "model")
    assert not (tmp_path / "named.py.ran").exists()


def circles():
    """A level is a distance from the origin, which no linear method can read."""
    labels = additive_samples((2, 2), rows_each=100).labels
    angles = np.random.default_rng(0).uniform(0, 2 * np.pi, labels.shape)
    return np.hstack([(1 + 2 * labels) * wave(angles) for wave in (np.sin, np.cos)]), labels


def test_the_best_is_passed_over_with_a_note_if_it_needs_pickle():
    tree = "sklearn.tree:DecisionTreeClassifier"
    model = recombo.Classifier(folds=2, settings={"train.steps": 2, "methods.compare": tree})
    with pytest.warns(UserWarning, match=f"{tree} did better.*without pickle"):
        model.fit(*circles())
    assert model.method_ != tree == model.validation_.mean(axis=1).idxmax()
    with refused(tree, "cannot be stored without pickle"):
        model.set_params(method=tree).fit(*circles())


@pytest.mark.slow
def test_a_study_has_that_note_too(tmp_path):
    X, y = circles()
    tree, quick = "sklearn.tree:DecisionTreeClassifier", {"tune.trials": 0, "train.steps": 2}
    # With a third level, combinations are left to validate on once some are held out.
    X, y = np.vstack([X, X + 20]), np.vstack([y, y + np.array([2, 0])])
    with pytest.warns(UserWarning, match=f"{tree} did better.*without pickle"):
        metrics = recombo.run(tmp_path, {**quick, "methods.compare": tree}, X=X, y=y)
    assert metrics["model"]["chosen"] != [tree] and metrics[tree]["seen"] > 0.5
