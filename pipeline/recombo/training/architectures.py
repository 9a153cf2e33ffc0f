"""Builds the parts of a network from its `ModelSpec`, and scales the inputs that they read."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from recombo.core.errors import RecomboError
from recombo.core.plugins import build_plugin, is_plugin
from recombo.data.kinds import KINDS
from recombo.nn.compositions import (
    BoundedSum,
    Composition,
    Concatenation,
    ImageDecoder,
    Interacting,
    MaskColor,
    MaskTint,
    PluggedIn,
    ProductTerm,
    Sum,
)
from recombo.nn.layers import FrameEncoder, ImageEncoder, ResidualEncoder, mlp
from recombo.training.config import ModelSpec

Weights = dict[str, np.ndarray]
_MAX_STATISTICS_ROWS = 10_000
# Clipping stops one outlier from dominating the reconstruction error of its row.
_MAX_Z_SCORE = 20.0


class Network(nn.Module):
    """A module that is built from a `ModelSpec`, and saves its weights as NumPy arrays."""

    spec: ModelSpec

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def preprocess(self, stored: np.ndarray) -> Tensor:
        """Converts stored inputs to what the network reads, on the model's device."""
        raise NotImplementedError

    def weights(self) -> Weights:
        """A copy of the state dict, as NumPy arrays."""
        return {name: value.cpu().numpy().copy() for name, value in self.state_dict().items()}


class Scaler(nn.Module):
    """Scales pixels to [0, 1]. Standardises tables and spectra, and imputes NaN with the mean."""

    offset: Tensor
    scale: Tensor
    metric: Tensor

    def __init__(self, kind: str, shape: tuple[int, ...]) -> None:
        super().__init__()
        self._kind = KINDS[kind]
        self.register_buffer("offset", torch.zeros(shape))
        self.register_buffer("scale", torch.full(shape, self._kind.full_scale or 1.0))
        # A whitening matrix, set only if the model's composition asks for one.
        self.register_buffer("metric", None)

    def fit(self, training_inputs: np.ndarray) -> "Scaler":
        if self._kind.full_scale:
            return self
        values = statistics_sample(training_inputs).double()
        axes = self._kind.pooled_axes
        mean = values.nanmean(axes, keepdim=True).nan_to_num()
        std = (values - mean).square().nanmean(axes, keepdim=True).sqrt().nan_to_num()
        is_constant = std <= 1e-7 * mean.abs()
        self.offset.copy_(mean[0])
        self.scale.copy_(torch.where(is_constant, 1.0, std)[0])
        return self

    def forward(self, stored: Tensor) -> Tensor:
        if self.metric is not None:
            return stored @ self.metric
        if self._kind.full_scale:
            return stored / self.scale
        scaled = ((stored - self.offset) / self.scale).nan_to_num()
        return scaled.clamp(-_MAX_Z_SCORE, _MAX_Z_SCORE)


def total_variance(kind: str, training_inputs: np.ndarray) -> float:
    """The squared error of reconstructing every scaled input as the mean input."""
    scaler = Scaler(kind, training_inputs.shape[1:]).fit(training_inputs)
    return float(scaler(statistics_sample(training_inputs)).var(0, correction=0).sum())


def statistics_sample(inputs: np.ndarray) -> Tensor:
    """At most `_MAX_STATISTICS_ROWS` evenly spaced rows."""
    stride = math.ceil(len(inputs) / _MAX_STATISTICS_ROWS)
    return torch.from_numpy(np.array(inputs[::stride]))


def build_slot_encoder(spec: ModelSpec) -> nn.Module:
    """Builds the network of one slot, from (rows, *spec.shape) to (rows, slot size)."""
    if is_plugin(spec.encoder):
        return build_plugin(spec.encoder, shape=spec.shape, slot_size=spec.slot_size)
    if spec.encoder == "linear":
        return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(spec.shape), spec.slot_size))
    if spec.encoder == "residual":
        return ResidualEncoder(math.prod(spec.shape), spec.hidden, spec.slot_size)
    if spec.encoder == "mlp":
        return nn.Sequential(nn.Flatten(), mlp(math.prod(spec.shape), spec.hidden, spec.slot_size))
    network = {"pixels": ImageEncoder, "frames": FrameEncoder}.get(
        KINDS[spec.kind].conv_domain or ""
    )
    if network is None:
        raise RecomboError("model.encoder: conv needs images, audio or text. Use mlp for a table.")
    return network(spec.shape, spec.hidden, spec.slot_size)


def build_decoder(spec: ModelSpec, shape: tuple[int, ...]) -> nn.Module:
    """Builds the decoder of one slot, from (rows, slot size) to (rows, *shape)."""
    if spec.decoder == "linear":
        return nn.Sequential(nn.Linear(spec.slot_size, math.prod(shape)), nn.Unflatten(1, shape))
    if spec.decoder == "mlp":
        return nn.Sequential(
            mlp(spec.slot_size, spec.hidden, math.prod(shape)), nn.Unflatten(1, shape)
        )
    if KINDS[spec.kind].conv_domain != "pixels":
        raise RecomboError(f"model.decoder: conv needs images, not {spec.kind} data. Use mlp.")
    return ImageDecoder(spec.slot_size, spec.hidden, shape)


_SUMS = {"sum": Sum, "interacting": Interacting, "bounded_sum": BoundedSum}
_MASKS = {"mask_color": MaskColor, "mask_tint": MaskTint}


def build_composition(name: str, spec: ModelSpec) -> Composition:
    """Builds h, from (rows, slots, slot size) to (rows, *spec.shape)."""
    shape, size = spec.shape, spec.slot_size
    if is_plugin(name):
        return PluggedIn(build_plugin(name, shape=shape, slots=spec.slots, slot_size=size))
    supported = KINDS[spec.kind].compositions(shape, spec.slots)
    if name not in supported:
        raise RecomboError(
            f"model.composition: {name} cannot produce {spec.kind} inputs of shape {shape} "
            f"from {spec.slots} factors. Use auto or one of: {', '.join(supported)}."
        )
    if name in _MASKS:
        return _MASKS[name](build_decoder(spec, (1, *shape[1:])), size, shape[0])
    decoders = [build_decoder(spec, shape) for _ in spec.levels]
    if spec.product_rank:
        return Interacting(decoders, ProductTerm(spec.slots, size, spec.product_rank, shape[0]))
    return _SUMS[name](decoders) if name in _SUMS else Concatenation(decoders, size, shape[1])
