"""`tune.space` in a study, what the search writes, and starting from it."""

import shutil

import pandas as pd
import pytest
from ruamel.yaml import YAML

import recombo
from recombo.backends.local import InProcessBackend
from recombo.core.params import flatten_params, parse_assignments, settings_from
from recombo.core.progress import no_progress
from recombo.core.space import NETWORK_KEYS, listed_values
from recombo.steps.context import load_context
from recombo.steps.tuning import tune
from recombo.training.planner import Planner
from support import QUICK, additive_samples, refused, study_in, write_table

SPACE = {"model.slot_size": [8, 16], "train.learning_rate": {"low": 1e-2, "high": 0.1, "log": True}}
# At this rate the starting values learn nothing.
POOR_START = {"train.learning_rate": 1e-7, "model.encoder": "mlp"}
POOR_START |= {"model.composition": "sum", "model.recipe": "full"}


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned") / "study"
    write_table(folder.with_name("rows.csv"))
    data = {"data.path": "../rows.csv", "data.factors": "shape,color"}
    recombo.run(folder, QUICK | data | POOR_START | {"tune.space": SPACE, "tune.trials": 6})
    return folder


def best_of(folder):
    return flatten_params(YAML(typ="safe").load(folder / "outputs/tune/best.yaml"))


def test_the_winner_is_written_trained_summarised_and_explained(tuned):
    trials, study = pd.read_csv(tuned / "outputs/tune/trials.csv"), study_in(tuned)
    assert list(trials.trial) == list(range(6)) and set(SPACE) < set(trials)
    assert trials["train.learning_rate"][0] == 1e-7
    assert set(trials["model.slot_size"][1:]) <= {8, 16}
    ((_, winner),) = trials[trials.is_winner].iterrows()
    assert winner.score - trials.score[0] > winner.noise > 0
    assert best_of(tuned) == pytest.approx(winner[list(SPACE)].to_dict())
    plan = study.load("train/0/model").config
    assert (plan.model.slot_size, plan.learning_rate) == tuple(best_of(tuned).values())
    summary = study.load("summary.json")
    assert summary["tuned"] == best_of(tuned)
    assert summary["tuning"]["networks_score"] == pytest.approx(winner.score)
    assert summary["slots"]["validation_seen"] > 0.9 and summary["model"]["validation_seen"] > 0.9
    page = (tuned / "outputs/report.html").read_text()
    assert f"Trial {winner.trial} replaces the starting values" in page and "noise, points" in page


def test_a_classifier_searches_the_space_that_it_is_given():
    rows = additive_samples()
    settings = POOR_START | {"tune.space": SPACE, "train.steps": 60}
    classifier = recombo.Classifier("slots", folds=2, settings=settings)
    assert classifier.fit(rows.inputs, rows.labels).score(rows.inputs, rows.labels) > 0.9


def test_the_search_reads_no_test_row(tuned, tmp_path):
    folder = shutil.copytree(tuned.parent, tmp_path / "copy") / "study"
    tests = list(folder.rglob("test_*.parquet"))
    for path in [*tests, folder / "outputs/tune/trials.csv"]:
        path.unlink()
    study = study_in(folder)
    tune(study, InProcessBackend(study), no_progress)
    assert len(tests) == 4
    ours, theirs = (root / "outputs/tune/trials.csv" for root in (folder, tuned))
    assert ours.read_text() == theirs.read_text()


def test_a_new_study_starts_from_the_tuned_settings(tuned, tmp_path, typed):
    typed(f"init {tmp_path}/far/next --from {tuned} -S tune.trials=0")
    study = study_in(tmp_path / "far/next")
    assert (study.folder / study.settings.data.path).samefile(tuned.with_name("rows.csv"))
    recombo.run(study.folder)
    assert study.load("train/0/model").config == study_in(tuned).load("train/0/model").config
    assert pd.read_csv(study.outputs / "tune/trials.csv").empty

    typed(f"init {tmp_path}/task --from {tuned} --task colored-digits")
    settings = study_in(tmp_path / "task").settings
    assert (settings.data.path, settings.model.slot_size) == (
        None,
        best_of(tuned)["model.slot_size"],
    )
    assert "Run `recombo tune`" in typed(f"init {tmp_path}/other --from {tmp_path}/task", status=2)


@pytest.mark.parametrize("study_name", ["table_study", "image_study", "sequence_study"])
def test_each_resolved_setting_gives_the_plan_that_auto_gives(request, study_name):
    planner = load_context(study_in(request.getfixturevalue(study_name)), 0).planner
    assert list(planner.resolved()) == list(NETWORK_KEYS)
    assert planner.with_values(planner.resolved()).plan(0) == planner.plan(0)


@pytest.mark.parametrize(
    ("settings", "keys"),
    [
        ({}, ["model.lambda", "model.alpha", "train.learning_rate"]),
        ({"model.alpha": 0, "train.learning_rate": 0.01}, ["model.lambda"]),
        (
            {"tune.space.model.hidden": [8], "tune.alpha_range": [1, 2]},
            ["model.hidden", "model.alpha"],
        ),
        ({"tune.space": {"model": {"hidden": [8]}}}, ["model.hidden"]),
    ],
)
def test_what_is_searched(settings, keys):
    assert list(Planner(settings_from(settings), additive_samples()).space()) == keys


def test_the_start_is_moved_into_a_given_range_of_alpha():
    planner = Planner(settings_from({"tune.alpha_range": [1, 2]}), additive_samples())
    assert listed_values(planner.space()["model.alpha"]) == [1, 2]
    assert planner.variants()[0]["model.alpha"] == 1


@pytest.mark.parametrize(
    ("assignments", "words"),
    [
        (
            "tune.space={seed: [1, 2]}",
            ["tune.space has seed", "cannot be searched", "model.hidden"],
        ),
        ("tune.space={train.workers: [1, 2]}", ["train.workers", "cannot be searched"]),
        ("tune.space.model.hidden=8", ["model.hidden", "needs a list"]),
        ("tune.space.model.hidden=[]", ["model.hidden", "needs a list"]),
        ("tune.space.model.hidden=[8, 0]", ["model.hidden the value 0", "greater than or equal"]),
        ("tune.space.model.hidden={low: 1.5, high: 9}", ["model.hidden the value 1.5", "integer"]),
        ("tune.space.model.alpha={min: 1, max: 2}", ["model.alpha", "{low: 0.1"]),
        ("tune.space.model.alpha={low: 2, high: 1}", ["model.alpha", "low must be below"]),
        ("tune.space.model.alpha={low: 0, high: 1, log: true}", ["model.alpha", "above 0"]),
        ("tune.space.finetune.alpha=[0, 1]", ["finetune.alpha", "needs model.finetune"]),
        ("tune.space.train.steps=[5, 9];tune.steps=5", ["train.steps", "tune.steps"]),
        ("tune.space.model.replay=[true];data.task=scan-jump", ["model.replay", "sequences"]),
        ("tune.space.model.encoder=[conv];data.path=a;data.factors=a,b", ["model.inputs"]),
        ("tune.space.model.alpha=[1];data.path=a;data.factors=a;data.outcome=b", ["an outcome"]),
        ("tune.metric=area;model.target=input", ["tune.metric", "without labels"]),
    ],
)
def test_what_cannot_be_searched_is_refused_by_name(assignments, words):
    with refused(*words):
        settings_from(parse_assignments(assignments.split(";")))


def test_a_choice_that_cannot_be_built_is_refused_before_any_trial():
    settings = settings_from({"tune.space.model.composition": ["sum", "mask_color"]})
    with refused("mask_color"):
        Planner(settings, additive_samples()).check()
