"""Arrays of rows that may not fit in memory. They stay on disk, or are computed when read."""

import math
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from recombo.core.errors import RecomboError

# Converted inputs larger than this are written to a temporary file.
SPILL_BYTES = 256 << 20
# The limit for a file that must be read whole, decompressed.
MAX_BYTES = 8 << 30
_BLOCK_VALUES = 1 << 21
# Rows on disk that lie in the same page of this size are read by one call.
_PAGE_BYTES = 1 << 18
_MAY_SPILL = ContextVar("may_spill", default=True)

# A NumPy array, or LazyRows.
AnyRows = Any


@dataclass(frozen=True)
class LazyRows:
    """An array whose rows are read on demand. Indexing selects rows; `np.asarray` reads them."""

    read: Callable[[np.ndarray], np.ndarray]  # Maps row indices to (rows, *row_shape).
    rows: np.ndarray  # The selected indices.
    row_shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.rows), *self.row_shape)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: Any) -> "LazyRows":
        return replace(self, rows=self.rows[rows])

    def columns(self, indices: Sequence[int] | np.ndarray) -> "LazyRows":
        """The lazy equivalent of `array[:, indices]`."""

        def read(rows: np.ndarray) -> np.ndarray:
            full_rows = replace(self, rows=rows)
            return np.concatenate([block[:, indices] for block in blocks(full_rows)])

        return replace(self, read=read, row_shape=(len(indices),))

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self.read(self.rows) if len(self) else np.zeros(self.shape, self.dtype)


@dataclass(frozen=True)
class LazyItems(Sequence[Any]):
    """A sequence whose items are made on demand. A slice or an index array gives a lazy subset."""

    make: Callable[[int], Any]
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: Any) -> Any:
        selected = self.rows[rows]
        return replace(self, rows=selected) if np.ndim(selected) else self.make(int(selected))


def blocks(rows: AnyRows, size: int | None = None) -> Iterator[np.ndarray]:
    """Yields in-memory chunks of `size` rows, by default about two million values each."""
    size = size or max(1, _BLOCK_VALUES // max(1, math.prod(rows.shape[1:])))
    return (np.asarray(rows[start : start + size]) for start in range(0, len(rows), size))


def split_by_key(values: np.ndarray, keys: np.ndarray) -> list[np.ndarray]:
    """Splits the values wherever the key changes."""
    return np.split(values, np.flatnonzero(np.diff(keys)) + 1)


@contextmanager
def in_memory() -> Iterator[None]:
    """A context in which `collect` never writes to disk."""
    token = _MAY_SPILL.set(False)
    try:
        yield
    finally:
        _MAY_SPILL.reset(token)


def collect(parts: Iterable[np.ndarray]) -> AnyRows:
    """Concatenates one or more arrays: in memory up to SPILL_BYTES, and otherwise on disk."""
    parts = iter(parts)
    buffered = []
    size = 0
    for part in parts:
        buffered.append(part)
        size += part.nbytes
        if size > SPILL_BYTES and _MAY_SPILL.get():
            return _spill_to_disk(chain(buffered, parts), part.shape[1:], part.dtype)
    return np.concatenate(buffered)


def collect_contents(contents: Iterable[Any], limit: int) -> LazyItems:
    """Collects items. Those that are bytes go to a temporary file once they exceed `limit`."""
    items: list[Any] = []  # An item on disk is represented by its range of file offsets.
    file = None
    size = 0
    for content in contents:
        if isinstance(content, bytes):
            size += len(content)
            if size > limit:
                file = file or tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as the items)
                start = file.tell()
                content = range(start, start + file.write(content))
                file.flush()
        items.append(content)

    def read(row: int) -> Any:
        item = items[row]
        if file and isinstance(item, range):
            return os.pread(file.fileno(), len(item), item.start)
        return item

    return LazyItems(read, np.arange(len(items)))


def _spill_to_disk(
    parts: Iterable[np.ndarray], row_shape: tuple[int, ...], dtype: np.dtype
) -> LazyRows:
    file = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as the rows)
    for part in parts:
        file.write(part.tobytes())
    file.flush()
    row_size = math.prod(row_shape) * dtype.itemsize

    def read(rows: np.ndarray) -> np.ndarray:
        result, order = np.empty((len(rows), *row_shape), dtype), np.argsort(rows)
        for page in split_by_key(order, rows[order] * row_size // _PAGE_BYTES):
            first, last = rows[page[[0, -1]]]
            data = os.pread(file.fileno(), (last - first + 1) * row_size, first * row_size)
            result[page] = np.frombuffer(data, dtype).reshape(-1, *row_shape)[rows[page] - first]
        return result

    return LazyRows(read, np.arange(file.tell() // row_size), row_shape, dtype)


def check_size(size: int, name: object) -> None:
    """Raises if `size` bytes are too many to read into memory."""
    if size > MAX_BYTES:
        raise RecomboError(
            f"{name} takes {size / 2**30:.1f} GiB decompressed, and the limit is "
            f"{MAX_BYTES / 2**30:g} GiB. Use fewer rows, or save it as Parquet or .npy."
        )


def check_disk_space(size: int, name: object) -> None:
    """Raises if the temporary folder, where large data is converted, lacks `size` free bytes."""
    folder = tempfile.gettempdir()
    free = shutil.disk_usage(folder).free
    if size > free:
        raise RecomboError(
            f"{name} takes {size / 2**30:.1f} GiB decompressed, and {folder} has "
            f"{free / 2**30:.1f} GiB free. Point TMPDIR at a larger disk, or use fewer rows."
        )
