"""evaluate: scores the stored predictions, and writes the metrics, the plots and the report."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from recombo.core.errors import RecomboError
from recombo.core.files import replacing, write_text
from recombo.core.progress import Progress, Record
from recombo.core.serialization import Arrays
from recombo.data.design import Design
from recombo.data.schema import TESTS, Samples
from recombo.data.study import Study
from recombo.data.writers import combination_frame, factor_titles, write_predictions
from recombo.model.distribution import CALIBRATED_SHARE
from recombo.report.metrics import SCORES, Metrics, mean, summary, tracked_metrics
from recombo.report.outcomes import outcome_sections
from recombo.report.page import label_sections, render_examples, render_report
from recombo.report.scoring import Tests, TestSplit, score_methods, score_outcomes
from recombo.steps.outcomes import GridPredictions, OutcomeTest
from recombo.training.targets import TARGETS

_HOLE_COLUMNS = ["expected", "low", "high", "collect_rank", "reachable"]
_COMBINATION_KEYS = {"predicted", "best_seen", "best_hole", "closed_best_seen", "closed_best_hole"}

# Columns of an outcome study's predictions, beside the factors and the outcomes.
_FIXED_COLUMNS = ("id", "split", "repeat", "method")


@dataclass(frozen=True)
class Results:
    """What a study of any kind publishes."""

    metrics: Metrics
    # Makes a method's table of test predictions. The model's has every column of the others.
    predictions: Callable[[str], pa.Table]
    # The holes, and the tables that `dvc plots` draws.
    holes: pd.DataFrame
    plots: dict[str, dict[str, Any]]
    # The values of the report's sections for this kind of study.
    sections: dict[str, Any]


def evaluate(study: Study, backend: object, progress: Progress) -> Record:
    results = (_outcome_results if study.settings.data.outcome else _label_results)(study)
    outputs, metrics, tested = study.outputs, results.metrics, results.predictions("model")
    with replacing(outputs / "predictions.parquet") as path:
        pq.write_table(tested, path, write_page_checksum=True)
    empty = tested.schema.insert(0, pa.field("method", pa.string())).empty_table()
    with (
        replacing(outputs / "method_predictions.parquet") as path,
        pq.ParquetWriter(path, empty.schema, write_page_checksum=True) as writer,
    ):
        # One method at a time, since all the tables together may not fit in memory.
        for method in metrics:
            table = results.predictions(method)
            table = table.add_column(0, "method", pa.repeat(method, len(table)))
            writer.write_table(pa.concat_tables([empty, table], promote_options="default"))
    write_predictions(results.holes, outputs / "holes.csv")
    with replacing(outputs / "plots") as folder:
        folder.mkdir()
        for name, columns in results.plots.items():
            pyarrow.csv.write_csv(pa.table(columns), folder / f"{name}.csv")
    write_text(outputs / "report.html", render_report(study, metrics, results.sections))
    main, tracked = summary(metrics), tracked_metrics(metrics)
    if "slots" in metrics:
        tuned, tuning = _tuning_results(study)
        slots = {name: metrics["slots"][name] for name in SCORES if name in metrics["slots"]}
        main |= {"slots": slots, "tuned": tuned, "tuning": tuning}
        tracked |= {f"tuning.{kind}": score for kind, score in tuning.items()}
    study.save("summary.json", main)
    study.save("metrics.json", metrics)
    styles = {"unseen": "{:.1%} on unseen combinations", "r2": "R² {:.3f} on unseen combinations"}
    scores = [s.format(v) for key, s in styles.items() if (v := main["model"].get(key)) is not None]
    return Record(
        scores[0] if scores else "no test score",
        metrics=tracked,
        study_params={f"tuned.{key}": value for key, value in main.get("tuned", {}).items()},
        study_metrics=tracked,
        artifacts=[outputs / "report.html", outputs / "metrics.json"],
        models={n: outputs / n for n in ("model", "deploy") if study.has(f"{n}/model.json")},
    )


def _label_results(study: Study) -> Results:
    choices, holes = study.load("infer/choices.json"), study.load("infer/holes.json")
    tests = [_load_tests(study, repeat, choices[repeat]["methods"]) for repeat in study.repeats]
    metrics = _metrics(study, tests, choices)
    if holes["count"]:
        metrics["model"]["holes"] = {key: value for key, value in holes.items() if key != "holes"}
    if imagined := study.load("infer/exhibits.json").get("imagined_scores"):
        metrics["model"]["imagined"] = imagined
    write_text(study.outputs / "examples.html", render_examples(study))
    return Results(
        metrics,
        partial(_prediction_table, study, tests),
        _hole_table(list(tests[0]["test_unseen"].rows.schema.factors), holes),
        _plots(study, metrics),
        label_sections(study, metrics, tests),
    )


def _tuning_results(study: Study) -> tuple[dict[str, Any], dict[str, float]]:
    """The first repeat's tuned values, and each search's winning score as a mean over repeats."""
    values, scores = dict[str, Any](), defaultdict[str, list[float]](list)
    for search in study.load("tune/choices.json"):
        values |= search["values"] if search["repeat"] == 0 else {}
        scores[search["search"]] += [t["score"] for t in search["trials"] if t["is_winner"]]
    return values, {f"{kind}_score": float(np.mean(found)) for kind, found in scores.items()}


def _load_tests(study: Study, repeat: int, methods: dict[str, Any]) -> dict[str, TestSplit]:
    rows = {s: study.splits.labelled(repeat, s).crossed for s in TESTS}
    all_rows, tests = Samples.concatenate(list(rows.values())), {}
    target = TARGETS[study.settings.target]
    for split in TESTS:
        stored = study.load(f"infer/predictions-{repeat}-{split}")
        search_steps = stored["slots"]["search_steps"]
        if len(search_steps) != len(rows[split]):
            raise RecomboError("The predictions are of other splits than these. Run `recombo run`.")
        predictions, details = {}, {}
        for name, method in methods.items():
            arrays = dict(stored[method["source"]])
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
    chosen = [choice["chosen"] for choice in choices]
    metrics = score_methods(tests, chosen, trained, None if None in counts else counts)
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


def _prediction_table(study: Study, tests: Tests, method: str) -> pa.Table:
    parts, target = [], TARGETS[study.settings.target]
    for repeat, splits in enumerate(tests):
        for split, test in splits.items():
            if method not in test.predictions:
                continue
            texts = target.test_columns(test.rows, test.predictions[method].values)
            titles = factor_titles(list(texts), ["method", "search_steps", "confidence"])
            columns = {
                "id": pa.array(test.rows.ids, pa.string()),
                "split": pa.repeat(split, len(test.rows)),
                "repeat": pa.repeat(repeat, len(test.rows)),
                **{t: pa.array(texts[n], pa.string()) for t, n in zip(titles, texts, strict=True)},
            }
            if _has_search(tests) and method in ("model", "slots"):
                columns["search_steps"] = pa.array(test.search_steps)
            if "confidence" in test.details[method]:
                columns["confidence"] = pa.array(test.details[method]["confidence"])
            parts.append(pa.table(columns))
    return pa.concat_tables(parts)


def _hole_table(factors: list[str], holes: dict[str, Any]) -> pd.DataFrame:
    keys = [*_HOLE_COLUMNS, "plausibility"] if holes.get("prior") == "learnt" else _HOLE_COLUMNS
    rows = [[*hole["names"], *(hole[key] for key in keys)] for hole in holes["holes"]]
    columns = [*factor_titles(factors, keys), *keys]
    return pd.DataFrame(rows, columns=columns).round(4)


def _plots(study: Study, metrics: Metrics) -> dict[str, dict[str, Any]]:
    """The curves are the first repeat's."""
    losses = study.load("train/curves.json")[0]
    search = study.load("infer/searches.json")[0]["model"]["curve"]
    return {
        "methods": {"method": list(metrics), "unseen": [s["unseen"] for s in metrics.values()]},
        "loss": {name: [point[name] for point in losses] for name in ("step", "loss")},
        "search": {
            "steps": [point["steps"] for point in search],
            "val_unseen": [point["unseen"] for point in search],
        },
    }


def _outcome_results(study: Study) -> Results:
    choices = study.load("infer/choices.json")
    grid = cast(GridPredictions, study.load("infer/grid"))
    design, columns = Design(grid.schema), Arrays()
    rows = [study.splits.labelled(repeat, "test_unseen") for repeat in study.repeats]
    tests = [study.load(f"infer/predictions-{repeat}") for repeat in study.repeats]
    metrics = score_outcomes(rows, tests, choices, design.outcomes)
    for name, estimate in zip(design.outcomes, grid.estimates, strict=True):
        columns |= estimate.columns(name)
    holes = combination_frame(design.schema, grid.holes.labels, columns)
    metrics["model"]["holes"] = {"count": len(holes), "is_complete": grid.holes.is_complete}
    r2 = metrics["model"]["r2"]
    scores = [method["validation_r2" if r2 is None else "r2"] for method in metrics.values()]
    return Results(
        metrics,
        partial(_outcome_table, design, rows, tests),
        holes,
        {"methods": {"method": list(metrics), "r2": scores}},
        outcome_sections(design, metrics, tests[0], choices[0], grid.overviews, holes),
    )


def _outcome_table(
    design: Design, rows: list[Samples], tests: list[list[OutcomeTest]], method: str
) -> pa.Table:
    # The factors' titles must be the same for a method that has no intervals.
    limits = (f"{name}_{suffix}" for name in design.outcomes for suffix in ("low", "high"))
    frames, reserved = [], [*_FIXED_COLUMNS, *limits]
    for repeat, (samples, by_outcome) in enumerate(zip(rows, tests, strict=True)):
        columns: dict[str, np.ndarray] = {}
        for name, test in zip(design.outcomes, by_outcome, strict=True):
            title = f"{name}_measured" if name in _FIXED_COLUMNS else name
            columns |= {title: test.truth, f"{name}_pred": test.predictions[method]}
            if method == "model":
                columns |= {f"{name}_low": test.low, f"{name}_high": test.high}
        frame = combination_frame(design.schema, samples.labels, columns, reserved)
        fixed = pd.DataFrame({"id": samples.ids, "split": "test_unseen", "repeat": repeat})
        frames.append(pd.concat([fixed, frame], axis=1))
    return pa.Table.from_pandas(pd.concat(frames), preserve_index=False)
