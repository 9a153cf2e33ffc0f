"""The product term of h, the softmax through it, and the memory of the exact search."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import recombo
from catalogues import random_cells
from recombo.core.params import settings_from
from recombo.data.schema import InputSpec
from recombo.methods import METHODS
from recombo.methods.base import TrainingSet
from recombo.methods.grid import Grid
from recombo.methods.networks import Slots
from recombo.methods.scores import Distances, Product, decode
from recombo.model.calibration import softmax_of
from recombo.nn.compositions import pairwise_products
from recombo.training.config import SearchSpec
from recombo.training.planner import Planner
from support import samples_of

ENUMERATED, LARGE = (30, 30), (50, 45)


def multiplied(cells, levels, each, seed=0, strength=2.0):
    """Features in which two small vectors of the levels also multiply."""
    fixed, random = np.random.default_rng(0), np.random.default_rng([seed, 1])
    first, second = (fixed.normal(size=(n, 3))[cells[:, k]] for k, n in enumerate(levels))
    parts = np.hstack([first, second, strength * first * second])
    means = (parts @ fixed.normal(size=(9, 24))).repeat(each, 0)
    rows = samples_of(cells.repeat(each, 0), means + random.normal(size=means.shape), levels)
    return replace(rows, schema=replace(rows.schema, input=InputSpec("features", (24,))))


def fitted(rows, **overrides):
    settings = settings_from({"data.path": "X", "data.factors": "f0,f1", **overrides})
    plan = Planner(settings, rows).plan(0)
    return Slots(plan, SearchSpec(is_exact=True)).fit(TrainingSet(rows), "cpu")


def hole_accuracy(fit, training, tested):
    grid = Grid.of(training)
    scores = fit.scorer(grid, "cpu", "fp32")(tested.inputs)
    return (softmax_of(scores, grid).best_seen_and_hole()[1] == tested.labels).all(1).mean()


def test_the_pairwise_products_are_those_of_each_two_codes():
    a, b, c = np.random.default_rng(0).normal(size=(3, 5, 4))
    np.testing.assert_allclose(pairwise_products([a, b, c]), a * b + a * c + b * c)
    assert not pairwise_products([a]).any()


def test_the_distances_on_a_large_grid_are_those_to_the_decoded_means():
    random, grid = np.random.default_rng(0), Grid((5, 4, 3), np.zeros((1, 3), int))
    rows, effects = random.normal(size=(6, 9)), random.normal(size=(12, 9))
    product = Product(random.normal(size=(12, 2)), random.normal(size=(2, 9)))
    candidates = random.integers(0, grid.levels, (6, 7, 3))
    means = decode(grid, candidates.reshape(-1, 3), effects, product).reshape(6, 7, 9)
    found = Distances(rows, effects, product=product).squared(grid, candidates)
    np.testing.assert_allclose(found, np.square(rows[:, None] - means).sum(2))


@pytest.mark.parametrize("levels", [ENUMERATED, LARGE], ids=["enumerated", "shortlisted"])
def test_h_learns_how_the_factors_multiply(levels):
    cells = random_cells(levels, 800)
    training, tested = multiplied(cells[:650], levels, 4), multiplied(cells[650:], levels, 2, 1)
    fit, untrained = fitted(training), fitted(training, **{"train.learning_rate": 1e-9})
    accuracy = hole_accuracy(fit, training, tested)
    for other in (untrained, METHODS["additive"].fit(TrainingSet(training), "cpu")):
        assert accuracy > hole_accuracy(other, training, tested) + 0.02
    alone, grid = replace(fit, memory=None), Grid.of(training)
    # The search's scores are the reconstruction errors of the network that a user gets.
    network, scores = fit.network(), alone.scorer(grid, "cpu", "fp32")(tested.inputs)
    centres = network.f.centres_of(torch.tensor(tested.labels))
    errors = network.h.error(centres, network.preprocess(tested.inputs)).numpy()
    if grid.is_enumerated:
        found = scores.values[np.arange(len(errors)), grid.column_indices(tested.labels)]
    else:
        found = scores.of_holes(grid, tested.labels[:, None])[:, 0]
    np.testing.assert_allclose(-2 * found, errors, rtol=1e-2)


def test_the_noise_keeps_the_product_term_from_spoiling_a_small_grid():
    cells = np.indices((8, 2)).reshape(2, -1).T
    is_hole = (cells[:, 0] < 4) & (cells[:, 1] == cells[:, 0] % 2)
    training, tested = (multiplied(cells[m], (8, 2), 40, strength=0) for m in (~is_hole, is_hole))
    sizes = []
    for alpha in (0.0, "auto"):
        network = fitted(training, **{"model.alpha": alpha}).network()
        centres = network.f.centres_of(torch.tensor(tested.labels))
        sizes.append(float(network.h.product(centres).norm(dim=1).mean()))
    assert sizes[1] < sizes[0] / 2


def test_the_memory_keeps_an_interaction_and_drops_the_noise():
    random, cells = np.random.default_rng(0), np.indices((20, 20)).reshape(2, -1).T
    truth = sum(3 * random.normal(size=(20, 24))[cells[:, k]] for k in range(2))
    truth[:, :2] += 5 * random.normal(size=(len(cells), 2))
    rows = multiplied(cells, (20, 20), 3)
    inputs = (truth.repeat(3, 0) + random.normal(size=rows.inputs.shape)).astype(np.float32)
    errors = np.square(fitted(replace(rows, inputs=inputs)).memory.means - truth).mean(0)
    # A combination's own mean is off by 1/3 in every feature, and an additive one by 25 in two.
    assert errors[2:].mean() < 0.15 and errors[:2].mean() < 8


def test_a_number_of_search_steps_asks_for_the_papers_search():
    rows = multiplied(random_cells((6, 6), 30), (6, 6), 12)
    exact, gradient = (
        recombo.Classifier("joined", folds=2, settings=settings).fit(rows.inputs, rows.labels)
        for settings in ({}, {"search.steps": 3})
    )
    exact, gradient = exact.model_.stored, gradient.model_.stored
    assert exact.slots.search.is_exact and exact.slots.memory
    assert exact.calibration.members[:2] == ["slots", "encoder_only"]
    assert "additive" not in exact.calibration.members
    assert not gradient.slots.search.is_exact and gradient.slots.memory is None
    assert "additive" in gradient.calibration.members
