import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import recombo
from recombo.methods.base import TrainingSet
from recombo.methods.grid import Grid
from recombo.methods.mixed_effects import MixedEffects
from recombo.model.files import read_model
from recombo.model.shifts.adaptation import Adaptation, AdaptationConfig
from recombo.steps.calibrating import FoldPredictions
from recombo.steps.shifts import ValidationBatch, best_config
from recombo_stages.model_commands import adapt
from support import CHECKOUT, additive_samples, refused

pytestmark = pytest.mark.xdist_group("holes")


@pytest.fixture(scope="module")
def model(holed_study):
    return recombo.load(holed_study[0] / "outputs/deploy")


def test_a_batch_teaches_its_holes_to_later_rows_and_keeps_the_seen(model, later_rows, is_right):
    rows, is_hole = later_rows
    batch, later = rows.iloc[::2].filter(like="x"), rows.iloc[1::2]
    before, adapted = is_right(model, later), model.adapt(batch)
    change = is_right(adapted, later).astype(float) - before
    assert change[is_hole[1::2]].mean() > 0.05 and change[~is_hole[1::2]].mean() > -0.01
    assert (is_right(model, later) == before).all() and not model.adaptations
    (record,) = adapted.adaptations
    found = {tuple(hole["levels"].values()): hole["rows"] for hole in record["holes"]}
    assert set(found) == set(zip(rows.a[is_hole], rows.b[is_hole], strict=True))
    assert record["rows"] == len(batch) and sum(found.values()) == pytest.approx(100, abs=15)
    alone = adapted.predict(later.iloc[:1]).confidence
    assert alone.item() == pytest.approx(adapted.predict(later).confidence.iloc[0], abs=1e-4)


def test_a_hole_that_the_batch_lacks_is_not_found_and_not_harmed(model, later_rows, is_right):
    rows, is_hole = later_rows
    is_absent = is_hole & (rows.a != "a5").to_numpy()
    adapted = model.adapt(rows[(rows.a == "a5") | (rows.b == "b3") & ~is_absent])
    assert [hole["levels"] for hole in adapted.adaptations[0]["holes"]] == [{"a": "a5", "b": "b2"}]
    assert (
        is_right(adapted, rows[is_absent]).mean() >= is_right(model, rows[is_absent]).mean() - 0.02
    )


@pytest.mark.parametrize("batch", ["seen", "ten rows", "foreign"])
def test_a_batch_with_nothing_to_teach_does_no_harm(model, later_rows, is_right, batch):
    rows, is_hole = later_rows
    given = {"seen": rows[~is_hole], "ten rows": rows.sample(10, random_state=0)}
    adapted = model.adapt(given.get(batch, 1000 * rows.filter(like="x")))
    change = is_right(adapted, rows).astype(float) - is_right(model, rows)
    assert min(change[is_hole].mean(), change[~is_hole].mean()) >= -0.02
    assert batch == "ten rows" or "stays as it was" in adapted.adaptations[0]["outcome"]


def test_the_fit_does_not_depend_on_how_the_rows_are_cut(holed_study):
    start = read_model(holed_study[0] / "outputs/deploy").adaptation
    start = replace(start, config=AdaptationConfig((0.5, 0.5, 0.5)))
    random = np.random.default_rng(0)
    values, rows = np.log(random.dirichlet([1] * 36, 900)), random.normal(size=(900, 24))
    parts = [(values[at : at + 70], rows[at : at + 70]) for at in range(0, 900, 70)]
    cut, cut_counts, _ = start.fit(parts, iter(parts))
    whole, counts, _ = start.fit([(values, rows)], [(values, rows)])
    assert counts.sum() == pytest.approx(900) and whole.totals.any()
    np.testing.assert_allclose(cut_counts, counts)
    np.testing.assert_allclose(cut.totals, whole.totals)


def test_validation_refuses_an_adaptation_that_hurts():
    """The model is sure and right, and the features are noise, which can only mislead."""
    samples, random = additive_samples(noise=30), np.random.default_rng(0)
    rows = samples.take(samples.labels.sum(1) != 3)
    grid, fit = Grid.of(rows), MixedEffects().fit(TrainingSet(rows), "cpu")
    start, log_probabilities = (
        Adaptation.of(fit, grid, AdaptationConfig()),
        np.full((320, 16), np.log(0.06)),
    )
    log_probabilities[np.arange(320), grid.column_indices(samples.labels)] = np.log(0.1)
    fold = FoldPredictions(grid, samples.labels, {}, groups=np.arange(320))
    batches = [
        ValidationBatch(start, log_probabilities, random.normal(size=(320, 12)), fold)
        for _ in range(3)
    ]
    assert all(sum(batch.gain((0.5, 0.5, 0.5))) < -0.1 for batch in batches)
    assert best_config(batches).weights == AdaptationConfig().weights


def test_the_command_writes_a_new_model_and_leaves_the_old(
    holed_study, later_rows, tmp_path, capsys
):
    old, rows = holed_study[0] / "outputs/deploy", later_rows[0]
    before = {path.name: path.read_bytes() for path in old.iterdir()}
    rows.filter(like="x").to_csv(tmp_path / "new.csv", index=False)
    adapt(old, tmp_path / "new.csv", tmp_path / "adapted")
    assert "of a=a5, b=b2" in capsys.readouterr().out
    assert before == {path.name: path.read_bytes() for path in old.iterdir()}
    (record,) = json.loads((tmp_path / "adapted/model.json").read_text())["adaptations"]
    assert record["input"].endswith("new.csv") and record["rows"] == len(rows)
    # The labels of a batch are never read.
    labelled = recombo.load(old).adapt(rows.assign(a="a0"))
    pd.testing.assert_frame_equal(
        recombo.load(tmp_path / "adapted").predict(rows), labelled.predict(rows), atol=1e-3
    )
    for output, words in ((old, "overlaps"), (tmp_path, "is not a model")):
        with refused(words):
            adapt(old, tmp_path / "new.csv", output)


def test_a_study_reports_adapted_apart_from_its_headline(holed_study):
    metrics = holed_study[1]
    assert (
        metrics["adapted"]["read_test_inputs"]
        and metrics["adapted"]["unseen"] > metrics["model"]["unseen"]
    )
    assert "adapted (read test inputs)" in (holed_study[0] / "outputs/report.html").read_text()


def test_an_older_model_says_that_it_cannot_adapt():
    folder = CHECKOUT / "tests/fixtures/format-1/table"
    adapted = recombo.load(folder / "model").adapt(folder / "input.csv")
    assert "cannot adapt" in adapted.adaptations[0]["outcome"]
