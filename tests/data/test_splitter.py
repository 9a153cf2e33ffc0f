from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from random_grids import combinations, ragged_data
from recombo import RecomboError
from recombo.core.sections import Split
from recombo.data.grid import combinations_of, count_components
from recombo.data.schema import EXTRAS, FINAL_FIT, SPLITS, Dataset
from recombo.data.splitting.audit import audit
from recombo.data.splitting.splitter import split_dataset
from support import additive_samples, label_names, refused, samples_of


def split(samples, seed=0, sides=None, **settings):
    return split_dataset(Dataset(samples, sides), Split(**settings), np.random.default_rng(seed))


@given(ragged_data(), st.sampled_from(["random", "corner", "like_holes"]), st.integers(0, 99))
def test_any_split_keeps_the_protocol(samples, holdout, seed):
    try:
        parts = split(samples, seed, holdout=holdout)
    except RecomboError:
        assume(False)
    every_row = [row for part in parts.values() for row in part.ids]
    assert sorted(every_row) == sorted(samples.ids)
    del parts["unused"]
    trained = combinations(*(parts[name] for name in FINAL_FIT))
    assert combinations(parts["test_unseen"]) and not combinations(parts["test_unseen"]) & trained
    assert not combinations(parts["ceiling"]) & trained
    assert combinations(parts["test_seen"]) <= trained
    assert not combinations(parts["val_unseen"]) & combinations(parts["train"], parts["val_seen"])
    for have, want in zip(parts["train"].labels.T, samples.labels.T, strict=True):
        assert set(have) == set(want)
    homes = {}
    for name, part in parts.items():
        side = name.partition("_")[0] if name in SPLITS else "train"
        for key in [*part.sources.ravel(), *map(bytes, part.inputs)]:
            assert homes.setdefault(key, side) == side


@given(st.lists(st.integers(3, 6), min_size=2, max_size=3), st.integers(0, 99))
def test_a_full_grid_loses_a_quarter_and_stays_connected(counts, seed):
    samples = additive_samples(counts, rows_each=8, features=3)
    result = split(samples, seed)
    assert len(combinations(result["test_unseen"])) == round(np.prod(counts) / 4)
    assert count_components(combinations_of(result["train"].labels)) == 1
    assert len(result["val_unseen"]) and not len(result["unused"])


def test_the_seed_fixes_the_split():
    first, again, other = (split(additive_samples(), s)["test_unseen"] for s in (0, 0, 1))
    assert list(first.ids) == list(again.ids)
    assert combinations(first) != combinations(other)


def test_many_factors_need_no_full_grid():
    random = np.random.default_rng(0)
    labels = random.integers(0, 10, (300, 12)).repeat(4, 0)
    result = split(samples_of(labels, random.normal(size=(1200, 2)), [10] * 12))
    assert len(combinations(result["test_unseen"])) == 75


def test_a_corner_is_the_last_levels_of_every_factor():
    unseen = split(additive_samples(), holdout="corner")["test_unseen"]
    assert combinations(unseen) == {(2, 2), (2, 3), (3, 2), (3, 3)}


def test_a_list_holds_out_what_it_names():
    listed = [[0, 1], {"f1": 0, "f0": 2}]
    unseen = split(additive_samples(), holdout="list", combinations=listed)["test_unseen"]
    assert set(label_names(unseen)) == {("0", "1"), ("2", "0")}


@pytest.mark.parametrize(
    ("listed", "words"),
    [
        ([[0, 9]], ["'9' is not a level of f1"]),
        ([[0]], ["one level each of f0, f1"]),
        ([[0, level] for level in range(4)], ["no training row for f0=0"]),
    ],
)
def test_an_impossible_list_is_refused(listed, words):
    with refused(*words):
        split(additive_samples(), holdout="list", combinations=listed)


def test_too_large_a_share_is_refused_with_one_that_works():
    with refused("14 of 16", "0.562 or less"):
        split(additive_samples(), share=0.9)
    assert len(combinations(split(additive_samples(), share=0.562)["test_unseen"])) == 9


def test_a_single_group_cannot_be_split():
    samples = additive_samples()
    with refused("1 unit", "data.group"):
        split(samples_of(samples.labels, samples.inputs, (4, 4), [0] * len(samples)))


def test_a_split_column_keeps_its_test_rows():
    samples = additive_samples()
    is_corner = (samples.labels == 3).all(1)
    is_test = is_corner | (np.arange(len(samples)) % 10 == 0)
    sides = np.where(is_test, "test", "train")
    parts = split(samples, sides=sides, holdout="column", column="side")
    assert set(parts["test_unseen"].ids) == set(samples.ids[is_corner])
    assert set(parts["test_seen"].ids) == set(samples.ids[is_test & ~is_corner])
    with refused("holds out no combination"):
        every_tenth = np.where(np.arange(len(samples)) % 10, "train", "test")
        split(samples, sides=every_tenth, holdout="column", column="side")


@given(ragged_data(), st.integers(0, 99))
def test_holding_out_none_tests_nothing_and_loses_no_row(samples, seed):
    result = split(samples, seed, holdout="none")
    assert not any(len(result[name]) for name in ("test_seen", "test_unseen", "ceiling"))
    every_row = [row for part in result.values() for row in part.ids]
    assert sorted(every_row) == sorted(samples.ids)


def test_holding_out_none_trains_on_all_rows_if_no_other_split_is_valid():
    # Each level of the first factor is one group, so training needs every group.
    samples = additive_samples((12, 3))
    samples = samples_of(samples.labels, samples.inputs, (12, 3), groups=samples.labels[:, 0])
    result = split(samples, holdout="none")
    assert list(result["train"].ids) == list(samples.ids)
    assert set(result) == {*SPLITS, *EXTRAS, "unused"}
    assert not any(len(part) for name, part in result.items() if name != "train")
    audit(result)


@pytest.mark.parametrize("grouped_by_level", [False, True])
@pytest.mark.parametrize(
    ("level_counts", "rows_each", "nuisance"),
    [
        pytest.param((12,), 10, 0, id="one factor"),
        pytest.param((1,), 10, 0, id="one level"),
        pytest.param((1, 1), 10, 0, id="one combination"),
        pytest.param((1,), 1, 0, id="one row"),
        pytest.param((12, 1), 10, 1, id="constant nuisance factor"),
        pytest.param((1, 1), 1, 1, id="one row and a constant nuisance factor"),
    ],
)
def test_holding_out_none_accepts_a_grid_without_validation_combinations(
    level_counts, rows_each, nuisance, grouped_by_level
):
    labels = np.array(list(np.ndindex(level_counts))).repeat(rows_each, 0)
    inputs = np.random.default_rng(0).normal(size=(len(labels), 2))
    samples = samples_of(labels, inputs, level_counts, labels[:, 0] if grouped_by_level else None)
    samples = replace(samples, schema=replace(samples.schema, nuisance=nuisance))
    splits = split(samples, holdout="none")
    assert sorted([*splits["train"].ids, *splits["val_seen"].ids]) == sorted(samples.ids)
    assert combinations(splits["train"]) == combinations(samples)
    assert all(part.schema == samples.schema for part in splits.values())
    audit(splits)


def test_like_holes_holds_out_the_levels_that_the_real_holes_have():
    samples = additive_samples((6, 8), rows_each=2, features=2)
    samples = samples.take((samples.labels[:, 0] > 1) | (samples.labels[:, 1] > 3))

    def share_beside_holes(holdout):
        results = (split(samples, seed, holdout=holdout, share=0.1) for seed in range(20))
        held = [pair for result in results for pair in combinations(result["test_unseen"])]
        return np.mean([first <= 1 or second <= 3 for first, second in held])

    assert share_beside_holes("like_holes") > 0.9 > 0.75 > share_beside_holes("random")
