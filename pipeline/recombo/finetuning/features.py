"""Runs a fine-tuned encoder in micro-batches, and stores it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from recombo.core.errors import RecomboError
from recombo.core.journal import Result, digest_of
from recombo.core.precision import Fp32Attention, without_tf32
from recombo.data.dataset import Originals
from recombo.data.pretrained.base import wrap_encoder_errors
from recombo.data.pretrained.store import to_float16
from recombo.data.pretrained.weights import EncoderSpec
from recombo.finetuning.backbones import Backbone, load_backbone
from recombo.finetuning.plan import RowFile
from recombo.models.network import Weights

_CPU_TOKENS = 2048
_GPU_TOKENS_PER_GIB = 640
# On a CPU, padding costs as much as real tokens. So a row that is shorter than this share of the
# longest starts a new micro-batch, once the current one has enough tokens for efficient matmuls.
_MIN_LENGTH_SHARE = 0.8
_MIN_CPU_TOKENS = 192
# The name of the one layer in a `FeatureStore` of fine-tuned features.
FEATURE_LAYER = "finetuned"


def split_among_workers(lengths: np.ndarray, workers: int) -> list[np.ndarray]:
    """Each worker's indices into `lengths`: rows of similar length, with about the same total.

    Every worker gets at least one row, because DDP waits for a gradient from each.
    """
    remaining, shares = np.argsort(-lengths, kind="stable"), []
    for workers_left in range(workers, 0, -1):
        totals = np.cumsum(lengths[remaining])
        # The rows are sorted, so stopping nearest to an equal share leaves rows for the others.
        count = np.abs(totals * workers_left - totals[-1]).argmin() + 1
        shares.append(remaining[:count])
        remaining = remaining[count:]
    return shares


@dataclass(frozen=True)
class MicroBatcher:
    """Groups rows for a forward and backward pass each. No grouping changes the gradient."""

    device: torch.device
    # Maps a row's length to its number of tokens.
    token_count: Callable[[int], int]
    can_pad: bool
    # None lets the number of tokens decide.
    max_rows: int | None = None

    def split(self, lengths: Sequence[int] | np.ndarray) -> list[list[int]]:
        """Lists of indices into `lengths`, the longest rows first."""
        max_tokens = _CPU_TOKENS
        if self.device.type == "cuda":
            memory = torch.cuda.get_device_properties(self.device).total_memory
            max_tokens = _GPU_TOKENS_PER_GIB * memory >> 30
        groups: list[list[int]] = []
        for index in np.argsort(-np.asarray(lengths), kind="stable").tolist():
            if groups and self._may_join(
                len(groups[-1]), lengths[groups[-1][0]], lengths[index], max_tokens
            ):
                groups[-1].append(index)
            else:
                groups.append([index])
        return groups

    def _may_join(self, rows: int, longest: int, length: int, max_tokens: int) -> bool:
        tokens = self.token_count(int(longest))
        if rows >= (self.max_rows or max_tokens // tokens):
            return False
        if not self.can_pad:
            return length == longest
        is_wasteful = length < _MIN_LENGTH_SHARE * longest and rows * tokens >= _MIN_CPU_TOKENS
        return self.device.type != "cpu" or not is_wasteful

    def pad(self, arrays: Sequence[np.ndarray]) -> tuple[Tensor, Tensor]:
        """Stacks arrays, with zeros after each one's end. Returns the batch and its mask."""
        lengths = torch.tensor(list(map(len, arrays)))
        shape = (len(arrays), int(lengths.max()), *arrays[0].shape[1:])
        dtype = torch.from_numpy(np.zeros(0, arrays[0].dtype)).dtype
        values = torch.empty(shape, dtype=dtype, pin_memory=self.device.type == "cuda")
        for row, array in zip(values.numpy(), arrays, strict=True):
            row[: len(array)] = array
            row[len(array) :] = 0
        return values, torch.arange(shape[1]) < lengths[:, None]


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


@dataclass(frozen=True)
class FinetunedEncoder:
    """A pretrained encoder, and the weights that replace those of its top `layers`."""

    spec: EncoderSpec
    layers: int
    weights: Weights = field(repr=False)

    def stored(self) -> Result:
        return Result(self.weights, {"encoder": asdict(self.spec), "layers": self.layers})

    @classmethod
    def from_stored(cls, stored: Result) -> "FinetunedEncoder":
        return cls(EncoderSpec(**stored.notes["encoder"]), stored.notes["layers"], stored.arrays)

    @cached_property
    def digest(self) -> str:
        return digest_of(Result(self.weights))

    def runner(
        self, device: str, is_cached: bool = False, max_rows: int | None = None
    ) -> BackboneRunner:
        """Loads the network, which computes in the precision of the frozen encoder."""
        backbone = load_backbone(self.spec, self.layers, device, self.weights)
        bf16 = self.spec.options["precision"] == "bf16"
        return BackboneRunner(backbone, bf16, is_cached, max_rows)


def make_row_converter(
    encoder: FinetunedEncoder, is_cached: bool, max_rows: int | None, device: str
) -> Callable[[Originals], list[np.ndarray]]:
    """The function from inputs to what a `RowFile` holds of them."""
    runner = encoder.runner(device, max_rows=max_rows)

    def convert(originals: Originals) -> list[np.ndarray]:
        arrays = runner.to_arrays(originals)
        return runner.frozen_states(arrays) if is_cached else arrays

    return convert


def make_feature_function(
    encoder: FinetunedEncoder, file: RowFile, is_cached: bool, max_rows: int | None, device: str
) -> Callable[[np.ndarray], np.ndarray]:
    """The function from indices of rows in `file` to their features."""
    runner = encoder.runner(device, is_cached, max_rows)

    def compute(indices: np.ndarray) -> np.ndarray:
        with file.open() as read:
            return runner.features(read(indices))

    return compute
