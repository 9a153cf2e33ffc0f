"""Audio features from Whisper's encoder, or from a raw-waveform model such as wav2vec 2.0."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import gelu

from recombo.data.pretrained.base import Encoder, select_layers

# For a model whose feature extractor states no limit.
_WINDOW_SECONDS = 30
_MIN_SECONDS = 0.1


class SpeechEncoder(Encoder):
    """Mean and standard deviation pooling over the frames of a recording of any length."""

    default = "openai/whisper-base"
    input_names = ("input_features", "input_values")
    shared_options = ("sample_rate",)

    def _load_preprocessing(self, folder: Path) -> None:
        from transformers import AutoFeatureExtractor

        self._extractor = AutoFeatureExtractor.from_pretrained(folder, trust_remote_code=False)

    @property
    def window_samples(self) -> int:
        """The longest stretch of a resampled recording that the network reads at once."""
        seconds = getattr(self._extractor, "chunk_length", None) or _WINDOW_SECONDS
        return int(seconds * self._extractor.sampling_rate)

    def resample(self, wave: np.ndarray, rate: int) -> np.ndarray:
        """Return the waveform at the model's rate."""
        from scipy.signal import resample_poly

        model_rate = self._extractor.sampling_rate
        # Downsample to the dataset's rate first: higher frequencies would leak how the recording
        # was made.
        dataset_rate = min(rate, self.spec.options.get("sample_rate", rate))
        for new_rate in (dataset_rate, model_rate):
            divisor = math.gcd(rate, new_rate)
            wave = resample_poly(wave, new_rate // divisor, rate // divisor)
            rate = new_rate
        return wave

    def extract(self, wave: np.ndarray) -> Tensor:
        """Return the network's input for one window: (1, bands, frames) or (1, samples)."""
        rate = self._extractor.sampling_rate
        wave = np.pad(wave, (0, max(0, round(_MIN_SECONDS * rate) - len(wave))))
        with torch.autocast("cpu", enabled=False):
            inputs = self._extractor(
                wave.astype(np.float32), sampling_rate=rate, padding="longest", return_tensors="pt"
            )
        return inputs[self.network.main_input_name]

    def _prepare(self, decoded: Any) -> Any:
        """Encode and pool one recording. Recordings differ in length, so they are not batched."""
        wave = self.resample(*decoded)
        n_windows = math.ceil(len(wave) / self.window_samples)
        # First and second moments of each layer, weighted by window length.
        totals: dict[int, Tensor] = {}
        for window in np.array_split(wave, n_windows):
            states = self._hidden_states(window)
            for layer, state in select_layers(states).items():
                moments = torch.stack([state[0].mean(0), state[0].square().mean(0)])
                totals[layer] = totals.get(layer, 0) + moments * (len(window) / len(wave))
        return {
            layer: torch.cat([mean, (mean_square - mean.square()).clamp(min=0).sqrt()])
            for layer, (mean, mean_square) in totals.items()
        }

    def _hidden_states(self, wave: np.ndarray) -> list[Tensor]:
        """Return the first layer's input and every layer's output, each (1, frames, width)."""
        values = self.extract(wave).to(self._device)
        if self.network.config.model_type == "whisper":
            return whisper_states(self.network, values)
        return list(self.network(values, output_hidden_states=True).hidden_states)

    def _encode_batch(self, prepared: list[Any]) -> dict[int, Tensor]:
        return {layer: torch.stack([pooled[layer] for pooled in prepared]) for layer in prepared[0]}


def whisper_states(network: Any, frames: Tensor, mask: Tensor | None = None) -> list[Tensor]:
    """Return the hidden states for (rows, bands, frames). `mask` is false at padded frames.

    This runs the layers directly: Whisper's forward() needs 30 s of audio, and padding a short
    clip to that length multiplies its cost.
    """
    hidden, attention_mask = gelu(network.conv1(frames)), None
    if mask is not None:
        hidden = hidden * mask[:, None]
        # The second convolution has a stride of two.
        attention_mask = torch.where(mask[:, None, None, ::2], 0.0, -torch.inf)
    embeddings = gelu(network.conv2(hidden)).mT
    states = [embeddings + network.embed_positions.weight[: embeddings.shape[1]]]
    for layer in network.layers:
        states.append(layer(states[-1], attention_mask))
    return [*states[:-1], network.layer_norm(states[-1])]
