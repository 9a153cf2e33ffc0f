"""Every random draw of a training step, as a function of the seed and the step alone.

A worker takes its slice of the global batch. Any number of workers, and a resumed run,
therefore see the same rows, the same noise and the same replay pairs.
"""

from dataclasses import dataclass

import numpy as np

from recombo.training.augment import jitter_size
from recombo.training.plan import FitPlan


@dataclass(frozen=True)
class Draw:
    rows: np.ndarray
    noise: np.ndarray
    donors: np.ndarray
    # Standard normal numbers for the augmentation, if there is one.
    jitter: np.ndarray


class Batches:
    def __init__(self, plan: FitPlan, row_count: int, rank: int = 0, workers: int = 1) -> None:
        self._plan = plan
        self._row_count = row_count
        # Replay swaps slots within a pair of rows, so a slice never cuts a pair.
        pairs = plan.batch_size // 2
        self._start = 2 * (pairs * rank // workers)
        self._stop = 2 * (pairs * (rank + 1) // workers)
        self._epoch = -1
        self._order = np.empty(0, np.int64)

    def draw(self, step: int) -> Draw:
        size, slots = self._plan.batch_size, self._plan.model.slots
        random = np.random.default_rng([self._plan.seed, 0, step])
        noise = random.standard_normal((size, slots, self._plan.model.slot_size), np.float32)
        # Each pair swaps between one slot and all but one.
        ranks = random.random((size // 2, slots)).argsort(1)
        swapped = (ranks < random.integers(1, slots, (size // 2, 1))).repeat(2, 0)
        donors = np.arange(size)[:, None] ^ swapped
        count = jitter_size(self._plan.model.shape) if self._plan.augment else 0
        jitter = random.standard_normal((size, count), np.float32)
        mine = slice(self._start, self._stop)
        return Draw(self._rows(step)[mine], noise[mine], donors[mine] - self._start, jitter[mine])

    def _rows(self, step: int) -> np.ndarray:
        size = self._plan.batch_size
        # Data smaller than a batch is repeated to fill it.
        length = self._row_count * -(-size // self._row_count)
        epoch, position = divmod(step, length // size)
        if epoch != self._epoch:
            order = np.random.default_rng([self._plan.seed, 1, epoch]).permutation(length)
            self._epoch, self._order = epoch, order % self._row_count
        return self._order[position * size : (position + 1) * size]
