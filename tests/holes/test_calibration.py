from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax

from recombo.methods.grid import Grid
from recombo.methods.scores import Scores
from recombo.report.metrics import calibration_error
from recombo.steps.calibrating import FoldPredictions, fit_calibration, validation_scores

COMBINATIONS = np.indices((3, 3)).reshape(2, -1).T
GRID = Grid((3, 3), COMBINATIONS[COMBINATIONS[:, 0] != COMBINATIONS[:, 1]])


def fold(**distortions):
    """Rows whose true log-probabilities are known, as each named method distorts them."""
    random = np.random.default_rng(0)
    truth = 2 * random.normal(size=(6000, 9)) + np.log(2) * ~GRID.is_seen
    labels = COMBINATIONS[(truth + random.gumbel(size=truth.shape)).argmax(1)]
    scores = {name: Scores(distort(truth, random)) for name, distort in distortions.items()}
    return FoldPredictions(GRID, labels, scores, np.arange(6000)), softmax(truth, 1)


def calibrate(folds, is_gated):
    members = list(folds[0].scores)
    return fit_calibration(members, [rows.of_members(members) for rows in folds], is_gated)


def test_the_calibration_error_of_known_answers():
    confidence = np.array([0.95, 0.95, 0.55, 0.55])
    assert calibration_error(confidence, np.array([1, 1, 1, 0])) == pytest.approx(0.05)
    assert calibration_error(np.ones(4), np.zeros(4)) == 1


@pytest.mark.parametrize("is_gated", [False, True])
def test_an_overconfident_method_gets_its_true_probabilities_back(is_gated):
    rows, truth = fold(loud=lambda scores, _: 40 * scores)
    calibration = calibrate([rows], is_gated)
    probabilities = np.exp(calibration.distribution(rows.scores, GRID).log_probabilities)
    assert np.abs(probabilities - truth).max(1).mean() < 0.08


def test_the_gate_undoes_a_bias_towards_seen_combinations():
    rows, _ = fold(biased=lambda scores, _: scores + 5 * GRID.is_seen)
    assert validation_scores(["biased"], [rows], is_gated=False)["unseen"] < 0.2
    gated = validation_scores(["biased"], [rows], is_gated=True)
    assert gated["unseen"] > 0.55 and gated["seen"] > 0.45


def test_a_member_that_knows_nothing_gets_no_weight():
    rows, _ = fold(
        good=lambda scores, _: scores, noise=lambda s, random: random.normal(size=s.shape)
    )
    calibration = calibrate([rows], True)
    for good, noise in (calibration.on_holes, calibration.on_seen):
        assert good == pytest.approx(1, abs=0.1) and noise < 0.05


def test_the_gate_hears_a_members_margin_beside_anothers_evidence():
    rows, _ = fold(good=lambda scores, _: scores)
    random = np.random.default_rng(1)
    useless = Scores(random.normal(size=(6000, 9)), evidence=random.normal(size=(6000, 3)))
    both = replace(rows, scores={**rows.scores, "useless": useless})
    alone = validation_scores(["good"], [rows], True)
    assert validation_scores(["good", "useless"], [both], True) == pytest.approx(alone, abs=0.02)


@pytest.mark.parametrize("copies", [1, 2], ids=["disjoint folds", "rows that two folds share"])
def test_a_calibration_that_memorises_its_rows_gains_nothing_on_validation(copies):
    """The scores are right within each side, and the gate has only noise, in many columns."""
    random, folds = np.random.default_rng(0), []
    for number in range(4):
        columns = random.integers(0, 9, 30)
        scores = Scores(9.0 * np.eye(9)[columns], evidence=random.normal(size=(30, 600)))
        groups = 30 * number + np.arange(30)
        folds.append(FoldPredictions(GRID, COMBINATIONS[columns], {"method": scores}, groups))
    calibration = calibrate(folds, True)
    in_sample = calibration.distribution(folds[0].scores, GRID).most_probable()
    assert (in_sample == folds[0].labels).all()
    scores = validation_scores(["method"], copies * folds, True)
    # A little over a half, since the scores decide where the gate is unsure.
    assert (scores["unseen"] + scores["seen"]) / 2 < 0.7
