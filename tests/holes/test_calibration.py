import numpy as np
import pytest
from scipy.special import softmax

from recombo.evaluation.metrics import calibration_error
from recombo.methods.base import Scores
from recombo.methods.calibration import Tested as FoldRows
from recombo.methods.calibration import accuracies, calibrate
from recombo.methods.grid import Grid

EVERY = np.indices((3, 3)).reshape(2, -1).T
GRID = Grid((3, 3), EVERY[EVERY[:, 0] != EVERY[:, 1]])


def fold(**distortions):
    """Rows whose true log chances are known, as each named method distorts them."""
    random = np.random.default_rng(0)
    truth = 2 * random.normal(size=(6000, 9)) + np.log(2) * ~GRID.is_seen
    labels = EVERY[(truth + random.gumbel(size=truth.shape)).argmax(1)]
    scores = {name: Scores(distort(truth, random)) for name, distort in distortions.items()}
    return FoldRows(GRID, labels, scores), softmax(truth, 1)


def test_the_calibration_error_of_known_answers():
    confidence = np.array([0.95, 0.95, 0.55, 0.55])
    assert calibration_error(confidence, np.array([1, 1, 1, 0])) == pytest.approx(0.05)
    assert calibration_error(np.ones(4), np.zeros(4)) == 1


@pytest.mark.parametrize("is_gated", [False, True])
def test_an_overconfident_method_gets_its_true_chances_back(is_gated):
    rows, truth = fold(loud=lambda own, _: 40 * own)
    found = np.exp(calibrate(["loud"], [rows], is_gated).log_chances(rows.scores, GRID))
    assert np.abs(found - truth).max(1).mean() < 0.08


def test_the_gate_undoes_a_bias_towards_seen_combinations():
    rows, _ = fold(biased=lambda own, _: own + 5 * GRID.is_seen)
    plain, gated = (accuracies(calibrate(["biased"], [rows], own), [rows]) for own in (False, True))
    assert plain["unseen"] < 0.2 and gated["unseen"] > 0.55 and gated["seen"] > 0.45


def test_a_member_that_knows_nothing_gets_no_weight():
    rows, _ = fold(good=lambda own, _: own, noise=lambda own, random: random.normal(size=own.shape))
    calibration = calibrate(["good", "noise"], [rows], True)
    for good, noise in (calibration.on_holes, calibration.on_seen):
        assert good == pytest.approx(1, abs=0.1) and noise < 0.05
