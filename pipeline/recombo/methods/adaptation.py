"""Test-time optimization of a whole batch: each hole gets a latent that its rows share.

The latent is the hole's interaction. In a space where the noise is white, its prior has variance
λ on each axis, so n rows move the hole's mean λn / (1 + λn) of the way to theirs, and leave it a
variance of λ / (1 + λn). The model's chances are then multiplied by how much likelier that makes
a row, to the power of `strength`.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import log_softmax, softmax

from recombo.core.journal import Result
from recombo.methods.grid import Grid

PASSES = 5
# A hole with fewer rows than this is left as it was.
LEAST_ROWS = 3.0
_PRIOR_ROWS, _WAITING = 20, 1


@dataclass(frozen=True)
class Sums:
    """All that a pass keeps of its rows. They add up in any grouping."""

    counts: np.ndarray
    totals: np.ndarray
    foreign: int = 0

    def __add__(self, other: "Sums") -> "Sums":
        return Sums(
            self.counts + other.counts, self.totals + other.totals, self.foreign + other.foreign
        )


@dataclass(frozen=True)
class Adaptation:
    basis: np.ndarray
    variances: np.ndarray
    # Of every combination, in that basis, before any adapting.
    means: np.ndarray
    is_seen: np.ndarray
    # What the batches have shown of each hole.
    counts: np.ndarray
    totals: np.ndarray
    # Zero if validation found that adapting does not help.
    strength: float = 0.0
    # A row farther than this from every combination is foreign, and teaches nothing.
    reach: float = np.inf

    @classmethod
    def of(cls, mixed_effects: Result, grid: Grid) -> "Adaptation":
        tight, loose, means = (
            mixed_effects.arrays[n].astype(float) for n in ("tight", "loose", "means")
        )
        relative = np.linalg.solve(loose, tight)
        variances, axes = np.linalg.eigh(relative.T @ relative)
        basis = tight @ axes
        blank = np.zeros_like(means)
        return cls(
            basis, (variances - 1).clip(min=0), means @ basis, grid.is_seen, blank[:, 0], blank
        )

    def stored(self) -> Result:
        arrays = {
            name: getattr(self, name)
            for name in ("basis", "variances", "means", "is_seen", "counts", "totals")
        }
        return Result(arrays, {"strength": self.strength, "reach": min(self.reach, 1e300)})

    @classmethod
    def from_stored(cls, stored: Result) -> "Adaptation":
        return cls(**stored.arrays, strength=stored.notes["strength"], reach=stored.notes["reach"])

    @cached_property
    def found(self) -> np.ndarray:
        """The holes that have moved."""
        return np.flatnonzero(self.counts)

    @property
    def no_sums(self) -> Sums:
        return Sums(np.zeros_like(self.counts), np.zeros_like(self.totals[~self.is_seen]))

    def distances(self, rows: np.ndarray) -> np.ndarray:
        """From whitened rows to each combination, taken as a hole."""
        spread = np.broadcast_to(1 + self.variances, self.means.shape)
        return _distances(rows, self.means, spread)

    def gains(self, rows: np.ndarray) -> np.ndarray:
        """For each hole that has moved, the log of how much likelier a whitened row has become."""
        counts, before = self.counts[self.found, None], self.means[self.found]
        left = self.variances / (1 + self.variances * counts)
        after = before + left * (self.totals[self.found] - counts * before)
        spreads = (np.broadcast_to(1 + self.variances, before.shape), 1 + left)
        old, new = (
            rows.shape[1] * np.log(_distances(rows, means, spread)) + np.log(spread).sum(1)
            for means, spread in zip((before, after), spreads, strict=True)
        )
        return (old - new) / 2

    def applied(self, log_chances: np.ndarray, features: np.ndarray) -> np.ndarray:
        if not len(self.found):
            return log_chances
        moved = log_chances.copy()
        moved[:, self.found] += self.strength * self.gains(features @ self.basis)
        return log_softmax(moved, 1)

    def sums(self, log_chances: np.ndarray, features: np.ndarray, shift: np.ndarray) -> Sums:
        """Shares each row out among the combinations. `shift` is the batch's own prior."""
        rows = features @ self.basis
        is_known = self.distances(rows).min(1) <= self.reach
        rows, scores = rows[is_known], log_chances[is_known] + shift
        scores[:, self.found] += self.strength * self.gains(rows)
        shares = softmax(scores, 1)
        return Sums(shares.sum(0), shares[:, ~self.is_seen].T @ rows, int((~is_known).sum()))


def _distances(rows: np.ndarray, means: np.ndarray, spreads: np.ndarray) -> np.ndarray:
    found = np.square(rows) @ (1 / spreads).T - 2 * rows @ (means / spreads).T
    return (found + (np.square(means) / spreads).sum(1)).clip(min=1e-6)


# One pass over the batch, given the adaptation so far, the shift, and whether it is the last.
Pass = Callable[[Adaptation, np.ndarray, bool], Iterable[Sums]]


def adapt(start: Adaptation, each_pass: Pass) -> tuple[Adaptation, Sums]:
    """Expectation maximisation of the holes' latents, and of how common each combination is.

    The second only shares the rows out. It is not kept, since a hole that this batch lacks may
    well come later.
    """
    seen, state = start.is_seen, start
    # What calibration takes the prior to be.
    assumed = np.where(seen, 1 / seen.sum(), 1 / max((~seen).sum(), 1)) / 2
    shift = np.zeros(len(seen))
    for number in range(PASSES):
        sums = sum(each_pass(state, shift, number == PASSES - 1), start.no_sums)
        shift = np.log((sums.counts + _PRIOR_ROWS * assumed) / assumed)
        counts, totals = np.zeros_like(start.counts), np.zeros_like(start.totals)
        counts[~seen], totals[~seen] = sums.counts[~seen], sums.totals
        is_found = counts >= LEAST_ROWS
        if number >= _WAITING:
            state = replace(
                start,
                counts=start.counts + counts * is_found,
                totals=start.totals + totals * is_found[:, None],
            )
    return state, sums
