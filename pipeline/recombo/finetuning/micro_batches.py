"""Splits a batch among workers and into micro-batches, by length, to limit memory and padding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

_CPU_TOKENS = 2048
_GPU_TOKENS_PER_GIB = 640
# On a CPU, padding costs as much as real tokens. So a row that is shorter than this share of the
# longest starts a new micro-batch, once the current one has enough tokens for efficient matmuls.
_MIN_LENGTH_SHARE = 0.8
_MIN_CPU_TOKENS = 192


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
