"""Image features from a pretrained vision transformer or convolutional network."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from recombo.data.dataset import Originals
from recombo.data.pretrained.base import Encoder, select_layers, silence_transformers
from recombo.data.projection import COLOR_LAYER

_COLOR_BINS = 8
# These models accept any multiple of their patch size, which avoids costly upscaling of small
# images.
_VARIABLE_SIZE_MODELS = ("dinov2", "dinov2_with_registers")
_MIN_SIDE = 112
_MAX_UPSCALE = 1.3
# Number of images sampled to estimate the median size.
_SIZE_SAMPLES = 32
_BATCH_SIZE = 16


def _load_processor(folder: Path) -> Any:
    """Return the model's image processor, or None if it has none that works without torchvision."""
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    if _timm_settings(folder):
        return None
    silence_transformers()
    try:
        processor = AutoImageProcessor.from_pretrained(
            folder, backend="pil", trust_remote_code=False
        )
    except (ValueError, ImportError):
        return None
    return processor if getattr(processor, "backend", None) == "pil" else None


def _processor_settings(folder: Path) -> dict[str, Any]:
    from transformers.image_processing_base import ImageProcessingMixin

    return _timm_settings(folder) or dict(ImageProcessingMixin.get_image_processor_dict(folder)[0])


def _timm_settings(folder: Path) -> dict[str, Any] | None:
    """Return a timm model's size and normalisation as a processor's, or None for other models."""
    config = json.loads((folder / "config.json").read_text()).get("pretrained_cfg")
    if config is None:
        return None
    _, height, width = config["input_size"]
    size = {"height": height, "width": width}
    return {"size": size, "image_mean": config["mean"], "image_std": config["std"]}


class VisionEncoder(Encoder):
    """Pooled features of the whole image, which is resized and never cropped.

    The model's own processor does the rest, such as normalising and ordering the channels. Without
    the option "processor", as in models of format 3, only its mean and deviation are applied.
    """

    default = "facebook/dinov2-small"
    input_names = ("pixel_values",)

    @classmethod
    def options_for(cls, folder: Path, originals: Originals) -> dict[str, Any]:
        """Choose the height ("side") and the width, in pixels, that images are resized to."""
        processor = _load_processor(folder)
        settings = processor.to_dict() if processor else _processor_settings(folder)
        config = json.loads((folder / "config.json").read_text())
        is_cropped = settings.get("do_center_crop") is not False and settings.get("crop_size")
        size = settings["crop_size" if is_cropped else "size"]
        size = {"shortest_edge": size} if isinstance(size, int) else dict(size)
        height = size.get("height") or min(filter(None, size.values()))
        width = size.get("width") or height
        if config.get("model_type") in _VARIABLE_SIZE_MODELS:
            rows = range(0, len(originals), math.ceil(len(originals) / _SIZE_SAMPLES))
            median_side = np.median([max(originals[row]().size) for row in rows])
            target_side = max(_MIN_SIDE, _MAX_UPSCALE * median_side)
            patch_size = config["patch_size"]
            height = width = min(height, patch_size * round(target_side / patch_size))
        return {"side": int(height), "width": int(width), "processor": processor is not None}

    def _select_submodule(self, model: Any) -> Any:
        # A masked autoencoder would hide random patches, even in evaluation mode.
        if model.config.model_type == "vit_mae":
            model.config.mask_ratio = 0.0
        return getattr(model, "vision_model", model)

    def _load_preprocessing(self, folder: Path) -> None:
        self._processor = _load_processor(folder) if self.spec.options.get("processor") else None
        settings = _processor_settings(folder)
        self._mean, self._std = (
            torch.tensor(settings.get(key) or 0.5, device=self._device).view(-1, 1, 1)
            for key in ("image_mean", "image_std")
        )

    @property
    def size(self) -> tuple[int, int]:
        """The width and the height of the network's input."""
        height = self.spec.options["side"]
        return self.spec.options.get("width", height), height

    def resize(self, image: Image.Image) -> Image.Image:
        return image.resize(self.size, Image.Resampling.BICUBIC)

    def _prepare(self, decoded: Any) -> Any:
        return self.resize(decoded)

    def pixel_values(self, images: list[Image.Image]) -> Tensor:
        """Return the network's input, (images, channels, height, width)."""
        if self._processor is None:
            pixels = torch.from_numpy(np.stack(list(map(np.asarray, images)))).to(self._device)
            return (pixels.permute(0, 3, 1, 2) / 255 - self._mean) / self._std
        inputs = self._processor(images, do_resize=False, do_center_crop=False, return_tensors="pt")
        return inputs["pixel_values"].to(self._device, torch.float32)

    def run_network(self, pixels: Tensor, **options: Any) -> Any:
        """Return the network's outputs for a result of `pixel_values`."""
        if self.network.config.model_type == "vit_mae":
            # It sorts the patches by this noise, which is random unless it is given.
            n_patches = self.network.embeddings.patch_embeddings.num_patches
            options["noise"] = torch.arange(n_patches).to(pixels).expand(len(pixels), -1)
        return self.network(pixel_values=pixels, **options)

    def pool_output(self, outputs: Any) -> Tensor:
        """Return the pooled last layer, (images, features)."""
        # The axes of a timm model's last layer differ between architectures.
        if self.network.config.model_type == "timm_wrapper":
            return outputs.pooler_output.float()
        return _pool(outputs.last_hidden_state.float())

    def _encode_batch(self, prepared: list[Any]) -> Mapping[Any, Tensor]:
        batches = []
        for batch in self.pixel_values(prepared).split(_BATCH_SIZE):
            outputs = self.run_network(batch, output_hidden_states=True)
            *earlier, last = select_layers(outputs.hidden_states).items()
            pooled = {layer: _pool(state) for layer, state in earlier}
            batches.append(pooled | {last[0]: self.pool_output(outputs)})
        layers = {layer: torch.cat([pooled[layer] for pooled in batches]) for layer in batches[0]}
        colors = np.stack([color_histogram(np.asarray(image)) for image in prepared])
        return {**layers, COLOR_LAYER: torch.from_numpy(colors)}


def _pool(state: Tensor) -> Tensor:
    """Global average pooling for a CNN, or the CLS token and mean patch token for a ViT."""
    if state.ndim == 4:
        return state.mean((2, 3))
    return torch.cat([state[:, 0], state[:, 1:].mean(1)], 1)


def color_histogram(pixels: np.ndarray) -> np.ndarray:
    """The square roots of 512 RGB bins' shares, for (height, width, 3) uint8 pixels.

    Pixels count more towards the centre, where the subject usually is.
    """
    bins = np.ravel_multi_index(
        tuple((pixels // (256 // _COLOR_BINS)).reshape(-1, 3).T), (_COLOR_BINS,) * 3
    )
    weights = np.outer(*(np.hanning(side + 2)[1:-1] for side in pixels.shape[:2])).ravel()
    return np.sqrt(np.bincount(bins, weights, _COLOR_BINS**3) / weights.sum()).astype(np.float32)
