"""Makes the levels' scores fit unordered factors, on a grid that scores each factor on its own."""

import numpy as np

from recombo.data.unordered import Unordered


def assign_places(shared_logits: np.ndarray, unordered: Unordered) -> list[np.ndarray]:
    """Each unordered factor's (rows, levels) scores, from logits that ignore the order.

    The best levels take the places in canonical order. A repeatable level takes a further place if
    its probability, divided among its places, still leads. Each factor's scores then rule out the
    levels of the other places.
    """
    rows, remaining = np.arange(len(shared_logits)), shared_logits.copy()
    places, chosen = np.zeros(shared_logits.shape), []
    for _ in unordered.factors:
        best = remaining.argmax(1)
        places[rows, best] += 1
        divided = shared_logits[rows, best] - np.log(places[rows, best] + 1)
        remaining[rows, best] = np.where(np.isin(best, unordered.repeatable), divided, -np.inf)
        chosen.append(best)
    scores = []
    for level in np.sort(chosen, axis=0):
        place_scores = np.where(places > 0, shared_logits.min(1, keepdims=True), shared_logits)
        place_scores[rows, level] = shared_logits[rows, level]
        scores.append(place_scores)
    return scores


def sort_places(scores: list[np.ndarray]) -> list[np.ndarray]:
    """Reorders each row's (rows, levels) scores, so that its best levels are in canonical order."""
    stacked = np.stack(scores)
    order = stacked.argmax(2).argsort(0, kind="stable")
    return list(np.take_along_axis(stacked, order[:, :, None], axis=0))
