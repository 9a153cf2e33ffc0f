"""Means and intervals, and the few figures of metrics.json that methods are compared by."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from recombo.data.grid import is_among

# The standard normal quantile for a two-sided 95% interval.
_Z = 1.959964
# The contents of metrics.json: each method's scores by name.
Metrics = dict[str, dict[str, Any]]
# The baselines that stand for ordinary practice, each with its name in the verdict.
ORDINARY_METHODS = {
    "logistic": "ordinary logistic regression",
    "plain": "an ordinary network",
    "forest": "an ordinary random forest",
}
# For each score, the key of the model's lead in it over another method.
LEADS = {
    "area": "model_area_lead",
    "unseen": "model_lead",
    "seen": "model_seen_lead",
    "r2": "model_lead",
}
SCORES = ("validation_unseen", "validation_seen", "unseen", "seen", "area")
# These have no unit, so a study of several outcomes reports their mean too.
UNITLESS_SCORES = ("r2", "spearman", "coverage", "validation_r2", "validation_new_level_r2")
_SUMMARISED = (
    *(*SCORES, "unseen_by_combination", "worst_combination"),
    *("calibration_error", "new_session", "new_level"),
    *(*UNITLESS_SCORES, "rmse", "mae", "interval_width"),
)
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


def calibration_error(confidence: np.ndarray, is_correct: np.ndarray, bins: int = 10) -> float:
    """The expected calibration error (ECE), with bins of equal width. Both arrays are (rows,)."""
    bin_indices = np.minimum(confidence * bins, bins - 1).astype(int)
    gaps = np.bincount(bin_indices, weights=is_correct - confidence)
    return float(np.abs(gaps).sum() / len(bin_indices))


def mean(values: Sequence[float | None]) -> float | None:
    """The mean of the values that are not None, or None if there are none."""
    numbers = [value for value in values if value is not None]
    return float(np.mean(numbers)) if numbers else None


def t_margin(count: int, variance: float) -> float:
    """Half the width of Student's 95% interval, for an estimate from `count` independent units."""
    from scipy.special import stdtrit

    return float(stdtrit(count - 1, 0.975) * math.sqrt(variance))


def wilson_interval(proportion: float, n_rows: float) -> list[float]:
    """The 95% Wilson score interval for a proportion measured on `n_rows` independent rows."""
    n_adjusted = n_rows + _Z**2
    center = (proportion * n_rows + _Z**2 / 2) / n_adjusted
    margin = _Z * math.sqrt(n_rows * proportion * (1 - proportion) + _Z**2 / 4) / n_adjusted
    return [max(0.0, center - margin), min(1.0, center + margin)]


def jackknife_margin(
    samples: Sequence[tuple[np.ndarray, np.ndarray]], min_error: float = 0.0
) -> float | None:
    """Half the width of a 95% interval, by leaving out one group of rows at a time.

    The statistic is the sum of the samples' means. Each sample is a pair of (rows,) arrays: values
    and group indices. Samples may share groups. `min_error` is added to the standard
    error in quadrature. Returns None if a sample has only one group.
    """
    count = min(int(np.count_nonzero(np.bincount(groups))) for _, groups in samples)
    if count < 2:
        return None
    changes = np.zeros(1 + max(groups.max() for _, groups in samples))
    for values, groups in samples:
        rows_left = len(values) - np.bincount(groups, minlength=len(changes))
        changes += np.bincount(groups, values - values.mean(), len(changes)) / rows_left
    return t_margin(count, (1 - 1 / count) * float(changes @ changes) + min_error**2)


def over_repeats(
    name: str, values: dict[str, float | None], limits: tuple[float, float] = (0, 1)
) -> dict[str, Any]:
    """A score's entries in metrics.json: its mean, each repeat's value, and a 95% interval."""
    numbers, bounds = [value for value in values.values() if value is not None], None
    if len(numbers) > 1:
        margin = t_margin(len(numbers), np.var(numbers, ddof=1) / len(numbers))
        bounds = np.clip(np.mean(numbers) + np.array([-margin, margin]), *limits).tolist()
    return {name: mean(numbers), f"{name}_by_repeat": values, f"{name}_interval": bounds}


def combined_interval(scores: dict[str, Any], name: str) -> list[float] | None:
    """An interval that covers both the sampling error of the test rows and the repeats.

    Student's interval over two repeats covers nearly everything, so only their range counts.
    """
    if not (bounds := scores.get(f"{name}_row_interval")):
        return None
    repeats = [value for value in scores[f"{name}_by_repeat"].values() if value is not None]
    bounds = bounds + (scores[f"{name}_interval"] if len(repeats) > 2 else repeats)
    return [min(bounds), max(bounds)]


def main_score(metrics: Metrics) -> str | None:
    """The name of the score that ranks the methods, or None if the study has no score."""
    keys = ("area", "unseen", "r2", "validation_unseen", "validation_r2")
    return next((key for key in keys if metrics["model"].get(key) is not None), None)


def _best_of(metrics: Metrics, names: Sequence[str]) -> str | None:
    key = main_score(metrics) or ""
    scores = {n: s[key] for n, s in metrics.items() if n in names and s.get(key) is not None}
    return max(scores, key=scores.__getitem__, default=None)


def ordinary_method(metrics: Metrics) -> str | None:
    """The best of the standard baselines."""
    return _best_of(metrics, list(ORDINARY_METHODS))


def best_rival(metrics: Metrics) -> str | None:
    """The best rival that is not the selected model itself. A user's own method is a rival too."""
    rivals = [n for n, s in metrics.items() if s["role"] == "rival" and not s.get("is_model")]
    return _best_of(metrics, rivals)


def summary(metrics: Metrics) -> Metrics:
    """What `dvc metrics` shows: the main scores of the model and of the best rival."""
    model = {name: metrics["model"][name] for name in _SUMMARISED if name in metrics["model"]}
    model["chosen"] = ", ".join(dict.fromkeys(metrics["model"]["chosen"]))
    if (rival := best_rival(metrics)) is None or "model_lead" not in metrics[rival]:
        return {"model": model}
    model["lead"] = metrics[rival]["model_lead"]
    scores = {key: metrics[rival][key] for key in LEADS if key in metrics[rival]}
    return {"model": model, "best_rival": {"name": rival, **scores}}


def tracked_metrics(metrics: Metrics) -> dict[str, float]:
    """The figures that MLflow gets, by names that it accepts."""
    sections = {method.replace(":", "/"): scores for method, scores in metrics.items()}
    outcomes = metrics["model"].get("outcomes", {})
    for number, (name, scores) in enumerate(outcomes.items() if len(outcomes) > 1 else ()):
        sections[f"model.{number}_{re.sub(r'[^A-Za-z0-9]+', '_', name)[:100]}"] = scores
    tracked = {
        f"{prefix}.{key}": scores.get(key)
        for prefix, scores in sections.items()
        for key in _TRACKED
    }
    rival = metrics.get(best_rival(metrics) or "", {})
    tracked["model.lead"] = rival.get("model_lead")
    intervals = {
        "unseen": combined_interval(metrics["model"], "unseen"),
        "lead": combined_interval(rival, "model_lead"),
    }
    for name, interval in intervals.items():
        tracked[f"model.{name}_low"], tracked[f"model.{name}_high"] = interval or (None, None)
    return {name: value for name, value in tracked.items() if value is not None}
