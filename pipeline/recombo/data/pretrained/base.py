"""What every pretrained encoder does: rows in, pooled features of a few depths out."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from recombo.core.errors import RecomboError
from recombo.data.dataset import Originals
from recombo.data.pretrained.weights import EncoderSpec, fetch

# Early layers keep style, voice and colour, and late ones meaning.
DEPTHS = (1 / 6, 1 / 2, 3 / 4, 1)
# A row of features for each input, by the number of the layer that gave them.
Features = dict[str, np.ndarray]


class Encoder:
    # What `embed.model: auto` means.
    default: ClassVar[str]
    # The files that it may have beside the weights.
    files: ClassVar[tuple[str, ...]] = ("preprocessor_config.json",)
    # The name of the tensor that a network of this kind takes.
    takes: ClassVar[tuple[str, ...]]
    # The options of the inputs' conversion that it follows too.
    shared_options: ClassVar[tuple[str, ...]] = ()
    # Rows that an actor gets at a time.
    chunk_rows: ClassVar[int] = 64

    def __init__(self, spec: EncoderSpec, device: str = "cpu", bf16: bool = False) -> None:
        from transformers import AutoModel
        from transformers.utils import logging

        self.spec, self._device, self._bf16 = spec, torch.device(device), bf16
        folder = fetch(spec.name, spec.revision, self.files)[0]
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        with explained(spec.name):
            whole, loading = AutoModel.from_pretrained(
                folder,
                use_safetensors=True,
                trust_remote_code=False,
                dtype=torch.float32,
                output_loading_info=True,
            )
            # Transformers fills them in at random. A few, such as a pooler's, are never used.
            if len(loading["missing_keys"]) > len(whole.state_dict()) / 4:
                raise ValueError("its weights are not those of the network in its config.json")
            self.network = self._part_of(whole).eval().requires_grad_(False).to(device)
            if self.network.main_input_name not in self.takes:
                raise ValueError(f"it takes {self.network.main_input_name}, not {spec.kind} inputs")
            self._load_preprocessing(folder)
        for layer in self.network.modules() if bf16 else ():
            if isinstance(layer, nn.Linear):
                layer.bfloat16()

    @classmethod
    def options_for(cls, folder: Path, originals: Originals) -> dict[str, Any]:
        """Whatever is settled from the training inputs."""
        return {}

    def _part_of(self, whole: Any) -> Any:
        return whole.get_encoder() if whole.config.is_encoder_decoder else whole

    def _load_preprocessing(self, folder: Path) -> None:
        raise NotImplementedError

    def _pooled(self, decoded: list[Any]) -> dict[int, Tensor]:
        raise NotImplementedError

    def __call__(self, originals: Sequence[Callable[[], Any]]) -> Features:
        parts = []
        for at in range(0, len(originals), self.chunk_rows):
            rows = range(at, min(at + self.chunk_rows, len(originals)))
            with (
                explained(self.spec.name),
                torch.inference_mode(),
                torch.autocast(self._device.type, torch.bfloat16, self._bf16),
            ):
                parts.append(self._pooled([self._prepared(originals[row]()) for row in rows]))
        return {
            str(layer): torch.cat([part[layer] for part in parts]).float().cpu().numpy()
            for layer in parts[0]
        }

    def _prepared(self, decoded: Any) -> Any:
        """Called on each input as it is decoded, so that only one is ever held at full size."""
        return decoded


def kept_layers(states: Sequence[Tensor]) -> dict[int, Tensor]:
    """`states` starts with the input to the first layer."""
    last = len(states) - 1
    return {n: states[n].float() for n in sorted({max(1, round(d * last)) for d in DEPTHS})}


@contextmanager
def explained(name: str) -> Iterator[None]:
    try:
        yield
    except RecomboError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:240]
        raise RecomboError(
            f"Cannot use {name} as an encoder: {cause}. Name another in embed.model; one that "
            "needs code of its own is never run."
        ) from error
