"""A shortlist and its remainder, against the whole grid worked out in full."""

import numpy as np
import pytest

from catalogues import random_cells, rows_of
from recombo.core.serialization import from_bytes, to_bytes
from recombo.data.grid import Unordered, combination_ids, find_among, first_occurrences
from recombo.data.holes import Possible
from recombo.methods import METHODS
from recombo.methods import grid as grid_module
from recombo.methods.base import TrainingSet
from recombo.methods.grid import Grid
from recombo.methods.scores import Scores
from recombo.model.calibration import Calibration, softmax_of
from recombo.model.distribution import NOT_GIVEN
from recombo.model.hole_prior import HolePrior
from recombo.training.gaussians import Moments, design_matrix, whitening
from recombo.training.kriging import _NUGGETS, AdditiveKriging, _sampling_variances
from support import samples_of

LEVELS = (9, 8, 7)
TRAINED = np.unique(random_cells(LEVELS, 60), axis=0)
LOGITS = 2 * np.random.default_rng(0).normal(size=(80, sum(LEVELS)))
KNOWN = np.where((np.arange(80)[:, None] % 2 == 0) & (np.arange(3) == 1), 5, NOT_GIVEN)


@pytest.fixture
def both(monkeypatch):
    """Calls a function with the grid enumerated, and then with a shortlist of 2 × 12 of its 504."""

    def call(function, **grid):
        expected = function(Grid(LEVELS, TRAINED, **grid))
        monkeypatch.setattr(grid_module, "MAX_ENUMERATED", 10)
        monkeypatch.setattr("recombo.methods.scores.SHORTLIST_SIZE", 12)
        monkeypatch.setattr("recombo.methods.scores._FEW_HOLES", 0)
        monkeypatch.setattr("recombo.methods.scores._BLOCK_VALUES", 50_000)
        for actual, wanted in zip(function(Grid(LEVELS, TRAINED, **grid)), expected, strict=True):
            np.testing.assert_allclose(actual, wanted, atol=1e-5)

    return call


@pytest.mark.parametrize("nuisance", [0, 1])
@pytest.mark.parametrize("known", [None, KNOWN], ids=["nothing given", "a level given"])
def test_what_lies_outside_the_shortlist_keeps_its_probability(both, known, nuisance):
    truth = np.random.default_rng(1).integers(0, LEVELS, (80, 3))[:, : 3 - nuisance]
    truth[::2, 1] = 5

    def outcomes(grid):
        found = softmax_of(Scores(grid.from_level_logits(LOGITS)), grid, known)
        prediction, (likeliest, values) = found.predict(), found.likeliest(40)
        return [
            *(prediction.levels, prediction.confidence, *prediction.marginals),
            *(found.log_probability_of(truth), likeliest[:, :9], values[:, :9]),
            *found.without_evidence(np.arange(80) < 40).given(known).predict().marginals,
        ]

    both(outcomes, nuisance=nuisance)


@pytest.mark.parametrize("factors", [(0, 1, 2), (0, 2)])
@pytest.mark.parametrize("known", [None, KNOWN], ids=["nothing given", "a level given"])
def test_the_best_possible_hole_is_found_however_low_it_ranks(both, factors, known):
    table = Possible(factors, random_cells(LEVELS, 75)[60:, factors]).including(TRAINED)

    def outcomes(grid):
        scores = {"method": Scores(grid.from_level_logits(LOGITS))}
        evidence = Calibration.identity("method").distribution(scores, grid, known, table)
        found = HolePrior(grid, None, is_gated=False).apply(evidence, table)
        assert table.allows(found.most_probable()).all()
        return [found.most_probable(), *found.best_seen_and_hole()]

    both(outcomes)


def test_additive_finds_the_same_nearest_means_without_listing_them(both):
    rows = samples_of(*rows_of(TRAINED, LEVELS, each=4)[::-1], LEVELS)
    fit = METHODS["additive"].fit(TrainingSet(rows), "cpu")
    new = rows_of(random_cells(LEVELS, 100), LEVELS, each=1, seed=1)[0]

    def outcomes(grid):
        scores = fit.scorer(grid, "cpu", "fp32")(new)
        if not grid.is_enumerated:
            scores = from_bytes(to_bytes(scores.compact()))
        return softmax_of(scores, grid).best_seen_and_hole()[:2]

    both(outcomes)


def test_a_shortlist_of_unordered_pairs_has_each_pair_once_and_sorted():
    unordered, random = Unordered((0, 1)), np.random.default_rng(0)
    pairs = np.sort(random_cells((120, 120), 500), 1)
    grid = Grid(
        (120, 120), unordered.with_mirrors(pairs[pairs[:, 0] < pairs[:, 1]]), 0, 0, unordered
    )
    logits = np.tile(random.normal(size=(30, 120)), 2)
    found = softmax_of(Scores(grid.from_level_logits(logits)), grid)
    assert (found.most_probable() == np.sort(np.argsort(-logits[:, :120])[:, :2])).all()
    for row, values in zip(found.combinations, found.log_probabilities, strict=True):
        listed = row[values > -np.inf]
        assert len(np.unique(listed, axis=0)) == len(listed) > 100
        assert (listed[:, 0] < listed[:, 1]).all()


@pytest.mark.parametrize("is_mirrored", [False, True])
def test_the_ridge_solve_leaves_out_each_combination_as_a_refit_does(is_mirrored):
    unordered = Unordered((0, 1) if is_mirrored else ())
    cells = np.unique(unordered.canonical(random_cells((9, 9), 50)), axis=0)
    features, labels = rows_of(cells, (9, 9), each=3, interaction=0.5)
    labels, rows = unordered.mirrors(labels)
    moments = Moments.of(features[rows], labels)
    groups = combination_ids(unordered.canonical(moments.combinations))
    found = AdditiveKriging.of(moments, (9, 9), groups, {}).leave_one_out_residuals
    design = design_matrix(moments.combinations, (9, 9)).toarray()
    means = moments.means - moments.means.mean(0)
    variances = _sampling_variances(moments, means @ whitening(moments.noise))

    def refitted(row, nugget):
        weighted = design.T * (groups != groups[row]) / (nugget + variances)
        return means[row] - design[row] @ np.linalg.solve(
            weighted @ design + np.eye(18), weighted @ means
        )

    expected = [[refitted(row, nugget) for row in range(len(means))] for nugget in _NUGGETS]
    assert np.abs(expected - found).max((1, 2)).min() < 1e-6


def test_combinations_are_told_apart_on_a_grid_of_any_size():
    table = np.random.default_rng(0).integers(0, 2, (500, 16)) * 1024
    table = np.unique(table, axis=0)
    assert (find_among(table[::-1], table) == np.arange(len(table))[::-1]).all()
    assert (find_among(table + np.eye(16, dtype=int)[:1], table) == -1).all()
    assert first_occurrences(np.array([[7, 3, 7, 3, 1]])).tolist() == [[0, 1, 0, 1, 4]]
