"""The interface between a pretrained network and the fine-tuning loop."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from recombo.core.errors import RecomboError
from recombo.data.pretrained.base import Encoder

# In these architectures the layers pass on nothing but the hidden states, so the upper layers can
# start from cached states. T5's layers, for one, also pass on a position bias.
SPLITTABLE_MODELS = (
    *("bert", "distilbert", "mpnet", "roberta", "xlm-roberta"),
    *("dinov2", "vit", "whisper"),
)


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
    # Whether what precedes the first layer, such as the token embeddings, trains with all layers.
    trains_stem: ClassVar[bool] = False

    def __init__(self, encoder: Encoder, trained_layers: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.network = encoder.network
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
        if self.trains_stem and not self.frozen_layers:
            start = 0
        # By name in the whole network, which `drop_frozen_layers` would renumber.
        self.trainable = dict(named[start:])

    @property
    def is_splittable(self) -> bool:
        """Whether the frozen layers' output can be computed once and stored."""
        return self.model_type in SPLITTABLE_MODELS

    @property
    def can_pad(self) -> bool:
        """Whether rows of different lengths may share a batch."""
        return True

    @property
    def model_type(self) -> str:
        return str(self.network.config.model_type)

    @property
    def window(self) -> int:
        """The longest array that the network reads at once. A longer one is several end to end."""
        return sys.maxsize

    def to_array(self, decoded: Any) -> np.ndarray:
        """Converts one decoded input to an array whose first axis is its length."""
        raise NotImplementedError

    def token_count(self, length: int) -> int:
        """Roughly how many tokens the network makes of an array of this length."""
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
        with _replacing_input(self.layers[0], states.float()):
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


@contextmanager
def _replacing_input(layer: nn.Module, states: Tensor) -> Iterator[None]:
    with layer.register_forward_pre_hook(lambda _, arguments: (states, *arguments[1:])):
        yield


def masked_mean(states: Tensor, mask: Tensor) -> Tensor:
    """The mean of (rows, length, width) states over the positions that are not padding."""
    return torch.where(mask[:, :, None], states.float(), 0).sum(1) / mask.sum(1, keepdim=True)
