"""What every model has: a spec, weights as plain arrays, and a frozen form."""

from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from recombo.models.spec import ModelSpec
from recombo.models.targets import TARGETS

Weights = dict[str, np.ndarray]


class Network(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec, self.target = spec, TARGETS[spec.target]

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def scaled(self, stored: np.ndarray) -> Tensor:
        """Stored inputs, on the model's device and in its scale."""
        raise NotImplementedError

    def weights(self) -> Weights:
        return {name: value.cpu().numpy().copy() for name, value in self.state_dict().items()}

    def freeze(self, weights: Weights) -> Self:
        self.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
        return self.eval().requires_grad_(False)
