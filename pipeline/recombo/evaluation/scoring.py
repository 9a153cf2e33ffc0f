"""Turns every method's predictions into the contents of metrics.json."""

from typing import Any

import numpy as np

from recombo.data.schema import TESTS, Samples
from recombo.evaluation.metrics import (
    accuracy,
    lead_interval,
    mean,
    t_interval,
    transfer_error_rate,
    wilson_interval,
)
from recombo.evaluation.predictions import Predictions
from recombo.models.targets import TARGETS

_ORDER = ("model", "encoder_only", "plain", "linear", "ceiling")
Metrics = dict[str, dict[str, Any]]
# By repeat and split.
Tests = dict[tuple[int, str], Samples]


def truth_of(samples: Samples) -> np.ndarray:
    """What an answer must equal: every factor's level, or every token."""
    return TARGETS["labels" if samples.schema.factors else "sequence"].truth(samples)


def score_methods(
    predictions: Predictions, tests: Tests, training_combinations: list[np.ndarray]
) -> Metrics:
    """`training_combinations` has an entry for each repeat."""
    truths = {key: truth_of(samples) for key, samples in tests.items()}
    factors = tests[0, "test_unseen"].schema.factors
    present = dict.fromkeys(method for method, _, _ in predictions)
    metrics: Metrics = {}
    for method in dict.fromkeys([*(name for name in _ORDER if name in present), *present]):
        repeats = [
            r
            for r in range(len(training_combinations))
            if (method, r, "test_unseen") in predictions
        ]
        own: dict[str, Any] = {"seen": None, "unseen": None}
        for side, split in zip(("seen", "unseen"), TESTS, strict=True):
            pairs = [(predictions[method, r, split], truths[r, split]) for r in repeats]
            scores = [accuracy(*pair) for pair in pairs]
            own[side] = mean(scores)
            own[f"{side}_interval"] = t_interval([score for score in scores if score is not None])
            own[f"{side}_by_repeat"] = dict(zip(map(str, repeats), scores, strict=True))
            own[f"{side}_by_factor"] = {
                factor: mean([accuracy(found[:, [k]], true[:, [k]]) for found, true in pairs])
                for k, factor in enumerate(factors)
            }
        rates = zip(repeats, pairs, strict=True) if factors else []
        own["transfer_error_rate"] = mean(
            [transfer_error_rate(*pair, training_combinations[r]) for r, pair in rates]
        )
        # Rows of one group or source image are no independent evidence, and nor are repeats.
        units = float(np.mean([len(set(tests[r, "test_unseen"].sources[:, 0])) for r in repeats]))
        own["unseen_units"] = units
        own["unseen_row_interval"] = wilson_interval(own["unseen"], units)
        if method != "model":
            ours = [predictions["model", r, "test_unseen"] for r in repeats]
            own |= _lead(ours, pairs, units)
        metrics[method] = own
    return metrics


def _lead(
    ours: list[np.ndarray], pairs: list[tuple[np.ndarray, np.ndarray]], units: float
) -> dict[str, Any]:
    gains = [
        (own == truth).all(1).astype(int) - (theirs == truth).all(1)
        for own, (theirs, truth) in zip(ours, pairs, strict=True)
    ]
    leads = [float(gain.mean()) for gain in gains]
    won, lost = (float(np.mean([(gain == sign).mean() for gain in gains])) for sign in (1, -1))
    return {
        "model_lead": mean(leads),
        "model_lead_interval": t_interval(leads, lowest=-1),
        "model_lead_row_interval": lead_interval(won, lost, units),
    }


def image_errors(images: Predictions, tests: Tests) -> Metrics:
    """Each method's squared error a pixel, with pixels from 0 to 1."""
    by_repeat: Metrics = {}
    for (method, repeat, split), found in images.items():
        error = np.square((found - TARGETS["image"].values(tests[repeat, split])) / 255).mean()
        own = by_repeat.setdefault(method, {}).setdefault(
            f"{split.removeprefix('test_')}_error", {}
        )
        own[str(repeat)] = float(error)
    return {
        method: {name: mean(list(own.values())) for name, own in errors.items()}
        | {f"{name}_by_repeat": own for name, own in errors.items()}
        for method, errors in by_repeat.items()
    }


def named_images(images: Predictions, tests: Tests) -> Predictions:
    """An image counts as the combination, seen or unseen, whose target is nearest to it."""
    named = {}
    for (method, repeat, split), found in images.items():
        every = Samples.joined([tests[repeat, own] for own in TESTS])
        combinations, first = np.unique(every.labels, axis=0, return_index=True)
        targets = TARGETS["image"].values(every.take(first)).astype(float)
        distances = np.square(targets).sum(1) - 2 * found @ targets.T
        named[method, repeat, split] = combinations[distances.argmin(1)]
    return named


def search_steps(steps: Predictions) -> dict[str, float | None]:
    """The mean steps a row, on each kind of combination."""
    return {
        f"{split.removeprefix('test_')}_steps": mean(
            [float(own.mean()) for key, own in steps.items() if key[2] == split and len(own)]
        )
        for split in TESTS
    }
