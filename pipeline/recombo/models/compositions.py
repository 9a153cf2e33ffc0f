"""The decoder h. Its structure is the prior knowledge of how components make an input."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from recombo.core.errors import RecomboError
from recombo.data.kinds import KINDS
from recombo.models.entropy import squared_norm
from recombo.models.painters import build_painter
from recombo.models.plugins import build_plugin, is_plugin
from recombo.models.spec import ModelSpec

# Taken from a part before its sigmoid, so that a picture starts out mostly blank.
INK_BIAS = 2


class Composition(nn.Module):
    """Maps slots (rows, slots, slot size) to scaled inputs."""

    # Names a hand-written gradient in search/kernels.py. It is set on each instance by the class
    # that the gradient was written for, so that a subclass does not inherit it.
    kernel: str | None = None
    is_whitened = False

    def alone(self, slots: Tensor, typical: Tensor) -> list[Tensor]:
        """What each slot draws by itself: here, with the other slots at their `typical` values."""
        is_kept = torch.eye(slots.shape[1], dtype=torch.bool, device=slots.device)[:, :, None]
        return [self(torch.where(kept, slots, typical)) for kept in is_kept]

    def error(self, slots: Tensor, inputs: Tensor) -> Tensor:
        """‖h(H) − X‖² of each row."""
        return squared_norm(self(slots).float() - inputs)

    def recombine(self, inputs: Tensor, slots: Tensor, donors: Tensor) -> Tensor:
        """x̃ = x + h(H̃) − h(H), where slot k of row i comes from row donors[i, k]."""
        return inputs + self(take_from(donors, slots)) - self(slots)


def take_from(donors: Tensor, per_slot: Tensor) -> Tensor:
    """Entry [i, k] of the result is entry [donors[i, k], k] of `per_slot`."""
    return per_slot[donors, torch.arange(donors.shape[1], device=donors.device)]


class Sum(Composition):
    """h(H) = Σₖ partₖ(Hₖ)."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.painters = nn.ModuleList(build_painter(spec, spec.shape) for _ in spec.levels)
        if spec.decoder == "mlp":
            self.kernel = {Sum: "sum", Interacting: "sum", BoundedSum: "bounded_sum"}.get(
                type(self)
            )

    def alone(self, slots: Tensor, typical: Tensor) -> list[Tensor]:
        return list(self.parts(slots).unbind(1))

    def parts(self, slots: Tensor) -> Tensor:
        return torch.stack([paint(slots[:, k]) for k, paint in enumerate(self.painters)], 1)

    def forward(self, slots: Tensor) -> Tensor:
        return self.parts(slots).sum(1)

    def recombine(self, inputs: Tensor, slots: Tensor, donors: Tensor) -> Tensor:
        parts = self.parts(slots)
        return inputs + (take_from(donors, parts) - parts).sum(1)


class Interacting(Sum):
    """A sum, and an interaction that no slot holds: x = Σₖ partₖ(Hₖ) + interaction + noise.

    The interaction is integrated out, so errors count against its covariance and the noise's
    together. The model whitens its inputs by that, and h sums in the whitened space.
    """

    is_whitened = True


class BoundedSum(Sum):
    """h(H) = meanₖ sigmoid(partₖ(Hₖ) − 2): a part can add ink but never erase another's."""

    def alone(self, slots: Tensor, typical: Tensor) -> list[Tensor]:
        return list((self.parts(slots) * len(self.painters)).unbind(1))

    def parts(self, slots: Tensor) -> Tensor:
        return torch.sigmoid(super().parts(slots) - INK_BIAS) / len(self.painters)

    def recombine(self, inputs: Tensor, slots: Tensor, donors: Tensor) -> Tensor:
        """Shares each pixel's real ink among the parts, so that a moved part stays sharp."""
        parts = self.parts(slots) + 1e-6
        ink = inputs[:, None] * parts / parts.sum(1, keepdim=True)
        return take_from(donors, ink.clamp(max=1 / len(self.painters))).sum(1)


class MaskColor(Composition):
    """h(H) = mask(H₁) · softmax(Linear(H₂)) over channels."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.mask = build_painter(spec, (1, *spec.shape[1:]))
        self.color = nn.Linear(spec.slot_size, spec.shape[0])

    def colors(self, slots: Tensor) -> Tensor:
        return self.color(slots[:, 1]).softmax(1)[:, :, None, None]

    def masks(self, slots: Tensor) -> Tensor:
        return torch.sigmoid(self.mask(slots[:, 0]) - INK_BIAS)

    def forward(self, slots: Tensor) -> Tensor:
        return self.masks(slots) * self.colors(slots)

    def alone(self, slots: Tensor, typical: Tensor) -> list[Tensor]:
        return list(torch.broadcast_tensors(self.masks(slots), self.colors(slots)))

    def recombine(self, inputs: Tensor, slots: Tensor, donors: Tensor) -> Tensor:
        """The colours sum to one, so the sum over channels is the real mask."""
        return inputs.sum(1, keepdim=True)[donors[:, 0]] * self.colors(slots)[donors[:, 1]]


class MaskTint(MaskColor):
    """h(H) = mask(H₁) · sigmoid(Linear(H₂)): channels may be lit together, as in yellow."""

    def colors(self, slots: Tensor) -> Tensor:
        return self.color(slots[:, 1]).sigmoid()[:, :, None, None]

    def recombine(self, inputs: Tensor, slots: Tensor, donors: Tensor) -> Tensor:
        """The real mask is the input's projection on its colour."""
        colors = self.colors(slots)
        masks = (inputs * colors).sum(1, True) / (colors.square().sum(1, True) + 1e-6)
        return (masks[donors[:, 0]] * colors[donors[:, 1]]).clamp(0, 1)


class Unstructured(Composition):
    """One network paints an image from all the slots together: the plain network's f."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        joined = replace(spec, slot_size=spec.slots * spec.slot_size)
        self.painter = build_painter(joined, spec.shape)

    def forward(self, slots: Tensor) -> Tensor:
        return torch.sigmoid(self.painter(slots.flatten(1)) - INK_BIAS)


class Concatenation(Composition):
    """Each slot emits a string and a soft length, and the strings are laid end to end.

    The last string is written backwards from its end. Moving the boundary then moves no
    letter, so gradient descent can slide a wrong boundary to the right place.
    """

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.positions = spec.shape[1]
        self.strings = nn.ModuleList(build_painter(spec, spec.shape) for _ in spec.levels)
        self.lengths = nn.ModuleList(nn.Linear(spec.slot_size, 1) for _ in spec.levels)
        # Boundaries start blurred, which lets them slide, and sharpen as they settle.
        self.sharpness = nn.Parameter(torch.zeros(()))

    def ends(self, slots: Tensor) -> Tensor:
        """Where each string ends. Lengths start equal, and together fill most of the row."""
        lengths = torch.cat([length(slots[:, k]) for k, length in enumerate(self.lengths)], 1)
        return (lengths.float() + 0.7 * self.positions / len(self.lengths)).cumsum(1)

    def forward(self, slots: Tensor) -> Tensor:
        middles = torch.arange(self.positions, device=slots.device) + 0.5
        ends = self.ends(slots)[:, :, None]
        before_end = torch.sigmoid((2 * self.sharpness).exp() * (ends - middles))
        inside = before_end.diff(dim=1, prepend=torch.zeros_like(before_end[:, :1]))
        starts = torch.cat([torch.zeros_like(ends[:, :1]), ends[:, :-2]], 1)
        offsets = torch.cat([middles - starts, ends[:, -1:] - middles], 1)
        placement = torch.softmax(-4 * (offsets[:, :, None] - middles[:, None]).square(), 2)
        letters = torch.stack([string(slots[:, k]) for k, string in enumerate(self.strings)], 1)
        return (letters.softmax(2) @ placement * inside[:, :, None]).sum(1)

    def error(self, slots: Tensor, inputs: Tensor) -> Tensor:
        """Lengths add up. The letters alone say nothing of a length that is far off."""
        length_error = self.ends(slots)[:, -1] - inputs.sum((1, 2))
        return super().error(slots, inputs) + 0.5 * length_error.square()


class PluggedIn(Composition):
    def __init__(self, path: str, spec: ModelSpec) -> None:
        super().__init__()
        self.network = build_plugin(
            path, shape=spec.shape, slots=spec.slots, slot_size=spec.slot_size
        )

    def forward(self, slots: Tensor) -> Tensor:
        return self.network(slots)


_BUILT_IN = {
    "sum": Sum,
    "interacting": Interacting,
    "bounded_sum": BoundedSum,
    "mask_color": MaskColor,
    "mask_tint": MaskTint,
    "concatenation": Concatenation,
}


def build_composition(name: str, spec: ModelSpec) -> Composition:
    if is_plugin(name):
        return PluggedIn(name, spec)
    fitting = KINDS[spec.kind].compositions(spec.shape, spec.slots)
    if name not in fitting:
        raise RecomboError(
            f"model.composition: {name} cannot produce {spec.kind} inputs of shape {spec.shape} "
            f"from {spec.slots} factors. Use auto or one of: {', '.join(fitting)}."
        )
    return _BUILT_IN[name](spec)
