"""evaluate: scores the stored predictions, and writes the metrics, the holes and the report."""

import numpy as np
import pandas as pd
import pyarrow as pa

from recombo.core.files import read_json
from recombo.core.journal import Result
from recombo.core.record import Record
from recombo.data.design import Design
from recombo.data.schema import Samples, Schema
from recombo.evaluation.outcomes import (
    OutcomeTest,
    outcome_summary,
    score_outcomes,
    tracked_metrics,
)
from recombo.report.outcome_page import render_outcome_report
from recombo.serving.export import combination_frame, write_predictions
from recombo.steps.outcomes.train import read_parts, read_split
from recombo.steps.results import publish_results, write_plots, write_test_predictions
from recombo.study import Study

# Columns of predictions.parquet and method_predictions.parquet beside the factors and outcomes.
_FIXED_COLUMNS = ("id", "split", "repeat", "method")


def evaluate(study: Study, tracked_run: str | None) -> Record:
    outputs = study.outputs
    choices, grid = read_json(outputs / "infer/choices.json"), read_parts(outputs / "infer/grid")
    holes = grid["grid"]["holes"]
    design = Design(Schema.from_json(holes.notes["schema"]))
    rows = [read_split(study, repeat, "test_unseen") for repeat in study.repeats]
    tests = [_load_tests(study, repeat, rows[repeat]) for repeat in study.repeats]
    metrics = score_outcomes(design.outcomes, tests, choices)
    hole_frame = _hole_frame(design, holes.arrays["labels"], list(grid["estimates"].values()))
    metrics["model"]["holes"] = {
        "count": len(hole_frame),
        "is_complete": holes.notes["is_complete"],
    }
    overviews = list(grid["overviews"].values())
    report = render_outcome_report(
        study, design, metrics, tests[0], choices[0], overviews, hole_frame, tracked_run
    )
    tables = {method: _prediction_table(design, rows, tests, method) for method in metrics}
    write_test_predictions(outputs, tables)
    write_predictions(hole_frame, outputs / "holes.csv")
    key = "validation_r2" if metrics["model"]["r2"] is None else "r2"
    scores = [method_scores[key] for method_scores in metrics.values()]
    write_plots(outputs, {"methods": {"method": list(metrics), "r2": scores}})
    record = publish_results(
        outputs, report, metrics, outcome_summary(metrics), tracked_metrics(metrics)
    )
    r2 = metrics["model"]["r2"]
    record.summary = "no test score" if r2 is None else f"R² {r2:.3f} on unseen combinations"
    return record


def _load_tests(study: Study, repeat: int, rows: Samples) -> list[OutcomeTest]:
    tests, stored = [], read_parts(study.outputs / "infer" / f"predictions-{repeat}")
    for truth, parts in zip(rows.inputs.T, stored.values(), strict=True):
        predictions = parts["predictions"]
        tests.append(
            OutcomeTest(
                labels=rows.labels,
                truth=truth,
                predictions={name: predictions.arrays[name] for name in predictions.notes},
                low=parts["intervals"].arrays["low"],
                high=parts["intervals"].arrays["high"],
                validation_truth=parts["validation"].arrays["truth"],
                validation_predictions=parts["validation"].arrays["predictions"],
            )
        )
    return tests


def _hole_frame(design: Design, labels: np.ndarray, estimates: list[Result]) -> pd.DataFrame:
    columns = {
        f"{name}_{suffix}": estimate.arrays[key]
        for name, estimate in zip(design.outcomes, estimates, strict=True)
        for suffix, key in (("pred", "prediction"), ("low", "low"), ("high", "high"))
    }
    return combination_frame(design.schema, labels, columns)


def _prediction_table(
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
