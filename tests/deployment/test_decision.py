"""The step from probabilities to a decision, against Bayes' rule worked out in full."""

import numpy as np
import pytest

from recombo.methods import grid as grid_module
from recombo.methods.grid import Grid
from recombo.methods.scores import Scores
from recombo.model.calibration import Conformal, softmax_of
from recombo.model.distribution import (
    NEW_LEVEL,
    NOT_GIVEN,
    Distribution,
    estimate_share,
    is_seen_combination,
)

LEVELS = (4, 3, 5)
COMBINATIONS = np.indices(LEVELS).reshape(3, -1).T
TRAINED = COMBINATIONS[(COMBINATIONS[:, 0] + COMBINATIONS[:, 1] * COMBINATIONS[:, 2]) % 3 > 0]


def both_grids(monkeypatch, **unscored):
    """The probabilities of the same rows, on an enumerated grid and then on a large one."""
    logits = 2 * np.random.default_rng(0).normal(size=(200, sum(LEVELS)))
    for limit in (2000, 10):
        monkeypatch.setattr(grid_module, "MAX_ENUMERATED", limit)
        grid = Grid(LEVELS, TRAINED, **unscored)
        yield grid, softmax_of(Scores(grid.from_level_logits(logits)), grid)


@pytest.mark.parametrize("share", [0, 0.02, 0.5, 0.9, 1])
@pytest.mark.parametrize("is_known", [False, True])
def test_a_share_and_given_levels_follow_bayes_rule_on_any_grid(monkeypatch, share, is_known):
    known = np.full((200, 3), NOT_GIVEN)
    if is_known:
        known[::2, 1] = np.arange(100) % 3
    for grid, distribution in both_grids(monkeypatch):
        if grid.is_enumerated:
            joint = np.exp(distribution.log_probabilities) * np.where(
                grid.is_seen, 1 - share, share
            )
            joint *= (known[:, [1]] < 0) | (known[:, [1]] == COMBINATIONS[:, 1])
            joint /= joint.sum(1, keepdims=True)
        found = distribution.given(known).with_unseen_share(share).predict()
        assert (found.levels == COMBINATIONS[joint.argmax(1)]).all()
        np.testing.assert_allclose(found.confidence, joint.max(1), atol=1e-4)
        expected = joint.reshape(-1, *LEVELS).sum((2, 3))
        np.testing.assert_allclose(found.marginals[0], expected, atol=1e-4)


def test_a_row_that_is_known_to_be_of_a_hole_is_answered_at_a_share_of_zero():
    grid = Grid(LEVELS, TRAINED)
    hole = COMBINATIONS[~grid.is_seen][:1]
    conditioned = Distribution.enumerated(grid, np.zeros((1, 60))).given(hole)
    found = conditioned.with_unseen_share(0).predict()
    assert (found.levels == hole).all() and found.confidence == pytest.approx(1)


@pytest.mark.parametrize("share", [0.02, 0.3, 0.95])
def test_a_batch_gives_its_share_although_single_rows_are_unsure(share):
    random = np.random.default_rng(0)
    evidence = random.normal(np.where(random.random(20_000) < share, 1.0, -1.0))
    probabilities = 1 / (1 + np.exp(-2 * evidence))
    assert abs(probabilities.mean() - share) > 0.05
    assert estimate_share(probabilities) == pytest.approx(share, abs=0.012)
    assert estimate_share(probabilities[:0]) == pytest.approx(0.5)


def test_a_large_grid_gives_the_same_hole_probabilities_and_likeliest_combinations(monkeypatch):
    found = []
    for _, distribution in both_grids(monkeypatch):
        levels, scores = distribution.likeliest(17)
        assert scores[:, 3] == pytest.approx(distribution.log_probability_of(levels[:, 3]))
        found.append([distribution.hole_probabilities(), levels[:, :17], scores[:, :17]])
    for enumerated, factorised in zip(*found, strict=True):
        np.testing.assert_allclose(enumerated, factorised, atol=1e-9)


def test_a_combination_is_seen_with_the_levels_that_are_given():
    grid = Grid((2, 2), np.array([[0, 0], [0, 1], [1, 0]]), nuisance=1, known=1)
    known = np.array([[NOT_GIVEN, level] for level in (0, 1, NOT_GIVEN, NEW_LEVEL)])
    is_seen = is_seen_combination(np.ones((4, 1), int), grid, known)
    assert is_seen.tolist() == [True, False, True, False]


@pytest.mark.parametrize("limit", [2000, 10])
@pytest.mark.parametrize("given", [(), (2,), (1, 2)])
def test_sets_cover_seen_rows_and_holes_each_although_the_model_is_biased(
    monkeypatch, limit, given
):
    monkeypatch.setattr(grid_module, "MAX_ENUMERATED", limit)
    grid, random = Grid(LEVELS, TRAINED), np.random.default_rng(0)

    def rows(count):
        labels = COMBINATIONS[random.integers(0, 60, count)]
        logits = 2 * random.normal(size=(count, sum(LEVELS)))
        signal = np.where(grid.has_seen(labels), 5, 2)[:, None]
        logits[np.arange(count)[:, None], labels + np.array([0, 4, 7])] += signal
        return labels, softmax_of(Scores(grid.from_level_logits(logits)), grid)

    conformal, (labels, distribution) = Conformal.of([rows(6000)]), rows(4000)
    known = np.where(np.isin(range(3), given), labels, NOT_GIVEN)
    conditioned = distribution.given(known)
    predicted = conditioned.most_probable()
    sets = conformal.sets(conditioned, known, 0.9, predicted)
    assert [members[0] for members in sets] == list(map(tuple, predicted))
    assert all(len(set(members)) == len(members) for members in sets)
    is_covered = np.array(
        [tuple(row) in members for row, members in zip(labels, sets, strict=True)]
    )
    for is_kind in (grid.has_seen(labels), ~grid.has_seen(labels)):
        # Two given factors have no thresholds of their own, and so cover more.
        assert 0.88 < is_covered[is_kind].mean() < (1.01 if len(given) == 2 else 0.96)
