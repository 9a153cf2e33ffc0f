"""Rows on their way to a model, with all that is known about them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from recombo.data.lazy import AnyRows, blocks
from recombo.data.schema import evenly_spaced
from recombo.data.shards import InputShard

_CHUNK_ROWS = 1000


@dataclass(frozen=True)
class Batch:
    """Parallel arrays, of which all but `rows` are optional."""

    # An array, lazy rows, or a shard that the worker reads.
    rows: AnyRows | InputShard
    # The fine-tuned encoder's features.
    finetuned: AnyRows | None = None
    # (rows, factors): the given levels. See `decision.known`.
    known: np.ndarray | None = None
    # (rows,): whether a row holds nothing to predict from.
    is_blank: np.ndarray | None = None
    # If any row of a table has unusual empty cells: a mask of those, and the unprojected rows.
    is_incomplete: np.ndarray | None = None
    unprojected: AnyRows | None = None

    @property
    def inputs(self) -> AnyRows:
        return self.rows.read() if isinstance(self.rows, InputShard) else self.rows

    def take(self, indices: np.ndarray | slice) -> "Batch":
        columns = vars(replace(self, rows=self.inputs)).values()
        return Batch(*(None if column is None else column[indices] for column in columns))

    def sample(self, count: int) -> "Batch":
        """Up to so many evenly spaced rows."""
        return self.take(evenly_spaced(len(self.inputs), count))

    def without(self, mask: np.ndarray | None) -> "Batch":
        return self if mask is None or not mask.any() else self.take(np.flatnonzero(~mask))

    def whole_rows(self) -> "Batch":
        """The rows that are neither blank nor incomplete."""
        batch = self.without(self.is_blank)
        return batch.without(batch.is_incomplete)

    def chunks(self) -> Iterator["Batch"]:
        """Yields the batch in memory, a chunk of rows at a time."""
        columns = vars(replace(self, rows=self.inputs))
        present = {name: column for name, column in columns.items() if column is not None}
        for parts in zip(*map(chunks_of, present.values()), strict=True):
            yield Batch(**dict(zip(present, parts, strict=True)))


def chunks_of(rows: AnyRows) -> Iterator[np.ndarray]:
    return blocks(rows, _CHUNK_ROWS)
