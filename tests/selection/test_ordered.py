"""Factors whose levels have an order."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import recombo
from recombo.core.params import parse_assignments, settings_from
from recombo.data.order import level_ranks, with_order
from recombo.data.schema import InputSpec, Schema
from recombo.methods.base import TrainingSet
from recombo.methods.mixed_effects import KrigedMeans
from support import QUICK, refused, samples_of

SIZES = ["XS", "S", "M", "L", "XL", "XXL"]
SCHEMA = Schema(
    {"size": ("L", "M", "S"), "dose": ("1 µM", "10 nM", "100 nM"), "site": ("a", "b", "c")},
    InputSpec("table", (1,)),
)


def smooth(cells, each, noise=1.0, seed=0):
    fixed, random = np.random.default_rng(0), np.random.default_rng([seed, 1])
    phases = fixed.uniform(0, 7, 20)
    means = 2 * np.sin(cells[:, :, None] * 0.3 * fixed.normal(size=(2, 20)) + phases).sum(1)
    return means.repeat(each, 0) + noise * random.normal(size=(len(cells) * each, 20))


def test_numbers_are_ranked_by_value_and_names_as_they_are_listed():
    assert {k: list(v) for k, v in level_ranks(SCHEMA).items()} == {1: [2, 0, 1]}
    schema = with_order(SCHEMA, {"size": ["XS", "S", "M", "L"], "dose": []}, [])
    assert schema.ordered == {"size": [3, 2, 1], "dose": [2, 0, 1]}
    assert Schema.from_json(schema.to_json()) == schema


@pytest.mark.parametrize(
    ("ordered", "words"),
    [
        (["sise"], "sise is not a factor"),
        (["size"], "not numbers"),
        ({"size": ["S", "M"]}, "for L"),
        ({"size": ["S", "M", "L", "S"]}, "for S"),
    ],
)
def test_an_order_that_is_not_plain_is_refused(ordered, words):
    with refused(words):
        with_order(SCHEMA, ordered, [])


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("data.ordered=a,b", ["a", "b"]),
        ("data.ordered={a: [01, 1.10, no]}", {"a": ["01", "1.10", "no"]}),
    ],
)
def test_the_setting_keeps_levels_as_they_are_typed(typed, expected):
    overrides = {"data.path": "X", "data.factors": "a,b", **parse_assignments([typed])}
    assert settings_from(overrides).data.ordered == expected


@pytest.mark.parametrize(
    "levels", [(13, 7), (60, 40), (260, 40)], ids=["enumerated", "shortlisted", "screened"]
)
def test_a_true_order_improves_the_means_and_a_wrong_one_does_no_harm(levels):
    random = np.random.default_rng(0)
    cells = random.permutation(np.indices(levels).reshape(2, -1).T)[: 4 * max(levels) + 20]
    rows = samples_of(cells.repeat(2, 0), smooth(cells, 2), levels)
    names = {name: tuple(f"x{level}y" for level in ls) for name, ls in rows.schema.factors.items()}

    def error(arrange):
        ordered = arrange and {f"f{k}": arrange(n).tolist() for k, n in enumerate(levels)}
        schema = replace(rows.schema, factors=names, ordered=ordered)
        kriged = KrigedMeans.of(TrainingSet(replace(rows, schema=schema)))
        left_out = kriged.moments.means - kriged.residuals
        return np.square(left_out - smooth(kriged.moments.combinations, 1, noise=0)).mean()

    assert error(np.arange) < 0.8 * error(None)
    assert error(random.permutation) < 1.01 * error(None)


def test_a_study_reports_how_many_levels_a_prediction_is_off(tmp_path):
    cells = np.indices((len(SIZES), 5)).reshape(2, -1).T
    frame, labels = pd.DataFrame(smooth(cells, 12)).add_prefix("x"), cells.repeat(12, 0)
    y = pd.DataFrame({"size": np.take(SIZES, labels[:, 0]), "lot": labels[:, 1]})
    settings = QUICK | {"data.ordered": {"size": SIZES}}
    metrics = recombo.run(tmp_path, settings, X=frame, y=y)
    predictions = pd.read_parquet(tmp_path / "outputs/predictions.parquet")
    unseen = predictions[predictions.split == "test_unseen"]
    true, predicted = (pd.Index(SIZES).get_indexer(unseen[c]) for c in ("size", "size_pred"))
    assert (true != predicted).any()
    assert metrics["model"]["mean_error"] == {"size": pytest.approx(abs(true - predicted).mean())}
    assert "size: levels off" in (tmp_path / "outputs/report.html").read_text()
    classifier = recombo.Classifier("additive", ordered={"size": SIZES}, folds=2).fit(frame, y)
    assert classifier.model_.stored.schema.ordered == {"size": [3, 2, 1, 4, 0, 5]}
