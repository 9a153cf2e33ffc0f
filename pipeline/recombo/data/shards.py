"""Some splits as one set of rows, read whole if it is small and a window at a time if not."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import numpy as np

from recombo.data import parquet
from recombo.data.schema import EXTRAS, SPLITS, Samples, Schema

MEMORY_MIB = 256
# A row's id, sources and labels, beside its values.
_ROW_OVERHEAD = 128
# A window takes this share of the memory, since decoding and joining copy it.
_WINDOW_SHARE = 1 / 8
_SHARD_ROWS = 4000


# With the unused rows that a refit takes too, each as it was read and as features.
@lru_cache(maxsize=2 * (len(SPLITS) + len(EXTRAS) + 1))
def _whole_split(file: parquet.Source, _hash: str) -> Samples:
    """A process reads each split of a repeat once, however many fits use it."""
    return parquet.read_samples(file)


@dataclass(frozen=True)
class Shards:
    """Small enough to send to any worker. Its repr names the contents, not where they lie."""

    files: tuple[parquet.Source, ...] = field(repr=False)
    hashes: tuple[str, ...]
    memory_mib: int = MEMORY_MIB

    @cached_property
    def schema(self) -> Schema:
        return parquet.read_schema(self.files[0])

    @cached_property
    def _sizes(self) -> list[list[int]]:
        return [parquet.group_sizes(file) for file in self.files]

    def __len__(self) -> int:
        return sum(map(sum, self._sizes))

    @property
    def window_count(self) -> int:
        """One, if all the rows fit in memory."""
        specs = filter(None, (self.schema.input, self.schema.target))
        row = sum(math.prod(spec.shape) * np.dtype(spec.dtype).itemsize for spec in specs)
        share = len(self) * (row + _ROW_OVERHEAD) / (self.memory_mib << 20)
        groups = sum(size > 0 for sizes in self._sizes for size in sizes)
        return 1 if share <= 1 else min(groups, math.ceil(share / _WINDOW_SHARE))

    def window(self, number: int, random: np.random.Generator) -> Samples:
        """Row groups are shuffled and dealt round, so a window has its share of every file."""
        order = [
            (file, group)
            for file, sizes in enumerate(self._sizes)
            for group in random.permutation(len(sizes)).tolist()
            if sizes[group]
        ]
        dealt = order[number :: self.window_count]
        return Samples.joined(
            [
                parquet.read_samples(path, sorted(group for own, group in dealt if own == file))
                for file, path in enumerate(self.files)
            ]
        )

    def sample(self) -> Samples:
        """All the rows, in order, or one fixed window of them."""
        if self.window_count == 1:
            return Samples.joined(list(map(_whole_split, self.files, self.hashes)))
        return self.window(0, np.random.default_rng(0))

    def label_blocks(self) -> Iterator[np.ndarray]:
        return (block for file in self.files for block in parquet.label_blocks(file))

    def input_shards(self) -> list["InputShard"]:
        """Runs of row groups that cover each row once, in order. There is at least one."""
        shards = []
        for file, digest, sizes in zip(self.files, self.hashes, self._sizes, strict=True):
            step = -(-_SHARD_ROWS // max([1, *sizes]))
            for at in range(0, max(len(sizes), 1), step):
                shards.append(InputShard(file, digest, range(at, min(at + step, len(sizes)))))
        return shards


@dataclass(frozen=True)
class InputShard:
    file: parquet.Source = field(repr=False)
    hash: str
    groups: range

    def read(self) -> np.ndarray:
        return np.asarray(parquet.read_inputs(self.file, self.groups))
