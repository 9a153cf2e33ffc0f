"""A user's data after conversion, before it is split."""

from dataclasses import dataclass, field

import numpy as np

from recombo.data.schema import Samples


@dataclass(frozen=True)
class Dataset:
    # A row's source is its group, or its own id where there are no groups.
    samples: Samples
    # "train", "val" or "test" for each row, from the user's split column.
    sides: np.ndarray | None = None
    # What was skipped, imputed or looks wrong. Always shown.
    notes: list[str] = field(default_factory=list)
