"""The paper's three networks in one module.

- g has a network for each slot, so the slots share no weights.
- h decodes one part from each slot and combines them. That structure separates the slots.
- f reads factor k from one slot alone, or composes an image as h does.
- The scaler and the memory (the slots of some training rows) are buffers, saved with the weights.
"""

from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from recombo.data.lazy import blocks
from recombo.data.leaks import secret_generator
from recombo.models.additive import Moments, fit_effects, whitening
from recombo.models.compositions import build_composition, swap_slots
from recombo.models.encoders import build_encoder
from recombo.models.network import Network, Weights
from recombo.models.scaler import Scaler
from recombo.models.spec import ModelSpec

_BLOCK_ROWS = 250


class SlotModel(Network):
    """The encoder g, the predictor f and, unless `spec.composition` is None, the decoder h."""

    memory: Tensor

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        self.scaler = Scaler(spec.kind, spec.shape)
        self.encoders = nn.ModuleList(build_encoder(spec) for _ in spec.levels)
        self.f = self.target.head(spec)
        self.h = build_composition(spec.composition, spec) if spec.composition else None
        if self.h is not None and self.h.whitens_inputs:
            self.scaler.metric = torch.eye(spec.shape[0])
        self.register_buffer("memory", torch.zeros(0, spec.slots, spec.slot_size))

    def g(self, inputs: Tensor) -> Tensor:
        """Encodes scaled inputs (rows, *shape) as slots (rows, slots, slot size)."""
        centred = self.scaler.standardise_pixels(inputs)
        return torch.stack([encoder(centred) for encoder in self.encoders], 1).float()

    def predict(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """The predictions of f from these slots, and their probabilities."""
        levels, probabilities = self.target.predict(self.f, slots)
        if factors := list(self.spec.unordered):
            # Unordered factors learn the same logits, so take the top-k levels of their mean.
            logits = self.f(slots)
            best = torch.stack([logits[k] for k in factors]).mean(0).softmax(1).topk(len(factors))
            levels[:, factors] = best.indices.sort(1).values
            probabilities[:, factors] = (len(factors) * best.values).clamp(max=1)
        return levels, probabilities

    def prepare(self, inputs: np.ndarray, targets: np.ndarray) -> None:
        """Fits the scaler, and any whitening matrix, before training starts."""
        self.scaler.fit(inputs)
        if self.h is not None and self.h.whitens_inputs:
            moments = Moments.of(inputs, targets)
            interaction = fit_effects(moments, self.spec.levels)[1]
            self.scaler.metric.copy_(torch.from_numpy(whitening(moments.noise + interaction)))

    def preprocess(self, stored: np.ndarray) -> Tensor:
        return self.scaler(torch.tensor(stored, device=self.device))

    def remember(self, inputs: np.ndarray) -> None:
        """Fills the memory. Each slot is shuffled on its own, so that h can decode no row."""
        slots = torch.cat([self.g(self.preprocess(block)) for block in blocks(inputs, _BLOCK_ROWS)])
        rows = np.indices(slots.shape[:2])[0]
        order = torch.from_numpy(secret_generator(inputs).permuted(rows, axis=0)).to(slots.device)
        self.memory = swap_slots(order, slots)

    def freeze(self, weights: Weights) -> Self:
        self.memory = torch.zeros(weights["memory"].shape, device=self.device)
        return super().freeze(weights)
