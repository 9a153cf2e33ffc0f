"""Repeated subjects, test rows of one subject, and factors that share their levels."""

import numpy as np
import pandas as pd
import pytest

import recombo
from recombo.data.loading.in_memory import dataset_from_memory
from support import generated, loaded, refused

RANDOM = np.random.default_rng(0)
MOUSE, TAKE = np.divmod(np.arange(480), 10)
NOISE = RANDOM.normal(size=(480, 20))
OWN = RANDOM.normal(size=(48, 20))[MOUSE]
NAMES = pd.Series(MOUSE).map("m{}".format)
LABELS = {
    "nested in both factors": (MOUSE % 4, MOUSE // 4 % 2),
    "nested in one": (MOUSE % 4, TAKE),
    "crossed": (TAKE % 2, TAKE // 2),
}


def table(labels, signal, **columns):
    return pd.DataFrame(signal + NOISE).add_prefix("x").assign(a=labels[0], b=labels[1], **columns)


@pytest.mark.parametrize("design", LABELS)
@pytest.mark.parametrize(
    ("ids", "group"),
    [
        (NAMES, "mouse"),
        (RANDOM.permutation(900)[MOUSE], "mouse"),
        (NAMES + "_" + TAKE.astype(str), "mouse:^(.+)[_/-]"),
    ],
)
def test_repeated_subjects_stop_until_a_group_is_named_or_declined(design, ids, group):
    rows = table(LABELS[design], 2 * OWN, mouse=ids).sample(frac=1, random_state=0)
    with refused(repr(group), "'none'"):
        dataset_from_memory(rows, ["a", "b"])
    for groups, count in ((group, 48), ("none", 480)):
        assert (
            len(np.unique(dataset_from_memory(rows, ["a", "b"], groups).samples.sources)) == count
        )


@pytest.mark.parametrize("design", LABELS)
def test_a_column_that_repeats_without_alike_rows_is_no_subject(design):
    first, second = LABELS[design]
    signal = 3 * RANDOM.normal(size=(4, 10, 20))[first, second]
    rows = table(LABELS[design], signal, mouse=NAMES, take=TAKE, cell=[f"c{a}" for a in first])
    assert len(dataset_from_memory(rows, ["a", "b"]).samples) == 480


def test_the_replicates_of_real_mice_are_noticed(public_data):
    path, factors = public_data / "tables/mice.csv", "Genotype,Treatment,Behavior"
    with refused("MouseID:^(.+)[_/-]"):
        loaded(path, factors)
    assert len(np.unique(loaded(path, factors, group="MouseID:^(.+)[_/-]").samples.sources)) == 72


@pytest.mark.parametrize("split", [{}, {"split.holdout": "column", "split.column": "part"}])
def test_every_row_of_a_test_subject_is_tested(tmp_path, split):
    labels = RANDOM.integers(4, size=(2, 480))
    rows = table(labels, 0, mouse=MOUSE, part=np.where(MOUSE < 12, "test", "train"))
    rows[(MOUSE < 12) | (rows.a != rows.b) | (not split)].to_csv(tmp_path / "t.csv", index=False)
    data = {"data.path": str(tmp_path / "t.csv"), "data.factors": "a,b", "data.group": "mouse"}
    splits = generated(data | split).splits
    tested = np.concatenate([splits[name].sources[:, 0] for name in ("test_seen", "test_unseen")])
    assert len(splits["test_seen"]) and set(np.unique(tested, return_counts=True)[1]) == {10}


@pytest.mark.parametrize("levels", [np.arange(-45, 60, 15), np.arange(7), np.array([*"abcdefg"])])
@pytest.mark.parametrize("is_symmetric", [False, True])
def test_swapped_pairs_are_a_leak_only_if_their_rows_are_alike(tmp_path, levels, is_symmetric):
    first, second = RANDOM.integers(7, size=(2, 480))
    effects = 2 * RANDOM.normal(size=(2, 7, 20))
    signal = effects[0, first] + effects[0 if is_symmetric else 1, second]
    table((levels[first], levels[second]), signal).to_csv(tmp_path / "t.csv", index=False)
    facts = generated({"data.path": str(tmp_path / "t.csv"), "data.factors": "a,b"}).facts
    assert any("data.unordered" in note for note in facts["notes"]) == is_symmetric


def test_the_linear_rivals_are_tuned_whatever_the_number_of_trials(tmp_path):
    y = RANDOM.integers(4, size=(400, 2))
    X, quick = y + RANDOM.normal(0, 0.1, y.shape), {"tune.steps": 5, "train.steps": 5}
    none, some = (
        recombo.run(tmp_path / str(n), quick | {"tune.trials": n, "methods.folds": 2}, X=X, y=y)
        for n in (0, 3)
    )
    for method in ("logistic", "seen_softmax"):
        assert none[method]["area"] == some[method]["area"]
