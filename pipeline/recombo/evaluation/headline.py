"""The few figures that a person compares between runs."""

from collections.abc import Sequence
from typing import Any

# The contents of metrics.json: each method's scores by name.
Metrics = dict[str, dict[str, Any]]
# The standard baselines, each with its name in the verdict.
ORDINARY_METHODS = {"logistic": "ordinary logistic regression", "plain": "an ordinary network"}
_SUMMARISED = ("unseen", "seen", "area", "calibration_error", "new_session", "new_level")
_TRACKED = (*_SUMMARISED, "seen_error", "unseen_error")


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
