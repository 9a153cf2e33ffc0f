"""Training batches, from rows in memory or streamed from disk, with their random numbers.

Every draw is a function of the seed and the step alone, and a worker takes its slice of the global
batch. So any number of workers, and a resumed run, see the same rows, noise and replay pairs.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample, interpolate

from recombo.data.grid import count_combinations
from recombo.data.kinds.text import PAD
from recombo.data.order import Ranks, level_ranks
from recombo.data.schema import Samples
from recombo.data.shards import Shards
from recombo.data.splitting.folds import Rows
from recombo.training.config import TrainConfig
from recombo.training.optimizer import one_cycle
from recombo.training.sequences import Spans, decoding_spans
from recombo.training.targets import TARGETS

# The warps and the equaliser are random piecewise linear curves, with these numbers of knots.
_KNOTS = {"time": 4, "frequency": 2, "equaliser": 5}
# Standard deviations of the warps, in units of half an axis.
_TIME_WARP_STD = 0.15
_FREQUENCY_WARP_STD = 0.04
# Standard deviations of what is added to the standardised frames.
_EQUALISER_STD = 0.25
_NOISE_STD = 0.2
# Limits on a block: the consecutive steps whose batches go to the device together.
_MAX_BLOCK_VALUES = 1 << 23
_MAX_BLOCK_STEPS = 128


@dataclass(frozen=True)
class Examples:
    """Inputs X (rows, *shape) and targets Y (rows, columns). If Y = X, `targets` has no columns."""

    inputs: np.ndarray
    targets: np.ndarray
    # The order of the levels, for a warm start.
    ranks: Ranks = field(default_factory=dict)

    @classmethod
    def from_samples(cls, samples: Samples, target: str) -> "Examples":
        """Extracts X and Y from `samples`. `target` is a key of `TARGETS`."""
        inputs, targets = np.asarray(samples.inputs), TARGETS[target].values(samples)
        return cls(inputs, targets, level_ranks(samples.schema))

    def __len__(self) -> int:
        return len(self.inputs)


class BatchStream:
    """Shuffled training batches, which depend only on the seed and the step.

    Every worker reads the same window and takes its slice of each batch. So workers take equal
    numbers of steps, however uneven the files and row groups are.
    """

    def __init__(self, source: Examples | Rows, target: str, seed: int, batch_size: int) -> None:
        self._source = source
        self._target = target
        self._seed = seed
        self._batch_size = batch_size
        self._window_count = source.window_count if isinstance(source, Shards) else 1
        window_rows = len(source) // self._window_count
        # Data smaller than a batch is repeated to fill it.
        repeats = math.ceil(batch_size / window_rows)
        self._steps_per_window = window_rows * repeats // batch_size
        self._window_number = -1

    @cached_property
    def sample(self) -> Examples:
        """The rows used to fit the scaler and fill the memory: all, or a sample if streamed."""
        if isinstance(self._source, Examples):
            return self._source
        return Examples.from_samples(self._source.sample(), self._target)

    def label_counts(self) -> Counter[tuple[int, ...]]:
        """The number of rows of each combination of levels, in the whole training set."""
        if isinstance(self._source, Shards) and not self.is_in_memory:
            return count_combinations(self._source.label_blocks())
        return count_combinations([self.sample.targets])

    @property
    def is_in_memory(self) -> bool:
        """Whether `sample` has all the rows."""
        return self._window_count == 1

    def batch(self, step: int, worker_rows: slice) -> Examples:
        """One worker's slice of the global batch of `step`."""
        indices = self.batch_indices(step)[worker_rows]  # This may replace `_window`.
        return Examples(self._window.inputs[indices], self._window.targets[indices])

    def batch_indices(self, step: int) -> np.ndarray:
        """Loads the window of `step`, and returns the global batch as indices into it."""
        window_number, position = divmod(step, self._steps_per_window)
        if window_number != self._window_number:
            self._load_window(window_number)
        start = position * self._batch_size
        return self._order[start : start + self._batch_size]

    def _load_window(self, number: int) -> None:
        """Reads and shuffles a window. `number` keeps counting from one epoch to the next."""
        self._window_number = number
        self._window = self.sample
        if isinstance(self._source, Shards) and not self.is_in_memory:
            epoch, index = divmod(number, self._window_count)
            rng = np.random.default_rng([self._seed, 4, epoch])
            self._window = Examples.from_samples(self._source.window(index, rng), self._target)
        rows = len(self._window)
        repeats = math.ceil(self._steps_per_window * self._batch_size / rows)
        rng = np.random.default_rng([self._seed, 1, number])
        self._order = rng.permutation(rows * repeats) % rows


def augment_frames(frames: Tensor, jitter: Tensor) -> Tensor:
    """Augments `frames` (rows, bands, length) with the `jitter` of a `TrainingBatch`."""
    _, bands, length = frames.shape
    time, frequency, equaliser, noise = jitter.split([*_KNOTS.values(), bands * length], 1)

    def curve(knots: Tensor, points: int) -> Tensor:
        return interpolate(knots[:, None], points, mode="linear", align_corners=True)

    def coordinates(points: int) -> Tensor:
        return torch.linspace(-1, 1, points, device=frames.device)

    x = coordinates(length) + _TIME_WARP_STD * curve(time, length)
    y = coordinates(bands) + _FREQUENCY_WARP_STD * curve(frequency, bands)
    grid = torch.stack(torch.broadcast_tensors(x, y.mT), -1)
    warped = grid_sample(frames[:, None], grid, padding_mode="border", align_corners=True)[:, 0]
    return warped + _EQUALISER_STD * curve(equaliser, bands).mT + _NOISE_STD * noise.view_as(frames)


@dataclass(frozen=True)
class TrainingBatch:
    """One worker's rows and random numbers for one step."""

    inputs: Tensor
    targets: Tensor
    # (rows, *noise_shape): standard normal noise for entropy regularization.
    noise: Tensor
    # (rows, slots): in replay, row i takes its slot k from row donors[i, k].
    donors: Tensor
    # (rows, any): standard normal numbers for augmentation. It has no columns if that is off.
    jitter: Tensor
    # The learning rate, as a fraction of its peak.
    rate_factor: float | Tensor
    # Only for sequences sorted longest first. If None, every row is decoded to the full length.
    spans: Spans | None = None


class Feed:
    """The batch loader for a CPU, which draws with NumPy.

    It loads in two phases, so that a `DeviceFeed`'s second one can be captured in a CUDA graph.
    """

    def __init__(
        self, plan: TrainConfig, stream: BatchStream, rank: int, workers: int, device: torch.device
    ) -> None:
        self._plan = plan
        self._stream = stream
        self._device = device
        # A worker's slice of the global batch never splits a pair, whose slots replay swaps.
        pairs = plan.batch_size // 2
        self._worker_rows = slice(
            2 * (pairs * rank // workers), 2 * (pairs * (rank + 1) // workers)
        )
        self._jitter_size = (
            sum(_KNOTS.values()) + math.prod(plan.model.shape) if plan.augment else 0
        )

    def prepare(self, step: int) -> None:
        """Does the host's work for `step`."""
        plan, rows = self._plan, self._worker_rows
        size, slots = plan.batch_size, plan.model.slots
        rng = np.random.default_rng([plan.seed, 0, step])
        noise = rng.standard_normal((size, *plan.model.noise_shape), np.float32)[rows]
        # Each pair of rows swaps a random subset of its slots: at least one, and never all.
        permutations = rng.random((size // 2, slots)).argsort(1)
        swap_counts = rng.integers(1, max(slots, 2), (size // 2, 1))
        is_swapped = (permutations < swap_counts).repeat(2, 0)
        # The other row of row i's pair is i ^ 1.
        donors = (np.arange(size)[:, None] ^ is_swapped)[rows] - rows.start
        jitter = rng.standard_normal((size, self._jitter_size), np.float32)[rows]
        examples = self._stream.batch(step, rows)
        inputs, targets, spans = examples.inputs, examples.targets, None
        if not TARGETS[plan.model.target].has_slots:
            # Sort sequences longest first and trim the padding, so that less of it is computed.
            lengths = (targets != PAD).sum(1)
            width = (inputs != PAD).sum(1).max()
            order = np.argsort(-lengths, kind="stable")
            inputs, targets, noise = inputs[order, :width], targets[order], noise[order]
            spans = decoding_spans(lengths[order])
        self._batch = TrainingBatch(
            inputs=torch.from_numpy(inputs),
            targets=torch.from_numpy(targets),
            noise=torch.from_numpy(noise),
            donors=torch.from_numpy(donors),
            jitter=torch.from_numpy(jitter),
            rate_factor=one_cycle(step, plan.steps),
            spans=spans,
        )

    def batch(self) -> TrainingBatch:
        """Returns the prepared batch, using only operations that a CUDA graph can replay."""
        return self._batch


class DeviceFeed(Feed):
    """The loader for a GPU. It fills fixed buffers with a block of steps, read by a device cursor.

    Data that fits in memory stays on the device. Streamed data goes through pinned memory, so the
    host reads the next block while the device still works on this one.
    """

    def __init__(
        self, plan: TrainConfig, stream: BatchStream, rank: int, workers: int, device: torch.device
    ) -> None:
        super().__init__(plan, stream, rank, workers, device)
        arrays = (stream.sample.inputs, stream.sample.targets)
        self._device_data: list[Tensor] = []
        if stream.is_in_memory:
            self._device_data = [torch.tensor(array, device=device) for array in arrays]
        row_values = sum(array[0].size for array in arrays)
        row_values += math.prod(plan.model.noise_shape) + self._jitter_size
        steps_that_fit = _MAX_BLOCK_VALUES // (plan.batch_size * row_values)
        self._block_steps = min(max(steps_that_fit, 1), _MAX_BLOCK_STEPS)
        self._generator = torch.Generator(device)
        self._cursor = torch.zeros(1, dtype=torch.long, device=device)
        # One for each field of `TrainingBatch` but `spans`, in order, with a leading axis of steps.
        self._buffers: list[Tensor] = []
        self._next_step = -1

    def prepare(self, step: int) -> None:
        block, position = divmod(step, self._block_steps)
        if position == 0 or step != self._next_step:
            self._load_block(block)
            self._cursor.fill_(position)
        self._next_step = step + 1

    def batch(self) -> TrainingBatch:
        tensors = [buffer.index_select(0, self._cursor)[0] for buffer in self._buffers]
        self._cursor += 1
        return TrainingBatch(*tensors)  # type: ignore[arg-type]

    def _load_block(self, block: int) -> None:
        steps = range(block * self._block_steps, (block + 1) * self._block_steps)
        rates = np.array([one_cycle(step, self._plan.steps) for step in steps], np.float32)
        tensors = [*self._load_examples(steps), *self._draw_random(block), self._to_device(rates)]
        if not self._buffers:
            self._buffers = [torch.empty_like(tensor) for tensor in tensors]
        for buffer, tensor in zip(self._buffers, tensors, strict=True):
            buffer.copy_(tensor)

    def _to_device(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        if self._device.type == "cuda" and array.size:
            tensor = tensor.pin_memory()
        return tensor.to(self._device, non_blocking=True)

    def _load_examples(self, steps: range) -> list[Tensor]:
        """The inputs and the targets of these steps, each (steps, rows, ...)."""
        if self._device_data:
            indices = [self._stream.batch_indices(step)[self._worker_rows] for step in steps]
            device_indices = self._to_device(np.stack(indices))
            return [tensor[device_indices] for tensor in self._device_data]
        batches = [self._stream.batch(step, self._worker_rows) for step in steps]
        inputs = np.stack([batch.inputs for batch in batches])
        targets = np.stack([batch.targets for batch in batches])
        return [self._to_device(inputs), self._to_device(targets)]

    def _draw_random(self, block: int) -> list[Tensor]:
        """Noise, donors and jitter. As on a CPU, they are sliced from the global batch."""
        plan, device, generator = self._plan, self._device, self._generator
        generator.manual_seed(int(np.random.default_rng([plan.seed, 0, block]).integers(1 << 63)))
        slots = plan.model.slots
        rows = (self._block_steps, plan.batch_size)
        pairs = (self._block_steps, plan.batch_size // 2)
        noise = torch.randn((*rows, *plan.model.noise_shape), generator=generator, device=device)
        permutations = torch.rand((*pairs, slots), generator=generator, device=device).argsort(2)
        swap_counts = torch.randint(
            1, max(slots, 2), (*pairs, 1), generator=generator, device=device
        )
        is_swapped = (permutations < swap_counts)[:, :, None].expand(-1, -1, 2, -1).flatten(1, 2)
        donors = torch.arange(plan.batch_size, device=device)[:, None] ^ is_swapped.long()
        donors = donors - self._worker_rows.start
        jitter = torch.randn((*rows, self._jitter_size), generator=generator, device=device)
        return [tensor[:, self._worker_rows] for tensor in (noise, donors, jitter)]
