"""A worked plug-in: an encoder, and a decoder for data where one factor scales another.

Copy this file into a study's plugins/ folder, then:

    recombo run -S model.encoder=gain_decoder:LogEncoder -S model.composition=gain_decoder:Gain
"""

import math

import torch
from torch import Tensor, nn


class LogEncoder(nn.Module):
    """Built once for each slot. Maps (rows, *shape) to (rows, slot_size)."""

    def __init__(self, shape: tuple[int, ...], slot_size: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(math.prod(shape), 64), nn.ReLU(), nn.Linear(64, slot_size)
        )

    def forward(self, inputs: Tensor) -> Tensor:
        # A soft logarithm makes a gain look more like an offset.
        return self.layers(torch.asinh(inputs.flatten(1)))


class Gain(nn.Module):
    """Maps (rows, slots, slot_size) to (rows, *shape): the first slot's profile, times gains."""

    def __init__(self, shape: tuple[int, ...], slots: int, slot_size: int) -> None:
        super().__init__()
        self.shape = shape
        self.profile = nn.Linear(slot_size, math.prod(shape))
        self.log_gains = nn.ModuleList(nn.Linear(slot_size, 1) for _ in range(slots - 1))
        # A table's features arrive centred, so the offset has to be learnt back.
        self.offset = nn.Parameter(torch.zeros(math.prod(shape)))

    def forward(self, slots: Tensor) -> Tensor:
        log_gain = sum(layer(slots[:, k]) for k, layer in enumerate(self.log_gains, 1))
        values = self.profile(slots[:, 0]) * torch.exp(torch.tanh(log_gain)) + self.offset
        return values.view(-1, *self.shape)
