"""Cross-validation over combinations."""

from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from random_grids import combinations, ragged_data
from recombo.data.grid import block_count, combinations_of, missing_levels
from recombo.data.splitting.folds import deal_combinations, folds_of
from support import additive_samples, samples_of

SEEDS, COUNTS = st.integers(0, 99), st.integers(2, 10)


def is_whole(kept, every):
    return not missing_levels(kept, every) and block_count(kept) == block_count(every)


@given(ragged_data(), COUNTS, SEEDS)
def test_a_fold_keeps_every_level_and_link_and_shares_no_group_or_duplicate(samples, count, seed):
    folds, every = folds_of(samples, count, seed), combinations_of(samples.labels)
    assert 2 <= len(folds) <= count
    tested_seen = Counter()
    for fold in folds:
        fitted, tested = fold.parts()
        assert combinations(fitted) == combinations(samples) - set(fold.held)
        assert is_whole(combinations_of(fitted.labels), every)
        assert not set(fitted.sources.ravel()) & set(tested.sources.ravel())
        assert not set(map(bytes, fitted.inputs)) & set(map(bytes, tested.inputs))
        rows = zip(tested.ids, map(tuple, tested.labels.tolist()), strict=True)
        tested_seen.update(row for row, labels in rows if labels not in fold.held)
    assert set(tested_seen.values()) <= {1}


@given(ragged_data(), SEEDS)
def test_with_folds_enough_each_combination_that_can_be_spared_is_left_out_once(samples, seed):
    every = combinations_of(samples.labels)[:30]
    spare = [own for n, own in enumerate(every) if is_whole(np.delete(every, n, 0), every)]
    dealt = np.concatenate(deal_combinations(every, len(every), seed))
    assert sorted(dealt.tolist()) == np.array(spare).tolist()


@given(ragged_data(), COUNTS, SEEDS)
def test_no_combination_is_left_out_twice(samples, count, seed):
    held = [own for fold in folds_of(samples, count, seed) for own in fold.held]
    assert len(held) == len(set(held))


@given(st.lists(st.integers(4, 6), min_size=2, max_size=3), SEEDS)
def test_the_folds_of_a_full_grid_test_every_combination_unseen_and_some_seen(counts, seed):
    samples, unseen = additive_samples(counts, rows_each=4, features=3), []
    for fold in folds_of(samples, 8, seed):
        fitted, tested = fold.parts()
        unseen += combinations(tested) - combinations(fitted)
        assert combinations(tested) & combinations(fitted)
    assert sorted(unseen) == sorted(combinations(samples))


def test_a_grid_with_nothing_to_spare_has_folds_of_rows_alone():
    labels = np.array([[0, 0], [0, 1], [1, 1]]).repeat(20, 0)
    samples = samples_of(labels, np.arange(60.0)[:, None], (2, 2))
    folds = folds_of(samples, 8, 0)
    assert [fold.held for fold in folds] == [()] * 3
    assert [len(fold.parts()[1]) for fold in folds] == [12] * 3


def test_the_seed_fixes_the_folds():
    def tested(seed):
        return [list(fold.parts()[1].ids) for fold in folds_of(additive_samples(), 4, seed)]

    assert tested(0) == tested(0) != tested(1)
