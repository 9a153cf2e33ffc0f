"""Base class for frozen pretrained encoders from Hugging Face."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from recombo.core.errors import RecomboError
from recombo.core.files import content_hash
from recombo.core.plugins import build_plugin
from recombo.core.precision import without_tf32
from recombo.data.kinds.audio import resample
from recombo.data.pretrained.weights import EncoderSpec, fetch
from recombo.data.schema import Originals

# Relative depths of the layers to use. Early layers encode style, voice and colour, and late
# layers encode meaning.
_LAYER_DEPTHS = (1 / 6, 1 / 2, 3 / 4, 1)
# Arrays of shape (inputs, features), keyed by layer number.
Features = dict[str, np.ndarray]
_UNUSED_WEIGHTS = re.compile("pooler|mask")
_DEFAULT_IMAGE_SIZE, _DEFAULT_SAMPLE_RATE = 224, 16_000


class Encoder:
    """A frozen feature extractor that returns the pooled hidden states of a few layers."""

    # The model used for `embed.model: auto`.
    default: ClassVar[str]
    # Accepted values of the Hugging Face model's `main_input_name`.
    input_names: ClassVar[tuple[str, ...]]
    # Keys of `InputSpec.options` that also apply to the encoder.
    shared_options: ClassVar[tuple[str, ...]] = ()
    # Number of inputs that a Ray actor encodes at a time.
    chunk_rows: ClassVar[int] = 64
    network: Any

    def __init__(self, spec: EncoderSpec, device: str = "cpu", bf16: bool = False) -> None:
        self.spec = spec
        self._device = torch.device(device)
        self._bf16 = bf16
        with wrap_encoder_errors(spec.name):
            self._load_network()
            self.network.eval().requires_grad_(False).to(device)
        if bf16:
            for layer in self.network.modules():
                if isinstance(layer, nn.Linear):
                    layer.bfloat16()

    def _load_network(self) -> None:
        """Set `network`, and whatever preprocesses its inputs."""
        from transformers import AutoConfig, AutoModel

        folder, _ = fetch(self.spec.name, self.spec.revision)
        silence_transformers()
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        # timm saves this argument, and transformers fails if it cannot set it itself.
        (getattr(config, "model_args", None) or {}).pop("num_classes", None)
        options: dict[str, Any] = {"use_safetensors": True, "trust_remote_code": False}
        model, info = AutoModel.from_pretrained(
            folder, config=config, dtype=torch.float32, output_loading_info=True, **options
        )
        self.network = self._select_submodule(model)
        if (takes := self.network.main_input_name) not in self.input_names:
            raise ValueError(f"it takes {takes}, not {self.spec.kind} inputs")
        # Transformers fills missing weights at random. That is harmless only in what is never run.
        used = {weight for weight in self.network.parameters() if weight.ndim > 1}
        for name, weight in model.named_parameters():
            if name in info["missing_keys"] and weight in used and not _UNUSED_WEIGHTS.search(name):
                raise ValueError(f"its weights are not those of the network, and lack {name}")
        self._load_preprocessing(folder)

    @classmethod
    def options_for(cls, folder: Path, originals: Originals) -> dict[str, Any]:
        """Return the preprocessing options that depend on the training inputs."""
        return {}

    def _select_submodule(self, model: Any) -> Any:
        """Return the part of a Hugging Face model that encodes this kind of input."""
        return model.get_encoder() if hasattr(model, "decoder") else model

    def _load_preprocessing(self, folder: Path) -> None:
        raise NotImplementedError

    def _encode_batch(self, prepared: list[Any]) -> Mapping[Any, Tensor]:
        """Turn results of `_prepare` into features (inputs, features), keyed by layer number."""
        return {layer: torch.stack([pooled[layer] for pooled in prepared]) for layer in prepared[0]}

    def __call__(self, originals: Sequence[Callable[[], Any]]) -> Features:
        """Decode and encode the inputs, a chunk at a time."""
        chunks = []
        for start in range(0, len(originals), self.chunk_rows):
            rows = range(start, min(start + self.chunk_rows, len(originals)))
            with (
                wrap_encoder_errors(self.spec.name),
                torch.inference_mode(),
                without_tf32(),
                torch.autocast(self._device.type, torch.bfloat16, self._bf16),
            ):
                prepared = [self._prepare(originals[row]()) for row in rows]
                chunks.append(self._encode_batch(prepared))
        return {
            str(layer): torch.cat([chunk[layer] for chunk in chunks]).float().cpu().numpy()
            for layer in chunks[0]
        }

    def _prepare(self, decoded: Any) -> Any:
        """Reduce one input as soon as it is decoded, so that only one is held at full size."""
        return decoded


def silence_transformers() -> None:
    """Hide its progress bars, and its advice about weights and backends that are never used."""
    from transformers.utils import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()


def select_layers(states: Sequence[Tensor]) -> dict[int, Tensor]:
    """Select the hidden states at `_LAYER_DEPTHS`. `states[0]` is the first layer's input."""
    if not states:
        raise ValueError("it gives no hidden states")
    n_layers = len(states) - 1
    layers = sorted({max(1, round(depth * n_layers)) for depth in _LAYER_DEPTHS})
    return {layer: states[layer].float() for layer in layers}


@contextmanager
def wrap_encoder_errors(name: str) -> Iterator[None]:
    """Re-raise any error from the encoder `name` as a RecomboError."""
    try:
        yield
    except RecomboError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:240].rstrip(".")
        # The text of a KeyError, for one, says nothing by itself.
        cause = cause if type(error) is ValueError else f"{type(error).__name__}: {cause}"
        raise RecomboError(
            f"Cannot use {name} as an encoder: {cause}. Name another in embed.model; one that "
            "needs code of its own is never run."
        ) from error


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
            rate = getattr(self.network, "sample_rate", _DEFAULT_SAMPLE_RATE)
            return resample(decoded[0], decoded[1], rate).astype(np.float32)
        return np.array(self.network.tokenize(decoded), np.int64)

    def run_network(self, values: Tensor) -> Tensor:
        """Return (rows, features) for a stack of results of `to_array`."""
        is_image = self.spec.kind == "image"
        features = self.network(values.permute(0, 3, 1, 2) / 255 if is_image else values)
        if not (isinstance(features, Tensor) and features.ndim == 2):
            raise ValueError("it must return a tensor of shape (rows, features)")
        return features

    def _prepare(self, decoded: Any) -> Any:
        values = torch.tensor(self.to_array(decoded)[None], device=self._device)
        return {1: self.run_network(values)[0]}
