"""Finds rows with identical inputs."""

import hashlib

import numpy as np

from recombo.data.lazy import AnyRows, blocks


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
