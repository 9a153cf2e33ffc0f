"""The built-in networks of the encoder g and of the predictor f."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from recombo.nn.model import SlotHeads
from recombo.nn.search import pairwise_squared_distances


def hidden_layer(inputs: int, hidden: int) -> list[nn.Module]:
    # Layer norm allows a high learning rate. Batch norm would make a row depend on its batch.
    return [nn.Linear(inputs, hidden), nn.LayerNorm(hidden), nn.ReLU(inplace=True)]


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    """A multilayer perceptron with two hidden layers."""
    return nn.Sequential(
        *hidden_layer(inputs, hidden), *hidden_layer(hidden, hidden), nn.Linear(hidden, outputs)
    )


class ResidualEncoder(nn.Module):
    """One hidden layer beside a linear skip connection, so that the layer is no bottleneck."""

    def __init__(self, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.skip = nn.Linear(inputs, outputs)
        self.layers = nn.Sequential(*hidden_layer(inputs, hidden), nn.Linear(hidden, outputs))

    def forward(self, rows: Tensor) -> Tensor:
        return self.skip(rows.flatten(1)) + self.layers(rows.flatten(1))


class ImageEncoder(nn.Module):
    """A CNN: stride-2 convolutions down to 8 pixels or fewer, then one hidden layer."""

    def __init__(self, shape: tuple[int, ...], hidden: int, slot_size: int) -> None:
        super().__init__()
        channels, height, width = shape
        layers: list[nn.Module] = []
        depth = 0
        while depth < 2 or max(height, width) > 8:
            out_channels = min(16 * 2**depth, 64)
            stride = 2 if max(height, width) > 4 else 1
            size = 3 if depth else 5
            convolution = nn.Conv2d(channels, out_channels, size, stride, padding=size // 2)
            layers += [convolution, nn.ReLU(inplace=True)]
            channels = out_channels
            height, width = math.ceil(height / stride), math.ceil(width / stride)
            depth += 1
        self.convolutions = nn.Sequential(*layers)
        self.head = nn.Sequential(
            *hidden_layer(channels * height * width, hidden), nn.Linear(hidden, slot_size)
        )

    def forward(self, images: Tensor) -> Tensor:
        # CPU convolutions are fastest with channels last; the permutation then copies nothing.
        features = self.convolutions(images.to(memory_format=torch.channels_last))
        return self.head(features.permute(0, 2, 3, 1).flatten(1))


class FrameEncoder(nn.Module):
    """A 1-D CNN over (rows, features, time). Pooling over time makes it shift invariant."""

    def __init__(self, shape: tuple[int, ...], hidden: int, slot_size: int) -> None:
        super().__init__()
        width = max(hidden // 2, 8)
        self.convolutions = nn.Sequential(
            nn.Conv1d(shape[0], width, 3, stride=2, padding=1),
            nn.GroupNorm(1, width),
            nn.ReLU(inplace=True),
            nn.Conv1d(width, 2 * width, 5, stride=2, padding=2),
            nn.GroupNorm(1, 2 * width),
            nn.ReLU(inplace=True),
        )
        self.head = nn.Linear(4 * width, slot_size)

    def forward(self, frames: Tensor) -> Tensor:
        features = self.convolutions(frames)
        return self.head(torch.cat([features.mean(2), features.amax(2)], 1))


class LevelPrior(nn.Module):
    """A nearest-centroid classifier: level c has a learned μₖ[c], and logit −λ·‖Hₖ − μₖ[c]‖²."""

    def __init__(self, slot_size: int, levels: Sequence[int], scale: float) -> None:
        super().__init__()
        self.scale = scale
        self.centres = nn.ParameterList(0.5 * torch.randn(count, slot_size) for count in levels)

    def forward(self, slots: Tensor) -> list[Tensor]:
        return [
            -self.scale * pairwise_squared_distances(slots[:, k], centres)
            for k, centres in enumerate(self.centres)
        ]

    def centres_of(self, labels: Tensor) -> Tensor:
        """The centres (rows, slots, slot size) of the levels in `labels` (rows, factors)."""
        return torch.stack([centres[labels[:, k]] for k, centres in enumerate(self.centres)], 1)


class Probes(SlotHeads):
    """One MLP probe for each factor, for a model trained without labels (Y = X).

    Any slot may then have learned any factor, so `slot_of[k]` is the slot that factor k reads.
    """

    slot_of: Tensor

    def __init__(self, slot_size: int, levels: Sequence[int]) -> None:
        super().__init__(mlp(slot_size, 128, count) for count in levels)
        self.register_buffer("slot_of", torch.arange(len(levels)))

    def forward(self, slots: Tensor) -> list[Tensor]:
        return super().forward(slots[:, self.slot_of])
