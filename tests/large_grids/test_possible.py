"""`possible`, and the plausibility that stands in for it, from the estimator to the report."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

import recombo
from catalogues import BRIEF, FACTORS, clustered_cells, named, rows_of
from support import QUICK, command, refused, write_encoder

pytestmark = pytest.mark.filterwarnings("ignore:The grid has")
LEVELS = (110, 40)
CELLS = clustered_cells(LEVELS, 700)
PRESENT, LACKING = CELLS[:600], CELLS[600:]
NEW, TRUTH = rows_of(LACKING, LEVELS, each=3, noise=2, seed=1)
SETTINGS = {**QUICK, **BRIEF, "tune.trials": 0}


def pairs(frame):
    return set(map(tuple, np.asarray(frame).tolist()))


@pytest.fixture(scope="module")
def classifier():
    inputs, labels = rows_of(PRESENT, LEVELS, each=6, noise=2)
    return recombo.Classifier("additive", folds=3, settings=BRIEF).fit(inputs, named(labels))


def test_only_possible_and_seen_combinations_are_predicted_and_more_are_right(classifier):
    allowed, table = pairs(named(CELLS)), named(LACKING)
    open_world, told = classifier.predict(NEW), classifier.predict(NEW, possible=table)
    assert not pairs(open_world) <= allowed and pairs(told) <= allowed
    assert pairs(told) & pairs(named(PRESENT))
    accuracy = [(found == named(TRUTH).to_numpy()).all(1).mean() for found in (open_world, told)]
    assert accuracy[1] > accuracy[0] + 0.1
    sets = classifier.model_.predict(NEW, possible=table, coverage=0.9).prediction_set
    assert set().union(*sets) <= allowed
    covered = [
        tuple(row) in members for row, members in zip(named(TRUTH).values, sets, strict=True)
    ]
    assert np.mean(covered) > 0.84


def test_the_parameter_needs_no_new_fit_and_is_saved(classifier, tmp_path):
    table = named(LACKING)
    expected = classifier.predict(NEW, possible=table)
    changed = pickle.loads(pickle.dumps(classifier)).set_params(possible=table)
    assert (changed.predict(NEW) == expected).all()
    changed.save(tmp_path / "told")
    frame = recombo.load(tmp_path / "told").predict(NEW)
    assert (frame[["article_pred", "colour_pred"]].to_numpy() == expected).all()
    assert (changed.set_params(possible=None).predict(NEW) == classifier.predict(NEW)).all()


def test_a_table_without_any_hole_leaves_the_seen_combinations(classifier):
    found = classifier.predict(NEW, possible=named(PRESENT[:1]), unseen_share=1)
    assert pairs(found) <= pairs(named(PRESENT))
    given = {"article": ["a0"] * 3, "colour": ["c1"] * 3}
    assert pairs(classifier.predict(NEW[:3], possible=named(LACKING), known=given)) == {
        ("a0", "c1")
    }


def test_an_unknown_level_or_column_is_refused_by_name(classifier):
    table = named(LACKING)
    with refused("'c1O'", "not a level of colour", "row 3"):
        classifier.predict(NEW, possible=table.assign(colour=["c1", "c2", *["c1O"] * 98]))
    with refused("a column color", "Did you mean colour"):
        classifier.predict(NEW, possible=table.rename(columns={"colour": "color"}))
    with refused("'hat'", "article"):
        unfitted = clone(classifier).set_params(possible=table.assign(article="hat"))
        unfitted.fit(NEW, named(TRUTH))


def test_the_command_takes_a_file_and_never_overwrites_it(classifier, tmp_path):
    classifier.save(tmp_path / "model")
    np.save(tmp_path / "new.npy", NEW)
    named(LACKING)[["colour", "article"]].to_csv(tmp_path / "possible.csv", index=False)
    arguments = ("recombo", "predict", "model", "new.npy", "--possible", "possible.csv", "-o")
    command(*arguments, "possible.csv", cwd=tmp_path, status=2)
    command(*arguments, "out.csv", cwd=tmp_path)
    found = pd.read_csv(tmp_path / "out.csv")[["article_pred", "colour_pred"]]
    assert (found.to_numpy() == classifier.predict(NEW, possible=named(LACKING))).all()


@pytest.fixture
def study(tmp_path):
    inputs, labels = rows_of(PRESENT, LEVELS, each=6, noise=2)
    rows = pd.DataFrame(inputs).add_prefix("x").join(named(labels))
    rows.to_csv(tmp_path / "rows.csv", index=False)
    return tmp_path, SETTINGS | {"data.path": "rows.csv", "data.factors": FACTORS}


def test_a_study_without_a_table_lists_the_likeliest_holes(study):
    folder, settings = study
    write_encoder(folder / "names", "document")
    model = recombo.run(folder, settings | {"embed.level_names": "names"})["model"]
    assert model["area"] == model["open_world"]["area"] < model["closed_world"]["area"]
    assert model["holes"]["count"] == 110 * 40 - 600 and "told_possible" not in model
    # Four fifths of the grid lie between its five clusters.
    assert model["holes"]["unreachable"] == 110 * 40 * 4 // 5
    holes = pd.read_csv(folder / "outputs/holes.csv").nlargest(200, "plausibility")
    assert len(pairs(holes[FACTORS]) & pairs(named(clustered_cells(LEVELS, 880)))) > 180
    page = (folder / "outputs/report.html").read_text()
    assert "The likeliest to occur" in page and "columns of the 110 × 40 table" in page
    assert "Closed and open world" in page and len(page) < 1_000_000
    printed = command("recombo", "check", cwd=folder)
    assert "The likeliest" in printed and len(printed.splitlines()) < 45


def test_a_study_with_a_table_speaks_of_the_possible_holes(study):
    folder, settings = study
    settings |= {"predict.possible": "possible.csv"}
    named(CELLS).assign(colour="mauve").to_csv(folder / "possible.csv", index=False)
    with refused("possible.csv", "'mauve'"):
        recombo.run(folder, settings)
    named(CELLS).to_csv(folder / "possible.csv", index=False)
    metrics = recombo.run(folder, settings)
    for scores in metrics.values():
        assert scores["told_possible"]
        assert scores["area"] == scores["closed_world"]["area"] > scores["open_world"]["area"]
    assert metrics["model"]["unseen_chance"] == 1 / (100 + 150)
    assert pairs(pd.read_csv(folder / "outputs/holes.csv")[FACTORS]) == pairs(named(LACKING))
    assert "100 of the possible combinations" in (folder / "outputs/report.html").read_text()
    stored = json.loads((folder / "outputs/deploy/model.json").read_text())
    assert stored["possible"]["@"] == "Possible"
    named(LACKING).to_csv(folder / "possible.csv", index=False)
    assert "lacks 150 held-out" in " ".join(command("recombo", "check", cwd=folder).split())
