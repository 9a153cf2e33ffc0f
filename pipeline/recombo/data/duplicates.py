"""Finds rows with identical inputs."""

import hashlib

import numpy as np


def row_digests(inputs: np.ndarray) -> list[bytes]:
    # Adding zero makes -0.0 equal to 0.0.
    rows = np.ascontiguousarray(inputs + 0 if inputs.dtype.kind == "f" else inputs)
    return [hashlib.sha1(row, usedforsecurity=False).digest() for row in rows]


def first_occurrence(inputs: np.ndarray) -> np.ndarray:
    """For each row, the index of the first row that equals it."""
    first: dict[bytes, int] = {}
    digests = enumerate(row_digests(inputs))
    return np.array([first.setdefault(digest, row) for row, digest in digests], np.int64)
