"""Hands each step its batch as tensors: drawn by NumPy for a CPU, and on the device otherwise."""

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from recombo.data.tokens import PAD
from recombo.models.optimizer import one_cycle
from recombo.models.sequence import Spans, spans
from recombo.models.targets import TARGETS
from recombo.training.augment import jitter_size
from recombo.training.batches import draw, share_of
from recombo.training.examples import Stream
from recombo.training.plan import FitPlan

_BLOCK_VALUES, _MOST_BLOCK_STEPS = 1 << 23, 128


@dataclass(frozen=True)
class Batch:
    inputs: Tensor
    targets: Tensor
    noise: Tensor
    donors: Tensor
    jitter: Tensor
    learning_rate: float | Tensor
    # Of sequences in falling order of length. Without them, every row takes every step.
    spans: Spans | None = None


class Feed(Protocol):
    def prepare(self, step: int) -> None:
        """The host's part."""

    def batch(self) -> Batch:
        """The device's part, which a graph may replay."""


def learning_rate(plan: FitPlan, step: int) -> float:
    return plan.learning_rate * one_cycle((step + 0.5) / plan.steps)


class HostFeed:
    def __init__(self, plan: FitPlan, stream: Stream, rank: int, workers: int) -> None:
        self._plan, self._stream, self._place = plan, stream, (rank, workers)

    def prepare(self, step: int) -> None:
        drawn, runs = draw(self._plan, self._stream, step, *self._place), None
        inputs, targets, noise = drawn.examples.inputs, drawn.examples.targets, drawn.noise
        if not TARGETS[self._plan.model.target].has_slots:
            lengths, width = (targets != PAD).sum(1), (inputs != PAD).sum(1).max()
            order = np.argsort(-lengths, kind="stable")
            inputs, targets, noise = inputs[order, :width], targets[order], noise[order]
            runs = spans(lengths[order])
        arrays = (inputs, targets, noise, drawn.donors, drawn.jitter)
        self._batch = Batch(*map(torch.from_numpy, arrays), learning_rate(self._plan, step), runs)  # type: ignore[call-arg, arg-type]

    def batch(self) -> Batch:
        return self._batch


class DeviceFeed:
    """Fills fixed buffers for a block of steps at once. A cursor on the device walks through them.

    Rows that are not streamed stay on the device. Streamed ones come from pinned memory, so the
    host reads the next block while the device still works on this one.
    """

    def __init__(
        self, plan: FitPlan, stream: Stream, rank: int, workers: int, device: torch.device
    ) -> None:
        self._plan, self._stream, self._device = plan, stream, device
        self._mine = share_of(plan.batch_size, rank, workers)
        rows = (stream.sample.inputs, stream.sample.targets)
        self._resident = [torch.tensor(own, device=device) for own in rows if stream.is_whole]
        self._jitter_size = jitter_size(plan.model.shape) if plan.augment else 0
        values = sum(own[0].size for own in rows) + math.prod(plan.model.noise_shape)
        fitting = _BLOCK_VALUES // (plan.batch_size * (values + self._jitter_size))
        self._length = min(max(fitting, 1), _MOST_BLOCK_STEPS)
        self._random = torch.Generator(device)
        self._cursor = torch.zeros(1, dtype=torch.long, device=device)
        self._buffers: list[Tensor] = []
        self._expected = -1

    def prepare(self, step: int) -> None:
        block, position = divmod(step, self._length)
        if position == 0 or step != self._expected:
            steps = range(step - position, step - position + self._length)
            rates = np.array([learning_rate(self._plan, own) for own in steps], np.float32)
            filled = [*self._rows(steps), *self._draws(block), self._sent(rates)]
            self._buffers = self._buffers or [torch.empty_like(own) for own in filled]
            for buffer, own in zip(self._buffers, filled, strict=True):
                buffer.copy_(own)
            self._cursor.fill_(position)
        self._expected = step + 1

    def batch(self) -> Batch:
        tensors = [buffer.index_select(0, self._cursor)[0] for buffer in self._buffers]
        self._cursor += 1
        return Batch(*tensors)  # type: ignore[arg-type]

    def _sent(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        pinned = tensor.pin_memory() if self._device.type == "cuda" and array.size else tensor
        return pinned.to(self._device, non_blocking=True)

    def _rows(self, steps: range) -> list[Tensor]:
        if self._resident:
            chosen = self._sent(np.stack([self._stream.rows(step)[self._mine] for step in steps]))
            return [own[chosen] for own in self._resident]
        batches = [self._stream.batch(step, self._mine) for step in steps]
        inputs, targets = [own.inputs for own in batches], [own.targets for own in batches]
        return [self._sent(np.stack(inputs)), self._sent(np.stack(targets))]

    def _draws(self, block: int) -> list[Tensor]:
        """As `batches.draw` makes them: for the global batch, of which this worker has a slice."""
        plan, device, random = self._plan, self._device, self._random
        random.manual_seed(int(np.random.default_rng([plan.seed, 0, block]).integers(1 << 63)))
        size, slots = plan.batch_size, plan.model.slots
        rows, pairs = (self._length, size), (self._length, size // 2)
        noise = torch.randn((*rows, *plan.model.noise_shape), generator=random, device=device)
        ranks = torch.rand((*pairs, slots), generator=random, device=device).argsort(2)
        counts = torch.randint(1, slots, (*pairs, 1), generator=random, device=device)
        swapped = (ranks < counts)[:, :, None].expand(-1, -1, 2, -1).flatten(1, 2)
        donors = (torch.arange(size, device=device)[:, None] ^ swapped.long()) - self._mine.start
        jitter = torch.randn((*rows, self._jitter_size), generator=random, device=device)
        return [own[:, self._mine] for own in (noise, donors, jitter)]


def feed_for(plan: FitPlan, stream: Stream, rank: int, workers: int, device: torch.device) -> Feed:
    if device.type == "cpu":
        return HostFeed(plan, stream, rank, workers)
    return DeviceFeed(plan, stream, rank, workers, device)
