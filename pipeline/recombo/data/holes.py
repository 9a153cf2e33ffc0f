"""Finds the holes of the grid: the combinations that have no row in the data."""

import math
from dataclasses import dataclass

import numpy as np

from recombo.data.grid import component_ids, is_among
from recombo.data.unordered import Unordered

MAX_LISTED_HOLES = 1000
_MAX_ENUMERATED = 200_000


@dataclass(frozen=True)
class Holes:
    """The combinations that have no row in the data."""

    count: int
    # (holes, factors): all of them, or a random sample if there are too many to list.
    combinations: np.ndarray
    # Whether all of a hole's levels are in one connected component of the grid. If they are not,
    # nothing in the data says how they combine.
    is_reachable: np.ndarray


def find_holes(
    present: np.ndarray, level_counts: tuple[int, ...], unordered: Unordered | None = None
) -> Holes:
    """Finds the holes, given the distinct combinations that are `present` in the data."""
    random, unordered = np.random.default_rng(0), unordered or Unordered()
    present = unordered.with_mirrors(present)
    if math.prod(level_counts) <= _MAX_ENUMERATED:
        candidates = np.indices(level_counts).reshape(len(level_counts), -1).T
    else:
        draws = random.integers(0, level_counts, (20 * MAX_LISTED_HOLES, len(level_counts)))
        candidates = np.unique(draws, axis=0)
    holes = candidates[unordered.is_valid(candidates) & ~is_among(candidates, present)]
    holes = holes[np.sort(random.permutation(len(holes))[:MAX_LISTED_HOLES])]

    present_components = component_ids(present)
    hole_components = np.zeros(holes.shape, np.int64)
    for factor, count in enumerate(level_counts):
        # A level without rows gets a negative id, which matches no level of another factor.
        level_components = np.full(count, -1 - factor)
        level_components[present[:, factor]] = present_components
        hole_components[:, factor] = level_components[holes[:, factor]]
    is_reachable = (hole_components == hole_components[:, :1]).all(1)
    count = unordered.grid_size(level_counts) - int(unordered.is_valid(present).sum())
    return Holes(count, holes, is_reachable)
