"""evaluate: scores the stored predictions, and writes the metrics, the plots and the report."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from recombo.core.errors import RecomboError
from recombo.core.files import read_json, write_text
from recombo.core.journal import read_result
from recombo.core.record import Record
from recombo.data.parquet import read_samples
from recombo.data.schema import TESTS, Samples
from recombo.decision.distribution import CALIBRATED_SHARE
from recombo.evaluation.metrics import Metrics, mean, summary, tracked_metrics
from recombo.evaluation.scoring import Tests, TestSplit, score_methods
from recombo.report.page import render_examples, render_report
from recombo.serving.export import factor_titles, write_predictions
from recombo.steps.results import publish_results, write_plots, write_test_predictions
from recombo.study import Study

_HOLE_COLUMNS = ["expected", "low", "high", "collect_rank", "reachable"]
_COMBINATION_KEYS = {"predicted", "best_seen", "best_hole", "closed_best_seen", "closed_best_hole"}


def evaluate(study: Study, tracked_run: str | None) -> Record:
    outputs = study.outputs
    choices = read_json(outputs / "infer/choices.json")
    tests = [_load_tests(study, repeat, choices[repeat]["methods"]) for repeat in study.repeats]
    metrics = _metrics(study, tests, choices)
    holes = read_json(outputs / "infer/holes.json")
    if holes["count"]:
        metrics["model"]["holes"] = {key: value for key, value in holes.items() if key != "holes"}
    if imagined := read_json(outputs / "infer/exhibits.json").get("imagined_scores"):
        metrics["model"]["imagined"] = imagined
    report = render_report(study, metrics, tests, tracked_run)
    _write_predictions(study, tests, list(metrics))
    _write_holes(outputs / "holes.csv", list(tests[0]["test_unseen"].rows.schema.factors), holes)
    _write_plots(outputs, metrics)
    write_text(outputs / "examples.html", render_examples(study))
    record = publish_results(outputs, report, metrics, summary(metrics), tracked_metrics(metrics))
    unseen = metrics["model"]["unseen"]
    record.summary = (
        "nothing was held out" if unseen is None else f"{unseen:.1%} on unseen combinations"
    )
    return record


def _load_tests(study: Study, repeat: int, methods: dict[str, Any]) -> dict[str, TestSplit]:
    rows = {s: read_samples(study.splits.path(repeat, s), with_inputs=False).crossed for s in TESTS}
    all_rows, target, tests = Samples.concatenate(list(rows.values())), study.target, {}
    for split in TESTS:
        stored = read_result(study.outputs / "infer" / f"predictions-{repeat}-{split}").arrays
        search_steps = stored["slots/search_steps"]
        if len(search_steps) != len(rows[split]):
            raise RecomboError("The predictions are of other splits than these. Run `recombo run`.")
        predictions, details = {}, {}
        for name, method in methods.items():
            prefix = f"{method['source']}/"
            arrays = {k.removeprefix(prefix): v for k, v in stored.items() if k.startswith(prefix)}
            if rows[split].schema.nuisance:
                arrays |= _with_true_unscored_levels(arrays, rows[split])
            predictions[name] = target.scorable(arrays.pop("predicted"), rows[split], all_rows)
            details[name] = arrays
        truth = target.truth(rows[split])
        tests[split] = TestSplit(rows[split], truth, predictions, details, search_steps)
    return tests


def _with_true_unscored_levels(
    arrays: dict[str, np.ndarray], rows: Samples
) -> dict[str, np.ndarray]:
    """Completes the predicted combinations, so that only a scored factor can make one wrong."""
    count = len(rows.schema.scored.factors)
    return {
        key: np.hstack([arrays[key][:, :count], rows.labels[:, count:]])
        for key in arrays.keys() & _COMBINATION_KEYS
    }


def _metrics(study: Study, tests: Tests, choices: list[dict[str, Any]]) -> Metrics:
    trained = [
        np.array([cell["levels"] for cell in facts.get("cells", []) if cell["role"] != "held out"])
        for facts in study.splits.facts()
    ]
    counts = [choice["possible_holes"] for choice in choices]
    metrics = score_methods(tests, trained, None if None in counts else counts)
    metrics["model"]["chosen"] = [choice["chosen"] for choice in choices]
    metrics["model"]["members"] = choices[0]["members"]
    if choices[0]["is_gated"]:
        metrics["model"]["unseen_share"] = CALIBRATED_SHARE
    for key in choices[0]["transfer"]:
        metrics["model"][key] = mean([choice["transfer"].get(key) for choice in choices])
    for name, scores in metrics.items():
        scores["role"] = next(c["methods"][name]["role"] for c in choices if name in c["methods"])
        validation = [
            c["validation"].get(c["chosen"] if name == "model" else name) for c in choices
        ]
        if all(validation):
            for kind in ("unseen", "seen"):
                scores[f"validation_{kind}"] = mean([repeat[kind] for repeat in validation])
    if "adapted" in metrics:
        metrics["adapted"]["read_test_inputs"] = True
    if _has_search(tests):
        metrics["slots"] |= _search_steps(tests, [True] * len(tests))
        metrics["model"] |= _search_steps(tests, ["slots" in c["members"] for c in choices])
    return metrics


def _has_search(tests: Tests) -> bool:
    return "encoder_only" in tests[0]["test_unseen"].predictions


def _search_steps(tests: Tests, is_searched: list[bool]) -> dict[str, float | None]:
    """The mean steps a row, on seen and on unseen combinations, over the repeats."""
    steps = {}
    for split in TESTS:
        means = [
            float(repeat[split].search_steps.mean()) if searches else 0.0
            for repeat, searches in zip(tests, is_searched, strict=True)
            if len(repeat[split].rows)
        ]
        steps[f"{split.removeprefix('test_')}_steps"] = mean(means)
    return steps


def _write_predictions(study: Study, tests: Tests, methods: list[str]) -> None:
    tables = {method: _prediction_table(study, tests, method) for method in methods}
    write_test_predictions(study.outputs, tables)


def _prediction_table(study: Study, tests: Tests, method: str) -> pa.Table:
    parts = []
    for repeat, splits in enumerate(tests):
        for split, test in splits.items():
            if method not in test.predictions:
                continue
            texts = study.target.test_columns(test.rows, test.predictions[method].values)
            columns = {
                "id": pa.array(test.rows.ids, pa.string()),
                "split": pa.repeat(split, len(test.rows)),
                "repeat": pa.repeat(repeat, len(test.rows)),
                **{name: pa.array(values, pa.string()) for name, values in texts.items()},
            }
            if _has_search(tests) and method in ("model", "slots"):
                columns.setdefault("search_steps", pa.array(test.search_steps))
            if "confidence" in test.details[method]:
                columns.setdefault("confidence", pa.array(test.details[method]["confidence"]))
            parts.append(pa.table(columns))
    return pa.concat_tables(parts)


def _write_holes(path: Path, factors: list[str], holes: dict[str, Any]) -> None:
    keys = [*_HOLE_COLUMNS, "plausibility"] if holes.get("prior") == "learnt" else _HOLE_COLUMNS
    rows = [[*hole["names"], *(hole[key] for key in keys)] for hole in holes["holes"]]
    columns = [*factor_titles(factors, keys), *keys]
    write_predictions(pd.DataFrame(rows, columns=columns).round(4), path)


def _write_plots(outputs: Path, metrics: Metrics) -> None:
    """The tables that `dvc plots` draws. The curves are the first repeat's."""
    losses = read_json(outputs / "train/curves.json")[0]
    search = read_json(outputs / "infer/searches.json")[0]["model"]["curve"]
    tables = {
        "methods": {"method": list(metrics), "unseen": [s["unseen"] for s in metrics.values()]},
        "loss": {name: [point[name] for point in losses] for name in ("step", "loss")},
        "search": {
            "steps": [point["steps"] for point in search],
            "val_unseen": [point["unseen"] for point in search],
        },
    }
    write_plots(outputs, tables)
