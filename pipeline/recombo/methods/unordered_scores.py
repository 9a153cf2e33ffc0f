"""Decodes unordered factors on a grid that is too large to enumerate."""

import numpy as np

from recombo.data.unordered import Unordered


def assign_positions(shared_logits: np.ndarray, unordered: Unordered) -> list[np.ndarray]:
    """Each unordered factor's (rows, levels) scores, from logits that ignore the order.

    The top-k levels are assigned to the k positions in sorted order. A repeatable level can be
    chosen again, with its probability divided by its count (the D'Hondt method). Each position's
    scores then mask the levels of the other positions.
    """
    rows, remaining = np.arange(len(shared_logits)), shared_logits.copy()
    counts, chosen = np.zeros(shared_logits.shape), []
    for _ in unordered.factors:
        best = remaining.argmax(1)
        counts[rows, best] += 1
        divided = shared_logits[rows, best] - np.log(counts[rows, best] + 1)
        remaining[rows, best] = np.where(np.isin(best, unordered.repeatable), divided, -np.inf)
        chosen.append(best)
    scores = []
    for level in np.sort(chosen, axis=0):
        masked = np.where(counts > 0, shared_logits.min(1, keepdims=True), shared_logits)
        masked[rows, level] = shared_logits[rows, level]
        scores.append(masked)
    return scores


def sort_positions(scores: list[np.ndarray]) -> list[np.ndarray]:
    """Reorders each row's (rows, levels) scores, so that its best levels are in canonical order."""
    stacked = np.stack(scores)
    order = stacked.argmax(2).argsort(0, kind="stable")
    return list(np.take_along_axis(stacked, order[:, :, None], axis=0))
