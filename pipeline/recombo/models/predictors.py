"""The predictor f, which predicts each factor from one slot alone.

It maps slots (rows, slots, slot size) to a list of logits, (rows, levels) for each factor.
"""

from typing import Any

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from recombo.data.lazy import blocks
from recombo.data.schema import Samples
from recombo.models.encoders import mlp
from recombo.models.optimizer import AdamW, one_cycle
from recombo.models.spec import ModelSpec

_MAX_ROWS = 30_000
_STEPS = 1000
_BATCH_SIZE = 256
_LEARNING_RATE = 0.01


class LinearPredictor(nn.Module):
    """One linear classifier for each factor, as in the paper."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(spec.slot_size, count) for count in spec.levels)

    def forward(self, slots: Tensor) -> list[Tensor]:
        return [head(slots[:, k]) for k, head in enumerate(self.heads)]


class LevelPrior(nn.Module):
    """A nearest-centroid classifier: level c has a learned μₖ[c], and logit −λ·‖Hₖ − μₖ[c]‖²."""

    def __init__(self, spec: ModelSpec, scale: float) -> None:
        super().__init__()
        self.scale = scale
        self.centres = nn.ParameterList(
            0.5 * torch.randn(count, spec.slot_size) for count in spec.levels
        )

    def forward(self, slots: Tensor) -> list[Tensor]:
        return [
            -self.scale * squared_distances(slots[:, k], centres)
            for k, centres in enumerate(self.centres)
        ]

    def centres_of(self, labels: Tensor) -> Tensor:
        """The centres (rows, slots, slot size) of the levels in `labels` (rows, factors)."""
        return torch.stack([centres[labels[:, k]] for k, centres in enumerate(self.centres)], 1)


class Probes(nn.Module):
    """One MLP probe for each factor, for a model trained without labels (Y = X).

    Any slot may then have learned any factor, so `slot_of[k]` is the slot that factor k reads.
    """

    slot_of: Tensor

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.heads = nn.ModuleList(mlp(spec.slot_size, 128, count) for count in spec.levels)
        self.register_buffer("slot_of", torch.arange(spec.slots))

    def forward(self, slots: Tensor) -> list[Tensor]:
        ordered = slots[:, self.slot_of]
        return [head(ordered[:, k]) for k, head in enumerate(self.heads)]


def squared_distances(rows: Tensor, points: Tensor) -> Tensor:
    """Pairwise squared Euclidean distances: (len(rows), len(points))."""
    return rows.square().sum(1, keepdim=True) - 2 * rows @ points.T + points.square().sum(1)


def fit_probes(model: Any, training: Samples, seed: int) -> None:
    """Assigns a slot to each factor, and trains the factor's probe in `model.f` on that slot."""
    training = training.subsample(_MAX_ROWS)
    slots = torch.cat([model.g(model.preprocess(block)) for block in blocks(training.inputs, 500)])
    labels = torch.tensor(training.labels)
    probes = model.f
    assert isinstance(probes, Probes)
    probes.slot_of.copy_(best_slots(slots, labels))
    optimizer = AdamW(list(probes.requires_grad_().parameters()), weight_decay=0.01)
    rng = np.random.default_rng([seed, 5])
    for step in range(_STEPS):
        rows = torch.tensor(rng.integers(len(slots), size=_BATCH_SIZE))
        outputs = probes(slots[rows])
        losses = [cross_entropy(logits, labels[rows, k]) for k, logits in enumerate(outputs)]
        probes.zero_grad()
        torch.stack(losses).sum().backward()
        optimizer.step(_LEARNING_RATE * one_cycle((step + 0.5) / _STEPS))
    probes.requires_grad_(False)


def best_slots(slots: Tensor, labels: Tensor) -> Tensor:
    """A distinct slot index for each factor, by linear assignment on explained variance."""
    explained = [
        [_explained_variance(slot, levels) for slot in slots.unbind(1)] for levels in labels.T
    ]
    return torch.tensor(linear_sum_assignment(explained, maximize=True)[1])


def _explained_variance(slot: Tensor, levels: Tensor) -> float:
    """The fraction of a slot's variance that lies between a factor's levels (ANOVA's η²)."""
    centred = slot - slot.mean(0)
    counts = levels.bincount()
    sums = centred.new_zeros(len(counts), slot.shape[1]).index_add_(0, levels, centred)
    between_levels = (sums.square().sum(1) / counts.clamp(min=1)).sum()
    return float(between_levels / (centred.square().sum() + 1e-9))
