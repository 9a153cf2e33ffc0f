"""The curve of unseen against seen accuracy, and the area under it.

The curve is the usual measure of compositional zero-shot learning. One bias is added to the scores
of all holes. As it goes from −∞ to +∞, accuracy on unseen rows rises and accuracy on seen rows
falls. No such bias can change the area under the curve.
"""

import numpy as np


def area_by_row(
    seen_margins: np.ndarray,
    seen_correct: np.ndarray,
    unseen_margins: np.ndarray,
    unseen_correct: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Each seen and each unseen row's share of the area. The mean of either is the area.

    Each argument has a value for each seen or each unseen row. A row's margin is the score of its
    best hole minus that of its best seen combination. It is correct if the best combination of its
    own kind is the true one. The area equals the share of (seen, unseen) pairs of rows that some
    bias gets both right, with a tie counting half.
    """

    def count_below(margins: np.ndarray, others: np.ndarray) -> np.ndarray:
        others = np.sort(others)
        return (others.searchsorted(margins, "left") + others.searchsorted(margins, "right")) / 2

    above = count_below(-seen_margins, -unseen_margins[unseen_correct])
    below = count_below(unseen_margins, seen_margins[seen_correct])
    return seen_correct * above / len(below), unseen_correct * below / len(above)


def seen_unseen_area(*arguments: np.ndarray) -> float:
    """The exact area, from 0 to 1, from the arguments of `area_by_row`."""
    return float(area_by_row(*arguments)[1].mean())


def seen_unseen_curve(
    seen_margins: np.ndarray,
    seen_correct: np.ndarray,
    unseen_margins: np.ndarray,
    unseen_correct: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The seen accuracies in rising order, and the best unseen accuracy that goes with each."""
    seen, unseen = np.sort(seen_margins[seen_correct]), np.sort(unseen_margins[unseen_correct])
    # A row is predicted to be an unseen combination if its margin is above the threshold.
    thresholds = np.concatenate([[-np.inf], seen])
    return (
        seen.searchsorted(thresholds, "right") / len(seen_margins),
        (len(unseen) - unseen.searchsorted(thresholds, "right")) / len(unseen_margins),
    )


def curve_scores(*arguments: np.ndarray) -> dict[str, float]:
    """The usual metrics of compositional zero-shot learning. "best" is a maximum over biases."""
    _, seen_correct, _, unseen_correct = arguments
    seen, unseen = seen_unseen_curve(*arguments)
    return {
        "best_seen": float(seen_correct.mean()),
        "best_unseen": float(unseen_correct.mean()),
        "best_harmonic_mean": float((2 * seen * unseen / (seen + unseen).clip(min=1e-12)).max()),
        "area": seen_unseen_area(*arguments),
    }
