"""Batch loaders. Random numbers come from NumPy on a CPU, and are drawn on the device on a GPU.

Every draw is a function of the seed and the step alone, and a worker takes its slice of the global
batch. So any number of workers, and a resumed run, see the same rows, noise and replay pairs.
"""

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample, interpolate

from recombo.data.tokens import PAD
from recombo.models.optimizer import one_cycle
from recombo.models.sequence import Spans, decoding_spans
from recombo.models.targets import TARGETS
from recombo.training.examples import BatchStream, Examples
from recombo.training.plan import FitPlan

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


def jitter_size(shape: tuple[int, ...]) -> int:
    """How many random numbers `augment_frames` needs for one row of this shape."""
    return sum(_KNOTS.values()) + math.prod(shape)


def augment_frames(frames: Tensor, jitter: Tensor) -> Tensor:
    """Augments `frames` (rows, bands, length) with standard normal `jitter` (rows, jitter_size)."""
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
class Draw:
    """One worker's rows and random numbers for one step."""

    examples: Examples
    # (rows, *noise_shape): standard normal noise for entropy regularization.
    noise: np.ndarray
    # (rows, slots): in replay, row i takes its slot k from row donors[i, k].
    donors: np.ndarray
    # (rows, jitter_size): standard normal numbers for augmentation. No columns if that is off.
    jitter: np.ndarray


def worker_slice(batch_size: int, rank: int, workers: int) -> slice:
    """A worker's rows of the global batch. It never splits a pair, whose slots replay swaps."""
    pairs = batch_size // 2
    return slice(2 * (pairs * rank // workers), 2 * (pairs * (rank + 1) // workers))


def draw(plan: FitPlan, stream: BatchStream, step: int, rank: int = 0, workers: int = 1) -> Draw:
    """Samples the global batch of `step` with NumPy, and returns this worker's slice."""
    size = plan.batch_size
    slots = plan.model.slots
    rng = np.random.default_rng([plan.seed, 0, step])
    noise = rng.standard_normal((size, *plan.model.noise_shape), np.float32)
    # Each pair of rows swaps a random subset of its slots: at least one, and never all.
    permutations = rng.random((size // 2, slots)).argsort(1)
    swap_counts = rng.integers(1, slots, (size // 2, 1))
    is_swapped = (permutations < swap_counts).repeat(2, 0)
    # The other row of row i's pair is i ^ 1.
    donors = np.arange(size)[:, None] ^ is_swapped
    jitter_columns = jitter_size(plan.model.shape) if plan.augment else 0
    jitter = rng.standard_normal((size, jitter_columns), np.float32)
    rows = worker_slice(size, rank, workers)
    return Draw(stream.batch(step, rows), noise[rows], donors[rows] - rows.start, jitter[rows])


@dataclass(frozen=True)
class Batch:
    """Everything that one training step reads. `batches.Draw` gives the shapes."""

    inputs: Tensor
    targets: Tensor
    noise: Tensor
    donors: Tensor
    jitter: Tensor
    learning_rate: float | Tensor
    # Only for sequences sorted longest first. If None, every row is decoded to the full length.
    spans: Spans | None = None


class Feed(Protocol):
    """A batch loader, in two phases so that the second can be captured in a CUDA graph."""

    def prepare(self, step: int) -> None:
        """Does the host's work for `step`."""

    def batch(self) -> Batch:
        """Returns the prepared batch, using only operations that a CUDA graph can replay."""


def learning_rate(plan: FitPlan, step: int) -> float:
    return plan.learning_rate * one_cycle((step + 0.5) / plan.steps)


class HostFeed:
    """The loader for a CPU, which draws each batch with NumPy."""

    def __init__(self, plan: FitPlan, stream: BatchStream, rank: int, workers: int) -> None:
        self._plan = plan
        self._stream = stream
        self._rank = rank
        self._workers = workers

    def prepare(self, step: int) -> None:
        arrays = draw(self._plan, self._stream, step, self._rank, self._workers)
        inputs, targets, noise = arrays.examples.inputs, arrays.examples.targets, arrays.noise
        spans = None
        if not TARGETS[self._plan.model.target].has_slots:
            # Sort sequences longest first and trim the padding, so that less of it is computed.
            lengths = (targets != PAD).sum(1)
            width = (inputs != PAD).sum(1).max()
            order = np.argsort(-lengths, kind="stable")
            inputs, targets, noise = inputs[order, :width], targets[order], noise[order]
            spans = decoding_spans(lengths[order])
        self._batch = Batch(
            inputs=torch.from_numpy(inputs),
            targets=torch.from_numpy(targets),
            noise=torch.from_numpy(noise),
            donors=torch.from_numpy(arrays.donors),
            jitter=torch.from_numpy(arrays.jitter),
            learning_rate=learning_rate(self._plan, step),
            spans=spans,
        )

    def batch(self) -> Batch:
        return self._batch


class DeviceFeed:
    """The loader for a GPU. It fills fixed buffers with a block of steps, read by a device cursor.

    Data that fits in memory stays on the device. Streamed data goes through pinned memory, so the
    host reads the next block while the device still works on this one.
    """

    def __init__(
        self, plan: FitPlan, stream: BatchStream, rank: int, workers: int, device: torch.device
    ) -> None:
        self._plan = plan
        self._stream = stream
        self._device = device
        self._worker_rows = worker_slice(plan.batch_size, rank, workers)
        arrays = (stream.sample.inputs, stream.sample.targets)
        self._device_data: list[Tensor] = []
        if stream.is_in_memory:
            self._device_data = [torch.tensor(array, device=device) for array in arrays]
        self._jitter_size = jitter_size(plan.model.shape) if plan.augment else 0
        row_values = sum(array[0].size for array in arrays)
        row_values += math.prod(plan.model.noise_shape) + self._jitter_size
        steps_that_fit = _MAX_BLOCK_VALUES // (plan.batch_size * row_values)
        self._block_steps = min(max(steps_that_fit, 1), _MAX_BLOCK_STEPS)
        self._generator = torch.Generator(device)
        self._cursor = torch.zeros(1, dtype=torch.long, device=device)
        # One for each field of `Batch` but `spans`, in order, with a leading axis of steps.
        self._buffers: list[Tensor] = []
        self._next_step = -1

    def prepare(self, step: int) -> None:
        block, position = divmod(step, self._block_steps)
        if position == 0 or step != self._next_step:
            self._load_block(block)
            self._cursor.fill_(position)
        self._next_step = step + 1

    def batch(self) -> Batch:
        tensors = [buffer.index_select(0, self._cursor)[0] for buffer in self._buffers]
        self._cursor += 1
        return Batch(*tensors)  # type: ignore[arg-type]

    def _load_block(self, block: int) -> None:
        steps = range(block * self._block_steps, (block + 1) * self._block_steps)
        rates = np.array([learning_rate(self._plan, step) for step in steps], np.float32)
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
        """Noise, donors and jitter. As in `batches.draw`, they are sliced from the global batch."""
        plan, device, generator = self._plan, self._device, self._generator
        generator.manual_seed(int(np.random.default_rng([plan.seed, 0, block]).integers(1 << 63)))
        slots = plan.model.slots
        rows = (self._block_steps, plan.batch_size)
        pairs = (self._block_steps, plan.batch_size // 2)
        noise = torch.randn((*rows, *plan.model.noise_shape), generator=generator, device=device)
        permutations = torch.rand((*pairs, slots), generator=generator, device=device).argsort(2)
        swap_counts = torch.randint(1, slots, (*pairs, 1), generator=generator, device=device)
        is_swapped = (permutations < swap_counts)[:, :, None].expand(-1, -1, 2, -1).flatten(1, 2)
        donors = torch.arange(plan.batch_size, device=device)[:, None] ^ is_swapped.long()
        donors = donors - self._worker_rows.start
        jitter = torch.randn((*rows, self._jitter_size), generator=generator, device=device)
        return [tensor[:, self._worker_rows] for tensor in (noise, donors, jitter)]


def build_feed(
    plan: FitPlan, stream: BatchStream, rank: int, workers: int, device: torch.device
) -> Feed:
    if device.type == "cpu":
        return HostFeed(plan, stream, rank, workers)
    return DeviceFeed(plan, stream, rank, workers, device)
