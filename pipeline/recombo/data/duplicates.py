"""Hashes of rows: to find identical inputs, and to seed draws that must stay secret."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from recombo.data.lazy import AnyRows, blocks
from recombo.data.schema import evenly_spaced

_MAX_COMPARED_ROWS = 100


def row_digests(inputs: AnyRows) -> np.ndarray:
    """The SHA-1 digest of each row, shape (rows,)."""
    parts = [np.zeros(0, "S20")]
    for block in blocks(inputs):
        # Adding zero turns -0.0 into 0.0.
        rows = np.ascontiguousarray(block + 0 if block.dtype.kind == "f" else block)
        digests = [hashlib.sha1(row, usedforsecurity=False).digest() for row in rows]
        parts.append(np.array(digests, "S20"))
    return np.concatenate(parts)


def first_occurrence(inputs: AnyRows) -> np.ndarray:
    """For each row, the index of the first row that equals it."""
    _, first, inverse = np.unique(row_digests(inputs), return_index=True, return_inverse=True)
    return first[inverse]


def conversion_collisions(
    inputs: AnyRows, originals: Sequence[Callable[[], Any]]
) -> list[tuple[int, int]]:
    """Pairs of rows whose originals differ but whose converted inputs are identical.

    Decoding originals is slow, so only a sample of the duplicates is checked.
    """

    def content(row: int) -> Any:
        original = originals[row]()
        parts = original if isinstance(original, tuple) else (original,)
        return [part.tobytes() if hasattr(part, "tobytes") else part for part in parts]

    first = first_occurrence(inputs)
    duplicates = np.flatnonzero(first != np.arange(len(first)))
    sampled = duplicates[evenly_spaced(len(duplicates), _MAX_COMPARED_ROWS)]
    pairs = [(int(first[row]), int(row)) for row in sampled]
    return [(earlier, later) for earlier, later in pairs if content(earlier) != content(later)]


def secret_generator(rows: np.ndarray) -> np.random.Generator:
    """Seeded by the rows, so that its draws repeat, but nobody without the rows can undo them."""
    return np.random.default_rng(list(hashlib.sha256(rows.tobytes()).digest()))
