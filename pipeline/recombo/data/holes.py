"""The holes: combinations of which the data has no row at all."""

import math
from dataclasses import dataclass

import numpy as np

from recombo.data.grid import blocks_of, is_among

MOST_NAMED = 1000
_MOST_ENUMERATED = 200_000


@dataclass(frozen=True)
class Holes:
    count: int
    # All of them, or a random sample if they are many.
    named: np.ndarray
    # Whether shared levels chain a hole's levels together. If not, nothing says how they combine.
    is_reachable: np.ndarray


def holes_of(present: np.ndarray, levels: tuple[int, ...]) -> Holes:
    random, size = np.random.default_rng(0), math.prod(levels)
    if size <= _MOST_ENUMERATED:
        candidates = np.indices(levels).reshape(len(levels), -1).T
    else:
        candidates = np.unique(random.integers(0, levels, (20 * MOST_NAMED, len(levels))), axis=0)
    named = candidates[~is_among(candidates, present)]
    named = named[np.sort(random.permutation(len(named))[:MOST_NAMED])]
    blocks, block_of = blocks_of(present), np.zeros(named.shape, np.int64)
    for k, count in enumerate(levels):
        of_level = np.full(count, -1 - k)
        of_level[present[:, k]] = blocks
        block_of[:, k] = of_level[named[:, k]]
    return Holes(size - len(present), named, (block_of == block_of[:, :1]).all(1))
