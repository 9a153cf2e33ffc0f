"""The splits on disk, and how they are read a shard at a time."""

import math
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, cast

import numpy as np

from recombo.core.files import file_hash, read_json, remove, write_json
from recombo.data import parquet
from recombo.data.parquet import read_schema, write_parts
from recombo.data.schema import SPLITS, Samples, Schema

MEMORY_MIB = 256
UNLIMITED_MIB = 1 << 30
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
        chosen = sorted(shuffled[number :: self.window_count])
        groups_by_file = [[g for k, g in chosen if k == index] for index in range(len(self.files))]
        return Samples.concatenate(list(map(parquet.read_samples, self.files, groups_by_file)))

    def sample(self) -> Samples:
        """Reads all rows in order if they fit in memory, and otherwise one fixed window."""
        if self.window_count == 1:
            with _CACHE_LOCK:
                splits = list(map(_read_split_cached, self.files, self.hashes))
            return Samples.concatenate(splits)
        return self.window(0, np.random.default_rng(0))

    def label_blocks(self) -> Iterator[np.ndarray]:
        for file in self.files:
            yield from (part.labels for part in parquet.read_parts(file, with_inputs=False))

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


@dataclass
class SplitStore:
    """Reads and writes the splits of every repeat under `folder`."""

    folder: Path

    def path(self, repeat: int, split: str) -> Path:
        is_main = repeat == 0 and split in SPLITS
        return self.folder / ("splits" if is_main else f"repeats/{repeat}") / f"{split}.parquet"

    @property
    def audit_path(self) -> Path:
        return self.folder / "audit.json"

    def has(self, repeat: int, split: str) -> bool:
        return self.path(repeat, split).exists()

    def write(self, repeat: int, split: str, parts: Iterator[Samples]) -> None:
        write_parts(self.path(repeat, split), parts)

    def write_all(self, repeats: Iterable[tuple[dict[str, Samples], dict[str, Any]]]) -> None:
        """Replaces all the splits with each repeat's. Its facts get the files' hashes."""
        self.folder.mkdir(exist_ok=True)
        for leftover in self.folder.glob(".partial-*"):
            remove(leftover)
        with tempfile.TemporaryDirectory(dir=self.folder, prefix=".partial-") as partial:
            draft, all_facts = SplitStore(Path(partial)), []
            for repeat, (splits, facts) in enumerate(repeats):
                for split, rows in splits.items():
                    draft.write(repeat, split, iter([rows]))
                hashes = {split: file_hash(draft.path(repeat, split)) for split in splits}
                all_facts.append({**facts, "hashes": hashes})
            write_json(draft.audit_path, {"repeats": all_facts})
            # audit.json goes first and returns last, so a crash cannot pair it with wrong splits.
            remove(self.audit_path)
            for name in ("splits", "repeats", self.audit_path.name):
                remove(self.folder / name)
                (draft.folder / name).rename(self.folder / name)

    def parts(self, repeat: int, split: str) -> Iterator[Samples]:
        """A split, a row group at a time, since it may not fit in memory."""
        return parquet.read_parts(self.path(repeat, split))

    def labelled(self, repeat: int, split: str) -> Samples:
        """Every row of a split, of which the inputs need not be read."""
        return parquet.read_samples(self.path(repeat, split), with_inputs=False)

    def shards(self, repeat: int, splits: Sequence[str], memory_mib: int = MEMORY_MIB) -> Any:
        paths = tuple(self.path(repeat, split) for split in splits)
        return Shards(paths, tuple(map(_checked_hash, paths)), memory_mib)

    def read(self, repeat: int, splits: Sequence[str], memory_mib: int = MEMORY_MIB) -> Samples:
        """Reads all rows, or one window of them if they do not fit in memory."""
        return cast(Samples, self.shards(repeat, splits, memory_mib).sample())

    def schema(self) -> Schema:
        return read_schema(self.path(0, "train"))

    def facts(self) -> list[dict[str, Any]]:
        """The statistics and notes of each repeat, from audit.json."""
        return list(read_json(self.audit_path)["repeats"])


class MemorySplits(SplitStore):
    """A `SplitStore` that writes no file. Its `shards` are `Samples`."""

    def __init__(self) -> None:
        self._rows: dict[tuple[Any, ...], Samples] = {}
        self._facts: list[dict[str, Any]] = []

    def has(self, repeat: int, split: str) -> bool:
        return (repeat, split) in self._rows

    def write(self, repeat: int, split: str, parts: Iterator[Samples]) -> None:
        self._rows[repeat, split] = Samples.concatenate([part.sample() for part in parts])

    def write_all(self, repeats: Iterable[tuple[dict[str, Samples], dict[str, Any]]]) -> None:
        for repeat, (splits, facts) in enumerate(repeats):
            self._rows |= {(repeat, split): rows for split, rows in splits.items()}
            self._facts.append(facts)

    def parts(self, repeat: int, split: str) -> Iterator[Samples]:
        return iter([self._rows[repeat, split]])

    def labelled(self, repeat: int, split: str) -> Samples:
        return self._rows[repeat, split]

    def shards(self, repeat: int, splits: Sequence[str], memory_mib: int = MEMORY_MIB) -> Any:
        if (key := (repeat, *splits)) not in self._rows:
            self._rows[key] = Samples.concatenate([self._rows[repeat, split] for split in splits])
        return self._rows[key]

    def schema(self) -> Schema:
        return self._rows[0, "train"].schema

    def facts(self) -> list[dict[str, Any]]:
        return self._facts
