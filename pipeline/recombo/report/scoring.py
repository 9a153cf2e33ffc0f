"""Turns every method's test predictions, of labels or of outcomes, into metrics.json."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from recombo.data.schema import TESTS, Samples
from recombo.data.splitting.outcomes import independent_units
from recombo.model.outcomes import MEASURED_LEVELS, NEW_LEVELS, regression_scores
from recombo.report.metrics import (
    LEADS,
    UNITLESS_SCORES,
    Metrics,
    accuracy,
    calibration_error,
    combined_interval,
    jackknife_margin,
    mean,
    over_repeats,
    transfer_error_rate,
    wilson_interval,
)
from recombo.steps.outcomes import OutcomeTest
from recombo.steps.trade_off import area_by_row, curve_scores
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

    def by_combination(self, method: str) -> pd.DataFrame:
        """The `accuracy` and the number of `rows` of each combination, indexed by its levels."""
        groups = pd.Series(self.is_correct(method)).groupby(list(self.rows.labels.T))
        return groups.agg(accuracy="mean", rows="size")


# For each repeat, by the split's name.
Tests = Sequence[dict[str, TestSplit]]


def score_methods(
    tests: Tests,
    chosen: list[str],
    training_combinations: list[np.ndarray],
    possible_holes: list[int] | None = None,
) -> Metrics:
    """The scores of a study of labels, images or sequences. Each list has an entry for each repeat.

    If the methods were told which holes can occur, `possible_holes` counts those.
    """
    methods = dict.fromkeys(name for repeat in tests for name in repeat["test_unseen"].predictions)
    is_told = possible_holes is not None
    metrics = {
        method: _score_method(method, tests, training_combinations, is_told) for method in methods
    }
    model, schema = metrics["model"], tests[0]["test_unseen"].rows.schema
    holes = possible_holes or [schema.grid_size - len(trained) for trained in training_combinations]
    if schema.factors and not schema.nuisance and all(holes):
        # A gate can tell that a row is of some hole without knowing anything of which.
        model["unseen_chance"] = mean([1 / count for count in holes])
    if model.get("worst_combination") is not None:
        model["combinations"] = _describe_combinations(tests)
    margins = [_margins_of_leads(splits, is_told) for splits in tests]
    return _with_leads(metrics, chosen, margins, limit=1)


def _with_leads(
    metrics: Metrics,
    chosen: list[str],
    margins: list[dict[tuple[str, str], float | None]],
    limit: float,
) -> Metrics:
    """Adds the model's lead over every other method, which lies within ±`limit`.

    For each repeat, `margins` has the half widths of the intervals by method and score.
    """
    model = metrics["model"]
    model["chosen"] = chosen
    for method, scores in list(metrics.items())[1:]:
        scores["is_model"] = set(chosen) == {method}
        for key, name in LEADS.items():
            if model.get(key) is None:
                continue
            ours, theirs = model[f"{key}_by_repeat"], scores[f"{key}_by_repeat"]
            leads = {r: ours[r] - score for r, score in theirs.items() if score is not None}
            scores |= over_repeats(name, leads, (-limit, limit))
            # Repeats share their rows, so more of them do not narrow this interval.
            margin = mean([repeat.get((method, key)) for repeat in margins])
            scores[f"{name}_row_interval"] = None
            if margin is not None and not scores["is_model"]:
                bounds = np.clip([scores[name] - margin, scores[name] + margin], -limit, limit)
                scores[f"{name}_row_interval"] = bounds.tolist()
    return metrics


def _score_method(
    method: str, tests: Tests, trained: list[np.ndarray], is_told: bool
) -> dict[str, Any]:
    repeats = {
        r: splits for r, splits in enumerate(tests) if method in splits[TESTS[0]].predictions
    }
    scores: dict[str, Any] = {"told_possible": True} if is_told else {}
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
    scores |= over_repeats("area", {r: curve.get("area") for r, curve in curves[world].items()})
    unseen = {r: splits["test_unseen"] for r, splits in repeats.items()}
    labelled = {
        r: test for r, test in unseen.items() if test.rows.schema.factors and len(test.rows)
    }
    combinations = [test.by_combination(method).accuracy for test in labelled.values()]
    scores["unseen_by_combination"] = mean([values.mean() for values in combinations])
    scores["worst_combination"] = mean([values.min() for values in combinations])
    scores["transfer_error_rate"] = mean(
        [
            transfer_error_rate(test.predictions[method].values, test.truth, trained[r])
            for r, test in labelled.items()
        ]
    )
    if mean_errors := _mean_errors(method, list(unseen.values())):
        scores["mean_error"] = mean_errors
    # Rows of one group or source image are not independent evidence, and nor are repeats.
    units = float(np.mean([len(set(test.rows.sources[:, 0])) for test in unseen.values()]))
    scores["unseen_units"] = units
    scores["unseen_rows"] = mean([len(test.rows) for test in unseen.values()])
    scores["unseen_row_interval"] = wilson_interval(scores["unseen"], units) if units else None
    if units and all("confidence" in test.details[method] for test in unseen.values()):
        errors = [_calibration_error(method, splits) for splits in repeats.values()]
        scores["calibration_error"] = mean(errors)
    return scores


def _describe_combinations(tests: Tests) -> dict[str, Any]:
    """The held-out combinations of the repeat in which the model has its worst one."""
    unseen = [splits["test_unseen"] for splits in tests if len(splits["test_unseen"].rows)]
    table = min((test.by_combination("model") for test in unseen), key=lambda t: t.accuracy.min())
    worst = table.sort_values(["accuracy", "rows"], ascending=[True, False]).iloc[0]
    shares = table.rows.sort_values(ascending=False).cumsum() / table.rows.sum()
    return {
        "count": len(table),
        "count_for_most_rows": int((shares <= 0.5).sum()) + 1,
        "worst": " / ".join(unseen[0].rows.schema.names_of(np.atleast_1d(worst.name))),
        "worst_accuracy": float(worst.accuracy),
        "worst_rows": int(worst.rows),
    }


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
    pairs = {r: (test.predictions[method].values, test.truth) for r, test in tests.items()}
    scores = over_repeats(kind, {repeat: accuracy(*pair) for repeat, pair in pairs.items()})
    scores[f"{kind}_by_factor"] = {
        factor: mean([accuracy(found[:, [k]], truth[:, [k]]) for found, truth in pairs.values()])
        for k, factor in enumerate(next(iter(tests.values())).rows.schema.scored.factors)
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


def _margins_of_leads(
    splits: dict[str, TestSplit], is_closed: bool
) -> dict[tuple[str, str], float | None]:
    """The 95% margins of error of the model's leads in one repeat, by method and score."""
    seen, unseen = splits["test_seen"], splits["test_unseen"]
    numbers = pd.factorize(np.concatenate([seen.rows.sources[:, 0], unseen.rows.sources[:, 0]]))[0]
    seen_groups, unseen_groups = np.split(numbers, [len(seen.rows)])
    groups = {
        "seen": [seen_groups],
        "unseen": [unseen_groups],
        "area": [seen_groups, unseen_groups],
    }

    def row_scores(method: str) -> dict[str, Sequence[np.ndarray]]:
        scores: dict[str, Sequence[np.ndarray]] = {
            kind: [test.is_correct(method).astype(float)]
            for kind, test in (("seen", seen), ("unseen", unseen))
            if len(test.rows)
        }
        if arguments := curve_arguments(method, splits, is_closed):
            scores["area"] = area_by_row(*arguments)
        return scores

    model, margins = row_scores("model"), {}
    for method in unseen.predictions.keys() - {"model"}:
        for key, scores in row_scores(method).items():
            leads = list(map(np.subtract, model[key], scores))
            # As in the Agresti-Min interval, this keeps a small sample's margin above zero.
            min_error = 1 / (min(map(len, leads)) + 2)
            samples = list(zip(leads, groups[key], strict=True))
            margins[method, key] = jackknife_margin(samples, min_error)
    return margins


def _calibration_error(method: str, splits: dict[str, TestSplit]) -> float:
    return calibration_error(
        np.concatenate([test.details[method]["confidence"] for test in splits.values()]),
        np.concatenate([test.is_correct(method) for test in splits.values()]),
    )


def score_outcomes(
    rows: list[Samples],
    tests: list[list[OutcomeTest]],
    choices: list[list[dict[str, Any]]],
    names: list[str],
) -> Metrics:
    """The scores of a study of outcomes. The lists are by repeat, and then by outcome."""
    metrics: Metrics = {}
    units = [independent_units(samples) for samples in rows]
    for method in tests[0][0].predictions:
        scores = [
            [_outcome_scores(test, choice, method) for test, choice in zip(*repeat, strict=True)]
            for repeat in zip(tests, choices, strict=True)
        ]
        by_outcome = {
            name: {key: mean([repeat[k].get(key) for repeat in scores]) for key in scores[0][k]}
            for k, name in enumerate(names)
        }
        keys = [key for key in scores[0][0] if len(names) == 1 or key in UNITLESS_SCORES]
        r2 = {str(r): mean([s["r2"] for s in repeat]) for r, repeat in enumerate(scores)}
        metrics[method] = {
            **{key: mean([outcome.get(key) for outcome in by_outcome.values()]) for key in keys},
            **over_repeats("r2", r2, (-np.inf, 1)),
            "role": choices[0][0]["methods"][method]["role"],
            "unseen_units": mean([len(set(groups)) for groups in units]),
            "unseen_rows": mean(list(map(len, units))),
            "outcomes": by_outcome,
        }
    chosen = [", ".join(dict.fromkeys(c["chosen"] for c in repeat)) for repeat in choices]
    metrics["model"]["members"] = list(dict.fromkeys(m for c in choices[0] for m in c["weights"]))
    margins = [
        {(method, "r2"): _margin_of_r2_lead(by_outcome, groups, method) for method in metrics}
        for by_outcome, groups in zip(tests, units, strict=True)
    ]
    # Use the confidence interval that includes row sampling, which exists even for one repeat.
    for scores_of_method in _with_leads(metrics, chosen, margins, np.inf).values():
        if "model_lead" in scores_of_method:
            scores_of_method["model_lead_interval"] = combined_interval(
                scores_of_method, "model_lead"
            )
    return metrics


def _outcome_scores(
    test: OutcomeTest, choice: dict[str, Any], method: str
) -> dict[str, float | None]:
    mask = np.isfinite(test.truth)
    truth, low, high = test.truth[mask], test.low[mask], test.high[mask]
    scores = regression_scores(truth, test.predictions[method][mask])
    name = name_for_new_levels = method
    if method == "model":
        name, name_for_new_levels = choice["chosen"], choice["chosen_for_new_levels"]
        scores["coverage"] = mean(((low <= truth) & (truth <= high)).tolist())
        widths = high - low
        scores["interval_width"] = mean(widths.tolist()) if np.isfinite(widths).all() else None
    validation = choice["validation"]
    scores["validation_r2"] = validation[MEASURED_LEVELS][name]["r2"]
    if NEW_LEVELS in validation:
        scores["validation_new_level_r2"] = validation[NEW_LEVELS][name_for_new_levels]["r2"]
    return scores


def _margin_of_r2_lead(tests: list[OutcomeTest], units: np.ndarray, method: str) -> float | None:
    """The sampling error of the lead in R², as a mean over the outcomes that vary."""
    samples = []
    for test in tests:
        mask = np.isfinite(test.truth)
        if mask.any() and np.ptp(truth := test.truth[mask]):
            ours, theirs = (np.square(test.predictions[n][mask] - truth) for n in ("model", method))
            gains, spread = (theirs - ours) / truth.var(), np.square(truth - truth.mean())
            # R² is a ratio, so the delta method adds each row's effect on the denominator.
            samples.append((gains - gains.mean() * spread / truth.var(), units[mask]))
    margin = jackknife_margin(samples) if samples else None
    return margin and margin / len(samples)
