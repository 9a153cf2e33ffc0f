"""The test scores of an outcome study, in the form of metrics.json."""

import re
from typing import Any

import numpy as np

from recombo.data.grid import combination_ids
from recombo.model.outcomes import MEASURED_LEVELS, NEW_LEVELS, regression_scores
from recombo.report.metrics import Metrics, mean, summary, t_interval
from recombo.steps.outcomes import OutcomeTest

# The baseline that stands for ordinary practice.
ORDINARY_METHOD = "forest"
# These have no unit, so a study of several outcomes reports their mean too.
_UNITLESS = ("r2", "spearman", "coverage", "validation_r2", "validation_new_level_r2")
_TRACKED = (*_UNITLESS, "rmse", "mae", "interval_width")
_RESAMPLES = 1000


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
            metrics[method] |= _model_lead(metrics, tests, method)
    return metrics


def _validation(choice: dict[str, Any], method: str) -> dict[str, float | None]:
    name, validation = choice["chosen"] if method == "model" else method, choice["validation"]
    scores = {"validation_r2": validation[MEASURED_LEVELS][name]["r2"]}
    if NEW_LEVELS in validation:
        name = choice["chosen_for_new_levels"] if method == "model" else method
        scores["validation_new_level_r2"] = validation[NEW_LEVELS][name]["r2"]
    return scores


def _model_lead(metrics: Metrics, tests: list[list[OutcomeTest]], method: str) -> dict[str, Any]:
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
