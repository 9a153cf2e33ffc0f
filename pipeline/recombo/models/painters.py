"""Per-slot decoders: each maps one slot to an input-shaped part, which h then combines."""

import math

import torch
from torch import Tensor, nn

from recombo.core.errors import RecomboError
from recombo.data.kinds import KINDS
from recombo.models.encoders import hidden_layer, mlp
from recombo.models.spec import ModelSpec


class ImagePainter(nn.Module):
    """An image decoder: one hidden layer, then transposed convolutions that double the size."""

    def __init__(self, slot_size: int, hidden: int, shape: tuple[int, ...]) -> None:
        super().__init__()
        channels, self.height, self.width = shape
        doublings = max(2, math.ceil(math.log2(max(self.height, self.width) / 8)))
        widths = [channels] + [min(16 * 2**depth, 64) for depth in range(doublings)]
        scale = 2**doublings
        self.map_shape = (math.ceil(self.height / scale), math.ceil(self.width / scale), widths[-1])
        self.stem = nn.Sequential(
            *hidden_layer(slot_size, hidden), nn.Linear(hidden, math.prod(self.map_shape))
        )
        layers: list[nn.Module] = []
        for depth in range(doublings, 0, -1):
            upsample = nn.ConvTranspose2d(widths[depth], widths[depth - 1], 4, stride=2, padding=1)
            layers += [nn.ReLU(), upsample]
        self.convolutions = nn.Sequential(*layers)

    def forward(self, slot: Tensor) -> Tensor:
        feature_map = torch.unflatten(self.stem(slot), 1, self.map_shape).permute(0, 3, 1, 2)
        return self.convolutions(feature_map)[..., : self.height, : self.width]


def build_painter(spec: ModelSpec, shape: tuple[int, ...]) -> nn.Module:
    """Builds the decoder of one slot, from (rows, slot size) to (rows, *shape)."""
    if spec.decoder == "linear":
        return nn.Sequential(nn.Linear(spec.slot_size, math.prod(shape)), nn.Unflatten(1, shape))
    if spec.decoder == "mlp":
        return nn.Sequential(
            mlp(spec.slot_size, spec.hidden, math.prod(shape)), nn.Unflatten(1, shape)
        )
    if KINDS[spec.kind].conv_domain != "pixels":
        raise RecomboError(f"model.decoder: conv needs images, not {spec.kind} data. Use mlp.")
    return ImagePainter(spec.slot_size, spec.hidden, shape)
