"""Accuracy, and how sure its mean over repeats is."""

from collections.abc import Sequence

import numpy as np

from recombo.data.grid import is_among


def accuracy(predicted: np.ndarray, labels: np.ndarray) -> float | None:
    """The share of rows with every factor right. None without rows."""
    return float((predicted == labels).all(1).mean()) if len(labels) else None


def transfer_error_rate(
    predicted: np.ndarray, labels: np.ndarray, training_cells: np.ndarray
) -> float | None:
    """The share of wrong predictions that name a training combination. None if none is wrong."""
    wrong = predicted[(predicted != labels).any(1)]
    return float(is_among(wrong, training_cells).mean()) if len(wrong) else None


def mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return float(np.mean(known)) if known else None


def t_interval(values: Sequence[float], lowest: float = 0.0) -> list[float] | None:
    """Student's 95% interval for the mean of repeats. None for a single one."""
    from scipy.special import stdtrit

    if len(values) < 2:
        return None
    half = stdtrit(len(values) - 1, 0.975) * np.std(values, ddof=1) / np.sqrt(len(values))
    return [max(lowest, float(np.mean(values) - half)), min(1.0, float(np.mean(values) + half))]
