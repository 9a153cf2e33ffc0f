from dataclasses import replace
from itertools import product

import pytest
import torch

from recombo.data.grid import count_combinations
from recombo.nn.model import factor_cross_entropy
from recombo.training.config import LossSpec
from recombo.training.losses import TrainingLoss, seen_combination_softmax
from recombo.training.networks import SlotNetwork
from recombo.training.planner import ablated_plan
from support import additive_samples, plan_for

SAMPLES = additive_samples((3, 2, 2), rows_each=2)
LABELS = torch.tensor(SAMPLES.labels)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_the_paper_recipe_is_the_papers_three_terms():
    plan = plan_for(SAMPLES, {"model.recipe": "paper"})
    model, spec, inputs = SlotNetwork(plan.model), plan.loss, torch.tensor(SAMPLES.inputs)
    assert (spec.seen_softmax, spec.replay, plan.model.prior_scale) == (False, False, None)
    noise = torch.randn(len(inputs), 3, plan.model.slot_size)
    slots = model.g(inputs)
    noisy = slots + spec.alpha * noise
    likelihood = sum(
        logits.log_softmax(1)[range(len(inputs)), LABELS[:, k]].sum()
        for k, logits in enumerate(model.f(noisy))
    )
    expected = {
        "prediction": -spec.prediction_weight * likelihood,
        "norm": spec.norm_weight * (slots**2).sum(),
        "reconstruction": spec.reconstruction_weight * ((model.h(noisy) - inputs) ** 2).sum(),
    }
    terms = TrainingLoss(model, spec, {})(inputs, LABELS, noise, None)
    torch.testing.assert_close(terms, expected)


def test_seen_softmax_on_a_full_grid_is_cross_entropy():
    logits = [torch.randn(len(LABELS), count) for count in (3, 2, 2)]
    grid = torch.tensor(list(product(range(3), range(2), range(2))))
    found = seen_combination_softmax(logits, LABELS, grid, torch.full([12], 1 / 12).log())
    torch.testing.assert_close(found, factor_cross_entropy(logits, LABELS))


def test_seen_softmax_ignores_combinations_outside_training():
    # These logits favour (0, 1), and are even between the two training combinations.
    logits = [torch.tensor([[9.0, 0.0]]), torch.tensor([[0.0, 9.0]])]
    seen = torch.tensor([[0, 0], [1, 1]])
    found = seen_combination_softmax(logits, seen[:1], seen, torch.tensor([0.5, 0.5]).log())
    assert found.item() == pytest.approx(0.6931, abs=1e-4)


def test_replay_trains_g_and_leaves_h_alone():
    plan = plan_for(SAMPLES)
    model, rows = SlotNetwork(plan.model), torch.arange(len(LABELS))
    donors = torch.stack([rows, rows.flip(0), rows], 1)
    noise = torch.zeros(len(rows), 3, plan.model.slot_size)
    loss = TrainingLoss(model, plan.loss, count_combinations([SAMPLES.labels]))
    loss(torch.tensor(SAMPLES.inputs), LABELS, noise, donors)["replay"].backward()
    assert all(weight.grad.any() for weight in model.g.parameters())
    assert all(weight.grad is None for weight in model.h.parameters())


@pytest.mark.parametrize("switch", ["seen_softmax", "level_prior", "replay"])
def test_each_addition_is_a_switch_and_an_ablation(switch):
    def additions(plan):
        states = (plan.loss.seen_softmax, plan.model.prior_scale is not None, plan.loss.replay)
        names = ("seen_softmax", "level_prior", "replay")
        return {name for name, is_on in zip(names, states, strict=True) if is_on}

    full, paper = plan_for(SAMPLES), plan_for(SAMPLES, {"model.recipe": "paper"})
    alone = plan_for(SAMPLES, {"model.recipe": "paper", f"model.{switch}": True})
    assert additions(alone) == {switch}
    assert ablated_plan(f"only_{switch}", full, paper) == alone
    assert additions(full) - additions(plan_for(SAMPLES, {f"model.{switch}": False})) == {switch}


def test_an_ablation_removes_its_part_alone():
    full = plan_for(SAMPLES)
    assert ablated_plan("no_noise", full, full) == replace(full, loss=replace(full.loss, alpha=0))
    assert ablated_plan("no_norm", full, full) == replace(
        full, loss=replace(full.loss, norm_weight=0)
    )
    without_h = ablated_plan("no_h", full, full)
    assert SlotNetwork(without_h.model).h is None
    assert without_h.loss == LossSpec(full.loss.alpha, full.loss.norm_weight, 0, 10, True, False)
