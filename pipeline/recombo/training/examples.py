"""The rows that a fit trains on: all in memory, or streamed a window at a time."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from recombo.data.grid import count_combinations
from recombo.data.schema import Samples
from recombo.data.shards import Shards
from recombo.models.targets import TARGETS


@dataclass(frozen=True)
class Examples:
    """X and Y, and nothing else of the samples. Where Y = X, `targets` has no columns."""

    inputs: np.ndarray
    targets: np.ndarray

    @classmethod
    def of(cls, samples: Samples, target: str) -> "Examples":
        return cls(np.asarray(samples.inputs), TARGETS[target].values(samples))

    def __len__(self) -> int:
        return len(self.inputs)

    def take(self, rows: np.ndarray) -> "Examples":
        return Examples(self.inputs[rows], self.targets[rows])


class Stream:
    """Every worker reads the same window and takes its slice of each batch.

    So workers take equal numbers of steps, however uneven the files and row groups are.
    """

    def __init__(self, source: Examples | Shards, target: str, seed: int, batch_size: int) -> None:
        self._source, self._target, self._seed, self._size = source, target, seed, batch_size
        self._windows = source.window_count if isinstance(source, Shards) else 1
        rows = len(source) // self._windows
        # Data smaller than a batch is repeated to fill it.
        self._steps_a_window = rows * -(-batch_size // rows) // batch_size
        self._turn = -1

    @cached_property
    def sample(self) -> Examples:
        """The rows that scalers and the memory come from."""
        if isinstance(self._source, Examples):
            return self._source
        return Examples.of(self._source.sample(), self._target)

    def label_counts(self) -> Counter[tuple[int, ...]]:
        if isinstance(self._source, Shards) and self._windows > 1:
            return count_combinations(self._source.label_blocks())
        return count_combinations([self.sample.targets])

    @property
    def is_whole(self) -> bool:
        """Whether `sample` has all the rows."""
        return self._windows == 1

    def batch(self, step: int, mine: slice) -> Examples:
        rows = self.rows(step)[mine]
        return self._window.take(rows)

    def rows(self, step: int) -> np.ndarray:
        """Which rows of the step's window make its global batch."""
        turn, position = divmod(step, self._steps_a_window)
        if turn != self._turn:
            self._turn, self._window = turn, self.sample
            if isinstance(self._source, Shards) and self._windows > 1:
                epoch, number = divmod(turn, self._windows)
                random = np.random.default_rng([self._seed, 4, epoch])
                self._window = Examples.of(self._source.window(number, random), self._target)
            rows = len(self._window)
            length = rows * -(-self._steps_a_window * self._size // rows)
            self._order = np.random.default_rng([self._seed, 1, turn]).permutation(length) % rows
        return self._order[position * self._size :][: self._size]
