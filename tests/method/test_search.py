import numpy as np
import pytest
import torch

from recombo.calibration import Scored, choose
from recombo.search import SearchSpec, latent_search, memory_term, predict, search_objective
from recombo.training.loop import fit_model
from support import additive_samples, plan_for

SAMPLES = additive_samples()


@pytest.fixture(scope="module")
def model():
    return fit_model(plan_for(SAMPLES), SAMPLES.inputs, SAMPLES.labels)


def test_each_slot_finds_its_own_neighbour():
    memory = torch.tensor([[[0.0], [0.0]], [[10.0], [10.0]]])
    assert memory_term(torch.tensor([[[1.0], [8.0]]]), memory).tolist() == [1 + 4]


@pytest.mark.parametrize("objective", ["memory", "prior", "reconstruction"])
def test_the_search_is_adam_on_the_slots_alone(model, objective):
    spec, inputs = SearchSpec(10, objective, learning_rate=0.02), model.scaled(SAMPLES.inputs[:9])
    weights = model.weights()
    start, found = latent_search(model, inputs, [SearchSpec(), spec])
    slots = model.g(inputs).requires_grad_()
    adam = torch.optim.Adam([slots], spec.learning_rate)
    for _ in range(10):
        adam.zero_grad()
        search_objective(model, slots, inputs, spec).sum().backward()
        adam.step()
    torch.testing.assert_close(found, slots.detach(), atol=1e-4, rtol=0)
    before, after = (search_objective(model, at, inputs, spec) for at in (start, found))
    assert (after < before).all()
    np.testing.assert_equal(model.weights(), weights)


def test_searches_that_share_a_path_end_as_they_would_alone(model):
    inputs = model.scaled(SAMPLES.inputs[:9])
    specs = [SearchSpec(6), SearchSpec(6, "prior"), SearchSpec(2), SearchSpec(6, stride=0.5)]
    ends = latent_search(model, inputs, specs)
    for spec, end in zip(specs, ends, strict=True):
        assert torch.equal(end, *latent_search(model, inputs, [spec]))
    torch.testing.assert_close(ends[3], (model.g(inputs) + ends[0]) / 2)


def test_an_answer_does_not_depend_on_its_batch_mates(model):
    together = predict(model, SAMPLES.inputs, [SearchSpec(5)])
    alone = predict(model, SAMPLES.inputs[-1:], [SearchSpec(5)])
    np.testing.assert_allclose(alone.confidence, together.confidence[:, -1:], atol=1e-4)


def test_bf16_rounds_differently_and_answers_the_same(model):
    full, half = (predict(model, SAMPLES.inputs, [SearchSpec(5)], bf16=b) for b in (False, True))
    assert (full.labels == half.labels).mean() > 0.99
    assert (full.confidence != half.confidence).any()


@pytest.mark.parametrize(
    ("short", "long", "steps"),
    [
        ((0.7, 0.9), (0.8, 0.89), 25),
        ((0.7, 0.9), (0.7, 0.9), 5),
        ((0.5, 0.9), (0.4, 0.9), 0),
        ((0.7, 0.9), (0.8, 0.8), 5),
    ],
    ids=["longer is better", "a tie", "search loses", "seen rows pay too much"],
)
def test_validation_chooses_the_steps(short, long, steps):
    pairs = {0: (0.6, 0.9), 5: short, 25: long}
    scores = [Scored(SearchSpec(count), *pair) for count, pair in pairs.items()]
    assert choose(scores, may_skip=True).steps == steps
