"""Turns every method's test predictions into the contents of metrics.json."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from recombo.data.schema import TESTS, Samples
from recombo.report.metrics import (
    Metrics,
    accuracy,
    calibration_error,
    curve_scores,
    mean,
    paired_difference_interval,
    t_interval,
    transfer_error_rate,
    wilson_interval,
)
from recombo.training.targets import ScorablePredictions


@dataclass(frozen=True)
class TestSplit:
    """One test split of one repeat, without its inputs, and each method's predictions for it."""

    rows: Samples
    truth: np.ndarray
    predictions: dict[str, ScorablePredictions]
    # Each method's further arrays: its confidence, and what the area needs.
    details: dict[str, dict[str, np.ndarray]]
    # (rows,): the steps of the latent search of g, h and f.
    search_steps: np.ndarray

    def is_correct(self, method: str) -> np.ndarray:
        return np.asarray((self.predictions[method].values == self.truth).all(1))


# For each repeat, by the split's name.
Tests = Sequence[dict[str, TestSplit]]


def score_methods(
    tests: Tests, training_combinations: list[np.ndarray], possible_holes: list[int] | None = None
) -> Metrics:
    """If the methods were told which holes can occur, `possible_holes` counts each repeat's."""
    methods = dict.fromkeys(name for repeat in tests for name in repeat["test_unseen"].predictions)
    is_told = possible_holes is not None
    metrics = {
        method: _score_method(method, tests, training_combinations, is_told) for method in methods
    }
    schema = tests[0]["test_unseen"].rows.schema
    holes = possible_holes or [schema.grid_size - len(trained) for trained in training_combinations]
    if schema.factors and not schema.nuisance and all(holes):
        # A gate can tell that a row is of some hole without knowing anything of which.
        metrics["model"]["unseen_chance"] = mean([1 / count for count in holes])
    return metrics


def _score_method(
    method: str, tests: Tests, trained: list[np.ndarray], is_told: bool
) -> dict[str, Any]:
    repeats = {
        r: splits for r, splits in enumerate(tests) if method in splits[TESTS[0]].predictions
    }
    scores: dict[str, Any] = {"seen": None, "unseen": None}
    if is_told:
        scores["told_possible"] = True
    for split in TESTS:
        scores |= _accuracies(split, method, {str(r): s[split] for r, s in repeats.items()})
    curves = {
        world: {str(r): _curve_scores(method, splits, is_closed) for r, splits in repeats.items()}
        for world, is_closed in (("open_world", False), ("closed_world", True))
    }
    for world, by_repeat in curves.items():
        if found := [curve for curve in by_repeat.values() if curve]:
            scores[world] = {key: mean([curve[key] for curve in found]) for key in found[0]}
    world = "closed_world" if is_told else "open_world"
    areas = {repeat: curve.get("area") for repeat, curve in curves[world].items()}
    scores |= {"area": mean(list(areas.values())), "area_by_repeat": areas}
    unseen = {r: splits["test_unseen"] for r, splits in repeats.items()}
    scores["transfer_error_rate"] = mean(
        [
            transfer_error_rate(test.predictions[method].values, test.truth, trained[r])
            for r, test in unseen.items()
            if test.rows.schema.factors
        ]
    )
    # Rows of one group or source image are not independent evidence, and nor are repeats.
    units = float(np.mean([len(set(test.rows.sources[:, 0])) for test in unseen.values()]))
    scores["unseen_units"] = units
    scores["unseen_row_interval"] = wilson_interval(scores["unseen"], units) if units else None
    if method != "model" and units:
        scores |= _model_lead(method, list(unseen.values()), units)
    if units and all("confidence" in test.details[method] for test in unseen.values()):
        errors = [_calibration_error(method, splits) for splits in repeats.values()]
        scores["calibration_error"] = mean(errors)
    return scores


def _accuracies(split: str, method: str, tests: dict[str, TestSplit]) -> dict[str, Any]:
    """The scores on one split. `tests` has it for each repeat."""
    kind = split.removeprefix("test_")
    pairs = [(test.predictions[method].values, test.truth) for test in tests.values()]
    accuracies = [accuracy(*pair) for pair in pairs]
    factors = next(iter(tests.values())).rows.schema.scored.factors
    scores = {
        kind: mean(accuracies),
        f"{kind}_interval": t_interval([value for value in accuracies if value is not None]),
        f"{kind}_by_repeat": dict(zip(tests, accuracies, strict=True)),
        f"{kind}_by_factor": {
            factor: mean([accuracy(predicted[:, [k]], truth[:, [k]]) for predicted, truth in pairs])
            for k, factor in enumerate(factors)
        },
    }
    errors = {repeat: test.predictions[method].error for repeat, test in tests.items()}
    if None not in errors.values():
        scores |= {f"{kind}_error": mean(list(errors.values())), f"{kind}_error_by_repeat": errors}
    return scores


def curve_arguments(method: str, splits: dict[str, TestSplit], is_closed: bool) -> list[np.ndarray]:
    """The arguments of `seen_unseen_curve`, for the closed or the open world.

    Empty without rows of both kinds, or where the output is an image or a sequence.
    """
    prefix, arguments = "closed_" if is_closed else "", []
    for split, best in (("test_seen", "best_seen"), ("test_unseen", "best_hole")):
        test, details = splits[split], splits[split].details[method]
        if not len(test.rows) or "margin" not in details:
            return []
        arguments += [details[f"{prefix}margin"], (details[prefix + best] == test.truth).all(1)]
    return arguments


def _curve_scores(method: str, splits: dict[str, TestSplit], is_closed: bool) -> dict[str, float]:
    arguments = curve_arguments(method, splits, is_closed)
    return curve_scores(*arguments) if arguments else {}


def _model_lead(method: str, tests: list[TestSplit], units: float) -> dict[str, Any]:
    """The selected model's accuracy minus this method's, on the same unseen rows."""
    differences = [test.is_correct("model").astype(int) - test.is_correct(method) for test in tests]
    leads = [float(difference.mean()) for difference in differences]
    won = float(np.mean([(difference == 1).mean() for difference in differences]))
    lost = float(np.mean([(difference == -1).mean() for difference in differences]))
    return {
        "model_lead": mean(leads),
        "model_lead_interval": t_interval(leads, -1),
        "model_lead_row_interval": paired_difference_interval(won, lost, units),
    }


def _calibration_error(method: str, splits: dict[str, TestSplit]) -> float:
    return calibration_error(
        np.concatenate([test.details[method]["confidence"] for test in splits.values()]),
        np.concatenate([test.is_correct(method) for test in splits.values()]),
    )
