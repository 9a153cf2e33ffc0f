"""The paper's three networks in one module.

- g has a network for each slot, so the slots share no weights.
- h composes one part a slot; its structure is what tells the slots apart.
- f reads factor k from one slot alone, or composes an image as h does.
- The scaler and the memory are buffers, so that they travel with the weights.
"""

from dataclasses import replace
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from recombo.models.compositions import Unstructured, build_composition
from recombo.models.encoders import build_encoder
from recombo.models.network import Network, Weights
from recombo.models.predictors import LevelPrior, LinearPredictor, Probes
from recombo.models.scaler import Scaler
from recombo.models.spec import ModelSpec


class SlotModel(Network):
    memory: Tensor

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        self.scaler = Scaler(spec.kind, spec.shape)
        self.encoders = nn.ModuleList(build_encoder(spec) for _ in spec.levels)
        self.f = _build_f(spec)
        self.h = build_composition(spec.composition, spec) if spec.composition else None
        self.register_buffer("memory", torch.zeros(0, spec.slots, spec.slot_size))

    def g(self, inputs: Tensor) -> Tensor:
        centred = self.scaler.centred(inputs)
        return torch.stack([encoder(centred) for encoder in self.encoders], 1).float()

    def answer(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Each factor's level and its probability; or an image's pixels, and no probability."""
        if self.spec.target == "image":
            pixels = (255 * self.f(slots)).round().clamp(0, 255).byte().flatten(1)
            return pixels, slots.new_zeros(len(slots), 0)
        best = [logits.softmax(1).max(1) for logits in self.f(slots)]
        return torch.stack([b.indices for b in best], 1), torch.stack([b.values for b in best], 1)

    def scaled(self, stored: np.ndarray) -> Tensor:
        return self.scaler(torch.tensor(stored, device=self.device))

    def freeze(self, weights: Weights) -> Self:
        self.memory = torch.zeros(weights["memory"].shape, device=self.device)
        return super().freeze(weights)


def _build_f(spec: ModelSpec) -> nn.Module:
    if spec.target == "image":
        painted = replace(spec, kind="image", shape=spec.target_shape)
        return (
            build_composition(spec.structure, painted) if spec.structure else Unstructured(painted)
        )
    if spec.target == "input":
        # Probes are fitted afterwards, and take no part in training.
        return Probes(spec).requires_grad_(False)
    return LevelPrior(spec, spec.prior_scale) if spec.prior_scale else LinearPredictor(spec)
