"""Turns every method's predictions into the contents of metrics.json."""

from typing import Any

import numpy as np

from recombo.metrics import accuracy, mean, t_interval, transfer_error_rate
from recombo.predictions import Predictions

_ORDER = ("model", "encoder_only", "plain", "linear", "ceiling")


def score_methods(
    predictions: Predictions,
    labels: dict[tuple[int, str], np.ndarray],
    training_cells: list[np.ndarray],
    factors: list[str],
) -> dict[str, dict[str, Any]]:
    """`labels` is keyed by repeat and split; `training_cells` has an entry for each repeat."""
    present = dict.fromkeys(method for method, _, _ in predictions)
    metrics: dict[str, dict[str, Any]] = {}
    for method in dict.fromkeys([*(name for name in _ORDER if name in present), *present]):
        repeats = [
            r for r in range(len(training_cells)) if (method, r, "test_unseen") in predictions
        ]
        own: dict[str, Any] = {"seen": None, "unseen": None}
        for side in ("seen", "unseen"):
            pairs = [
                (predictions[method, r, f"test_{side}"], labels[r, f"test_{side}"]) for r in repeats
            ]
            scores = [accuracy(*pair) for pair in pairs]
            own[side] = mean(scores)
            own[f"{side}_interval"] = t_interval([score for score in scores if score is not None])
            own[f"{side}_by_repeat"] = dict(zip(map(str, repeats), scores, strict=True))
            own[f"{side}_by_factor"] = {
                factor: mean([accuracy(found[:, [k]], true[:, [k]]) for found, true in pairs])
                for k, factor in enumerate(factors)
            }
        rates = [
            transfer_error_rate(*pair, training_cells[r])
            for r, pair in zip(repeats, pairs, strict=True)
        ]
        own["transfer_error_rate"] = mean(rates)
        if method != "model":
            ours = metrics["model"]["unseen_by_repeat"]
            leads = [ours[repeat] - score for repeat, score in own["unseen_by_repeat"].items()]
            own["model_lead"], own["model_lead_interval"] = (
                mean(leads),
                t_interval(leads, lowest=-1),
            )
        metrics[method] = own
    return metrics
