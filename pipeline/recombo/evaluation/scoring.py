"""Turns every method's answers into the contents of metrics.json."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from recombo.data.schema import TESTS, Samples
from recombo.evaluation.metrics import (
    accuracy,
    calibration_error,
    lead_interval,
    mean,
    t_interval,
    transfer_error_rate,
    wilson_interval,
)
from recombo.models.targets.base import Verdicts

_FIRST = (
    "model",
    "slots",
    "encoder_only",
    "joined",
    "mixed_effects",
    "seen_softmax",
    "additive",
    "plain_seen_softmax",
    "plain",
    "linear",
    "ceiling",
    "adapted",
)
Metrics = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Test:
    """One test split of one repeat, without its inputs, and what each method made of it."""

    rows: Samples
    truth: np.ndarray
    verdicts: dict[str, Verdicts]
    confidence: dict[str, np.ndarray]
    # Of g, h and f.
    search_steps: np.ndarray

    def is_right(self, method: str) -> np.ndarray:
        return np.asarray((self.verdicts[method].found == self.truth).all(1))


# For each repeat, by split.
Tests = Sequence[dict[str, Test]]


def score_methods(tests: Tests, training_combinations: list[np.ndarray]) -> Metrics:
    present = dict.fromkeys(name for own in tests for name in own["test_unseen"].verdicts)
    metrics: Metrics = {}
    for method in dict.fromkeys([*(name for name in _FIRST if name in present), *present]):
        repeats = {r: own for r, own in enumerate(tests) if method in own["test_unseen"].verdicts}
        scores: dict[str, Any] = {"seen": None, "unseen": None}
        for split in TESTS:
            scores |= _side(split, method, {str(r): own[split] for r, own in repeats.items()})
        unseen = {r: own["test_unseen"] for r, own in repeats.items()}
        scores["transfer_error_rate"] = mean(
            [
                transfer_error_rate(own.verdicts[method].found, own.truth, training_combinations[r])
                for r, own in unseen.items()
                if own.rows.schema.factors
            ]
        )
        # Rows of one group or source image are no independent evidence, and nor are repeats.
        units = float(np.mean([len(set(own.rows.sources[:, 0])) for own in unseen.values()]))
        scores["unseen_units"] = units
        scores["unseen_row_interval"] = wilson_interval(scores["unseen"], units) if units else None
        if method != "model" and units:
            scores |= _lead(method, list(unseen.values()), units)
        if units and all(method in own.confidence for own in unseen.values()):
            scores["calibration_error"] = mean(
                [_calibration(method, own) for own in repeats.values()]
            )
        metrics[method] = scores
    return metrics


def _side(split: str, method: str, tests: dict[str, Test]) -> dict[str, Any]:
    side = split.removeprefix("test_")
    pairs = [(own.verdicts[method].found, own.truth) for own in tests.values()]
    scores = [accuracy(*pair) for pair in pairs]
    found = {
        side: mean(scores),
        f"{side}_interval": t_interval([score for score in scores if score is not None]),
        f"{side}_by_repeat": dict(zip(tests, scores, strict=True)),
        f"{side}_by_factor": {
            factor: mean([accuracy(own[:, [k]], true[:, [k]]) for own, true in pairs])
            for k, factor in enumerate(next(iter(tests.values())).rows.schema.factors)
        },
    }
    errors = {repeat: own.verdicts[method].error for repeat, own in tests.items()}
    if None not in errors.values():
        found |= {f"{side}_error": mean(list(errors.values())), f"{side}_error_by_repeat": errors}
    return found


def _lead(method: str, tests: list[Test], units: float) -> dict[str, Any]:
    gains = [own.is_right("model").astype(int) - own.is_right(method) for own in tests]
    leads = [float(gain.mean()) for gain in gains]
    won, lost = (float(np.mean([(gain == sign).mean() for gain in gains])) for sign in (1, -1))
    return {
        "model_lead": mean(leads),
        "model_lead_interval": t_interval(leads, lowest=-1),
        "model_lead_row_interval": lead_interval(won, lost, units),
    }


def _calibration(method: str, splits: dict[str, Test]) -> float:
    return calibration_error(
        np.concatenate([own.confidence[method] for own in splits.values()]),
        np.concatenate([own.is_right(method) for own in splits.values()]),
    )


def search_steps(tests: Tests, is_searched: Sequence[bool]) -> dict[str, float | None]:
    """The mean steps a row, on each kind of combination."""
    return {
        f"{split.removeprefix('test_')}_steps": mean(
            [
                float(own[split].search_steps.mean()) * counts
                for own, counts in zip(tests, is_searched, strict=True)
                if len(own[split].rows)
            ]
        )
        for split in TESTS
    }
