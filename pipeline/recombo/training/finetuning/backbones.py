"""Pretrained networks as the fine-tuning loop sees them: a `Backbone` for each kind of input."""

import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from recombo.core.errors import RecomboError
from recombo.core.plugins import is_import_path
from recombo.data.pretrained import build_encoder
from recombo.data.pretrained.base import Encoder, PluginEncoder
from recombo.data.pretrained.encoders import (
    LanguageEncoder,
    SpeechEncoder,
    VisionEncoder,
    whisper_states,
)
from recombo.data.pretrained.weights import EncoderSpec

# In these architectures the layers pass on nothing but the hidden states, so the upper layers can
# start from cached states. T5's layers, for one, also pass on a position bias.
SPLITTABLE_MODELS = (
    *("bert", "distilbert", "mpnet", "roberta", "xlm-roberta"),
    *("dinov2", "vit", "whisper"),
)
ALL_LAYERS = sys.maxsize
_TYPICAL_PATCH_SIZE = 16
_SAMPLES_PER_TOKEN = 320
# The largest shift of an image as a share of its side, and the masked share of a recording.
_MAX_SHIFT = 1 / 16
_MAX_MASKED = 0.1


class _StopForwardError(Exception):
    """Ends a forward pass early."""


class Backbone(nn.Module):
    """A pretrained network that maps a padded batch of inputs to one feature vector per row.

    Its top `trained_layers` layers, and whatever follows them, are trainable. It always runs in
    evaluation mode: without dropout or batch statistics, a row's gradient does not depend on its
    batch, so any number of workers and micro-batches gives the same update.

    In a batch, `values` is (rows, length, ...), and `mask` is (rows, length) and false at padding.
    """

    # The default learning rate is this / (features × √trained layers).
    learning_rate_scale: ClassVar[float]
    # Whether `augment` does anything.
    can_augment: ClassVar[bool] = False

    def __init__(self, encoder: Encoder, trained_layers: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.network = encoder.network
        is_plugin = isinstance(encoder, PluginEncoder)
        self._config = None if is_plugin else self.network.config
        self.model_type = getattr(self._config, "model_type", None)
        # Whether the frozen layers' output can be computed once and stored.
        self.is_splittable = self.model_type in SPLITTABLE_MODELS
        # Whether rows of different lengths may share a batch. A plug-in never gets padding, and a
        # waveform model may normalise over time, padding included.
        reads_waveforms = encoder.spec.kind == "audio" and self.model_type != "whisper"
        self.can_pad = not (is_plugin or reads_waveforms)
        self.layers = find_layers(self.network)
        self.layer_count = len(self.layers)
        self.frozen_layers = max(self.layer_count - trained_layers, 0)
        named = list(self.network.named_parameters())
        top = {
            weight for layer in self.layers[self.frozen_layers :] for weight in layer.parameters()
        }
        if not top:
            raise RecomboError(f"{encoder.spec.name} has no weights to train in its top layers.")
        start = next(index for index, (_, weight) in enumerate(named) if weight in top)
        # What precedes the layers stays frozen, unless it may be random instead of pretrained.
        if is_plugin and not self.frozen_layers:
            start = 0
        # By name in the whole network, which `drop_frozen_layers` would renumber.
        self.trainable = dict(named[start:])

    @property
    def window(self) -> int:
        """The longest array that the network reads at once. A longer one is several end to end."""
        return sys.maxsize

    def to_array(self, decoded: Any) -> np.ndarray:
        """Converts one decoded input to an array whose first axis is its length."""
        raise NotImplementedError

    def token_count(self, length: int) -> int:
        """Roughly how many tokens the network makes of an array of this length."""
        if self.encoder.spec.kind == "audio":
            return length // (2 if self.model_type == "whisper" else _SAMPLES_PER_TOKEN) + 1
        if self.encoder.spec.kind == "image":
            patch_size = getattr(self._config, "patch_size", None)
            side = length // (patch_size if isinstance(patch_size, int) else _TYPICAL_PATCH_SIZE)
            return max(side, 1) ** 2
        return length

    def augment(self, values: Tensor, mask: Tensor, uniform: Tensor) -> Tensor:
        """Perturbs a batch. `uniform` is (rows, 2) of random numbers in [0, 1)."""
        return values

    def _pooled(self, values: Tensor, mask: Tensor) -> Tensor:
        """Runs the network, and pools its last hidden states to (rows, features)."""
        raise NotImplementedError

    def _placeholder(self, state_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Any `values` and `mask` whose hidden states would have this mask."""
        raise NotImplementedError

    def state_length(self, length: int) -> int | None:
        """How many of a row's hidden states are not padding. None means all."""
        return length

    def forward(self, values: Tensor, mask: Tensor) -> Tensor:
        """The features, (rows, features). Each row is standardised, which fixes their scale."""
        pooled = self._pooled(values, mask).float()
        return layer_norm(pooled, pooled.shape[1:])

    def frozen_states(self, values: Tensor, mask: Tensor) -> list[Tensor]:
        """Each row's hidden states after the frozen layers, (length, width)."""
        captured: list[Tensor] = []

        def capture(module: nn.Module, arguments: tuple[Any, ...]) -> None:
            captured.append(arguments[0])
            raise _StopForwardError

        hook = self.layers[self.frozen_layers].register_forward_pre_hook(capture)
        with hook, suppress(_StopForwardError):
            self(values, mask)
        lengths = map(self.state_length, mask.sum(1).tolist())
        return [states[:length] for states, length in zip(captured[0], lengths, strict=True)]

    def drop_frozen_layers(self) -> None:
        """Frees the frozen layers. After this, only `forward_from_states` may be used."""
        del self.layers[: self.frozen_layers]

    def forward_from_states(self, states: Tensor, mask: Tensor) -> Tensor:
        """The features of a padded batch of `frozen_states`."""
        # The hook replaces whatever the network makes of the placeholder.
        with self.layers[0].register_forward_pre_hook(lambda _, old: (states.float(), *old[1:])):
            return self(*self._placeholder(mask))


def find_layers(network: nn.Module) -> Any:
    """The network's stack of layers: its largest `ModuleList`, or else its blocks in order."""

    def size(module: nn.Module) -> int:
        return sum(weight.numel() for weight in module.parameters())

    stacks = [module for module in network.modules() if isinstance(module, nn.ModuleList)]
    if stacks and size(largest := max(stacks, key=size)):
        return largest
    blocks = [child for child in network.children() if size(child)]
    if len(blocks) == 1:
        return find_layers(blocks[0])
    return blocks or [network]


class TextBackbone(Backbone):
    """Reads token ids, and pools the tokens as the encoder does."""

    encoder: LanguageEncoder
    learning_rate_scale = 0.2

    @property
    def window(self) -> int:
        return int(self.encoder.window_tokens)

    def to_array(self, decoded: Any) -> np.ndarray:
        return np.concatenate(self.encoder.tokenize(decoded), dtype=np.int32)

    def _pooled(self, values: Tensor, mask: Tensor) -> Tensor:
        outputs = self.network(input_ids=values.long(), attention_mask=mask.long())
        return self.encoder.pool(outputs.last_hidden_state, mask)

    def _placeholder(self, state_mask: Tensor) -> tuple[Tensor, Tensor]:
        return torch.zeros_like(state_mask, dtype=torch.long), state_mask


class ImageBackbone(Backbone):
    """Reads (height, width, 3) bytes. Its augmentation is a small shift, which keeps colours."""

    encoder: VisionEncoder
    learning_rate_scale = 0.1
    can_augment = True

    def to_array(self, decoded: Any) -> np.ndarray:
        return np.asarray(self.encoder.resize(decoded))

    def augment(self, values: Tensor, mask: Tensor, uniform: Tensor) -> Tensor:
        def shifted(axis: int) -> Tensor:
            size = values.shape[1 + axis]
            shifts = ((2 * uniform[:, axis, None] - 1) * _MAX_SHIFT * size).round().long()
            return (torch.arange(size, device=values.device) + shifts).clamp(0, size - 1)

        rows = torch.arange(len(values), device=values.device)
        return values[rows[:, None, None], shifted(0)[:, :, None], shifted(1)[:, None]]

    @cached_property
    def _color_transform(self) -> tuple[Tensor, Tensor]:
        """The processor's affine map from RGB bytes, so that it can be applied on the device."""
        colors = [(0, 0, 0), (255, 0, 0), (0, 255, 0), (0, 0, 255)]
        images = [self.encoder.resize(Image.new("RGB", (1, 1), color)) for color in colors]
        with torch.inference_mode(False):
            pixels = self.encoder.pixel_values(images)[:, :, 0, 0]
            return (pixels[1:] - pixels[0]) / 255, pixels[0]

    def _pooled(self, values: Tensor, mask: Tensor) -> Tensor:
        with torch.autocast(values.device.type, enabled=False):
            matrix, offset = self._color_transform
            pixels = (values.float() @ matrix + offset).permute(0, 3, 1, 2)
        return self.encoder.pool_output(self.encoder.run_network(pixels))

    def _placeholder(self, state_mask: Tensor) -> tuple[Tensor, Tensor]:
        width, height = self.encoder.size
        return state_mask.new_zeros(len(state_mask), height, width, 3), state_mask

    def state_length(self, length: int) -> None:
        return None


class AudioBackbone(Backbone):
    """Reads log-mel frames (Whisper) or samples, and takes the mean.

    Its augmentation masks a short stretch of time, which keeps the pitch and the voice.
    """

    encoder: SpeechEncoder
    learning_rate_scale = 0.15
    can_augment = True

    @cached_property
    def window(self) -> int:
        return len(self._extract(np.zeros(self.encoder.window_samples)))

    def to_array(self, decoded: Any) -> np.ndarray:
        wave, size = self.encoder.resample(*decoded), self.encoder.window_samples
        windows = np.split(wave, range(size, len(wave), size))
        return np.concatenate(list(map(self._extract, windows)), dtype=np.float16)

    def _extract(self, wave: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(self.encoder.extract(wave)[0].cpu().numpy().T)

    def augment(self, values: Tensor, mask: Tensor, uniform: Tensor) -> Tensor:
        lengths = mask.sum(1, keepdim=True)
        widths = uniform[:, :1] * _MAX_MASKED * lengths
        offsets = torch.arange(mask.shape[1], device=mask.device) - uniform[:, 1:] * lengths
        is_masked = (offsets >= 0) & (offsets < widths)
        return values.masked_fill(is_masked.view(*mask.shape, *[1] * (values.ndim - 2)), 0)

    def _pooled(self, values: Tensor, mask: Tensor) -> Tensor:
        if self.model_type != "whisper":
            return self.network(values.float()).last_hidden_state.float().mean(1)
        states, mask = whisper_states(self.network, values.float().mT, mask)[-1], mask[:, ::2, None]
        return torch.where(mask, states.float(), 0).sum(1) / mask.sum(1)

    def _placeholder(self, state_mask: Tensor) -> tuple[Tensor, Tensor]:
        mask = state_mask.repeat_interleave(2, 1)
        return mask.new_zeros(*mask.shape, self.network.config.num_mel_bins), mask

    def state_length(self, length: int) -> int:
        return (length + 1) // 2


class PluginBackbone(Backbone):
    """A user's own module, which pools by itself."""

    encoder: PluginEncoder
    learning_rate_scale = 0.1

    def to_array(self, decoded: Any) -> np.ndarray:
        return self.encoder.to_array(decoded)

    def _pooled(self, values: Tensor, mask: Tensor) -> Tensor:
        return self.encoder.run_network(values)


_BACKBONES: dict[str, type[Backbone]] = {
    "document": TextBackbone,
    "image": ImageBackbone,
    "audio": AudioBackbone,
}


def backbone_class(spec: EncoderSpec) -> type[Backbone]:
    return PluginBackbone if is_import_path(spec.name) else _BACKBONES[spec.kind]


def load_backbone(
    spec: EncoderSpec,
    trained_layers: int,
    device: str,
    weights: Mapping[str, np.ndarray] | None = None,
) -> Backbone:
    """Loads the pretrained network in fp32, and then any fine-tuned `weights` into it."""
    backbone = backbone_class(spec)(build_encoder(spec, device), trained_layers)
    for name, value in (weights or {}).items():
        backbone.trainable[name].copy_(torch.tensor(value))
    return backbone
