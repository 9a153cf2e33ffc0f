"""Classifying pairs whose order does not matter."""

import json
from itertools import combinations, combinations_with_replacement, product

import numpy as np
import pandas as pd
import pytest

import recombo
from recombo.core.params import save_settings, settings_from
from recombo.data.grid import Unordered
from recombo.data.holes import find_holes
from recombo.training.gaussians import GaussianProcess
from support import QUICK, refused

NAMES = ["first", "second"]


def pair_rows(genes, rows_each, features=24, with_control=False):
    """Each gene adds its own vector. The last gene is only ever written in first place."""
    random = np.random.default_rng(0)
    names = [f"g{number:02}" for number in range(genes)]
    effects = dict(zip(names, random.normal(size=(genes, features)), strict=True))
    pairs = [*combinations(names, 2), *[("g00", "g00")] * with_control] * rows_each
    pairs = [(b, a) if b == names[-1] or random.random() < 0.5 else (a, b) for a, b in pairs]
    signal = np.array([effects[a] + effects[b] for a, b in pairs])
    X = pd.DataFrame(signal + 0.4 * random.normal(size=signal.shape)).add_prefix("x")
    return X, pd.DataFrame(pairs, columns=NAMES)


def as_sets(frame):
    return pd.Series(map(frozenset, np.asarray(frame)))


@pytest.mark.parametrize("repeatable", [(), (2,), tuple(range(5))])
@pytest.mark.parametrize("factors", [(0, 2), (0, 2, 3)])
def test_the_valid_combinations_are_the_multisets_without_forbidden_repeats(factors, repeatable):
    unordered, counts = Unordered(factors, repeatable), (5, 2, 5, 5)
    grid = np.array(list(product(*map(range, counts))))
    expected = [
        levels
        for levels in combinations_with_replacement(range(5), len(factors))
        if all(levels.count(level) == 1 or level in repeatable for level in levels)
    ]
    valid = grid[unordered.is_valid(grid)]
    assert sorted(set(map(tuple, valid[:, list(factors)].tolist()))) == expected
    assert unordered.grid_size(counts) == len(valid)
    holes = find_holes(valid[3:], counts, unordered)
    assert holes.count == 3 and holes.combinations.tolist() == valid[:3].tolist()


def test_a_group_is_left_out_of_the_gaussian_process_together():
    random = np.random.default_rng(0)
    root, targets, groups = (
        random.normal(size=(6, 6)),
        random.normal(size=(6, 2)),
        np.arange(6) // 2,
    )
    covariance = root @ root.T + np.eye(6)
    expected = targets[:2] - GaussianProcess(covariance[2:, 2:]).mean(
        covariance[:2, 2:], targets[2:]
    )
    assert GaussianProcess(covariance).leave_one_out_residuals(targets, groups)[
        :2
    ] == pytest.approx(expected)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    X, y = pair_rows(7, 16, with_control=True)
    settings = QUICK | {
        "data.unordered": NAMES,
        "tune.trials": 0,
        "train.steps": 300,
        "tune.steps": 150,
    }
    keep = ~as_sets(y).eq(frozenset(["g02", "g05"]))
    recombo.run(folder, settings, X=X[keep], y=y[keep])
    return folder


def test_no_held_out_pair_is_in_training_in_any_order_and_every_method_learns(study):
    tested = pd.read_parquet(study / "data/splits/test_unseen.parquet")[NAMES]
    trained = pd.read_parquet(study / "data/splits/train.parquet")[NAMES]
    assert not set(as_sets(tested)) & set(as_sets(trained))
    metrics = json.loads((study / "outputs/metrics.json").read_text())
    assert min(metrics["model"]["unseen"], metrics["model"]["seen"]) > 0.9
    assert metrics["model"]["unseen_chance"] == 1 / (as_sets(tested).nunique() + 1)
    for method in (
        "slots",
        "additive",
        "mixed_effects",
        "seen_softmax",
        "logistic",
        "plain",
        "linear",
    ):
        assert metrics[method]["area"] > 0.6, method
    assert pd.read_csv(study / "outputs/holes.csv")[NAMES].to_numpy().tolist() == [["g02", "g05"]]


def test_a_stored_model_predicts_adapts_and_imagines_without_order(study):
    X, y = pair_rows(7, 16, with_control=True)
    model = recombo.load(study / "outputs/deploy")
    for predictor in (model, model.adapt(X)):
        found = predictor.predict(X, coverage=0.8, unseen_share=0.1)
        assert (as_sets(found[["first_pred", "second_pred"]]) == as_sets(y)).mean() > 0.97
        assert (
            found.first_pred <= found.second_pred
        ).all() and found.second_confidence.median() > 0.9
        assert all(a < b or a == b == "g00" for pairs in found.prediction_set for a, b in pairs)
    probabilities = model.predict_proba(X)
    pd.testing.assert_frame_equal(probabilities["first"], probabilities["second"])
    assert probabilities["first"].sum(axis=1).to_numpy() == pytest.approx(1)
    real = X[as_sets(y).eq(frozenset(["g02", "g05"]))].mean()
    for levels in (["g02", "g05"], ["g05", "g02"]):
        assert (
            model.imagine(dict(zip(NAMES, levels, strict=True)), 200).mean() - real
        ).abs().max() < 0.5
    assert list(
        model.predict(X[:1], known={"first": "g06", "second": "g01"}).iloc[0].filter(like="_pred")
    ) == ["g01", "g06"]
    with refused("no order", "all of them"):
        model.predict(X, known={"first": "g01"})


@pytest.mark.filterwarnings("ignore:The grid has")
@pytest.mark.parametrize(
    ("genes", "method"), [(6, "additive"), (48, "additive"), (48, "seen_softmax")]
)
def test_a_classifier_names_a_gene_in_either_place_on_a_small_and_a_large_grid(genes, method):
    X, y = pair_rows(genes, 12 if genes == 6 else 2, features=40)
    pairs = as_sets(y)
    is_held_out = pairs.isin(pairs.drop_duplicates().sample(frac=0.2, random_state=0)).to_numpy()
    classifier = recombo.Classifier(method, unordered=NAMES, folds=2, settings={"train.steps": 2})
    classifier.fit(X[~is_held_out], y[~is_held_out])
    assert list(classifier.classes_[0]) == list(classifier.classes_[1]) == sorted(set(y["first"]))
    assert classifier.score(X[is_held_out], y[is_held_out]) > 0.9
    assert classifier.score(X, y) == classifier.score(X, y.set_axis(NAMES[::-1], axis=1)) > 0.9
    found = classifier.model_.predict(X[:200], coverage=0.8)
    assert (found.first_pred < found.second_pred).all() and found.confidence.median() > 0.7


def test_check_names_the_mirrors_in_training_unless_the_factors_are_unordered(
    tmp_path, monkeypatch, typed
):
    pd.concat(pair_rows(7, 8), axis=1).to_csv(tmp_path / "rows.csv", index=False)
    save_settings(
        tmp_path / "params.yaml", settings_from({"data.path": "rows.csv", "data.factors": NAMES})
    )
    monkeypatch.chdir(tmp_path)
    printed = " ".join(typed("check").split())
    assert "Leaks: none" not in printed and "set data.unordered: [first, second]" in printed
    listed = "-S split.holdout=list -S split.combinations=[[g01,g00]]"
    printed = typed(f"check -S data.unordered=first,second {listed}")
    assert "Leaks: none" in printed and "Of 21 combinations, 1 are held out" in printed
