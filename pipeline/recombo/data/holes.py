"""Which combinations can occur, and the holes: those of them that have no row in the data."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from recombo.core.serialization import Storable
from recombo.data.grid import (
    Unordered,
    combinations_of,
    component_ids,
    is_among,
)
from recombo.data.schema import Schema

MAX_LISTED_HOLES = 1000
_MAX_ENUMERATED = 500_000


@dataclass(frozen=True)
class Possible(Storable):
    """The allowed combinations of some of the factors. Any level of the others goes with them."""

    factors: tuple[int, ...]
    combinations: np.ndarray  # (combinations, len(factors)) of level indices

    def allows(self, labels: np.ndarray) -> np.ndarray:
        """A mask over the (..., all factors) `labels`."""
        return is_among(labels[..., list(self.factors)], self.combinations)

    def including(self, labels: np.ndarray) -> "Possible":
        """This table and the (rows, all factors) `labels`."""
        rows = np.vstack([self.combinations, labels[:, list(self.factors)]])
        return Possible(self.factors, combinations_of(rows))

    def of_first(self, factor_count: int) -> "Possible":
        """What it says about the first factors alone."""
        factors = tuple(factor for factor in self.factors if factor < factor_count)
        return Possible(factors, combinations_of(self.combinations[:, : len(factors)]))

    def count(self, level_counts: tuple[int, ...], unordered: Unordered) -> int:
        """How many combinations of all the factors it allows."""
        free = [1 if factor in self.factors else n for factor, n in enumerate(level_counts)]
        if set(unordered.factors) & set(self.factors):
            labels = np.zeros((len(self.combinations), len(level_counts)), np.int64)
            labels[:, self.factors] = self.combinations
            return int(unordered.is_valid(labels).sum()) * math.prod(free)
        return len(self.combinations) * unordered.grid_size(free)


@dataclass(frozen=True)
class Holes:
    """The combinations that have no row in the data."""

    count: int
    # (holes, factors): all of them, or some if there are too many to list.
    combinations: np.ndarray
    # Whether all of a hole's levels are in one connected component of the grid. If they are not,
    # nothing in the data says how they combine.
    is_reachable: np.ndarray
    # Of all the holes. On a grid too large to list, it is estimated from a sample.
    unreachable_count: int


def find_holes(
    present: np.ndarray,
    level_counts: tuple[int, ...],
    unordered: Unordered | None = None,
    possible: Possible | None = None,
    plausibility: Callable[[np.ndarray], np.ndarray] | None = None,
    has_prompt: bool = False,
) -> Holes:
    """Finds the `possible` holes, given the distinct combinations that are `present` in the data.

    With `plausibility`, which scores (holes, factors), the likeliest are listed, the best first.
    """
    random, unordered = np.random.default_rng(0), unordered or Unordered()
    present = unordered.with_mirrors(present)
    # A table of no factors allows everything.
    possible = (possible or Possible((), np.zeros((1, 0), np.int64))).including(present)
    candidates = _candidates(level_counts, possible, random)
    holes = candidates[unordered.is_valid(candidates) & ~is_among(candidates, present)]
    is_reachable = _is_reachable(holes, present, level_counts) | has_prompt
    if plausibility:
        listed = np.argsort(-plausibility(holes), kind="stable")[:MAX_LISTED_HOLES]
    else:
        listed = np.sort(random.permutation(len(holes))[:MAX_LISTED_HOLES])
    count = possible.count(level_counts, unordered) - int(unordered.is_valid(present).sum())
    unreachable_count = count * int((~is_reachable).sum()) // max(len(holes), 1)
    return Holes(count, holes[listed], is_reachable[listed], unreachable_count)


def _is_reachable(
    holes: np.ndarray, present: np.ndarray, level_counts: tuple[int, ...]
) -> np.ndarray:
    present_components = component_ids(present)
    hole_components = np.zeros(holes.shape, np.int64)
    for factor, count in enumerate(level_counts):
        # A level without rows gets a negative id, which matches no level of another factor.
        level_components = np.full(count, -1 - factor)
        level_components[present[:, factor]] = present_components
        hole_components[:, factor] = level_components[holes[:, factor]]
    return np.asarray((hole_components == hole_components[:, :1]).all(1))


def held_out_notes(
    schema: Schema, cells: list[dict[str, Any]], possible: Possible | None
) -> list[str]:
    """A warning if `possible` rules out test combinations. `cells` are those of the audit."""
    if possible is None:
        return []
    levels = np.array([cell["levels"] for cell in cells])
    is_held_out = np.array([cell["role"] == "held out" for cell in cells])
    allowed = possible.of_first(levels.shape[1]).including(levels[~is_held_out])
    excluded = levels[~allowed.allows(levels)]
    if not len(excluded):
        return []
    return [
        f"predict.possible lacks {len(excluded):,} held-out combination(s), such as "
        f"{schema.describe(excluded[0])}, so their test rows count as wrong. Add them to it."
    ]


def _candidates(
    level_counts: tuple[int, ...], possible: Possible, random: np.random.Generator
) -> np.ndarray:
    """All possible combinations, or a random sample of them if they are too many."""
    free = [factor for factor in range(len(level_counts)) if factor not in possible.factors]
    shape = [len(possible.combinations), *(level_counts[factor] for factor in free)]
    if math.prod(shape) <= _MAX_ENUMERATED:
        indices = np.indices(shape).reshape(len(shape), -1).T
    else:
        indices = np.unique(random.integers(0, shape, (_MAX_ENUMERATED // 5, len(shape))), axis=0)
    candidates = np.zeros((len(indices), len(level_counts)), np.int64)
    candidates[:, list(possible.factors)] = possible.combinations[indices[:, 0]]
    candidates[:, free] = indices[:, 1:]
    return candidates
