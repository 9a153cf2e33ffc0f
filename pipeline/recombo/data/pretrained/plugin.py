"""A user's own `torch.nn.Module` as the encoder, named by its import path."""

import math
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from recombo.core.errors import RecomboError
from recombo.core.files import content_hash
from recombo.core.plugins import build_plugin
from recombo.data.pretrained.base import Encoder

_DEFAULT_IMAGE_SIZE = 224
_DEFAULT_SAMPLE_RATE = 16_000


def build_network(name: str) -> tuple[nn.Module, str]:
    """Return the plug-in's module, and a fingerprint of its weights as its revision."""
    # Seeded, so that any weights that it does not load are the same in every process.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        network = build_plugin(name)
    weights = network.state_dict()
    # Rounded, because processors draw random numbers with different rounding.
    magnitude = sum(float(weight.double().abs().sum()) for weight in weights.values())
    shapes = {key: list(weight.shape) for key, weight in weights.items()}
    return network, content_hash(shapes, f"{magnitude:.5g}")


class PluginEncoder(Encoder):
    """Runs a module that maps a batch of inputs to (rows, features)."""

    def _load_network(self) -> None:
        network, revision = build_network(self.spec.name)
        if revision != self.spec.revision:
            raise RecomboError(
                f"The plug-in {self.spec.name} no longer has the weights that the model was "
                "trained on."
            )
        if self.spec.kind == "document" and not hasattr(network, "tokenize"):
            raise ValueError("a module for texts needs a method tokenize(text) that returns ids")
        self.network = network

    def to_array(self, decoded: Any) -> np.ndarray:
        """Return one input as (height, width, 3) bytes, (samples,) floats or (tokens,) ids."""
        if self.spec.kind == "image":
            side = getattr(self.network, "image_size", _DEFAULT_IMAGE_SIZE)
            return np.asarray(decoded.resize((side, side), Image.Resampling.BICUBIC))
        if self.spec.kind == "audio":
            from scipy.signal import resample_poly

            wave, rate = decoded
            new_rate = getattr(self.network, "sample_rate", _DEFAULT_SAMPLE_RATE)
            divisor = math.gcd(rate, new_rate)
            return resample_poly(wave, new_rate // divisor, rate // divisor).astype(np.float32)
        return np.array(self.network.tokenize(decoded), np.int64)

    def run_network(self, values: Tensor) -> Tensor:
        """Return (rows, features) for a stack of results of `to_array`."""
        is_image = self.spec.kind == "image"
        features = self.network(values.permute(0, 3, 1, 2) / 255 if is_image else values)
        if not (isinstance(features, Tensor) and features.ndim == 2):
            raise ValueError("it must return a tensor of shape (rows, features)")
        return features

    def _prepare(self, decoded: Any) -> Any:
        return self.run_network(torch.tensor(self.to_array(decoded)[None], device=self._device))

    def _encode_batch(self, prepared: list[Any]) -> dict[int, Tensor]:
        return {1: torch.cat(prepared)}
