"""Means, intervals, and the few figures that runs are compared by."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from recombo.data.grid import is_among

# The standard normal quantile for a two-sided 95% interval.
_Z = 1.959964
# The contents of metrics.json: each method's scores by name.
Metrics = dict[str, dict[str, Any]]
# The standard baselines, each with its name in the verdict.
ORDINARY_METHODS = {"logistic": "ordinary logistic regression", "plain": "an ordinary network"}
SCORES = ("validation_unseen", "validation_seen", "unseen", "seen", "area")
_SUMMARISED = (*SCORES, "calibration_error", "new_session", "new_level")
_TRACKED = (*_SUMMARISED, "seen_error", "unseen_error")


def accuracy(predicted: np.ndarray, labels: np.ndarray) -> float | None:
    """The fraction of rows with every factor correct, or None if there are no rows."""
    return float((predicted == labels).all(1).mean()) if len(labels) else None


def transfer_error_rate(
    predicted: np.ndarray, labels: np.ndarray, training_combinations: np.ndarray
) -> float | None:
    """The fraction of wrong predictions that are a training combination. None if none is wrong."""
    errors = predicted[(predicted != labels).any(1)]
    return float(is_among(errors, training_combinations).mean()) if len(errors) else None


def mean(values: Sequence[float | None]) -> float | None:
    """The mean of the values that are not None, or None if there are none."""
    numbers = [value for value in values if value is not None]
    return float(np.mean(numbers)) if numbers else None


def t_interval(values: Sequence[float], lowest: float = 0.0) -> list[float] | None:
    """Student's 95% interval for the mean, clipped to [lowest, 1]. None for under two values."""
    from scipy.special import stdtrit

    if len(values) < 2:
        return None
    center = np.mean(values)
    margin = stdtrit(len(values) - 1, 0.975) * np.std(values, ddof=1) / np.sqrt(len(values))
    return [max(lowest, float(center - margin)), min(1.0, float(center + margin))]


def wilson_interval(proportion: float, n_rows: float) -> list[float]:
    """The 95% Wilson score interval for a proportion measured on `n_rows` independent rows."""
    n_adjusted = n_rows + _Z**2
    center = (proportion * n_rows + _Z**2 / 2) / n_adjusted
    margin = _Z * math.sqrt(n_rows * proportion * (1 - proportion) + _Z**2 / 4) / n_adjusted
    return [max(0.0, center - margin), min(1.0, center + margin)]


def paired_difference_interval(win_rate: float, loss_rate: float, n_rows: float) -> list[float]:
    """The 95% Agresti-Min interval for the difference of two accuracies on the same rows.

    `win_rate` is the fraction of rows that only the first method gets right, and `loss_rate` the
    fraction that only the second does.
    """
    n_adjusted = n_rows + 2
    wins = (win_rate * n_rows + 0.5) / n_adjusted
    losses = (loss_rate * n_rows + 0.5) / n_adjusted
    margin = _Z * math.sqrt((wins + losses - (wins - losses) ** 2) / n_adjusted)
    return [max(-1.0, wins - losses - margin), min(1.0, wins - losses + margin)]


def calibration_error(confidence: np.ndarray, is_correct: np.ndarray, bins: int = 10) -> float:
    """The expected calibration error (ECE), with bins of equal width. Both arrays are (rows,)."""
    bin_indices = np.minimum(confidence * bins, bins - 1).astype(int)
    gaps = np.bincount(bin_indices, weights=is_correct - confidence)
    return float(np.abs(gaps).sum() / len(bin_indices))


def best_rival(metrics: Metrics, key: str = "unseen") -> str | None:
    """The rival with the highest test score `key`. A user's own method is a rival too."""
    rivals = [n for n, s in metrics.items() if s["role"] == "rival" and s[key] is not None]
    return max(rivals, key=lambda name: metrics[name][key], default=None)


def ordinary_method(metrics: Metrics) -> str:
    """The standard baseline with the higher sum of unseen and seen test accuracy."""

    def total(name: str) -> float:
        return float(metrics[name]["unseen"] + (metrics[name]["seen"] or 0))

    return max((name for name in ORDINARY_METHODS if name in metrics), key=total)


def combined_interval(scores: dict[str, Any], name: str) -> list[float] | None:
    """An interval that covers both the one over the test rows and the one over the seeds.

    Two seeds give an interval that covers nearly everything, so that one counts from three.
    """
    bounds = list(scores.get(f"{name}_row_interval") or ())
    if len(scores["unseen_by_repeat"]) > 2:
        bounds += scores.get(f"{name}_interval") or ()
    return [min(bounds), max(bounds)] if bounds else None


def summary(metrics: Metrics, listed: Sequence[str] = _SUMMARISED, key: str = "unseen") -> Metrics:
    """What `dvc metrics` shows: the model's `listed` scores, and the best rival by `key`."""
    model = {name: metrics["model"][name] for name in listed if name in metrics["model"]}
    model["chosen"] = ", ".join(dict.fromkeys(metrics["model"]["chosen"]))
    if (rival := best_rival(metrics, key)) is None:
        return {"model": model}
    model["lead"] = metrics[rival]["model_lead"]
    return {"model": model, "best_rival": {"name": rival, key: metrics[rival][key]}}


def tracked_metrics(metrics: Metrics) -> dict[str, float]:
    """The figures that MLflow gets, by its names for them."""
    tracked = {
        f"{method.replace(':', '/')}.{name}": scores[name]
        for method, scores in metrics.items()
        for name in _TRACKED
        if scores.get(name) is not None
    }
    if rival := best_rival(metrics):
        tracked["model.lead"] = metrics[rival]["model_lead"]
        intervals = {
            "unseen": combined_interval(metrics["model"], "unseen"),
            "lead": combined_interval(metrics[rival], "model_lead"),
        }
        for name, interval in intervals.items():
            if interval:
                tracked[f"model.{name}_low"], tracked[f"model.{name}_high"] = interval
    return tracked
