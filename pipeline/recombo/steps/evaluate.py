"""evaluate: scores the stored answers, and writes the metrics, the plots and the report."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from recombo.core.errors import RecomboError
from recombo.core.files import read_json, replacing, write_json, write_text
from recombo.core.record import Record
from recombo.core.results import read_result
from recombo.data.parquet import read_samples
from recombo.data.schema import TESTS, Samples
from recombo.evaluation.headline import summary, tracked_metrics
from recombo.evaluation.metrics import mean
from recombo.evaluation.scoring import Metrics, Test, Tests, score_methods, search_steps
from recombo.experiment.ablations import applying
from recombo.experiment.study import Study
from recombo.report.page import render_report
from recombo.serving.export import write_predictions


def evaluate(study: Study, tracked_run: str | None) -> Record:
    outputs = study.outputs
    choices = read_json(outputs / "infer/choices.json")
    tests = [_tests(study, repeat, choices[repeat]) for repeat in study.repeats]
    metrics = _metrics(study, tests, choices)
    holes = read_json(outputs / "infer/holes.json")
    if holes["count"]:
        metrics["model"]["holes"] = {key: value for key, value in holes.items() if key != "holes"}
    if imagined := read_json(outputs / "infer/exhibits.json").get("imagined_scores"):
        metrics["model"]["imagined"] = imagined
    report = render_report(study, metrics, tests, tracked_run)
    tables = {method: _prediction_table(study, tests, method) for method in metrics}
    _write_table(outputs / "predictions.parquet", tables["model"])
    named = [own.add_column(0, "method", pa.repeat(name, len(own))) for name, own in tables.items()]
    _write_table(
        outputs / "method_predictions.parquet", pa.concat_tables(named, promote_options="default")
    )
    _write_holes(outputs / "holes.csv", list(tests[0]["test_unseen"].rows.schema.factors), holes)
    _write_plots(outputs, metrics)
    write_text(outputs / "report.html", report)
    write_json(outputs / "summary.json", summary(metrics))
    write_json(outputs / "metrics.json", metrics)
    tracked, unseen = tracked_metrics(metrics), metrics["model"]["unseen"]
    models = [name for name in ("model", "deploy") if (outputs / name / "model.json").exists()]
    return Record(
        summary="nothing was held out"
        if unseen is None
        else f"{unseen:.1%} on unseen combinations",
        metrics=tracked,
        study_metrics=tracked,
        artifacts=[outputs / "report.html", outputs / "metrics.json"],
        models={name: outputs / name for name in models},
    )


def _tests(study: Study, repeat: int, choice: dict[str, Any]) -> dict[str, Test]:
    rows = {s: read_samples(study.splits.path(repeat, s), with_inputs=False).scored for s in TESTS}
    aliases = {"model": choice["chosen"]}
    aliases |= {"no_search": "encoder_only"} if "no_search" in applying(study.settings) else {}
    tests, every = {}, Samples.joined(list(rows.values()))
    for split, own in rows.items():
        arrays = read_result(study.outputs / "infer" / f"answers-{repeat}-{split}").arrays
        if len(arrays["slots/steps"]) != len(own):
            raise RecomboError("The predictions are of other splits than these. Run `recombo run`.")
        names = {
            key.removesuffix("/found"): key.removesuffix("/found")
            for key in arrays
            if key.endswith("/found")
        }
        names = aliases | names
        tests[split] = Test(
            own,
            study.target.truth(own),
            {
                name: study.target.judged(arrays[f"{of}/found"], own, every)
                for name, of in names.items()
            },
            {
                name: arrays[key]
                for name, of in names.items()
                if (key := f"{of}/confidence") in arrays
            },
            arrays["slots/steps"],
        )
    return tests


def _metrics(study: Study, tests: Tests, choices: list[dict[str, Any]]) -> Metrics:
    trained = [
        np.array([own["levels"] for own in facts.get("cells", []) if own["role"] != "held out"])
        for facts in study.splits.facts()
    ]
    metrics = score_methods(tests, trained)
    metrics["model"]["chosen"] = [own["chosen"] for own in choices]
    for method, scores in metrics.items():
        found = [
            own["validation"].get(own["chosen"] if method == "model" else method) for own in choices
        ]
        for side in ("unseen", "seen") if all(found) else ():
            scores[f"validation_{side}"] = mean([own[side] for own in found])
    if "adapted" in metrics:
        metrics["adapted"]["read_test_inputs"] = True
    if study.target.has_slots:
        metrics["slots"] |= search_steps(tests, [True] * len(tests))
        metrics["model"] |= search_steps(tests, ["slots" in own["members"] for own in choices])
    return metrics


def _prediction_table(study: Study, tests: Tests, method: str) -> pa.Table:
    parts = []
    for repeat, splits in enumerate(tests):
        for split, test in splits.items() if method in splits["test_unseen"].verdicts else ():
            texts = study.target.test_columns(test.rows, test.verdicts[method].found)
            columns = {
                "id": pa.array(test.rows.ids, pa.string()),
                "split": pa.repeat(split, len(test.rows)),
                "repeat": pa.repeat(repeat, len(test.rows)),
                **{name: pa.array(values, pa.string()) for name, values in texts.items()},
            }
            if study.target.has_slots and method in ("model", "slots"):
                columns.setdefault("search_steps", pa.array(test.search_steps))
            if method in test.confidence:
                columns.setdefault("confidence", pa.array(test.confidence[method]))
            parts.append(pa.table(columns))
    return pa.concat_tables(parts)


def _write_holes(path: Path, factors: list[str], holes: dict[str, Any]) -> None:
    keys = ["expected", "low", "high", "collect_rank", "reachable"]
    rows = [[*hole["names"], *(hole[key] for key in keys)] for hole in holes["holes"]]
    write_predictions(pd.DataFrame(rows, columns=[*factors, *keys]).round(4), path)


def _write_table(path: Path, table: pa.Table) -> None:
    with replacing(path) as partial:
        pq.write_table(table, partial, write_page_checksum=True)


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
