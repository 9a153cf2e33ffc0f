"""Gives each fit its own PyTorch random numbers, for weight initialisation and dropout."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def seeded_cpu(seed: int) -> Iterator[None]:
    """Seeds the CPU's default generator for the block, then restores the caller's state."""
    generator = torch.default_generator
    caller_state = generator.get_state()
    # Not `torch.manual_seed`, which also reseeds every GPU.
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(caller_state)


class StepRandomState:
    """Makes a step's random numbers depend only on the seed, the step and the worker's rank.

    Fits can then take turns, or resume from a checkpoint, and end as they would have alone.
    """

    def __init__(self, seed: int, rank: int, device: torch.device) -> None:
        self._first_seed = int(np.random.default_rng([seed, 8, rank]).integers(1 << 62))
        self._cuda_generator = None
        if device.type == "cuda":
            index = torch.cuda.current_device() if device.index is None else device.index
            self._cuda_generator = torch.Generator(torch.device("cuda", index))

    @contextmanager
    def at_step(self, step: int) -> Iterator[None]:
        """Within the block, PyTorch's default generators give this step's random numbers."""
        with seeded_cpu(self._first_seed + step), self._seeded_gpu(self._first_seed + step):
            yield

    @contextmanager
    def _seeded_gpu(self, seed: int) -> Iterator[None]:
        if self._cuda_generator is None:
            yield
            return
        default = torch.cuda.default_generators[self._cuda_generator.device.index]
        caller_state = default.graphsafe_get_state()
        # A CUDA graph keeps the generator state that it was captured with, so each fit swaps in
        # its own. Graphs on different streams would race for a shared one.
        default.graphsafe_set_state(self._cuda_generator.manual_seed(seed))
        try:
            yield
        finally:
            default.graphsafe_set_state(caller_state)
