"""Runs a fine-tuned encoder in micro-batches, and keeps its rows in a file."""

import hashlib
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from recombo.core.errors import RecomboError
from recombo.core.precision import Fp32Attention, without_tf32
from recombo.core.serialization import Storable, digest_of
from recombo.core.storage import Storage
from recombo.data.pretrained.base import wrap_encoder_errors
from recombo.data.pretrained.store import to_float16
from recombo.data.pretrained.weights import EncoderSpec
from recombo.data.schema import Originals
from recombo.training.architectures import Weights
from recombo.training.finetuning.backbones import Backbone, load_backbone

_CPU_TOKENS = 2048
_GPU_TOKENS_PER_GIB = 640
# On a CPU, padding costs as much as real tokens. So a row that is shorter than this share of the
# longest starts a new micro-batch, once the current one has enough tokens for efficient matmuls.
_MIN_LENGTH_SHARE = 0.8
_MIN_CPU_TOKENS = 192
# The name of the one layer in a `FeatureStore` of fine-tuned features.
FEATURE_LAYER = "finetuned"

ReadRows = Callable[[Sequence[int] | np.ndarray], list[np.ndarray]]


@dataclass(frozen=True)
class RowFile:
    """A reference to arrays of shape (length, *item_shape), which lie end to end in a file.

    It is small enough to send to any worker, and its repr identifies the file's contents.
    """

    location: Storage = field(repr=False)
    lengths: np.ndarray = field(repr=False)
    item_shape: tuple[int, ...]
    dtype: str
    digest: str

    @classmethod
    def write(cls, folder: Storage, arrays: Iterable[np.ndarray]) -> "RowFile":
        """Writes one or more arrays into `folder`, holding only one in memory at a time."""
        lengths, digest = [], hashlib.sha256()
        with tempfile.NamedTemporaryFile() as file:
            for array in arrays:
                content = array.tobytes()
                file.write(content)
                digest.update(content)
                lengths.append(len(array))
            file.flush()
            (folder / "rows").write(Path(file.name))
        digest.update(np.array(lengths).tobytes())
        index = (np.array(lengths, np.int32), array.shape[1:], array.dtype.name, digest.hexdigest())
        # The index is written last, so it marks a complete file.
        (folder / "index").save(index)
        return cls(folder / "rows", *index)

    @classmethod
    def find(cls, folder: Storage) -> "RowFile | None":
        """The file that an earlier run wrote into `folder`, if it is complete."""
        if not ((index := (folder / "index").load()) and (folder / "rows").exists()):
            return None
        lengths, item_shape, dtype, digest = index
        return cls(folder / "rows", lengths, tuple(item_shape), dtype, digest)

    @contextmanager
    def open(self) -> Iterator[ReadRows]:
        """Yields a function that reads rows by index. Any thread may call it."""
        item_bytes = math.prod(self.item_shape) * np.dtype(self.dtype).itemsize
        offsets = item_bytes * np.concatenate([[0], np.cumsum(self.lengths, dtype=np.int64)])

        def read_row(row: int) -> np.ndarray:
            start, end = offsets[row : row + 2].tolist()
            values = np.frombuffer(file.read_at(end - start, start), self.dtype)
            return values.reshape(self.lengths[row], *self.item_shape)

        with (
            self.location.open_filesystem() as (filesystem, path),
            filesystem.open_input_file(path) as file,
        ):
            yield lambda rows: list(map(read_row, rows))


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


class BackboneRunner:
    """Runs a backbone in padded micro-batches, in the given precision.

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
        self._token_count = int if is_cached else backbone.token_count
        # The most rows in a micro-batch. None lets the number of tokens decide.
        self._max_rows = max_rows
        self._max_tokens = _CPU_TOKENS
        if self.device.type == "cuda":
            memory = torch.cuda.get_device_properties(self.device).total_memory
            self._max_tokens = _GPU_TOKENS_PER_GIB * memory >> 30

    def micro_batches(self, lengths: Sequence[int] | np.ndarray) -> list[list[int]]:
        """Lists of indices into `lengths`, the longest first. No grouping changes the gradient."""
        groups: list[list[int]] = []
        for index in np.argsort(-np.asarray(lengths), kind="stable").tolist():
            if groups and self._may_join(len(groups[-1]), lengths[groups[-1][0]], lengths[index]):
                groups[-1].append(index)
            else:
                groups.append([index])
        return groups

    def _may_join(self, rows: int, longest: int, length: int) -> bool:
        tokens = self._token_count(int(longest))
        if rows >= (self._max_rows or self._max_tokens // tokens):
            return False
        if not self.backbone.can_pad:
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
        for group in self.micro_batches(list(map(len, arrays))):
            batch = self.pad([arrays[index] for index in group])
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
class FinetunedEncoder(Storable):
    """A pretrained encoder, and the weights that replace those of its top `layers`."""

    spec: EncoderSpec
    layers: int
    weights: Weights = field(repr=False)

    @cached_property
    def digest(self) -> str:
        return digest_of(self.weights)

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
