"""The charts of an outcome study's report."""

import math
from itertools import product

import matplotlib as mpl
import numpy as np

from recombo.core.journal import Result
from recombo.data.schema import Schema, evenly_spaced
from recombo.report.charts import BLUE, ORANGE, styled_axes, to_data_uri

_MAX_POINTS = 1500
_MAX_TICKS = 45
_MAX_BARS = 24
_MAX_LABEL_LENGTH = 34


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


def grid_chart(overview: Result, schema: Schema, name: str) -> str:
    """The predictions of `outcome_overview` as a heat map, with a dot on each measured cell."""
    values, notes = overview.arrays["values"], overview.notes
    counts = dict(zip([*notes["rows"], *notes["columns"]], notes["counts"], strict=True))
    names, levels = list(schema.factors), list(schema.factors.values())
    with styled_axes(width=9, height=min(8.5, 3 + 0.14 * len(values))) as axes:
        colors = mpl.colormaps["viridis"].with_extremes(bad="#d9d9d9")
        image = axes.imshow(values, colors, aspect="auto", interpolation="none")
        y, x = np.nonzero(overview.arrays["is_measured"])
        size = min(5, 200 / max(values.shape))
        axes.plot(
            x, y, "o", ms=size, mfc="white", mec="black", mew=size / 8, rasterized=len(x) > 2000
        )
        for axis, factors in ((axes.yaxis, notes["rows"]), (axes.xaxis, notes["columns"])):
            cells = product(*(levels[factor][: counts[factor]] for factor in factors))
            limit = _MAX_LABEL_LENGTH // max(1, len(factors)) + 4
            titles = [" / ".join(_short(level, limit) for level in cell) for cell in cells]
            step = math.ceil(len(titles) / _MAX_TICKS)
            axis.set_ticks(range(0, len(titles), step), titles[::step], fontsize=7)
            axis.set_label_text(" / ".join(_short(names[factor]) for factor in factors))
        axes.tick_params("x", labelrotation=90)
        axes.figure.colorbar(image, label=f"predicted {_short(name)}", shrink=0.6)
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
