"""Test-time optimization of a whole batch: each hole gets a latent that its rows share.

The latent is the hole's interaction. Where the noise is white, its prior has a variance λ on each
axis, so n rows move the hole's mean λn / (1 + λn) of the way to theirs, and leave it a variance
of λ / (1 + λn). A hole that was found can then be scored as a seen combination is, and that score
is mixed into the model's own.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np
from scipy.special import log_softmax, logsumexp, softmax

from recombo.core.journal import Result
from recombo.methods.grid import Grid

_PASSES = 5
# A hole with fewer rows than this is left as it was.
_LEAST_ROWS = 2.0
# The batch's own shares of the combinations start from so many imaginary rows.
_PRIOR_ROWS = 50


@dataclass(frozen=True)
class Extent:
    """How far to adapt, as validation chose. The defaults change nothing."""

    # Of the model's own log chances, of the new scores, and a bias towards the holes.
    weights: tuple[float, ...] = (1.0, 0.0, 0.0)
    # A row farther than this from every combination is foreign, and teaches nothing.
    reach: float = 1e300
    # A batch of seen combinations alone may seem to have this share of holes.
    false_share: float = 0.0


@dataclass(frozen=True)
class Sums:
    """All that a pass keeps of its rows."""

    # Of each combination; and each hole's sum of rows.
    counts: np.ndarray
    totals: np.ndarray
    foreign: int = 0
    # The rows that the model, as it was, took for holes.
    taken_for_holes: int = 0

    def __add__(self, other: "Sums") -> "Sums":
        return Sums(*(getattr(self, f.name) + getattr(other, f.name) for f in fields(self)))


@dataclass(frozen=True)
class Adaptation:
    basis: np.ndarray
    variances: np.ndarray
    # Of every combination, in that basis, before any adapting.
    means: np.ndarray
    is_seen: np.ndarray
    # What batches have shown of each hole.
    counts: np.ndarray
    totals: np.ndarray
    extent: Extent

    @classmethod
    def of(cls, mixed_effects: Result, grid: Grid, extent: Extent) -> "Adaptation":
        tight, loose, means = (
            mixed_effects.arrays[n].astype(float) for n in ("tight", "loose", "means")
        )
        relative = np.linalg.solve(loose, tight)
        variances, axes = np.linalg.eigh(relative.T @ relative)
        basis, blank = tight @ axes, np.zeros_like(means[~grid.is_seen])
        variances = (variances - 1).clip(min=0)
        return cls(basis, variances, means @ basis, grid.is_seen, blank[:, 0], blank, extent)

    def stored(self) -> Result:
        arrays = {own.name: getattr(self, own.name) for own in fields(self)[:-1]}
        return Result(arrays, vars(self.extent))

    @classmethod
    def from_stored(cls, stored: Result) -> "Adaptation":
        return cls(**stored.arrays, extent=Extent(**stored.notes))

    @property
    def is_active(self) -> bool:
        return bool(self.extent.weights[1] and self.counts.any())

    @cached_property
    def _posterior(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Which combinations are seen or found, and their means and variances."""
        holes, counts = ~self.is_seen, self.counts[:, None]
        left = self.variances / (1 + self.variances * counts)
        means, spreads, is_known = self.means.copy(), np.ones_like(self.means), self.is_seen.copy()
        means[holes] += left * (self.totals - counts * means[holes])
        spreads[holes] += left
        is_known[holes] = self.counts > 0
        return is_known, means[is_known], spreads[is_known]

    def applied(self, log_chances: np.ndarray, whitened: np.ndarray) -> np.ndarray:
        """A hole that was not found keeps its chance, since it may well come later."""
        if not self.is_active:
            return log_chances
        (known, means, spreads), (own, new, bias) = self._posterior, self.extent.weights
        scores = whitened.shape[1] * np.log(_distances(whitened, means, spreads))
        scores = -(scores + np.log(spreads).sum(1)) / 2
        before, after = log_chances[:, known], log_chances.copy()
        mixed = own * before + new * scores + bias * ~self.is_seen[known]
        after[:, known] = log_softmax(mixed, 1) + logsumexp(before, 1, keepdims=True)
        return after

    def strangeness(self, whitened: np.ndarray) -> np.ndarray:
        """The distance to the nearest combination, were it a hole."""
        spreads = np.broadcast_to(1 + self.variances, self.means.shape)
        return np.asarray(_distances(whitened, self.means, spreads).min(1))

    @property
    def no_sums(self) -> Sums:
        return Sums(np.zeros(len(self.means)), np.zeros_like(self.totals))

    def sums(self, log_chances: np.ndarray, whitened: np.ndarray, shift: np.ndarray) -> Sums:
        """Shares each row out among the combinations. `shift` is the batch's own prior."""
        is_near = self.strangeness(whitened) <= self.extent.reach
        rows, before = whitened[is_near], log_chances[is_near]
        shares = softmax(self.applied(before, rows) + shift, 1)
        strays = int((~self.is_seen[before.argmax(1)]).sum())
        return Sums(shares.sum(0), shares[:, ~self.is_seen].T @ rows, int((~is_near).sum()), strays)


def _distances(rows: np.ndarray, means: np.ndarray, spreads: np.ndarray) -> np.ndarray:
    found = np.square(rows) @ (1 / spreads).T - 2 * rows @ (means / spreads).T
    return (found + (np.square(means) / spreads).sum(1)).clip(min=1e-6)


# One pass over the batch, given the adaptation so far, the shift, and whether it is the last.
Pass = Callable[[Adaptation, np.ndarray, bool], Iterable[Sums]]


def adapt(start: Adaptation, each_pass: Pass) -> tuple[Adaptation, Sums]:
    """Expectation maximisation of the holes' latents, and of how common each combination is.

    The second only shares the rows out, and is not kept.
    """
    seen, state, shift = start.is_seen, start, np.zeros(len(start.is_seen))
    # What calibration takes the shares to be.
    assumed = np.where(seen, 1 / seen.sum(), 1 / max((~seen).sum(), 1)) / 2
    for number in range(_PASSES):
        sums = sum(each_pass(state, shift, number == _PASSES - 1), start.no_sums)
        shift = np.log(sums.counts / assumed + _PRIOR_ROWS)
        expected = start.extent.false_share * sums.counts.sum()
        has_holes = sums.taken_for_holes > expected + 2 * np.sqrt(expected)
        # The first pass only finds the shares.
        is_found = (sums.counts[~seen] >= _LEAST_ROWS) & bool(has_holes and number)
        state = replace(
            start,
            counts=start.counts + sums.counts[~seen] * is_found,
            totals=start.totals + sums.totals * is_found[:, None],
        )
    return state, sums
