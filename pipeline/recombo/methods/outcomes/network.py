"""A small ensemble of networks on level embeddings: the decoder h, from factors to an outcome."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from recombo.core.serialization import Arrays
from recombo.data.design import Design
from recombo.methods.base import learnt
from recombo.methods.outcomes.base import CombinationMeans, PredictFunction, RegressionMethod

_MEMBERS = 3
_BATCH_SIZE = 512
_EPOCHS = 30
_MIN_STEPS = 300
_MAX_STEPS = 6000
# The L2 penalty, relative to the squared error summed over all combinations.
_PENALTY = 0.2
# Above `_SMALL_DATA` combinations the width grows, and the dropout and learning rate shrink.
_SMALL_DATA = 2000
_WIDTH = 48
_DROPOUT = 0.25
_LEARNING_RATE = 0.02
_MAX_GROWTH = 2.5
# Dropout of whole embeddings, which teaches the network to predict from descriptors alone.
_EMBEDDING_DROPOUT = 0.25


class _Ensemble(nn.Module):
    """`_MEMBERS` MLPs in one batch. Their first layer sums the embeddings of a row's levels."""

    def __init__(self, design: Design, level_counts: Sequence[int], width: int) -> None:
        super().__init__()
        self.level_sets = design.level_sets
        firsts = [factors[0] for factors in design.level_sets]
        self.descriptors = [torch.from_numpy(design.descriptors[k]).float() for k in firsts]
        size = _MEMBERS * width
        self.embeddings = nn.ParameterList(torch.zeros(level_counts[k], size) for k in firsts)
        self.projections = nn.ParameterList(torch.zeros(d.shape[1], size) for d in self.descriptors)
        self.hidden_weight = nn.Parameter(torch.zeros(_MEMBERS, width, width))
        self.output_weight = nn.Parameter(torch.zeros(_MEMBERS, width, 1))
        self.biases = nn.ParameterList(torch.zeros(_MEMBERS, 1, n) for n in (width, width, 1))

    def weights(self) -> list[Tensor]:
        return [*self.embeddings, *self.projections, self.hidden_weight, self.output_weight]

    def initialise(self, is_measured: list[np.ndarray]) -> None:
        """Initialises the weights. An unmeasured level's embedding is zero, and stays zero."""
        with torch.no_grad():
            for factors, table in zip(self.level_sets, self.embeddings, strict=True):
                table.normal_(std=0.1)
                table[~torch.from_numpy(is_measured[factors[0]])] = 0
            for projection in self.projections:
                projection.normal_(std=0.1)
            for weight in (self.hidden_weight, self.output_weight):
                weight.normal_(std=weight.shape[1] ** -0.5)
            self.biases[0].normal_(std=0.3)

    def forward(self, labels: Tensor, dropout: float = 0.0) -> Tensor:
        """(members, rows) predictions for (rows, factors) level indices."""
        total = torch.zeros(())
        for index, factors in enumerate(self.level_sets):
            table, descriptors = self.embeddings[index], self.descriptors[index]
            if added_levels := len(descriptors) - len(table):
                table = functional.pad(table, (0, 0, 0, added_levels))
            if descriptors.numel():
                if dropout:
                    table = table * (torch.rand(len(table), 1) > _EMBEDDING_DROPOUT)
                table = table + descriptors @ self.projections[index]
            total = total + functional.embedding(labels[:, factors], table).sum(1)
        hidden = total.view(len(labels), _MEMBERS, -1).transpose(0, 1) + self.biases[0]
        hidden = hidden.relu()
        if dropout:
            hidden = hidden * torch.rand_like(hidden).gt_(dropout).div_(1 - dropout)
        hidden = torch.baddbmm(self.biases[1], hidden, self.hidden_weight).relu()
        return torch.baddbmm(self.biases[2], hidden, self.output_weight)[..., 0]


@dataclass(frozen=True)
class EmbeddingNetwork(RegressionMethod):
    """Two hidden layers with dropout and an L2 penalty, trained on the squared error."""

    description = "Small neural networks on an embedding of each level."
    is_rival = False

    width: int = learnt()
    weights: Arrays = learnt()

    def fit(self, training: CombinationMeans, device: str) -> Self:
        design, count = training.design, len(training)
        growth = float(np.clip((count / _SMALL_DATA) ** 0.25, 1, _MAX_GROWTH))
        steps = int(np.clip(_EPOCHS * count / _BATCH_SIZE, _MIN_STEPS, _MAX_STEPS))
        width = round(_WIDTH * growth)
        labels = torch.from_numpy(training.labels)
        targets = torch.from_numpy(training.targets).float()
        row_weights = torch.from_numpy(training.weights).float()
        model = _Ensemble(design, design.level_counts, width)
        groups: list[dict[str, Any]] = [
            {"params": model.weights(), "weight_decay": 2 * _PENALTY / count},
            {"params": model.biases},
        ]
        optimizer = torch.optim.Adam(groups, _LEARNING_RATE / growth, fused=True)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.05, steps)
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(self.seed)
            model.initialise(design.is_measured(training.labels))
            for _ in range(steps):
                rows = torch.randint(count, (_BATCH_SIZE,)) if count > _BATCH_SIZE else slice(None)
                errors = model(labels[rows], _DROPOUT / growth**2) - targets[rows]
                optimizer.zero_grad()
                (row_weights[rows] * errors.square()).mean(1).sum().backward()
                optimizer.step()
                schedule.step()
        arrays = {name: value.numpy() for name, value in model.state_dict().items()}
        return replace(self, levels=design.level_counts, width=width, weights=arrays)

    def predictor(self, design: Design) -> PredictFunction:
        model = _Ensemble(design, self.levels, self.width)
        model.load_state_dict({name: torch.tensor(array) for name, array in self.weights.items()})
        model.requires_grad_(False)
        return lambda labels: model(torch.tensor(labels)).mean(0).double().numpy()
