"""Finds held-out combinations that training has in another order."""

from itertools import combinations

import numpy as np

from recombo.data.grid import is_among
from recombo.data.schema import Schema


def mirror_notes(schema: Schema, training: np.ndarray, held_out: np.ndarray) -> list[str]:
    """A note for each two factors that look interchangeable, and are not in `data.unordered`.

    Both arrays are (rows, factors) of labels.
    """
    notes, held_out = [], np.unique(held_out, axis=0)
    names, levels = list(schema.factors), list(schema.factors.values())
    for first, second in combinations(range(len(names)), 2):
        shared = set(levels[first]) & set(levels[second])
        # Integer labels such as 0, 1, 2 overlap without being the same levels.
        is_numbered = all(map(str.isdigit, shared))
        is_alike = 2 * len(shared) > max(len(levels[first]), len(levels[second]))
        if is_numbered or not is_alike or {first, second} <= set(schema.unordered.factors):
            continue
        mirrors = held_out.copy()
        for source, target in ((first, second), (second, first)):
            index_of = {name: index for index, name in enumerate(levels[target])}
            translated = np.array([index_of.get(name, -1) for name in levels[source]])
            mirrors[:, target] = translated[held_out[:, source]]
        if count := is_among(mirrors[(mirrors >= 0).all(1)], training).sum():
            pair = f"{names[first]}, {names[second]}"
            notes.append(
                f"{count:,} of {len(held_out):,} held-out combinations are in training with "
                f"{names[first]} and {names[second]} swapped. If their order does not matter, that "
                f"inflates the test scores: set data.unordered: [{pair}]."
            )
    return notes
