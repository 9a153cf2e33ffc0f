"""Turns every method's test predictions, of labels or of outcomes, into metrics.json."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from recombo.data.grid import combination_ids
from recombo.data.schema import TESTS, Samples
from recombo.model.outcomes import MEASURED_LEVELS, NEW_LEVELS, regression_scores
from recombo.report.metrics import (
    Metrics,
    accuracy,
    calibration_error,
    mean,
    paired_difference_interval,
    summary,
    t_interval,
    transfer_error_rate,
    wilson_interval,
)
from recombo.steps.outcomes import OutcomeTest
from recombo.steps.trade_off import curve_scores
from recombo.training.targets import ScorablePredictions

# The baseline that stands for ordinary practice.
ORDINARY_METHOD = "forest"
# These have no unit, so a study of several outcomes reports their mean too.
_UNITLESS = ("r2", "spearman", "coverage", "validation_r2", "validation_new_level_r2")
_TRACKED = (*_UNITLESS, "rmse", "mae", "interval_width")
_RESAMPLES = 1000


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
    if mean_errors := _mean_errors(method, list(unseen.values())):
        scores["mean_error"] = mean_errors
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


def _mean_errors(method: str, tests: list[TestSplit]) -> dict[str, float | None]:
    """For each ordered factor, how many levels a prediction is off on unseen rows."""
    schema, errors = tests[0].rows.schema, {}
    for k, factor in enumerate(schema.scored.factors):
        if ranks := (schema.ordered or {}).get(factor):
            pairs = [
                (t.predictions[method].values[:, k], t.truth[:, k]) for t in tests if len(t.rows)
            ]
            errors[factor] = mean(
                [np.abs(np.diff(np.take(ranks, p), axis=0)).mean() for p in pairs]
            )
    return errors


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


def score_outcomes(
    names: list[str], tests: list[list[OutcomeTest]], choices: list[list[dict[str, Any]]]
) -> Metrics:
    """Each method's means over the repeats. `tests` and `choices` are by repeat, then outcome."""
    metrics: Metrics = {}
    for method in tests[0][0].predictions:
        scores = [
            [
                _test_scores(test, method) | _validation(choice, method)
                for test, choice in zip(*repeat, strict=True)
            ]
            for repeat in zip(tests, choices, strict=True)
        ]
        by_outcome = {
            name: {key: mean([repeat[k].get(key) for repeat in scores]) for key in scores[0][k]}
            for k, name in enumerate(names)
        }
        keys = [key for key in scores[0][0] if len(names) == 1 or key in _UNITLESS]
        by_repeat = [mean([outcome["r2"] for outcome in repeat]) for repeat in scores]
        role = "selected" if method == "model" else choices[0][0]["methods"][method]["role"]
        metrics[method] = {
            "role": role,
            **{key: mean([outcome.get(key) for outcome in by_outcome.values()]) for key in keys},
            "r2_by_repeat": {str(repeat): r2 for repeat, r2 in enumerate(by_repeat)},
            "outcomes": by_outcome,
        }
    metrics["model"]["chosen"] = [", ".join(dict.fromkeys(c["chosen"] for c in r)) for r in choices]
    if metrics["model"]["r2"] is not None:
        for method in list(metrics)[1:]:
            metrics[method] |= _outcome_lead(metrics, tests, method)
    return metrics


def _validation(choice: dict[str, Any], method: str) -> dict[str, float | None]:
    name, validation = choice["chosen"] if method == "model" else method, choice["validation"]
    scores = {"validation_r2": validation[MEASURED_LEVELS][name]["r2"]}
    if NEW_LEVELS in validation:
        name = choice["chosen_for_new_levels"] if method == "model" else method
        scores["validation_new_level_r2"] = validation[NEW_LEVELS][name]["r2"]
    return scores


def _outcome_lead(metrics: Metrics, tests: list[list[OutcomeTest]], method: str) -> dict[str, Any]:
    """The model's R² minus that of `method`, with a 95% interval.

    That is a bootstrap over the first repeat's test combinations, moved to the mean lead. From
    three repeats on, it is widened to cover Student's interval over them.
    """
    model, other = (metrics[name]["r2_by_repeat"].values() for name in ("model", method))
    leads = [ours - theirs for ours, theirs in zip(model, other, strict=True) if ours is not None]
    lead, bounds = float(np.mean(leads)), []
    if draws := [d for test in tests[0] if (d := _bootstrap_leads(test, method)) is not None]:
        means = np.mean(draws, axis=0)
        bounds = (lead + np.quantile(means - means.mean(), [0.025, 0.975])).tolist()
    if len(leads) > 2:
        bounds += t_interval(leads, lowest=-np.inf) or []
    return {
        "model_lead": lead,
        "model_lead_interval": [min(bounds), max(bounds)] if bounds else None,
    }


def _bootstrap_leads(test: OutcomeTest, method: str) -> np.ndarray | None:
    """The lead in R² in each resample of the test combinations, or None if R² is undefined."""
    mask = np.isfinite(test.truth)
    truth, units = test.truth[mask], combination_ids(test.labels[mask])
    if not len(truth) or not np.ptp(truth):
        return None
    ours, theirs = (np.square(test.predictions[name][mask] - truth) for name in ("model", method))
    gains = np.bincount(units, theirs - ours) / (len(truth) * truth.var())
    random = np.random.default_rng(0)
    return np.array([random.choice(gains, len(gains)).sum() for _ in range(_RESAMPLES)])


def outcome_summary(metrics: Metrics) -> Metrics:
    return summary(metrics, _TRACKED, "r2")


def tracked_outcome_metrics(metrics: Metrics) -> dict[str, float]:
    """The figures that MLflow gets, by names that it accepts."""
    sections = {method.replace(":", "/"): scores for method, scores in metrics.items()}
    outcomes = metrics["model"]["outcomes"]
    for number, (name, scores) in enumerate(outcomes.items() if len(outcomes) > 1 else ()):
        sections[f"model.{number}_{re.sub(r'[^A-Za-z0-9]+', '_', name)[:100]}"] = scores
    return {
        f"{prefix}.{key}": scores[key]
        for prefix, scores in sections.items()
        for key in _TRACKED
        if scores.get(key) is not None
    }


def _test_scores(test: OutcomeTest, method: str) -> dict[str, float | None]:
    mask = np.isfinite(test.truth)
    truth, low, high = test.truth[mask], test.low[mask], test.high[mask]
    scores = regression_scores(truth, test.predictions[method][mask])
    if method == "model":
        scores["coverage"] = mean(((low <= truth) & (truth <= high)).tolist())
        widths = high - low
        scores["interval_width"] = mean(widths.tolist()) if np.isfinite(widths).all() else None
    return scores
