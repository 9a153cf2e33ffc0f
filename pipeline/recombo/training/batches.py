"""Every random draw of a training step, as a function of the seed and the step alone.

A worker takes its slice of the global batch. Any number of workers, and a resumed run,
therefore see the same rows, the same noise and the same replay pairs.
"""

from dataclasses import dataclass

import numpy as np

from recombo.training.augment import jitter_size
from recombo.training.examples import Examples, Stream
from recombo.training.plan import FitPlan


@dataclass(frozen=True)
class Draw:
    examples: Examples
    noise: np.ndarray
    donors: np.ndarray
    # Standard normal numbers for the augmentation, if there is one.
    jitter: np.ndarray


def share_of(size: int, rank: int, workers: int) -> slice:
    """Replay swaps slots within a pair of rows, so a slice never cuts a pair."""
    return slice(*(2 * (size // 2 * edge // workers) for edge in (rank, rank + 1)))


def draw(plan: FitPlan, stream: Stream, step: int, rank: int = 0, workers: int = 1) -> Draw:
    size, slots = plan.batch_size, plan.model.slots
    mine = share_of(size, rank, workers)
    random = np.random.default_rng([plan.seed, 0, step])
    noise = random.standard_normal((size, *plan.model.noise_shape), np.float32)
    # Each pair swaps between one slot and all but one.
    ranks = random.random((size // 2, slots)).argsort(1)
    swapped = (ranks < random.integers(1, slots, (size // 2, 1))).repeat(2, 0)
    donors = np.arange(size)[:, None] ^ swapped
    count = jitter_size(plan.model.shape) if plan.augment else 0
    jitter = random.standard_normal((size, count), np.float32)
    return Draw(stream.batch(step, mine), noise[mine], donors[mine] - mine.start, jitter[mine])
