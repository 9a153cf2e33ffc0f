"""Networks that a user might plug in."""

import torch
from torch import nn


class WithDropout(nn.Sequential):
    capturable = True

    def __init__(self, shape, slot_size):
        super().__init__(nn.Linear(shape[0], 32), nn.Dropout(0.3), nn.Linear(32, slot_size))


class Synchronizing(WithDropout):
    """Claims to be capturable, but waits for the device in a way that PyTorch does not report."""

    def forward(self, inputs):
        torch.cuda.synchronize()
        return super().forward(inputs)


class Head(nn.Sequential):
    """An f for one factor."""

    def __init__(self, slot_size, levels):
        super().__init__(nn.Linear(slot_size, 16), nn.GELU(), nn.Linear(16, levels))
