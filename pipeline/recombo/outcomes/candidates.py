"""Lists the combinations that could be measured next."""

import math
from dataclasses import dataclass

import numpy as np

from recombo.data.design import Design
from recombo.data.grid import combination_ids, is_among
from recombo.data.possible import Possible

# A larger grid is sampled.
_MAX_ENUMERATED = 250_000
_SAMPLE_SIZE = 50_000


@dataclass(frozen=True)
class Candidates:
    """Possible combinations that were not measured, each once, as (rows, factors) `labels`."""

    labels: np.ndarray
    # False if they are only a sample.
    is_complete: bool


def unmeasured_combinations(
    design: Design,
    measured: np.ndarray,
    possible: Possible | None,
    near: np.ndarray | None = None,
) -> Candidates:
    """Lists the possible combinations that are not in `measured`.

    On a huge grid, it lists only a random sample and the neighbours of the rows of `near`.
    """
    listed = possible.factors if possible else ()
    free = [factor for factor in range(len(design.level_counts)) if factor not in listed]
    shape = [len(possible.combinations) if possible else 1, *np.take(design.level_counts, free)]
    is_complete = math.prod(map(int, shape)) <= max(_MAX_ENUMERATED, shape[0])
    if is_complete:
        indices = np.indices(shape).reshape(len(shape), -1).T
    else:
        indices = np.random.default_rng(0).integers(shape, size=(_SAMPLE_SIZE, len(shape)))
    labels = np.empty((len(indices), len(design.level_counts)), np.int64)
    labels[:, free] = indices[:, 1:]
    if possible:
        labels[:, listed] = possible.combinations[indices[:, 0]]
    if not is_complete and near is not None:
        labels = np.vstack([labels, _neighbours(design, near)])
    labels = design.schema.unordered.canonical(labels)
    labels = labels[is_possible(design, labels, possible) & ~is_among(labels, measured)]
    return Candidates(labels[np.unique(combination_ids(labels), True)[1]], is_complete)


def is_possible(design: Design, labels: np.ndarray, possible: Possible | None) -> np.ndarray:
    """A mask over canonical `labels`. A + A is possible if the table or else the data has it."""
    unordered = design.schema.unordered
    mask = possible.allows(labels) if possible else np.ones(len(labels), bool)
    is_listed = possible and set(unordered.factors) <= set(possible.factors)
    return mask if is_listed else mask & unordered.is_valid(labels)


def _neighbours(design: Design, labels: np.ndarray) -> np.ndarray:
    """The combinations that differ from a row of `labels` in at most one factor."""
    parts = []
    for factor, count in enumerate(design.level_counts):
        changed = labels.repeat(count, axis=0)
        changed[:, factor] = np.tile(np.arange(count), len(labels))
        parts.append(changed)
    return np.vstack(parts)
