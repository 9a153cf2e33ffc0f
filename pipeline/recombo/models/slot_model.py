"""The paper's three networks in one module.

- g has a network for each slot, so the slots share no weights.
- h composes one part a slot; its structure is what tells the slots apart.
- f reads factor k from one slot alone, or composes an image as h does.
- The scaler and the memory are buffers, so that they travel with the weights.
"""

from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from recombo.models.additive import Moments, fit_effects, whitening
from recombo.models.compositions import build_composition
from recombo.models.encoders import build_encoder
from recombo.models.network import Network, Weights
from recombo.models.scaler import Scaler
from recombo.models.spec import ModelSpec


class SlotModel(Network):
    memory: Tensor

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        self.scaler = Scaler(spec.kind, spec.shape)
        self.encoders = nn.ModuleList(build_encoder(spec) for _ in spec.levels)
        self.f = self.target.head(spec)
        self.h = build_composition(spec.composition, spec) if spec.composition else None
        if self.h is not None and self.h.is_whitened:
            self.scaler.metric = torch.eye(spec.shape[0])
        self.register_buffer("memory", torch.zeros(0, spec.slots, spec.slot_size))

    def g(self, inputs: Tensor) -> Tensor:
        centred = self.scaler.centred(inputs)
        return torch.stack([encoder(centred) for encoder in self.encoders], 1).float()

    def answer(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        return self.target.answer(self.f, slots)

    def prepare(self, inputs: np.ndarray, targets: np.ndarray) -> None:
        """Takes what is measured, and not learnt, from the training rows."""
        self.scaler.fit(inputs)
        if self.h is not None and self.h.is_whitened:
            moments = Moments.of(inputs, targets)
            interaction = fit_effects(moments, self.spec.levels)[1]
            self.scaler.metric.copy_(torch.from_numpy(whitening(moments.noise + interaction)))

    def scaled(self, stored: np.ndarray) -> Tensor:
        return self.scaler(torch.tensor(stored, device=self.device))

    def freeze(self, weights: Weights) -> Self:
        self.memory = torch.zeros(weights["memory"].shape, device=self.device)
        return super().freeze(weights)
