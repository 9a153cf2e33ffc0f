"""Runs a backbone without gradients: for the features of rows, or to fill a `RowFile`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from recombo.core.errors import RecomboError
from recombo.core.precision import Fp32Attention, without_tf32
from recombo.data.dataset import Originals
from recombo.data.pretrained.base import wrap_encoder_errors
from recombo.data.pretrained.store import to_float16
from recombo.finetuning.backbone import Backbone
from recombo.finetuning.micro_batches import MicroBatcher


class BackboneRunner:
    """A backbone with its device, its precision and its way to form micro-batches.

    With `is_cached`, it reads the frozen layers' output instead of the inputs.
    """

    def __init__(
        self,
        backbone: Backbone,
        bf16: bool = False,
        is_cached: bool = False,
        max_rows: int | None = None,
    ) -> None:
        self.backbone = backbone
        self.device = next(backbone.parameters()).device
        self._bf16 = bf16
        self._forward = backbone.forward_from_states if is_cached else backbone
        window = backbone.state_length(backbone.window) if is_cached else None
        self._window = window or backbone.window
        if is_cached:
            backbone.drop_frozen_layers()
        token_count = int if is_cached else backbone.token_count
        self.batcher = MicroBatcher(self.device, token_count, backbone.can_pad, max_rows)

    def forward(self, values: Tensor, mask: Tensor) -> Tensor:
        """The features of a padded batch on the device. A long row gets its windows' mean."""
        if values.shape[1] <= self._window:
            return self._forward_window(values, mask)
        parts, indices = [], []
        for start in range(0, values.shape[1], self._window):
            rows = mask[:, start].nonzero()[:, 0]
            window = [tensor[rows, start : start + self._window] for tensor in (values, mask)]
            # Gradient checkpointing keeps only one window's activations in memory.
            features = checkpoint(self._forward_window, *window, use_reentrant=False)
            parts.append(features * window[1].sum(1, keepdim=True))
            indices.append(rows)
        totals = torch.zeros_like(parts[0]).index_add(0, torch.cat(indices), torch.cat(parts))
        return totals / mask.sum(1, keepdim=True)

    def _forward_window(self, values: Tensor, mask: Tensor) -> Tensor:
        attention = Fp32Attention() if self._bf16 and self.device.type == "cpu" else nullcontext()
        with torch.autocast(self.device.type, torch.bfloat16, self._bf16), attention:
            return self._forward(values, mask)

    def features(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        """The features of one or more rows, as float16 (rows, features)."""
        return to_float16(np.stack(self._run(self.forward, arrays)))

    def frozen_states(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Each row's hidden states after the frozen layers, as float16 (length, width)."""
        windows = [np.split(row, range(self._window, len(row), self._window)) for row in arrays]
        states = iter(self._run(self.backbone.frozen_states, list(chain(*windows))))
        return [to_float16(np.concatenate(list(islice(states, len(row))))) for row in windows]

    def to_arrays(self, originals: Originals) -> list[np.ndarray]:
        """Decodes the inputs, one at a time, and converts them to what the backbone reads."""
        with wrap_encoder_errors(self.backbone.encoder.spec.name):
            return [self.backbone.to_array(originals[row]()) for row in range(len(originals))]

    def _run(
        self, function: Callable[[Tensor, Tensor], Any], arrays: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        outputs = {}
        for group in self.batcher.split(list(map(len, arrays))):
            batch = self.batcher.pad([arrays[index] for index in group])
            with (
                wrap_encoder_errors(self.backbone.encoder.spec.name),
                explain_out_of_memory(len(group)),
                torch.no_grad(),
                without_tf32(),
                torch.autocast(self.device.type, torch.bfloat16, self._bf16),
            ):
                rows = function(*(tensor.to(self.device) for tensor in batch))
            for index, row in zip(group, rows, strict=True):
                outputs[index] = row.float().cpu().numpy()
        return [outputs[index] for index in range(len(arrays))]


@contextmanager
def explain_out_of_memory(rows: int) -> Iterator[None]:
    """Turns a failed allocation into a message that names the settings to change."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        # PyTorch raises a plain RuntimeError when a CPU's memory runs out.
        is_typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
        if not is_typed and "can't allocate memory" not in str(error):
            raise
        raise RecomboError(
            f"Fine-tuning ran out of memory at {rows} row(s) at a time. Lower "
            "finetune.micro_batch_size, which does not change the result, or set model.finetune "
            "to a smaller number of layers. Then run again: a study keeps its finished work."
        ) from error
