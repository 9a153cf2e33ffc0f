"""The splits on disk, and how they are read a shard at a time."""

import math
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from recombo.core.files import file_hash, read_json
from recombo.data import parquet
from recombo.data.parquet import read_schema, write_samples
from recombo.data.schema import SPLITS, Samples, Schema

MEMORY_MIB = 256
# Bytes for a row's id, sources and labels, in addition to its values.
_ROW_OVERHEAD = 128
# A window takes only this share of the memory, because decoding and concatenating copy it.
_WINDOW_SHARE = 1 / 8
_SHARD_ROWS = 4000
# Without it, two threads that miss the cache together would both read the file.
_CACHE_LOCK = threading.Lock()


# The cache holds every split of a repeat, both raw and as features, and the default folds.
@lru_cache(maxsize=32)
def _read_split_cached(file: parquet.Source, _hash: str) -> Samples:
    """Reads a split once per process. `_hash` invalidates the cache when the file changes."""
    return parquet.read_samples(file)


@dataclass(frozen=True)
class Shards:
    """A reference to one or more split files, small enough to send to any worker.

    Its repr has the files' hashes and not their paths, so it identifies the contents.
    """

    files: tuple[parquet.Source, ...] = field(repr=False)
    hashes: tuple[str, ...]
    memory_mib: int = MEMORY_MIB

    @cached_property
    def schema(self) -> Schema:
        return parquet.read_schema(self.files[0])

    @cached_property
    def _group_sizes(self) -> list[list[int]]:
        return [parquet.group_sizes(file) for file in self.files]

    def __len__(self) -> int:
        return sum(map(sum, self._group_sizes))

    @property
    def window_count(self) -> int:
        """The number of windows in one pass over the rows: 1 if they all fit in memory."""
        specs = filter(None, (self.schema.input, self.schema.target))
        row_bytes = sum(math.prod(spec.shape) * np.dtype(spec.dtype).itemsize for spec in specs)
        memory_share = len(self) * (row_bytes + _ROW_OVERHEAD) / (self.memory_mib << 20)
        groups = sum(size > 0 for sizes in self._group_sizes for size in sizes)
        return 1 if memory_share <= 1 else min(groups, math.ceil(memory_share / _WINDOW_SHARE))

    def window(self, number: int, random: np.random.Generator) -> Samples:
        """Reads one window: a subset of the rows that fits in memory.

        Shuffled row groups are assigned round-robin, so each window has its share of every file.
        """
        shuffled = [
            (file_index, group)
            for file_index, sizes in enumerate(self._group_sizes)
            for group in random.permutation(len(sizes)).tolist()
            if sizes[group]
        ]
        groups_by_file: list[list[int]] = [[] for _ in self.files]
        for file_index, group in sorted(shuffled[number :: self.window_count]):
            groups_by_file[file_index].append(group)
        return Samples.concatenate(list(map(parquet.read_samples, self.files, groups_by_file)))

    def sample(self) -> Samples:
        """Reads all rows in order if they fit in memory, and otherwise one fixed window."""
        if self.window_count == 1:
            with _CACHE_LOCK:
                splits = list(map(_read_split_cached, self.files, self.hashes))
            return Samples.concatenate(splits)
        return self.window(0, np.random.default_rng(0))

    def label_blocks(self) -> Iterator[np.ndarray]:
        return (block for file in self.files for block in parquet.label_blocks(file))

    def input_shards(self) -> list["InputShard"]:
        """Partitions the rows, in order, into shards. An empty file gives one empty shard."""
        shards = []
        for file, digest, sizes in zip(self.files, self.hashes, self._group_sizes, strict=True):
            step = math.ceil(_SHARD_ROWS / max([1, *sizes]))
            for start in range(0, max(len(sizes), 1), step):
                shards.append(InputShard(file, digest, range(start, min(start + step, len(sizes)))))
        return shards


@dataclass(frozen=True)
class InputShard:
    """The inputs of consecutive row groups of one file."""

    file: parquet.Source = field(repr=False)
    hash: str
    groups: range

    def read(self) -> np.ndarray:
        return np.asarray(parquet.read_inputs(self.file, self.groups))

    def read_labels(self) -> np.ndarray:
        return parquet.read_samples(self.file, self.groups, with_inputs=False).labels

    def read_ids(self) -> np.ndarray:
        return parquet.read_ids(self.file, self.groups)


def _checked_hash(path: Path) -> str:
    """The hash of a valid split file, cached until the file changes."""
    if not path.exists():
        read_schema(path)  # Raises the error for a missing split.
    status = path.stat()
    return _cached_hash(path, status.st_ino, status.st_size, status.st_ctime_ns)


@lru_cache(maxsize=1024)
def _cached_hash(path: Path, *_cache_key: int) -> str:
    read_schema(path)  # Raises if the file is damaged.
    return file_hash(path)


@dataclass(frozen=True)
class SplitStore:
    """Reads and writes the splits of every repeat under `folder`."""

    folder: Path

    def path(self, repeat: int, split: str) -> Path:
        is_main = repeat == 0 and split in SPLITS
        return self.folder / ("splits" if is_main else f"repeats/{repeat}") / f"{split}.parquet"

    @property
    def audit_path(self) -> Path:
        return self.folder / "audit.json"

    def write(self, repeat: int, splits: dict[str, Samples]) -> dict[str, str]:
        """Writes the splits, and returns each file's hash."""
        for split, samples in splits.items():
            write_samples(self.path(repeat, split), samples)
        return {split: file_hash(self.path(repeat, split)) for split in splits}

    def shards(self, repeat: int, splits: Sequence[str], memory_mib: int = MEMORY_MIB) -> Shards:
        paths = tuple(self.path(repeat, split) for split in splits)
        return Shards(paths, tuple(map(_checked_hash, paths)), memory_mib)

    def read(self, repeat: int, splits: Sequence[str]) -> Samples:
        """Reads all rows, or one window of them if they do not fit in memory."""
        return self.shards(repeat, splits).sample()

    def schema(self) -> Schema:
        return read_schema(self.path(0, "train"))

    def facts(self) -> list[dict[str, Any]]:
        """The statistics and notes of each repeat, from audit.json."""
        return list(read_json(self.audit_path)["repeats"])
