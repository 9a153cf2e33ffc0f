"""The report's sections on outcomes: predicted against measured, the grid, and the effects."""

from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from recombo.data.design import Design
from recombo.data.schema import Schema, evenly_spaced
from recombo.report.charts import BLUE, ORANGE, heat_map, set_titles, styled_axes, to_data_uri
from recombo.report.metrics import Metrics
from recombo.report.verdict import Table, result_table
from recombo.steps.outcomes import OutcomeTest, Overview

# Further outcomes get a table of scores, and no charts.
_MAX_CHARTED_OUTCOMES = 6
_EXTREME_HOLES = 5
_MAX_POINTS = 1500
_MAX_BARS = 24
_MAX_LABEL_LENGTH = 34


def outcome_sections(
    design: Design,
    metrics: Metrics,
    tests: list[OutcomeTest],
    choices: list[dict[str, Any]],
    overviews: list[Overview],
    holes: pd.DataFrame,
) -> dict[str, Any]:
    """The values of outcomes.html.jinja.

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
    return {
        "title": f"{', '.join(design.outcomes[:3])} by {' × '.join(design.schema.factors)}",
        "descriptions": {name: m["description"] for name, m in choices[0]["methods"].items()},
        "outcomes": sections,
    }


def _charts(design: Design, name: str, test: OutcomeTest, overview: Overview) -> dict[str, Any]:
    mask = np.isfinite(test.truth)
    points = (test.truth[mask], test.predictions["model"][mask])
    if not mask.any():
        points = (test.validation_truth, test.validation_predictions)
    factors, levels = list(design.schema.factors), list(design.schema.factors.values())
    effects = overview.effects
    limit = 1.05 * max(np.abs(values).max() for values in effects) or 1
    shown = [*overview.rows, *overview.columns]
    return {
        "is_tested": mask.any(),
        "scatter": scatter_chart(*points, name),
        "grid": prediction_grid_chart(overview, design.schema, name),
        "averaged": [factor for index, factor in enumerate(factors) if index not in shown],
        "is_cut": overview.counts != [design.level_counts[index] for index in shown],
        "effects": [
            effects_chart(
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


def scatter_chart(truth: np.ndarray, predictions: np.ndarray, name: str) -> str:
    """Predicted against measured, with the diagonal on which they agree."""
    shown = evenly_spaced(len(truth), _MAX_POINTS)
    with styled_axes(width=4.2, height=4) as axes:
        axes.scatter(truth[shown], predictions[shown], s=9, color=BLUE, alpha=0.45, linewidths=0)
        axes.axline((truth[0], truth[0]), slope=1, color="black", linewidth=0.8)
        low, high = min(truth.min(), predictions.min()), max(truth.max(), predictions.max())
        margin = 0.04 * (high - low) or 1
        limits = (low - margin, high + margin)
        axes.set(xlim=limits, ylim=limits)
        axes.set(xlabel=f"measured {_short(name)}", ylabel=f"predicted {_short(name)}")
        return to_data_uri(axes)


def prediction_grid_chart(overview: Overview, schema: Schema, name: str) -> str:
    """The predictions of `outcome_overview` as a heat map, with a dot on each measured cell."""
    values = overview.values
    counts = dict(zip([*overview.rows, *overview.columns], overview.counts, strict=True))
    names, levels = list(schema.factors), list(schema.factors.values())
    with styled_axes(width=9, height=min(8.5, 3 + 0.14 * len(values))) as axes:
        heat_map(axes, values, "viridis", f"predicted {_short(name)}")
        y, x = np.nonzero(overview.is_measured)
        size = min(5, 200 / max(values.shape))
        axes.plot(
            x, y, "o", ms=size, mfc="white", mec="black", mew=size / 8, rasterized=len(x) > 2000
        )
        for axis, factors in ((axes.yaxis, overview.rows), (axes.xaxis, overview.columns)):
            cells = product(*(levels[factor][: counts[factor]] for factor in factors))
            limit = _MAX_LABEL_LENGTH // max(1, len(factors)) + 4
            titles = [" / ".join(_short(level, limit) for level in cell) for cell in cells]
            set_titles(axis, titles, fontsize=7)
            axis.set_label_text(" / ".join(_short(names[factor]) for factor in factors))
        return to_data_uri(axes)


def effects_chart(
    effects: np.ndarray, levels: tuple[str, ...], title: str, is_ordered: bool, limit: float
) -> str:
    """A bar for each level, on an axis from -`limit` to `limit`. Numeric levels stay in order."""
    order = np.arange(len(levels)) if is_ordered else np.argsort(-effects, kind="stable")
    if len(order) > _MAX_BARS:
        extremes = np.r_[: _MAX_BARS // 2, -_MAX_BARS // 2 : 0]
        order = order[evenly_spaced(len(order), _MAX_BARS) if is_ordered else extremes]
        title = f"{title} ({_MAX_BARS} of {len(levels):,} levels)"
    with styled_axes(width=4.4, height=0.9 + 0.17 * len(order)) as axes:
        positions = np.arange(len(order))
        axes.barh(positions, effects[order], color=np.where(effects[order] >= 0, BLUE, ORANGE))
        axes.set_yticks(positions, [_short(levels[level]) for level in order], fontsize=7)
        axes.set(xlim=(-limit, limit), ylim=(len(order) - 0.4, -0.6))
        axes.axvline(0, color="black", linewidth=0.8)
        axes.set_title(title, loc="right", fontsize=9)
        return to_data_uri(axes)


def _short(text: str, limit: int = _MAX_LABEL_LENGTH) -> str:
    return text if len(text) <= limit else f"{text[: limit - 1]}…"
