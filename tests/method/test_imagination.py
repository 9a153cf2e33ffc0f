from itertools import product

import numpy as np
import pytest

from recombo.core.serialization import from_bytes, to_bytes
from recombo.model.imagining.tabular import TabularSampler
from recombo.steps.imagined import score_comparisons
from support import additive_samples


def imagined(rows, labels, hole, count=2000):
    """Rows of the hole from a fit without it, and the real ones."""
    is_held, levels = (labels == hole).all(1), tuple(labels.max(0) + 1)
    draw = from_bytes(to_bytes(TabularSampler.fit(rows[~is_held], labels[~is_held], levels)))
    return draw(np.array(hole), count, np.random.default_rng(0)), rows[is_held]


def grid(counts, rows_each):
    return np.array(list(product(*map(range, counts)))).repeat(rows_each, 0)


@pytest.mark.parametrize(
    "counts, each", [((4, 4), 100), ((3, 3, 3), 100), ((50, 45), 4), ((50, 45), 1)]
)
def test_a_hole_gets_the_sum_of_its_levels_and_their_spread(counts, each):
    samples, hole = additive_samples(counts, each), [1] * len(counts)
    truth = additive_samples(counts, 1, noise=0)
    found, _ = imagined(samples.inputs, samples.labels, hole)
    assert found.mean(0) == pytest.approx(truth.inputs[(truth.labels == hole).all(1)][0], abs=0.2)
    assert found.std(0) == pytest.approx(0.3, rel=0.25)


def test_a_hole_borrows_from_the_combinations_that_resemble_it():
    """Two families of levels respond to the second factor in opposite ways, which no sum can."""
    random, labels = np.random.default_rng(0), grid((8, 2), 40)
    look, response = random.normal(size=(2, 30))
    family = np.where(labels[:, :1] < 4, 1, -1)
    rows = family * (3 * look + labels[:, 1:] * response) + 0.2 * random.normal(size=(640, 30))
    found, real = imagined(rows, labels, [0, 1])
    assert np.square(found.mean(0) - real.mean(0)).sum() < 0.1 * np.square(response).sum()


def test_each_column_keeps_to_the_values_that_it_can_take():
    random, labels = np.random.default_rng(0), grid((4, 4), 300)
    level, noise = labels.sum(1), random.normal(size=len(labels))
    columns = {
        "sparse": (random.random(len(labels)) < 0.1 + 0.05 * level) * random.uniform(2, 3, 4800),
        "count": random.poisson(1 + level),
        "code": 5 * (random.random(len(labels)) < 0.2 + 0.1 * level),
        "share": 1 / (1 + np.exp(2 - level - random.normal(size=len(labels)))),
        "grams": (4000 + 300 * level + 200 * noise).round(),
        "length": np.where(random.random(len(labels)) < 0.2, np.nan, level + 0.5 * noise),
        "constant": np.full(len(labels), 7.5),
        "empty": np.full(len(labels), np.nan),
    }
    found, real = imagined(np.column_stack(list(columns.values())), labels, [2, 2])
    assert found.mean(0)[:-1] == pytest.approx(np.nanmean(real[:, :-1], 0), rel=0.2)
    assert found.std(0)[:-1] == pytest.approx(np.nanstd(real[:, :-1], 0), rel=0.2)
    sparse, count, code, share, grams, length, constant, _ = found.T
    assert (sparse == 0).mean() == pytest.approx(0.7, abs=0.05) and sparse[sparse != 0].min() >= 2
    assert count.min() >= 0 and not (count % 1).any() and not (grams % 1).any()
    assert set(code) == {0, 5} and set(constant) == {7.5}
    assert share.min() > 0 and share.max() <= 1 and np.isfinite(found).all()
    assert np.corrcoef(grams, length)[0, 1] > 0.7


def test_a_column_whose_largest_value_is_near_100_is_no_percentage():
    random, labels = np.random.default_rng(0), grid((3, 3), 200)
    rows = 10 + 28 * labels.sum(1, keepdims=True) + random.normal(0, 0.5, (1800, 3))
    found, real = imagined(rows, labels, [2, 2])
    assert found.mean() == pytest.approx(real.mean(), abs=6) and real.mean() > 120


def test_counts_can_pass_all_that_were_seen():
    random, labels = np.random.default_rng(0), grid((3, 3), 200)
    rows = random.poisson(0.3 * 3.0 ** labels.sum(1, keepdims=True), (1800, 20)).astype(float)
    found, _ = imagined(rows, labels, [2, 2])
    assert found.mean() > 1.4 * 0.3 * 27 and found.std(0).min() > 2


def test_no_row_is_a_copy_of_a_training_row_or_of_another():
    samples = additive_samples()
    draw = TabularSampler.fit(samples.inputs, samples.labels, (4, 4))
    found = draw(samples.labels[0], 500, np.random.default_rng(0))
    assert len(np.unique(found, axis=0)) == 500
    assert np.abs(found[:, None] - samples.inputs).max(2).min() > 0.02


def test_one_row_a_combination_is_enough():
    samples = additive_samples((6, 6), 1, noise=0.01)
    found, real = imagined(samples.inputs, samples.labels, [2, 3])
    assert found.mean(0) == pytest.approx(real[0], abs=0.4) and found.std(0).min() > 0


def test_the_scores_are_shares_of_the_change_from_the_nearest_combination():
    pair, additive = np.array([[-1.0], [1.0]]), np.array([[5.0]])
    comparison = {"real": 10 + pair, "imagined": 9 + 2 * pair, "nearest": pair / 2}
    assert score_comparisons([comparison | {"additive": additive}]) == pytest.approx(
        {
            **{"explained": 0.99, "explained_additive": 0.75, "explained_nearest": 0},
            **{"explained_ceiling": 0.99, "spread": 2, "spread_nearest": 0.5, "combinations": 1},
        }
    )


@pytest.mark.parametrize("doubles", [[], [(3, 4), (4, 5), (5, 3)]])
def test_effects_that_add_are_summed(doubles):
    random = np.random.default_rng(0)
    first, second = random.normal(0, 3, (2, 6, 30))
    singles = [(level, 0) for level in range(6)] + [(0, level) for level in range(1, 6)]
    labels = np.array((singles + doubles) * 20)
    rows = first[labels[:, 0]] + second[labels[:, 1]] + random.normal(0, 0.3, (len(labels), 30))
    sampler = TabularSampler.fit(rows, labels, (6, 6))
    error = sampler(np.array([1, 2]), 400, random).mean(0) - first[1] - second[2]
    # The plain sum of three measured means is off by 0.3 * (3 / 20) ** 0.5, or 0.12, in a column.
    assert np.sqrt(np.square(error).mean()) < 0.2
