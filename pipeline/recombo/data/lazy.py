"""Arrays of rows that may not fit in memory. They stay on disk, or are computed when read."""

import math
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

# Converted inputs beyond this go to a temporary file.
SPILL_BYTES = 256 << 20
_BLOCK_VALUES = 1 << 21
_MAY_SPILL = ContextVar("may_spill", default=True)

# A NumPy array, or LazyRows.
AnyRows = Any


@dataclass(frozen=True)
class LazyRows:
    """Indexing picks rows and reads nothing; `np.asarray` reads them."""

    read: Callable[[np.ndarray], np.ndarray]
    rows: np.ndarray
    row_shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.rows), *self.row_shape)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: Any) -> "LazyRows":
        return replace(self, rows=self.rows[rows])

    def columns(self, chosen: Sequence[int]) -> "LazyRows":
        def read(rows: np.ndarray) -> np.ndarray:
            wide = replace(self, rows=rows)
            return np.concatenate([block[:, chosen] for block in blocks(wide)])

        return replace(self, read=read, row_shape=(len(chosen),))

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self.read(self.rows) if len(self) else np.zeros(self.shape, self.dtype)


@dataclass(frozen=True)
class LazyItems(Sequence[Any]):
    """Makes an item when it is asked for. A slice or an array of rows picks, and makes nothing."""

    make: Callable[[int], Any]
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: Any) -> Any:
        picked = self.rows[rows]
        return replace(self, rows=picked) if np.ndim(picked) else self.make(int(picked))


def blocks(rows: AnyRows, size: int | None = None) -> Iterator[np.ndarray]:
    size = size or max(1, _BLOCK_VALUES // max(1, math.prod(rows.shape[1:])))
    return (np.asarray(rows[at : at + size]) for at in range(0, len(rows), size))


@contextmanager
def in_memory() -> Iterator[None]:
    """While it lasts, nothing that is collected goes to disk."""
    token = _MAY_SPILL.set(False)
    try:
        yield
    finally:
        _MAY_SPILL.reset(token)


def collect(parts: Iterable[np.ndarray]) -> AnyRows:
    """Joins one or more blocks: in memory if they are small, and otherwise on disk."""
    parts, held, size = iter(parts), [], 0
    for part in parts:
        held.append(part)
        size += part.nbytes
        if size > SPILL_BYTES and _MAY_SPILL.get():
            return _spilled(chain(held, parts), part.shape[1:], part.dtype)
    return np.concatenate(held)


def collect_contents(contents: Iterable[Any]) -> LazyItems:
    """Files' contents, in memory or, if they are many, on disk. Other items stay as they are."""
    items: list[Any] = []
    file, size = None, 0
    for content in contents:
        if (
            isinstance(content, bytes)
            and (size := size + len(content)) > SPILL_BYTES
            and _MAY_SPILL.get()
        ):
            file = file or tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the items)
            start = file.tell()
            content = range(start, start + file.write(content))
            file.flush()
        items.append(content)

    def read(row: int) -> Any:
        item = items[row]
        return (
            os.pread(file.fileno(), len(item), item.start)
            if file and isinstance(item, range)
            else item
        )

    return LazyItems(read, np.arange(len(items)))


def _spilled(parts: Iterable[np.ndarray], shape: tuple[int, ...], dtype: np.dtype) -> LazyRows:
    file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the rows)
    for part in parts:
        file.write(part.tobytes())
    file.flush()
    width = math.prod(shape) * dtype.itemsize

    def read(rows: np.ndarray) -> np.ndarray:
        found = b"".join(os.pread(file.fileno(), width, width * row) for row in rows.tolist())
        return np.frombuffer(found, dtype).reshape(-1, *shape)

    return LazyRows(read, np.arange(file.tell() // width), shape, dtype)
