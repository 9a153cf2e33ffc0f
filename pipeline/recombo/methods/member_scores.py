"""The scores of an ensemble's members, on the same combinations."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from recombo.data.grid import combination_keys, first_occurrences
from recombo.methods.grid import Grid
from recombo.methods.scores import Scores
from recombo.methods.shortlist import exact_scores, with_shortlist


@dataclass(frozen=True)
class MemberScores:
    """The columns are all the combinations, or on a large grid all that any member shortlists."""

    grid: Grid
    # (rows, columns, factors), and two (rows, columns) masks. Shared columns have a single row.
    combinations: np.ndarray
    is_valid: np.ndarray
    is_seen: np.ndarray
    # (rows, columns, members)
    values: np.ndarray
    # Each member's, if it has any.
    evidence: list[np.ndarray | None]
    # On a large grid, (rows, all levels, members).
    level_values: np.ndarray | None = None

    @classmethod
    def of(cls, members: Sequence[Scores], grid: Grid) -> "MemberScores":
        evidence = [scores.evidence for scores in members]
        values = np.stack([scores.values for scores in members], 2)
        if grid.is_enumerated:
            masks = grid.is_valid[None], grid.is_seen[None]
            return cls(grid, grid.combinations[None], *masks, values, evidence)
        combinations, is_valid = _union([with_shortlist(s, grid).shortlist for s in members])
        exact = np.stack([exact_scores(s, grid, combinations) for s in members], 2)
        is_seen = grid.find_trained(combinations) >= 0
        return cls(grid, combinations, is_valid, is_seen, exact, evidence, values)

    def take(self, rows: np.ndarray) -> "MemberScores":
        names = ["values"]
        if not self.grid.is_enumerated:
            names += ["combinations", "is_valid", "is_seen", "level_values"]
        evidence = [None if values is None else values[rows] for values in self.evidence]
        return replace(self, evidence=evidence, **{n: getattr(self, n)[rows] for n in names})

    def columns_of(self, labels: np.ndarray) -> np.ndarray:
        """(rows,): the column of each row's label, or −1 if it is not shortlisted."""
        if self.grid.is_enumerated:
            return self.grid.column_indices(labels)
        is_same = combination_keys(self.combinations) == combination_keys(labels)[:, None]
        is_same &= self.is_valid
        return np.where(is_same.any(1), is_same.argmax(1), -1)

    def best(self, is_candidate: np.ndarray) -> np.ndarray:
        """(rows, members): the highest score among the candidates, or the lowest if none."""
        lowest = self.values.min(1, keepdims=True)
        return np.asarray(np.where(is_candidate[:, :, None], self.values, lowest).max(1))


def _union(shortlists: Sequence[np.ndarray | None]) -> tuple[np.ndarray, np.ndarray]:
    """Each row's distinct combinations, and a mask. Padding repeats a row's first combination."""
    combinations = np.hstack([shortlist for shortlist in shortlists if shortlist is not None])
    is_first = first_occurrences(combination_keys(combinations)) == np.arange(combinations.shape[1])
    is_valid = is_first & (combinations[:, :, 0] >= 0)
    order = np.argsort(~is_valid, 1, kind="stable")[:, : is_valid.sum(1).max(initial=1)]
    is_valid = np.take_along_axis(is_valid, order, 1)
    order = np.where(is_valid, order, order[:, :1])
    return np.take_along_axis(combinations, order[:, :, None], 1), is_valid
