"""Writes the result files that every kind of study has."""

from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from recombo.core.files import replacing, write_json, write_text
from recombo.core.record import Record
from recombo.evaluation.metrics import Metrics


def write_test_predictions(outputs: Path, tables: dict[str, pa.Table]) -> None:
    """Writes each method's predictions to Parquet. `tables["model"]` is the selected method's."""
    named = [t.add_column(0, "method", pa.repeat(method, len(t))) for method, t in tables.items()]
    files = {
        "predictions.parquet": tables["model"],
        "method_predictions.parquet": pa.concat_tables(named, promote_options="default"),
    }
    for name, table in files.items():
        with replacing(outputs / name) as partial:
            pq.write_table(table, partial, write_page_checksum=True)


def write_plots(outputs: Path, tables: dict[str, dict[str, Any]]) -> None:
    """The tables that `dvc plots` draws, each given as a dict of columns."""
    with replacing(outputs / "plots") as folder:
        folder.mkdir()
        for name, columns in tables.items():
            pyarrow.csv.write_csv(pa.table(columns), folder / f"{name}.csv")


def publish_results(
    outputs: Path, report: str, metrics: Metrics, summary: Metrics, tracked: dict[str, float]
) -> Record:
    """Writes the report and the metrics, and returns what MLflow should log."""
    write_text(outputs / "report.html", report)
    write_json(outputs / "summary.json", summary)
    write_json(outputs / "metrics.json", metrics)
    models = [name for name in ("model", "deploy") if (outputs / name / "model.json").exists()]
    return Record(
        metrics=tracked,
        study_metrics=tracked,
        artifacts=[outputs / "report.html", outputs / "metrics.json"],
        models={name: outputs / name for name in models},
    )
