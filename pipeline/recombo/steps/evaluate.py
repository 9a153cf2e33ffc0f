"""evaluate: the only stage that reads test labels. It writes metrics, plots and the report."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from recombo.data.schema import TESTS, Samples
from recombo.errors import RecomboError
from recombo.files import read_json, replacing, write_json, write_text
from recombo.predictions import Predictions, load_predictions
from recombo.record import Record
from recombo.report.page import render_report
from recombo.scoring import score_methods
from recombo.study import Study


def evaluate(study: Study) -> Record:
    outputs, facts = study.outputs, study.splits.facts()
    predictions = load_predictions(outputs / "infer/predictions.parquet")
    predictions |= load_predictions(outputs / "baselines/predictions.parquet")
    tests = {(r, split): study.splits.read(r, [split]) for r in study.repeats for split in TESTS}
    for (_, repeat, split), found in predictions.items():
        if (repeat, split) not in tests or len(found) != len(tests[repeat, split]):
            raise RecomboError("The predictions are of other splits than these. Run `recombo run`.")
    training_cells = [
        np.array([cell["levels"] for cell in own["cells"] if cell["role"] != "held out"])
        for own in facts
    ]
    labels = {key: samples.labels for key, samples in tests.items()}
    metrics = score_methods(
        predictions, labels, training_cells, list(study.splits.schema().factors)
    )
    report = render_report(study, metrics, tests, predictions)
    with replacing(outputs / "predictions.parquet") as partial:
        pq.write_table(_prediction_table(tests, predictions), partial, write_page_checksum=True)
    _write_plots(outputs, metrics)
    write_text(outputs / "report.html", report)
    write_json(outputs / "metrics.json", metrics)
    headline = {
        f"{method}.{side}": scores[side]
        for method, scores in metrics.items()
        for side in ("seen", "unseen")
        if scores[side] is not None
    }
    models = ["model"] + ["deploy"] * study.settings.train.refit
    return Record(
        summary=f"{metrics['model']['unseen']:.1%} on unseen combinations",
        metrics=headline,
        study_metrics=headline,
        artifacts=[outputs / "report.html", outputs / "metrics.json"],
        models={name: outputs / name for name in models},
    )


def _prediction_table(tests: dict[tuple[int, str], Samples], predictions: Predictions) -> pa.Table:
    parts = []
    for (repeat, split), samples in tests.items():
        columns = {
            "id": pa.array(samples.ids, pa.string()),
            "split": pa.repeat(split, len(samples)),
            "repeat": pa.repeat(repeat, len(samples)),
        }
        for k, (factor, levels) in enumerate(samples.schema.factors.items()):
            columns[factor] = pa.array(levels).take(samples.labels[:, k])
            columns[f"{factor}_pred"] = pa.array(levels).take(
                predictions["model", repeat, split][:, k]
            )
        parts.append(pa.table(columns))
    return pa.concat_tables(parts)


def _write_plots(outputs: Path, metrics: dict[str, dict[str, Any]]) -> None:
    """Of the first repeat, but for the methods' means."""
    search = read_json(outputs / "infer/searches.json")[0]["model"]
    searched = [tried["spec"] for tried in search["tried"] if tried["spec"]["steps"]]
    shown = search["chosen"] if search["chosen"]["steps"] or not searched else searched[0]
    same = {key: value for key, value in shown.items() if key != "steps"}
    tables = {
        "methods": [(method, scores["unseen"]) for method, scores in metrics.items()],
        "loss": [(p["step"], p["loss"]) for p in read_json(outputs / "train/curves.json")[0]],
        "search": [
            (tried["spec"]["steps"], tried["unseen"])
            for tried in search["tried"]
            if same.items() <= tried["spec"].items() or not tried["spec"]["steps"]
        ],
    }
    headers = {
        "methods": ("method", "unseen"),
        "loss": ("step", "loss"),
        "search": ("steps", "val_unseen"),
    }
    with replacing(outputs / "plots") as folder:
        folder.mkdir()
        for name, rows in tables.items():
            columns = {title: [row[i] for row in rows] for i, title in enumerate(headers[name])}
            pyarrow.csv.write_csv(pa.table(columns), folder / f"{name}.csv")
