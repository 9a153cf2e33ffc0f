"""Accuracy, and how sure it is."""

import math
from collections.abc import Sequence

import numpy as np

from recombo.data.grid import is_among

_Z = 1.959964


def accuracy(predicted: np.ndarray, labels: np.ndarray) -> float | None:
    """The share of rows with every factor right. None without rows."""
    return float((predicted == labels).all(1).mean()) if len(labels) else None


def transfer_error_rate(
    predicted: np.ndarray, labels: np.ndarray, training_combinations: np.ndarray
) -> float | None:
    """The share of wrong predictions that name a training combination. None if none is wrong."""
    wrong = predicted[(predicted != labels).any(1)]
    return float(is_among(wrong, training_combinations).mean()) if len(wrong) else None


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


def wilson_interval(share: float, rows: float) -> list[float]:
    """The 95% interval of an accuracy that was measured on so many independent rows."""
    padded = rows + _Z**2
    middle = (share * rows + _Z**2 / 2) / padded
    half = _Z * math.sqrt(rows * share * (1 - share) + _Z**2 / 4) / padded
    return [max(0.0, middle - half), min(1.0, middle + half)]


def lead_interval(won: float, lost: float, rows: float) -> list[float]:
    """The same for a lead, from the shares that one method alone gets right (Agresti and Min)."""
    padded = rows + 2
    won, lost = ((share * rows + 0.5) / padded for share in (won, lost))
    half = _Z * math.sqrt((won + lost - (won - lost) ** 2) / padded)
    return [max(-1.0, won - lost - half), min(1.0, won - lost + half)]


def calibration_error(confidence: np.ndarray, is_right: np.ndarray, bins: int = 10) -> float:
    """The mean gap between confidence and accuracy, over bins of equal width."""
    own = np.minimum(confidence * bins, bins - 1).astype(int)
    return float(np.abs(np.bincount(own, is_right - confidence)).sum() / len(own))
