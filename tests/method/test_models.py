import numpy as np
import pytest
import torch

from recombo.nn.compositions import swap_slots
from recombo.training.architectures import Scaler
from recombo.training.config import ModelSpec
from recombo.training.networks import SlotNetwork
from support import refused

SPECS = [
    ModelSpec("table", (5,), (2, 3, 4), hidden=8),
    ModelSpec("image", (1, 28, 28), (3, 3), "conv", "conv", "bounded_sum", hidden=8),
    ModelSpec("image", (3, 9, 30), (3, 3), "conv", "conv", "mask_color", hidden=8),
    ModelSpec("image", (3, 8, 8), (3, 3), composition="mask_tint", hidden=8),
    ModelSpec("audio", (40, 32), (3, 3), "conv", hidden=8),
    ModelSpec("text", (26, 18), (3, 3, 2), composition="concatenation", hidden=8),
]


@pytest.fixture(params=SPECS, ids=lambda spec: f"{spec.kind}-{spec.composition}")
def model(request):
    torch.manual_seed(0)
    return SlotNetwork(request.param)


def test_a_factor_is_reachable_from_its_own_slot_alone(model):
    inputs = torch.rand(4, *model.spec.shape)
    slots = model.g(inputs)
    assert model.h(slots).shape == inputs.shape
    for k, logits in enumerate(model.f(slots)):
        (gradient,) = torch.autograd.grad(logits.square().sum(), slots)
        assert gradient.abs().sum((0, 2)).nonzero().ravel().tolist() == [k]


def test_recombining_an_exact_input_gives_h_of_the_swapped_slots(model):
    slots = torch.randn(2, model.spec.slots, model.spec.slot_size)
    donors = torch.tensor([[0, 1, 0], [1, 0, 1]])[:, : model.spec.slots]
    imagined = model.h.recombine(model.h(slots), slots, donors)
    torch.testing.assert_close(imagined, model.h(swap_slots(donors, slots)), atol=1e-4, rtol=0)


def test_a_part_of_a_bounded_sum_is_shown_at_full_brightness():
    h, slots = SlotNetwork(SPECS[1]).h, torch.randn(2, 2, SPECS[1].slot_size)
    shown = torch.stack(h.decode_each_slot(slots, slots.mean(0)))
    torch.testing.assert_close(shown.mean(0), h(slots))


def test_a_composition_that_cannot_make_the_input_is_refused():
    with refused("mask_color", "one of: sum"):
        SlotNetwork(ModelSpec("table", (5,), (2, 2), composition="mask_color"))


def test_gaps_take_the_mean_of_the_training_rows():
    training = np.float32([[1, 5, np.nan], [3, 5, np.nan], [np.nan, 5, np.nan]])
    scaled = Scaler("table", (3,)).fit(training)(torch.tensor([[np.nan, 5, 0], [4, 6, np.nan]]))
    assert scaled.tolist() == [[0, 0, 0], [2, 1, 0]]
