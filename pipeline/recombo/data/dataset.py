"""A user's data after conversion, before it is split."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from recombo.data.lazy import AnyRows
from recombo.data.readers.table import Table
from recombo.data.schema import Samples

# One loader per row, small enough to send to a worker. Calling it decodes the input at full
# quality: an 8-bit RGB PIL image, a (mono float32 waveform, sample rate) pair, or a text.
Originals = Sequence[Callable[[], Any]]


@dataclass(frozen=True)
class Dataset:
    """Labelled rows, with everything else that was learned while loading them."""

    # A row's source is its group, or its id if there are no groups.
    samples: Samples
    # "train", "val" or "test" for each row, from the user's split column.
    split_column: np.ndarray | None = None
    # Messages about what was skipped, imputed or looks wrong. Always shown to the user.
    notes: list[str] = field(default_factory=list)
    # The inputs for a pretrained encoder. None if the input kind has no such encoder.
    originals: Originals | None = None
    # Rows that have some labels but not all. A missing label is -1.
    # With outcomes, the runs that have no result yet.
    partly_labelled: Samples | None = None

    @property
    def all_ids(self) -> list[str]:
        """The id of each of `originals`: the labelled rows, and then the partly labelled ones."""
        return [*self.samples.ids, *(self.partly_labelled.ids if self.partly_labelled else ())]


@dataclass(frozen=True)
class Inputs:
    """New rows without labels, converted in the same way as the training rows."""

    ids: Sequence[Any]
    stored: AnyRows  # (rows, *shape), unscaled, as a split would store them
    is_blank: np.ndarray  # (rows,): whether a row holds nothing to predict from
    originals: Originals | None = None
    index: Any = None  # The index of the data frame, if the rows came in one.
    notes: list[str] = field(default_factory=list)  # Warnings for the user.
    table: Table | None = None  # The rows' named columns, if they have any.
