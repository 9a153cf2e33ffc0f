"""Where Y = X, labels come in only here: after g and h are final, to name what a slot holds."""

from typing import Any

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn.functional import cross_entropy

from recombo.data.lazy import blocks
from recombo.data.schema import Samples
from recombo.models.optimizer import AdamW, one_cycle
from recombo.models.predictors import Probes

_ROWS, _STEPS, _BATCH, _LEARNING_RATE = 30_000, 1000, 256, 0.01


def fit_probes(model: Any, training: Samples, seed: int) -> None:
    """Gives each factor the slot that tells it best, and fits its probe on training rows."""
    training = training.at_most(_ROWS)
    slots = torch.cat([model.g(model.scaled(block)) for block in blocks(training.inputs, 500)])
    labels = torch.tensor(training.labels)
    probes = model.f
    assert isinstance(probes, Probes)
    probes.slot_of.copy_(best_slots(slots, labels))
    optimizer = AdamW(list(probes.requires_grad_().parameters()), 0.01)
    random = np.random.default_rng([seed, 5])
    for step in range(_STEPS):
        rows = torch.tensor(random.integers(len(slots), size=_BATCH))
        losses = [cross_entropy(z, labels[rows, k]) for k, z in enumerate(probes(slots[rows]))]
        probes.zero_grad()
        torch.stack(losses).sum().backward()
        optimizer.step(_LEARNING_RATE * one_cycle((step + 0.5) / _STEPS))
    probes.requires_grad_(False)


def best_slots(slots: Tensor, labels: Tensor) -> Tensor:
    """A different slot for each factor."""
    explained = [[_explained(slot, levels) for slot in slots.unbind(1)] for levels in labels.T]
    return torch.tensor(linear_sum_assignment(explained, maximize=True)[1])


def _explained(slot: Tensor, levels: Tensor) -> float:
    """The share of a slot's variance that lies between the levels of a factor."""
    centred = slot - slot.mean(0)
    counts = levels.bincount()
    sums = centred.new_zeros(len(counts), slot.shape[1]).index_add_(0, levels, centred)
    return float(
        (sums.square().sum(1) / counts.clamp(min=1)).sum() / (centred.square().sum() + 1e-9)
    )
