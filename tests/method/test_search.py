from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from recombo.nn.compositions import Composition
from recombo.nn.search import Objective
from recombo.training.batches import Examples
from recombo.training.config import ModelSpec, SearchSpec
from recombo.training.kernels import Kernel, StackedKernel, kernel_for
from recombo.training.networks import SlotNetwork
from recombo.training.search import MAX_ACCURACY_DROP, LocalSearcher, choose_stopping, run_searches
from recombo.training.search_tuning import (
    DIVERGED_SCORE,
    SearchScore,
    _score_searches,
    best_search,
)
from support import additive_samples, fitted, plan_for, refused

SAMPLES = additive_samples()
PLAN = plan_for(SAMPLES)
_noise = (
    np.random.default_rng(0).normal(size=SAMPLES.inputs.shape) * np.linspace(0, 2, 320)[:, None]
)
NOISY = (SAMPLES.inputs + _noise).astype(np.float32)
EARLY = SearchSpec(6, stride=0.7, skip_below=1.5, tolerance=0.0, confidence=0.999)


@pytest.fixture(scope="module")
def model():
    return fitted(PLAN, SAMPLES)


def search_objective(model, slots, inputs, spec):
    """What the search minimises for each row, written out for autograd."""
    penalty = 0
    if spec.objective == "memory":
        penalty = (slots[:, None] - model.memory).square().sum(3).amin(1).sum(1)
    elif spec.objective == "prior":
        penalty = -sum(logits.logsumexp(1) for logits in model.f(slots))
    return spec.reconstruction_weight * model.h.error(slots, inputs) + spec.weight * penalty


def ends_of(model, inputs, specs):
    return [end.slots for end in run_searches(kernel_for(model), inputs, specs)]


def test_each_slot_finds_its_own_neighbour():
    memory = torch.tensor([[[0.0], [0.0]], [[10.0], [10.0]]])
    for objective in (
        Objective(None, memory),
        Kernel(SimpleNamespace(h=None, memory=memory), False),
    ):
        assert objective.nearest(torch.tensor([[[1.0], [8.0]]])).tolist() == [[[0], [10]]]


@pytest.mark.parametrize("offset", [0, 1000])
def test_the_matmul_finds_the_nearest_memory(offset):
    torch.manual_seed(0)
    memory = offset + torch.randn(300, 3, 8)
    nearest = Kernel(SimpleNamespace(h=None, memory=memory), False).nearest
    assert torch.equal(nearest(memory), memory)
    slots = offset + torch.randn(200, 3, 8)
    least = (slots[:, None] - memory).norm(dim=3).amin(1)
    assert ((slots - nearest(slots)).norm(dim=2) <= least + 1e-4).all()


@pytest.mark.parametrize("objective", ["memory", "prior", "reconstruction"])
def test_the_search_is_adam_on_the_slots_alone(model, objective):
    spec, inputs = (
        SearchSpec(10, objective, learning_rate=0.02),
        model.preprocess(SAMPLES.inputs[:9]),
    )
    weights = model.weights()
    start, found = ends_of(model, inputs, [SearchSpec(), spec])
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


def test_on_a_linear_h_one_gauss_newton_step_reaches_the_minimum():
    torch.manual_seed(0)
    model = SlotNetwork(ModelSpec("table", (9,), (2, 2), slot_size=2, hidden=8)).requires_grad_(
        False
    )
    model.h, mixing = Composition(), torch.randn(4, 9)
    model.h.forward = lambda slots: slots.flatten(1) @ mixing
    model.memory = torch.stack([torch.zeros(2, 2), torch.full((2, 2), 50.0)])
    spec, inputs = SearchSpec(1, "memory", 4.0, 2.0, 1.0, optimizer="newton"), torch.randn(5, 9)
    (end,) = ends_of(model, inputs, [spec])
    ridge = torch.linalg.solve(2 * mixing @ mixing.T + 4 * torch.eye(4), 2 * mixing @ inputs.T)
    torch.testing.assert_close(end.flatten(1), ridge.T, atol=5e-3, rtol=0)


def test_the_curvature_is_that_of_the_true_jacobian():
    torch.manual_seed(0)
    model = SlotNetwork(ModelSpec("table", (9,), (2, 2), slot_size=2, hidden=64)).requires_grad_(
        False
    )
    model.memory = 5 * torch.randn(1, 2, 2)
    jacobian = torch.autograd.functional.jacobian(model.h, model.memory).reshape(9, 4)
    expected = 2 * (3 * jacobian.T @ jacobian + 0.5 * torch.eye(4))
    found = kernel_for(model).inverse_curvature(SearchSpec(1, "memory", 0.5, 3)).inverse()
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0.01)


def test_searches_that_share_a_path_end_as_they_would_alone(model):
    inputs = model.preprocess(SAMPLES.inputs[:9])
    specs = [SearchSpec(6), SearchSpec(6, "prior"), SearchSpec(2), SearchSpec(6, stride=0.5)]
    ends = ends_of(model, inputs, specs)
    for spec, end in zip(specs, ends, strict=True):
        assert torch.equal(end, *ends_of(model, inputs, [spec]))
    torch.testing.assert_close(ends[3], (model.g(inputs) + ends[0]) / 2)


@pytest.mark.parametrize("objective", ["memory", "prior", "reconstruction"])
@pytest.mark.parametrize(
    ("composition", "decoder", "slots", "kind"),
    [
        ("sum", "mlp", 3, StackedKernel),
        ("bounded_sum", "mlp", 3, StackedKernel),
        ("bounded_sum", "conv", 2, Kernel),
        ("mask_color", "mlp", 2, Kernel),
    ],
)
def test_each_kernel_gives_the_plain_gradient(objective, composition, decoder, slots, kind):
    torch.manual_seed(0)
    spec = ModelSpec("image", (3, 6, 5), (4,) * slots, "mlp", decoder, composition, 5, 8, 0.4)
    model = SlotNetwork(spec).requires_grad_(False)
    for weight in model.parameters():
        weight += 0.3 * torch.randn_like(weight)
    model.memory, search = torch.randn(20, slots, 5), SearchSpec(1, objective, 0.7, 1.9)
    at, inputs = torch.randn(6, slots, 5).requires_grad_(), torch.rand(6, 3, 6, 5)
    search_objective(model, at, inputs, search).sum().backward()
    kernel = kernel_for(model)
    errors, gradient = kernel.gradient_for(search, at.detach(), inputs)
    assert type(kernel) is kind
    torch.testing.assert_close(gradient, at.grad, atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(errors, model.h.error(at.detach(), inputs))


@pytest.mark.parametrize("spec", [SearchSpec(5), EARLY, replace(EARLY, optimizer="newton")])
def test_an_answer_does_not_depend_on_its_batch_mates(model, spec):
    together = LocalSearcher(model)(NOISY, [spec])
    for row in range(0, len(NOISY), 37):
        alone = LocalSearcher(model)(NOISY[row : row + 1], [spec])
        assert alone.steps[0, 0] == together.steps[0, row]
        np.testing.assert_allclose(alone.confidence[0, 0], together.confidence[0, row], atol=1e-4)


def test_a_row_that_stops_early_ends_where_a_search_of_its_own_length_does(model):
    search = LocalSearcher(model)
    early = search(NOISY, [EARLY])
    fixed = search(NOISY, [SearchSpec(n, stride=0.7) for n in range(EARLY.steps + 1)], True)
    steps = early.steps[0]
    assert {0, 2, EARLY.steps} < set(steps)
    np.testing.assert_equal(steps == 0, fixed.errors[0] < EARLY.skip_below)
    expected = fixed.confidence[steps, np.arange(len(NOISY))]
    np.testing.assert_allclose(early.confidence[0], expected, atol=1e-4)


def test_the_chosen_stopping_rule_saves_steps_and_keeps_the_accuracy(model):
    search, spec = LocalSearcher(model), SearchSpec(25)
    unseen, seen = Examples(NOISY, SAMPLES.labels), Examples.from_samples(SAMPLES, "labels")
    stopping, curve = choose_stopping(search, spec, unseen, seen)
    found = search(NOISY, [spec, stopping.spec_for(search, seen.inputs)])
    whole, early = (found.outputs == SAMPLES.labels).all(2).mean(1)
    assert whole == pytest.approx(curve[-1]["unseen"]) and early >= whole - 2 * MAX_ACCURACY_DROP
    assert found.steps[1].mean() < 15


def test_bf16_rounds_differently_and_answers_the_same(model):
    full, half = (LocalSearcher(model, b)(SAMPLES.inputs, [SearchSpec(5)]) for b in (False, True))
    assert (full.outputs == half.outputs).mean() > 0.99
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
    scores = [SearchScore(SearchSpec(count), *pair) for count, pair in pairs.items()]
    assert best_search(scores, scores[0], PLAN, is_balanced=False).steps == steps


@pytest.mark.parametrize(("searched", "steps"), [((0.8, 0.8), 5), ((0.61, 0.885), 0)])
def test_balanced_validation_weighs_seen_and_unseen_rows_equally(searched, steps):
    scores = [SearchScore(SearchSpec(), 0.6, 0.9), SearchScore(SearchSpec(5), *searched)]
    assert best_search(scores, scores[0], PLAN, is_balanced=True).steps == steps
    assert best_search(scores, scores[0], PLAN, is_balanced=False).steps != steps


@pytest.mark.parametrize(
    ("searched", "steps"),
    [((0.85, 0.91), 5), ((0.85, 0.94), 0), ((0.805, 0.9), 0), ((0.82, 0.88), 0)],
    ids=["a repair", "detail for all rows", "too small a gain", "seen rows get worse"],
)
def test_without_labels_a_search_must_repair_unseen_rows(searched, steps):
    scores = [SearchScore(SearchSpec(), 0.8, 0.9), SearchScore(SearchSpec(5), *searched)]
    plan = replace(PLAN, model=replace(PLAN.model, target="input"))
    assert best_search(scores, scores[0], plan, is_balanced=False).steps == steps


def test_a_diverged_search_is_refused_and_a_diverged_candidate_loses(model):
    search, wild = LocalSearcher(model), SearchSpec(5, learning_rate=1e30)
    with refused("search diverged", "search.learning_rate (now 1e+30)"):
        search(NOISY, [SearchSpec(), wild])
    specs = [SearchSpec(), wild, SearchSpec(5)]
    unseen, seen = Examples(NOISY, SAMPLES.labels), Examples.from_samples(SAMPLES, "labels")
    no_search, diverged, converged = _score_searches(search, PLAN, specs, unseen, seen)
    assert diverged.unseen == diverged.seen == DIVERGED_SCORE < 0
    assert converged.unseen > 0.5 and converged.seen > 0.95
    assert best_search([diverged, converged], no_search, PLAN, is_balanced=False) == specs[2]
