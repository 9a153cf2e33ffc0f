"""The area under the seen-unseen curve, and chance behind the gate."""

import json

import numpy as np
import pytest

from recombo.methods import grid as grid_module
from recombo.methods.grid import Grid
from recombo.methods.scores import Scores
from recombo.model.calibration import softmax_of
from recombo.model.distribution import Distribution
from recombo.steps.trade_off import curve_scores, seen_unseen_area


def area_of(grid, log_probabilities, labels):
    best_seen, best_hole, margin = Distribution.enumerated(
        grid, log_probabilities
    ).best_seen_and_hole()
    is_seen = (labels[:, None] == grid.scored.trained).all(2).any(1)
    return seen_unseen_area(
        margin[is_seen],
        (best_seen == labels).all(1)[is_seen],
        margin[~is_seen],
        (best_hole == labels).all(1)[~is_seen],
    )


@pytest.fixture
def problem():
    random, combinations = np.random.default_rng(0), np.indices((4, 3)).reshape(2, -1).T
    columns = random.integers(0, 12, 300)
    scores = random.normal(size=(300, 12)) + 2 * np.eye(12)[columns]
    return Grid((4, 3), combinations[combinations.sum(1) % 3 > 0]), scores, combinations[columns]


def test_the_area_is_that_under_the_curve_of_a_swept_bias(problem):
    grid, scores, labels = problem
    is_seen, curve = grid.is_seen[grid.column_indices(labels)], []
    for bias in np.linspace(8, -8, 2000):
        predicted = grid.combinations[(scores + bias * ~grid.is_seen).argmax(1)]
        is_correct = (predicted == labels).all(1)
        curve.append([is_correct[is_seen].mean(), is_correct[~is_seen].mean()])
    seen, unseen = np.transpose(curve)
    assert area_of(*problem) == pytest.approx(np.trapezoid(unseen, seen), abs=1e-3)
    best_seen, best_hole, margin = Distribution.enumerated(grid, scores).best_seen_and_hole()
    is_correct = (np.where(is_seen[:, None], best_seen, best_hole) == labels).all(1)
    found = curve_scores(
        margin[is_seen], is_correct[is_seen], margin[~is_seen], is_correct[~is_seen]
    )
    assert (found["best_seen"], found["best_unseen"]) == pytest.approx((seen.max(), unseen.max()))
    harmonic_means = 2 * seen * unseen / (seen + unseen)
    assert found["best_harmonic_mean"] == pytest.approx(harmonic_means.max(), abs=2e-3)


def test_no_bias_changes_the_area(problem):
    grid, scores, labels = problem
    assert area_of(grid, scores + 30 * ~grid.is_seen, labels) == pytest.approx(area_of(*problem))


def test_the_area_of_perfect_and_of_tied_margins():
    correct, margins = np.ones(4, bool), np.arange(4.0)
    assert seen_unseen_area(margins, correct, margins + 9, correct) == 1
    assert seen_unseen_area(0 * margins, correct, 0 * margins, correct) == 0.5
    assert seen_unseen_area(margins, correct, margins + 9, margins < 1) == 0.25


@pytest.mark.parametrize(("hole_share", "nuisance"), [(0.5, 0), (0.02, 0), (0.3, 1)])
def test_a_grid_that_is_scored_by_factor_finds_the_same_best_hole(
    monkeypatch, hole_share, nuisance
):
    random, levels = np.random.default_rng(0), (6, 5, 4)
    combinations = np.indices(levels).reshape(3, -1).T
    is_hole = random.random(120) < hole_share
    trained = combinations[~is_hole & (combinations[:, :2].any(1) if nuisance else True)]
    logits, grid = random.normal(size=(50, 15)), Grid(levels, trained, nuisance)
    expected = softmax_of(Scores(grid.from_level_logits(logits)), grid).best_seen_and_hole()
    monkeypatch.setattr(grid_module, "MAX_ENUMERATED", 10)
    grid = Grid(levels, trained, nuisance)
    for actual, wanted in zip(
        softmax_of(Scores(logits), grid).best_seen_and_hole(), expected, strict=True
    ):
        np.testing.assert_allclose(actual, wanted, atol=1e-9)


def test_a_study_gives_every_method_an_area_and_states_chance_among_the_holes(table_study):
    metrics = json.loads((table_study / "outputs/metrics.json").read_text())
    for scores in metrics.values():
        # The curve passes through the method's own pair of accuracies.
        assert scores["seen"] * scores["unseen"] - 1e-9 <= scores["area"] <= 1
    rivals = {name for name, scores in metrics.items() if scores["role"] == "rival"}
    assert rivals == {"mixed_effects", "seen_softmax", "additive", "plain", "linear", "logistic"}
    assert metrics["model"]["unseen_chance"] == 1 / 4
    assert "among the unseen ones gets 25%" in (table_study / "outputs/report.html").read_text()
