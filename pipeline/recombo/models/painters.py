"""Networks that turn one slot into one input-shaped part, for a composition to combine."""

import math

import torch
from torch import Tensor, nn

from recombo.core.errors import RecomboError
from recombo.data.kinds import KINDS
from recombo.models.encoders import hidden_layer, mlp
from recombo.models.spec import ModelSpec


class ImagePainter(nn.Module):
    """One hidden layer, then transposed convolutions that double the size."""

    def __init__(self, slot_size: int, hidden: int, shape: tuple[int, ...]) -> None:
        super().__init__()
        channels, self.height, self.width = shape
        doublings = max(2, math.ceil(math.log2(max(self.height, self.width) / 8)))
        widths = [channels] + [min(16 << depth, 64) for depth in range(doublings)]
        self.seed_shape = (-(-self.height >> doublings), -(-self.width >> doublings), widths[-1])
        self.stem = nn.Sequential(
            *hidden_layer(slot_size, hidden), nn.Linear(hidden, math.prod(self.seed_shape))
        )
        layers: list[nn.Module] = []
        for depth in range(doublings, 0, -1):
            layers += [nn.ReLU(), nn.ConvTranspose2d(widths[depth], widths[depth - 1], 4, 2, 1)]
        self.convolutions = nn.Sequential(*layers)

    def forward(self, slot: Tensor) -> Tensor:
        seed = torch.unflatten(self.stem(slot), 1, self.seed_shape).permute(0, 3, 1, 2)
        return self.convolutions(seed)[..., : self.height, : self.width]


def build_painter(spec: ModelSpec, shape: tuple[int, ...]) -> nn.Module:
    if spec.decoder == "mlp":
        return nn.Sequential(
            mlp(spec.slot_size, spec.hidden, math.prod(shape)), nn.Unflatten(1, shape)
        )
    if KINDS[spec.kind].convolved != "pixels":
        raise RecomboError(f"model.decoder: conv needs images, not {spec.kind} data. Use mlp.")
    return ImagePainter(spec.slot_size, spec.hidden, shape)
