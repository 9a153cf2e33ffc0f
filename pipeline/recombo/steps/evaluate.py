"""evaluate: the only stage that reads test labels. It writes metrics, plots and the report."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from recombo.core.errors import RecomboError
from recombo.core.files import read_json, replacing, write_json, write_text
from recombo.core.record import Record
from recombo.data.parquet import read_samples
from recombo.data.schema import TESTS
from recombo.data.tokens import decode
from recombo.evaluation.predictions import Predictions, load_predictions
from recombo.evaluation.scoring import (
    Metrics,
    Tests,
    image_errors,
    named_images,
    score_methods,
    search_steps,
)
from recombo.experiment.study import Study
from recombo.report.page import render_report


def evaluate(study: Study, tracked_run: str | None) -> Record:
    outputs, target = study.outputs, study.settings.target
    tests = {
        (repeat, split): read_samples(study.splits.path(repeat, split), with_inputs=False)
        for repeat in study.repeats
        for split in TESTS
    }
    predictions = load_predictions(outputs / "infer/predictions.parquet")
    predictions |= load_predictions(outputs / "baselines/predictions.parquet")
    for (_, repeat, split), found in predictions.items():
        if (repeat, split) not in tests or len(found) != len(tests[repeat, split]):
            raise RecomboError("The predictions are of other splits than these. Run `recombo run`.")
    errors: Metrics = {}
    if target == "image":
        errors, predictions = image_errors(predictions, tests), named_images(predictions, tests)
    training_combinations = [
        np.array(
            [
                combination["levels"]
                for combination in own.get("cells", [])
                if combination["role"] != "held out"
            ]
        )
        for own in study.splits.facts()
    ]
    metrics = score_methods(predictions, tests, training_combinations)
    for method, own in errors.items():
        metrics[method] |= own
    steps = {} if target == "sequence" else load_predictions(outputs / "infer/steps.parquet")
    metrics["model"] |= search_steps(steps) if steps else {}
    report = render_report(study, metrics, tests, predictions, steps, tracked_run)
    with replacing(outputs / "predictions.parquet") as partial:
        table = _prediction_table(tests, predictions, steps)
        pq.write_table(table, partial, write_page_checksum=True)
    _write_plots(outputs, metrics)
    write_text(outputs / "report.html", report)
    write_json(outputs / "metrics.json", metrics)
    headline = {
        f"{method}.{name}": scores[name]
        for method, scores in metrics.items()
        for name in ("seen", "unseen", "seen_error", "unseen_error")
        if scores.get(name) is not None
    }
    models = ["model"] + ["deploy"] * study.settings.train.refit
    return Record(
        summary=f"{metrics['model']['unseen']:.1%} on unseen combinations",
        metrics=headline,
        study_metrics=headline,
        artifacts=[outputs / "report.html", outputs / "metrics.json"],
        models={name: outputs / name for name in models},
    )


def _prediction_table(tests: Tests, predictions: Predictions, steps: Predictions) -> pa.Table:
    parts = []
    for (repeat, split), samples in tests.items():
        schema, found = samples.schema, predictions["model", repeat, split]
        columns = {
            "id": pa.array(samples.ids, pa.string()),
            "split": pa.repeat(split, len(samples)),
            "repeat": pa.repeat(repeat, len(samples)),
        }
        for k, (factor, levels) in enumerate(schema.factors.items()):
            columns[factor] = pa.array(levels).take(samples.labels[:, k])
            columns[f"{factor}_pred"] = pa.array(levels).take(found[:, k])
        if schema.target and schema.target.kind == "sequence":
            columns["text"] = pa.array(samples.sources[:, 0], pa.string())
            columns["target"] = pa.array(samples.targets, pa.string())
            columns["target_pred"] = pa.array(decode(found, schema.target), pa.string())
        else:
            columns.setdefault("search_steps", pa.array(steps["model", repeat, split][:, 0]))
        parts.append(pa.table(columns))
    return pa.concat_tables(parts)


def _write_plots(outputs: Path, metrics: Metrics) -> None:
    """Of the first repeat, but for the methods' means."""
    losses = read_json(outputs / "train/curves.json")[0]
    search = read_json(outputs / "infer/searches.json")[0]["model"]["curve"]
    tables = {
        "methods": {"method": list(metrics), "unseen": [own["unseen"] for own in metrics.values()]},
        "loss": {name: [point[name] for point in losses] for name in ("step", "loss")},
        "search": {
            "steps": [point["steps"] for point in search],
            "val_unseen": [point["unseen"] for point in search],
        },
    }
    with replacing(outputs / "plots") as folder:
        folder.mkdir()
        for name, columns in tables.items():
            pyarrow.csv.write_csv(pa.table(columns), folder / f"{name}.csv")
