"""The paper's three networks in one module.

- g has a network for each slot, so the slots share no weights.
- h composes one part a slot; its structure is what tells the slots apart.
- f reads factor k from slot k alone.
- The scaler and the memory are buffers, so that they travel with the weights.
"""

import numpy as np
import torch
from torch import Tensor, nn

from recombo.models.compositions import build_composition
from recombo.models.encoders import build_encoder
from recombo.models.predictors import LevelPrior, LinearPredictor
from recombo.models.scaler import Scaler
from recombo.models.spec import ModelSpec

Weights = dict[str, np.ndarray]


class SlotModel(nn.Module):
    memory: Tensor

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec = spec
        self.scaler = Scaler(spec.kind, spec.shape)
        self.encoders = nn.ModuleList(build_encoder(spec) for _ in spec.levels)
        self.f = LevelPrior(spec, spec.prior_scale) if spec.prior_scale else LinearPredictor(spec)
        self.h = build_composition(spec.composition, spec) if spec.composition else None
        self.register_buffer("memory", torch.zeros(0, spec.slots, spec.slot_size))

    def g(self, inputs: Tensor) -> Tensor:
        centred = self.scaler.centred(inputs)
        return torch.stack([encoder(centred) for encoder in self.encoders], 1)

    def scaled(self, stored: np.ndarray) -> Tensor:
        """Stored inputs, on the model's device and in its scale."""
        return self.scaler(torch.tensor(stored, device=self.memory.device))

    def weights(self) -> Weights:
        return {name: value.cpu().numpy().copy() for name, value in self.state_dict().items()}

    @classmethod
    def frozen(cls, spec: ModelSpec, weights: Weights) -> "SlotModel":
        with torch.random.fork_rng(devices=[]):
            model = cls(spec)
        model.memory = torch.zeros(weights["memory"].shape)
        model.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
        return model.eval().requires_grad_(False)
