"""Recordings of any length through Whisper's encoder, or one that reads the wave itself."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import gelu

from recombo.data.pretrained.base import Encoder, kept_layers

_WINDOW_SECONDS, _LEAST_SECONDS = 30, 0.1


class SpeechEncoder(Encoder):
    """The mean and the deviation over a recording's own frames."""

    default = "openai/whisper-base"
    takes = ("input_features", "input_values")
    shared_options = ("sample_rate",)

    def _load_preprocessing(self, folder: Path) -> None:
        from transformers import AutoFeatureExtractor

        self._extractor = AutoFeatureExtractor.from_pretrained(folder, trust_remote_code=False)

    def _prepared(self, decoded: Any) -> Any:
        from scipy.signal import resample_poly

        (wave, rate), wanted = decoded, self._extractor.sampling_rate
        # What lies above the set's lowest rate would tell how a recording was made.
        for target in (min(rate, self.spec.options.get("sample_rate", rate)), wanted):
            common = math.gcd(rate, target)
            wave, rate = resample_poly(wave, target // common, rate // common), target
        wave = np.pad(wave, (0, max(0, round(_LEAST_SECONDS * wanted) - len(wave))))
        totals: dict[int, Tensor] = {}
        for window in np.array_split(wave, -(-len(wave) // (_WINDOW_SECONDS * wanted))):
            for layer, state in kept_layers(self._states(window.astype(np.float32))).items():
                moments = torch.stack([state[0].mean(0), state[0].square().mean(0)])
                totals[layer] = totals.get(layer, 0) + moments * (len(window) / len(wave))
        return {
            layer: torch.cat([mean, (square - mean.square()).clamp(min=0).sqrt()])
            for layer, (mean, square) in totals.items()
        }

    def _states(self, wave: np.ndarray) -> list[Tensor]:
        network, rate = self.network, self._extractor.sampling_rate
        with torch.autocast("cpu", enabled=False):
            given = self._extractor(
                wave, sampling_rate=rate, padding="longest", return_tensors="pt"
            )
        values = given[network.main_input_name].to(self._device)
        if network.config.model_type != "whisper":
            return list(network(values, output_hidden_states=True).hidden_states)
        # Whisper's own forward insists on 30 s, which costs a short clip many times its due.
        flow = gelu(network.conv2(gelu(network.conv1(values)))).mT
        states = [flow + network.embed_positions.weight[: flow.shape[1]]]
        for layer in network.layers:
            states.append(layer(states[-1], None))
        return [*states[:-1], network.layer_norm(states[-1])]

    def _pooled(self, decoded: list[Any]) -> dict[int, Tensor]:
        return {layer: torch.stack([own[layer] for own in decoded]) for layer in decoded[0]}
