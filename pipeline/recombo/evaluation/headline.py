"""The few figures that a person compares between runs."""

from typing import Any

Metrics = dict[str, dict[str, Any]]
_RIVALS = ("seen_softmax", "additive", "plain_seen_softmax", "plain", "linear")
_TRACKED = ("seen", "unseen", "seen_error", "unseen_error", "calibration_error")


def best_rival(metrics: Metrics) -> str | None:
    """The strongest on unseen test rows, a user's own method included."""
    rivals = [
        n for n, own in metrics.items() if (n in _RIVALS or ":" in n) and own["unseen"] is not None
    ]
    return max(rivals, key=lambda name: metrics[name]["unseen"], default=None)


def interval_of(scores: dict[str, Any], name: str) -> list[float] | None:
    """Wide enough for both kinds of luck: of the seeds, and of the test rows.

    Two seeds give an interval that covers nearly everything, so it takes three.
    """
    kinds = ("row_interval", "interval")[: 1 + (len(scores["unseen_by_repeat"]) > 2)]
    bounds = [bound for kind in kinds for bound in scores.get(f"{name}_{kind}") or ()]
    return [min(bounds), max(bounds)] if bounds else None


def summary(metrics: Metrics) -> dict[str, Any]:
    """What `dvc metrics` and `dvc exp show` list."""
    model, rival = metrics["model"], best_rival(metrics)
    own: dict[str, Any] = {
        key: model[key] for key in ("unseen", "seen", "calibration_error") if key in model
    }
    found: Metrics = {"model": {**own, "chosen": ", ".join(dict.fromkeys(model["chosen"]))}}
    if rival:
        found["model"]["lead"] = metrics[rival]["model_lead"]
        found["best_rival"] = {"name": rival, "unseen": metrics[rival]["unseen"]}
    return found


def tracked_metrics(metrics: Metrics) -> dict[str, float]:
    """By the names that MLflow gets."""
    found = {
        f"{method.replace(':', '/')}.{name}": scores[name]
        for method, scores in metrics.items()
        for name in _TRACKED
        if scores.get(name) is not None
    }
    if rival := best_rival(metrics):
        found["model.lead"] = metrics[rival]["model_lead"]
        for name, scores, key in (
            ("unseen", metrics["model"], "unseen"),
            ("lead", metrics[rival], "model_lead"),
        ):
            ends = zip(("low", "high"), interval_of(scores, key) or (), strict=False)
            found |= {f"model.{name}_{end}": value for end, value in ends}
    return found
