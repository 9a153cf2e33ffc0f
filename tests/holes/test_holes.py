import json
import warnings

import numpy as np
import pandas as pd
import pytest

import recombo
from recombo.data.holes import MAX_LISTED_HOLES, find_holes
from recombo.report.verdict import verdict
from recombo.steps.export import forecast
from recombo_stages.check import describe_holes
from support import QUICK, additive_samples, generated, write_table

pytestmark = pytest.mark.xdist_group("holes")
TWO_BLOCKS = np.array([[0, 0], [0, 1], [1, 0], [2, 2]])


def test_a_hole_between_blocks_is_out_of_reach():
    holes = find_holes(TWO_BLOCKS, (3, 3))
    assert holes.count == 5 and holes.combinations[holes.is_reachable].tolist() == [[1, 1]]
    facts = {"cells": [{"levels": levels} for levels in TWO_BLOCKS]}
    lacking, apart = describe_holes(additive_samples((3, 3)).schema, facts, None)
    assert "lacks 5" in lacking and "1 / 1" in lacking
    assert "0 / 2; 1 / 2; 2 / 0; 2 / 1." in apart


def test_the_holes_of_a_huge_grid_are_counted_and_sampled():
    present = np.unique(np.random.default_rng(0).integers(0, 10, (300, 12)), axis=0)
    holes = find_holes(present, (10,) * 12)
    assert (
        holes.count == 10**12 - 300
        and len(np.unique(holes.combinations, axis=0)) == MAX_LISTED_HOLES
    )


def test_the_forecasts_interval_holds_nine_times_in_ten():
    random, coverage = np.random.default_rng(0), []
    for _ in range(100):
        accuracy = 0.7 + random.normal(0, 0.07, 8).repeat(8) + random.normal(0, 0.07, 64)
        holes, others = np.split(random.permutation(accuracy), [6])
        measured = random.binomial(100, others.clip(0, 1)) / 100
        one = forecast({"rows": [100] * 58, "accuracy": measured.tolist()}, hole_count=1)
        coverage.append(np.mean((one["low"] <= holes) & (holes <= one["high"])))
    assert 0.85 < np.mean(coverage) < 0.95


def test_a_study_names_its_holes_and_foresees_its_last_models_accuracy(
    holed_study, later_rows, is_right
):
    (folder, metrics), (rows, is_hole) = holed_study, later_rows
    table, stated = pd.read_csv(folder / "outputs/holes.csv"), metrics["model"]["holes"]
    assert set(zip(table.a, table.b, strict=True)) == set(
        zip(rows.a[is_hole], rows.b[is_hole], strict=True)
    )
    assert list(table.collect_rank) == [1, 2, 3, 4, 5] and table.expected.nunique() == 1
    assert ((table.low >= 0) & (table.low < table.expected) & (table.expected <= table.high)).all()
    truth = is_right(recombo.load(folder / "outputs/deploy"), rows[is_hole]).mean()
    assert stated["low"] <= truth <= stated["high"] and stated["high"] - stated["low"] < 0.35
    assert stated["expected"] == pytest.approx(truth, abs=0.1)
    # The six folds leave out six eighths of the 26 combinations of training.
    assert stated["tried"] == 20
    assert stated["expected"] == pytest.approx(table.expected.mean(), abs=1e-3)
    assert "lacks 5 of the combinations" in " ".join(verdict(metrics))
    assert f"should get {stated['expected']:.0%} of them" in " ".join(verdict(metrics))
    page = (folder / "outputs/report.html").read_text()
    assert page.count('<td class="hole">') == 5 and "recombo predict outputs/deploy" in page
    assert page.index("Guessing among") < page.index("that you lack") < page.index("λ")


def test_knowing_what_was_seen_beats_the_plain_network_with_honest_confidence(holed_study):
    model, plain = (holed_study[1][name] for name in ("model", "plain"))
    assert model["unseen"] > plain["unseen"] + 0.3 and model["seen"] > 0.85
    assert model["calibration_error"] < 0.12


def test_a_grid_that_can_spare_nothing_gets_a_model_and_no_estimate(tmp_path):
    frame = write_table(tmp_path / "rows.csv", ["a", "b", "c"], ["x", "y", "z"])
    is_kept = (frame["shape"] + frame.color).isin(["ax", "ay", "bx", "cz"])
    frame[is_kept].to_csv(tmp_path / "rows.csv", index=False)
    settings = {"data.path": "rows.csv", "data.factors": "shape,color", "split.holdout": "none"}
    with warnings.catch_warnings(action="ignore"):
        metrics = recombo.run(tmp_path, {**QUICK, **settings})
    assert metrics["model"]["unseen"] is None and metrics["model"]["chosen"] == ["joined"]
    for words in ("Nothing was held out", "No model can predict 4", "Too few combinations"):
        assert words in " ".join(verdict(metrics))
    table = pd.read_csv(tmp_path / "outputs/holes.csv")
    assert table.expected.isna().all() and list(table.reachable) == [False] * 4 + [True]
    predicted = recombo.load(tmp_path / "outputs/model").predict(frame)
    assert ((predicted.shape_pred == frame["shape"]) & (predicted.color_pred == frame.color))[
        is_kept
    ].all()


def test_a_nuisance_is_modelled_and_not_scored(tmp_path):
    samples = additive_samples((4, 4, 3), 8)
    frame = pd.DataFrame(samples.inputs).add_prefix("x")
    frame[["a", "b", "site"]] = samples.labels
    frame.to_csv(tmp_path / "rows.csv", index=False)
    settings = {
        "data.path": str(tmp_path / "rows.csv"),
        "data.factors": "a,b",
        "data.nuisance": "site",
    }
    held_out = generated(settings).splits["test_unseen"].labels
    # A quarter of the 16 scored combinations are held out, each at every site.
    assert len(np.unique(held_out[:, :2], axis=0)) == 4 and len(np.unique(held_out, axis=0)) == 12
    metrics = recombo.run(tmp_path / "study", {**QUICK, **settings, "tune.trials": 0})
    assert metrics["model"]["unseen"] > 0.9 and list(metrics["model"]["unseen_by_factor"]) == [
        "a",
        "b",
    ]
    stored = json.loads((tmp_path / "study/outputs/model/model.json").read_text())
    model = recombo.load(tmp_path / "study/outputs/model")
    assert stored["fits"]["slots"]["config"]["model"]["levels"] == [4, 4, 3]
    assert list(model.factors) == ["a", "b"]
    assert "site_pred" not in model.predict(frame)
    np.testing.assert_allclose(model.predict_proba(frame)["a"].sum(axis=1), 1)


def test_rows_that_lack_one_label_teach_the_other(tmp_path):
    """Three rows of each combination have both labels, and many more have one."""
    samples, random = additive_samples((3, 3), 120, 40, noise=3), np.random.default_rng(0)
    frame = pd.DataFrame(samples.inputs).add_prefix("x")
    frame[["a", "b"]] = samples.labels.astype(str)
    take, scores = np.arange(len(frame)) % 120, []
    tested, rows = frame[take >= 80], frame[take < 80].copy()
    is_whole, lacks_a = take[take < 80] < 3, random.random(len(rows)) < 0.5
    rows.loc[~is_whole & lacks_a, "a"] = rows.loc[~is_whole & ~lacks_a, "b"] = None
    settings = {"data.path": "rows.csv", "data.factors": "a,b", "split.holdout": "none"}
    settings |= {**QUICK, "tune.trials": 0, "train.steps": 5, "methods.choose": "additive"}
    for given in (rows[is_whole], rows):
        given.to_csv(tmp_path / "rows.csv", index=False)
        with warnings.catch_warnings(action="ignore"):
            recombo.run(tmp_path, settings)
        predicted = recombo.load(tmp_path / "outputs/model").predict(tested)
        scores.append(((predicted.a_pred == tested.a) & (predicted.b_pred == tested.b)).mean())
    assert scores[1] > scores[0] + 0.1
