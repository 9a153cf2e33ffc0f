"""The decoder h. Its structure is the prior knowledge of how components make an input.

A part is one slot's contribution to the input.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from recombo.nn.layers import hidden_layer
from recombo.nn.search import reconstruction_error

# Subtracted before a sigmoid, so that an untrained decoder gives a mostly blank image.
SIGMOID_OFFSET = 2


class ImageDecoder(nn.Module):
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


class Composition(nn.Module):
    """The base class of h, which maps slots (rows, slots, slot size) to scaled inputs."""

    def decode_each_slot(self, slots: Tensor, typical: Tensor) -> list[Tensor]:
        """Each slot's own output, for display. By default the others are fixed at `typical`."""
        masks = torch.eye(slots.shape[1], dtype=torch.bool, device=slots.device)[:, :, None]
        return [self(torch.where(mask, slots, typical)) for mask in masks]

    def error(self, slots: Tensor, inputs: Tensor) -> Tensor:
        """The reconstruction error ‖h(H) − X‖² of each row."""
        return reconstruction_error(self(slots).float(), inputs)

    def recombine(self, inputs: Tensor, slots: Tensor, donors: Tensor) -> Tensor:
        """Generates inputs of new combinations: x̃ = x + h(H̃) − h(H).

        In H̃, slot k of row i comes from row donors[i, k].
        """
        return inputs + self(swap_slots(donors, slots)) - self(slots)


def swap_slots(donors: Tensor, per_slot: Tensor) -> Tensor:
    """Swaps slots between rows: result[i, k] = per_slot[donors[i, k], k]."""
    return per_slot[donors, torch.arange(donors.shape[1], device=donors.device)]


class Sum(Composition):
    """An additive decoder: h(H) = Σₖ partₖ(Hₖ)."""

    def __init__(self, decoders: Iterable[nn.Module]) -> None:
        super().__init__()
        self.decoders = nn.ModuleList(decoders)

    def decode_each_slot(self, slots: Tensor, typical: Tensor) -> list[Tensor]:
        return list(self.parts(slots).unbind(1))

    def parts(self, slots: Tensor) -> Tensor:
        """Each slot's term of the sum: (rows, slots, *input shape)."""
        return torch.stack([decoder(slots[:, k]) for k, decoder in enumerate(self.decoders)], 1)

    def forward(self, slots: Tensor) -> Tensor:
        return self.parts(slots).sum(1)

    def recombine(self, inputs: Tensor, slots: Tensor, donors: Tensor) -> Tensor:
        parts = self.parts(slots)
        return inputs + (swap_slots(donors, parts) - parts).sum(1)


def pairwise_products(codes: Sequence[Any]) -> Any:
    """Σ(j<k) codeⱼ ⊙ codeₖ in linear time, as in a factorization machine. Tensors or arrays."""
    return (sum(codes) ** 2 - sum(code**2 for code in codes)) / 2


class ProductTerm(nn.Module):
    """What each two slots add together: W·Σ(j<k) (UⱼHⱼ ⊙ UₖHₖ). It starts at zero."""

    # (slots, 1): the typical size of a coordinate of each slot.
    scales: Tensor

    def __init__(self, slots: int, slot_size: int, rank: int, features: int) -> None:
        super().__init__()
        self.register_buffer("scales", torch.ones(slots, 1))
        self.inputs = nn.Parameter(torch.randn(slots, slot_size, rank) / slot_size**0.5)
        self.output = nn.Parameter(torch.zeros(rank, features))

    def code(self, slot: Tensor, k: int) -> Tensor:
        """UₖHₖ, for (rows, slot size) values of slot k."""
        return (slot / self.scales[k]) @ self.inputs[k]

    def forward(self, slots: Tensor) -> Tensor:
        codes = [self.code(slot, k) for k, slot in enumerate(slots.unbind(1))]
        return pairwise_products(codes) @ self.output


class Interacting(Sum):
    """A sum in which the factors interact: x = Σₖ partₖ(Hₖ) + product(H) + interaction + noise.

    The interaction that is left is marginalised out, so the error is a Mahalanobis distance under
    the covariance of interaction plus noise. The model whitens its inputs by that covariance, and h
    works in the whitened space.
    """

    def __init__(self, decoders: Iterable[nn.Module], product: ProductTerm | None = None) -> None:
        super().__init__(decoders)
        self.product = product

    def forward(self, slots: Tensor) -> Tensor:
        total = super().forward(slots)
        return total + self.product(slots) if self.product else total


class BoundedSum(Sum):
    """h(H) = meanₖ sigmoid(partₖ(Hₖ) − 2): a part can brighten a pixel but never darken it."""

    def decode_each_slot(self, slots: Tensor, typical: Tensor) -> list[Tensor]:
        return list((self.parts(slots) * len(self.decoders)).unbind(1))

    def parts(self, slots: Tensor) -> Tensor:
        return torch.sigmoid(super().parts(slots) - SIGMOID_OFFSET) / len(self.decoders)

    def recombine(self, inputs: Tensor, slots: Tensor, donors: Tensor) -> Tensor:
        """Splits each real pixel's intensity among the parts, so that swapped parts stay sharp."""
        parts = self.parts(slots) + 1e-6
        intensities = inputs[:, None] * parts / parts.sum(1, keepdim=True)
        return swap_slots(donors, intensities.clamp(max=1 / len(self.decoders))).sum(1)


class MaskColor(Composition):
    """A shape times a colour: h(H) = mask(H₁) · softmax(Linear(H₂)), over the channels."""

    def __init__(self, mask: nn.Module, slot_size: int, channels: int) -> None:
        super().__init__()
        self.mask = mask
        self.color = nn.Linear(slot_size, channels)

    def colors(self, slots: Tensor) -> Tensor:
        return self.color(slots[:, 1]).softmax(1)[:, :, None, None]

    def masks(self, slots: Tensor) -> Tensor:
        return torch.sigmoid(self.mask(slots[:, 0]) - SIGMOID_OFFSET)

    def forward(self, slots: Tensor) -> Tensor:
        return self.masks(slots) * self.colors(slots)

    def decode_each_slot(self, slots: Tensor, typical: Tensor) -> list[Tensor]:
        return list(torch.broadcast_tensors(self.masks(slots), self.colors(slots)))

    def recombine(self, inputs: Tensor, slots: Tensor, donors: Tensor) -> Tensor:
        """Recolours the real mask, which is the sum over channels since a colour sums to one."""
        return inputs.sum(1, keepdim=True)[donors[:, 0]] * self.colors(slots)[donors[:, 1]]


class MaskTint(MaskColor):
    """h(H) = mask(H₁) · sigmoid(Linear(H₂)): channels may be lit together, as in yellow."""

    def colors(self, slots: Tensor) -> Tensor:
        return self.color(slots[:, 1]).sigmoid()[:, :, None, None]

    def recombine(self, inputs: Tensor, slots: Tensor, donors: Tensor) -> Tensor:
        """Recolours the real mask, which is the input's projection on its colour."""
        colors = self.colors(slots)
        masks = (inputs * colors).sum(1, True) / (colors.square().sum(1, True) + 1e-6)
        return (masks[donors[:, 0]] * colors[donors[:, 1]]).clamp(0, 1)


class Unstructured(Composition):
    """One network that decodes an image from all slots together: the plain baseline's f."""

    def __init__(self, decoder: nn.Module) -> None:
        super().__init__()
        self.decoder = decoder

    def forward(self, slots: Tensor) -> Tensor:
        return torch.sigmoid(self.decoder(slots.flatten(1)) - SIGMOID_OFFSET)


class Concatenation(Composition):
    """A text decoder: each slot emits a string and a soft length, and the strings are joined.

    The last string is indexed backwards from its end. Moving the boundary then moves no
    letter, so gradient descent can slide a wrong boundary to the right place.
    """

    def __init__(self, strings: Iterable[nn.Module], slot_size: int, positions: int) -> None:
        super().__init__()
        self.positions = positions
        self.strings = nn.ModuleList(strings)
        self.lengths = nn.ModuleList(nn.Linear(slot_size, 1) for _ in self.strings)
        # Boundaries start blurred, which lets them slide, and sharpen as they settle.
        self.sharpness = nn.Parameter(torch.zeros(()))

    def ends(self, slots: Tensor) -> Tensor:
        """Each string's end position (rows, slots). Lengths start equal, and fill 70% in all."""
        lengths = torch.cat([length(slots[:, k]) for k, length in enumerate(self.lengths)], 1)
        return (lengths.float() + 0.7 * self.positions / len(self.lengths)).cumsum(1)

    def forward(self, slots: Tensor) -> Tensor:
        centres = torch.arange(self.positions, device=slots.device) + 0.5
        ends = self.ends(slots)[:, :, None]
        before_end = torch.sigmoid((2 * self.sharpness).exp() * (ends - centres))
        # A soft mask (rows, slots, positions) of the positions that each string covers.
        coverage = before_end.diff(dim=1, prepend=torch.zeros_like(before_end[:, :1]))
        starts = torch.cat([torch.zeros_like(ends[:, :1]), ends[:, :-2]], 1)
        offsets = torch.cat([centres - starts, ends[:, -1:] - centres], 1)
        # Soft attention from each output position to the letter at its offset in the string.
        placement = torch.softmax(-4 * (offsets[:, :, None] - centres[:, None]).square(), 2)
        letters = torch.stack([string(slots[:, k]) for k, string in enumerate(self.strings)], 1)
        return (letters.softmax(2) @ placement * coverage[:, :, None]).sum(1)

    def error(self, slots: Tensor, inputs: Tensor) -> Tensor:
        """Adds the error in total length. Letters alone give no gradient if it is far off."""
        length_error = self.ends(slots)[:, -1] - inputs.sum((1, 2))
        return super().error(slots, inputs) + 0.5 * length_error.square()


class PluggedIn(Composition):
    """Gives any decoder the methods of a `Composition`."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, slots: Tensor) -> Tensor:
        return self.network(slots)
