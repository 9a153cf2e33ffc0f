"""Finds rows with identical inputs."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from recombo.data.lazy import AnyRows, blocks
from recombo.data.schema import evenly_spaced

_COMPARED_ROWS = 100


def row_digests(inputs: AnyRows) -> np.ndarray:
    found = [np.zeros(0, "S20")]
    for block in blocks(inputs):
        # Adding zero makes -0.0 equal to 0.0.
        rows = np.ascontiguousarray(block + 0 if block.dtype.kind == "f" else block)
        digests = [hashlib.sha1(row, usedforsecurity=False).digest() for row in rows]
        found.append(np.array(digests, "S20"))
    return np.concatenate(found)


def first_occurrence(inputs: AnyRows) -> np.ndarray:
    """For each row, the index of the first row that equals it."""
    _, first, which = np.unique(row_digests(inputs), return_index=True, return_inverse=True)
    return first[which]


def made_identical(
    inputs: AnyRows, originals: Sequence[Callable[[], Any]]
) -> list[tuple[int, int]]:
    """Some pairs of rows that are identical, although their originals are not."""

    def content(row: int) -> Any:
        original = originals[row]()
        parts = original if isinstance(original, tuple) else (original,)
        return [part.tobytes() if hasattr(part, "tobytes") else part for part in parts]

    first = first_occurrence(inputs)
    repeats = np.flatnonzero(first != np.arange(len(first)))
    pairs = (
        (int(first[row]), int(row)) for row in repeats[evenly_spaced(len(repeats), _COMPARED_ROWS)]
    )
    return [(one, other) for one, other in pairs if content(one) != content(other)]
