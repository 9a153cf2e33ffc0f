"""A user's data after conversion, before it is split."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from recombo.data.lazy import AnyRows
from recombo.data.schema import Samples

# Each item is small and can be sent to a worker. Calling it decodes one input at full quality: an
# 8-bit RGB PIL image, a pair of a mono float32 wave and its rate, or a text.
Originals = Sequence[Callable[[], Any]]


@dataclass(frozen=True)
class Dataset:
    # A row's source is its group, or its own id where there are no groups.
    samples: Samples
    # "train", "val" or "test" for each row, from the user's split column.
    sides: np.ndarray | None = None
    # What was skipped, imputed or looks wrong. Always shown.
    notes: list[str] = field(default_factory=list)
    # A row each, for a pretrained encoder. None for a kind that has no such encoder.
    originals: Originals | None = None
    # Rows that lack some labels but not all, with -1 for each that is missing.
    partly_labelled: Samples | None = None


@dataclass(frozen=True)
class Inputs:
    """New rows without labels, converted as the training rows were."""

    ids: Sequence[Any]
    stored: AnyRows
    originals: Originals | None = None
    # Of the data frame that they came in.
    index: Any = None
