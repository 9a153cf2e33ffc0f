"""Photos through a vision transformer or a convolutional network."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from recombo.data.dataset import Originals
from recombo.data.pretrained.base import Encoder, kept_layers

# These take any multiple of their patch, so small pictures need not be blown up, at great cost.
_ANY_SIZE = ("dinov2", "dinov2_with_registers")
_LEAST_SIDE, _MOST_ENLARGEMENT, _MEASURED, _BATCH = 112, 1.3, 32, 16


def _settings(folder: Path, name: str = "preprocessor_config.json") -> Any:
    return json.loads((folder / name).read_text())


class VisionEncoder(Encoder):
    """The whole picture is resized, and nothing is cropped. Transformers' own needs torchvision."""

    default = "facebook/dinov2-small"
    takes = ("pixel_values",)

    @classmethod
    def options_for(cls, folder: Path, originals: Originals) -> dict[str, Any]:
        settings, network = _settings(folder), _settings(folder, "config.json")
        size = settings.get("crop_size") or settings["size"]
        side = size if isinstance(size, int) else min(filter(None, size.values()))
        if network.get("model_type") in _ANY_SIZE:
            rows = range(0, len(originals), -(-len(originals) // _MEASURED))
            own = _MOST_ENLARGEMENT * np.median([max(originals[row]().size) for row in rows])
            patch = network["patch_size"]
            side = min(side, patch * round(max(_LEAST_SIDE, own) / patch))
        return {"side": int(side)}

    def _part_of(self, whole: Any) -> Any:
        return getattr(whole, "vision_model", whole)

    def _load_preprocessing(self, folder: Path) -> None:
        settings = _settings(folder)
        self._mean, self._deviation = (
            torch.tensor(settings.get(key) or 0.5, device=self._device).view(-1, 1, 1)
            for key in ("image_mean", "image_std")
        )

    def _prepared(self, decoded: Any) -> Any:
        side = self.spec.options["side"]
        return np.asarray(decoded.resize((side, side), Image.Resampling.BICUBIC))

    def _pooled(self, decoded: list[Any]) -> dict[int, Tensor]:
        pixels = torch.from_numpy(np.stack(decoded)).to(self._device).permute(0, 3, 1, 2) / 255
        parts = []
        for batch in ((pixels - self._mean) / self._deviation).split(_BATCH):
            found = self.network(pixel_values=batch, output_hidden_states=True)
            states = kept_layers([*found.hidden_states[:-1], found.last_hidden_state])
            parts.append({layer: _summary(state) for layer, state in states.items()})
        return {layer: torch.cat([part[layer] for part in parts]) for layer in parts[0]}


def _summary(state: Tensor) -> Tensor:
    """A convolution's mean over the picture, or the first token beside the mean of the others."""
    if state.ndim == 4:
        return state.mean((2, 3))
    return torch.cat([state[:, 0], state[:, 1:].mean(1)], 1)
