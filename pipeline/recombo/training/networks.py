"""The networks that recombo trains: a `SlotModel` built from a spec, or a sequence model."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn

from recombo.data.kinds import KINDS
from recombo.data.lazy import AnyRows, blocks
from recombo.data.leaks import secret_generator
from recombo.nn.compositions import Interacting, swap_slots
from recombo.nn.model import SlotEncoders, SlotModel
from recombo.training.architectures import (
    Network,
    Scaler,
    Weights,
    build_composition,
    build_slot_encoder,
    statistics_sample,
)
from recombo.training.config import ModelSpec
from recombo.training.gaussians import Moments, fit_effects, whitening
from recombo.training.sequences import PrimitiveFunctionModel, Seq2Seq, SequenceModel
from recombo.training.targets import TARGETS

_BLOCK_ROWS = 250


class CentringEncoders(SlotEncoders):
    """g. h composes pixels in [0, 1], but g learns faster from standardised ones."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, encoders: Iterable[nn.Module]) -> None:
        super().__init__(encoders)
        self.register_buffer("mean", torch.zeros(()))
        self.register_buffer("deviation", torch.ones(()))

    def forward(self, x: Tensor) -> Tensor:
        return super().forward((x - self.mean) / self.deviation).float()


class SlotNetwork(Network, SlotModel):
    """g, f and, unless `spec.composition` is None, h. They read what `preprocess` returns."""

    def __init__(self, spec: ModelSpec) -> None:
        target = TARGETS[spec.target]
        g, f = CentringEncoders(build_slot_encoder(spec) for _ in spec.levels), target.head(spec)
        h = build_composition(spec.composition, spec) if spec.composition else None
        super().__init__(g, h, f)
        self.spec = spec
        self.target = target
        self.scaler = Scaler(spec.kind, spec.shape)
        if isinstance(h, Interacting):
            self.scaler.metric = torch.eye(spec.shape[0])
        self.memory = torch.zeros(0, spec.slots, spec.slot_size)

    def outputs(self, slots: Tensor) -> tuple[Tensor, Tensor]:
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
        if KINDS[self.spec.kind].conv_domain == "pixels":
            pixels = self.scaler(statistics_sample(inputs))
            self.g.mean.copy_(pixels.mean())
            self.g.deviation.copy_(pixels.std().clamp(min=1e-3))
        if isinstance(self.h, Interacting):
            moments = Moments.of(inputs, targets)
            interaction = fit_effects(moments, self.spec.levels)[1]
            self.scaler.metric.copy_(torch.from_numpy(whitening(moments.noise + interaction)))

    def preprocess(self, stored: np.ndarray) -> Tensor:
        return self.scaler(torch.tensor(stored, device=self.device))

    def encode_stored(self, stored: AnyRows) -> Tensor:
        """g of unscaled rows, a block at a time."""
        return torch.cat([self.g(self.preprocess(block)) for block in blocks(stored, _BLOCK_ROWS)])

    def fill_memory(self, stored: np.ndarray) -> None:
        """Like `remember`, but each slot is shuffled on its own, so that h can decode no row."""
        slots = self.encode_stored(stored)
        rows = np.indices(slots.shape[:2])[0]
        order = torch.from_numpy(secret_generator(stored).permuted(rows, axis=0)).to(slots.device)
        self.memory = swap_slots(order, slots)


AnyNetwork = SlotNetwork | SequenceModel


def build_from_spec(spec: ModelSpec) -> AnyNetwork:
    if TARGETS[spec.target].has_slots:
        return SlotNetwork(spec)
    return PrimitiveFunctionModel(spec) if spec.structure else Seq2Seq(spec)


def frozen(spec: ModelSpec, weights: Weights) -> AnyNetwork:
    """The network with these weights, in evaluation mode and without gradients."""
    with torch.random.fork_rng(devices=[]):
        model = build_from_spec(spec)
    model.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
    return model.eval().requires_grad_(False)
