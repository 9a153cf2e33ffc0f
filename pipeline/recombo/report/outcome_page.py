"""Fills the template of an outcome study's report.html from stored results."""

from typing import Any

import numpy as np
import pandas as pd

from recombo.core.journal import Result
from recombo.data.design import Design
from recombo.evaluation.headline import Metrics
from recombo.evaluation.outcomes import OutcomeTest
from recombo.report import outcome_charts as charts
from recombo.report.outcome_verdict import result_table, verdict
from recombo.report.page import render_page
from recombo.report.tables import Table
from recombo.study import Study

# Further outcomes get a table of scores, and no charts.
_MAX_CHARTED_OUTCOMES = 6
_EXTREME_HOLES = 5


def render_outcome_report(
    study: Study,
    design: Design,
    metrics: Metrics,
    tests: list[OutcomeTest],
    choices: list[dict[str, Any]],
    overviews: list[Result],
    holes: pd.DataFrame,
    tracked_run: str | None,
) -> str:
    """Renders report.html.

    `tests`, `choices` and `overviews` have an entry for each outcome, of the first repeat.
    """
    sections = []
    for number, name in enumerate(design.outcomes):
        section = {
            "name": name,
            "choice": choices[number],
            "results": result_table(metrics, name) if len(design.outcomes) > 1 else None,
            "holes": _extreme_holes(holes, name, len(design.level_counts)),
            "charts": None,
        }
        if number < _MAX_CHARTED_OUTCOMES:
            section["charts"] = _charts(design, name, tests[number], overviews[number])
        sections.append(section)
    return render_page(
        "outcomes.html.jinja",
        study,
        tracked_run,
        title=f"{', '.join(design.outcomes[:3])} by {' × '.join(design.schema.factors)}",
        verdict=verdict(metrics),
        results=result_table(metrics),
        metrics=metrics,
        sections=sections,
    )


def _charts(design: Design, name: str, test: OutcomeTest, overview: Result) -> dict[str, Any]:
    mask = np.isfinite(test.truth)
    points = (test.truth[mask], test.predictions["model"][mask])
    if not mask.any():
        points = (test.validation_truth, test.validation_predictions)
    factors, levels = list(design.schema.factors), list(design.schema.factors.values())
    effects = [overview.arrays[f"effects.{indices[0]}"] for indices in design.level_sets]
    limit = 1.05 * max(np.abs(values).max() for values in effects) or 1
    shown = [*overview.notes["rows"], *overview.notes["columns"]]
    return {
        "is_tested": mask.any(),
        "scatter": charts.scatter_chart(*points, name),
        "grid": charts.grid_chart(overview, design.schema, name),
        "averaged": [factor for index, factor in enumerate(factors) if index not in shown],
        "is_cut": overview.notes["counts"] != [design.level_counts[index] for index in shown],
        "effects": [
            charts.effects_chart(
                values,
                levels[indices[0]],
                " or ".join(factors[index] for index in indices),
                is_ordered=design.quantities[indices[0]] is not None,
                limit=limit,
            )
            for indices, values in zip(design.level_sets, effects, strict=True)
        ],
    }


def _extreme_holes(holes: pd.DataFrame, name: str, factor_count: int) -> dict[str, Table]:
    """The unmeasured combinations with the highest and with the lowest predictions."""
    header = (" / ".join(holes.columns[:factor_count]), "predicted", "90% interval")
    columns = [f"{name}_{suffix}" for suffix in ("pred", "low", "high")]

    def as_table(rows: pd.DataFrame) -> Table:
        levels, numbers = rows.iloc[:, :factor_count].to_numpy(), rows[columns].to_numpy()
        cells = [
            (" / ".join(names), f"{prediction:.4g}", f"{low:.4g} to {high:.4g}")
            for names, (prediction, low, high) in zip(levels, numbers, strict=True)
        ]
        return [header, *cells]

    if len(holes) <= 2 * _EXTREME_HOLES:
        return {"All": as_table(holes.nlargest(len(holes), columns[0]))} if len(holes) else {}
    return {
        "The highest": as_table(holes.nlargest(_EXTREME_HOLES, columns[0])),
        "The lowest": as_table(holes.nsmallest(_EXTREME_HOLES, columns[0])),
    }
