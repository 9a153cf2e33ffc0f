"""The report's Matplotlib charts. Each is returned as an SVG data URI, to embed in the page."""

import base64
import io
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, MaxNLocator, NullFormatter

from recombo.report.grid import GridSummary, GridView

BLUE = "#2563a8"
ORANGE = "#b4500a"
_MAX_TICKS = 40
CHART_STYLE: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    # Level names are plain text, even if they contain "$".
    "text.parse_math": False,
    # Let the browser draw the text, because its fonts cover more characters.
    "svg.fonttype": "none",
    "font.family": "sans-serif",
    "svg.hashsalt": "recombo",
}


@contextmanager
def styled_axes(width: float, height: float) -> Iterator[Any]:
    with mpl.rc_context(CHART_STYLE):
        yield Figure((width, height), layout="constrained").add_subplot()


def to_data_uri(axes: Any) -> str:
    """Render the figure of `axes` as an SVG data URI."""
    stream = io.BytesIO()
    axes.figure.savefig(stream, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(stream.getvalue()).decode()


def steps_chart(curve: list[dict[str, float]], measure: str) -> str:
    """Plot the seen and unseen validation scores against the number of search steps."""
    with styled_axes(width=4.2, height=2.5) as axes:
        for subset, color in (("unseen", ORANGE), ("seen", BLUE)):
            points = [point for point in curve if point.get(subset) is not None]
            if points:
                steps = [point["steps"] for point in points]
                scores = [100 * point[subset] for point in points]
                axes.plot(steps, scores, ".-", color=color, label=subset)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set(xlabel="search steps", ylabel=f"validation {measure}, %")
        axes.legend()
        return to_data_uri(axes)


def tuning_chart(trials: list[dict[str, Any]]) -> str:
    """Plot the tuning trials by λ and α. The best is a star, and unfinished ones are hollow."""
    with styled_axes(width=5.4, height=3.2) as axes:
        _shade_scores(axes, trials)
        trial_numbers = defaultdict(list)
        for trial in trials:
            point = (trial["lambda"], trial["alpha"])
            marker, size, color = ("*", 200, ORANGE) if trial["is_winner"] else ("o", 36, "black")
            fill = color if trial["outcome"] == "finished" else "white"
            axes.scatter(
                *point, size, marker=marker, edgecolors=color, facecolors=fill, zorder=size
            )
            trial_numbers[point].append(str(trial["number"]))
        for point, numbers in trial_numbers.items():
            label = ", ".join(numbers)
            axes.annotate(label, point, xytext=(7, 0), textcoords="offset points", va="center")
        axes.margins(0.12)
        for name, axis in (("lambda", axes.xaxis), ("alpha", axes.yaxis)):
            values = [trial[name] for trial in trials]
            if min(values) > 0:
                # Widen the axis, so that it has round ticks even if the trials are close together.
                limits = (min(values) / 1.5, max(values) * 1.5)
                axes.set(**{f"{axis.axis_name}scale": "log", f"{axis.axis_name}lim": limits})
                axis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
                axis.set_major_formatter(FormatStrFormatter("%.2g"))
                axis.set_minor_formatter(NullFormatter())
        axes.set(xlabel="norm weight λ", ylabel="noise α")
        return to_data_uri(axes)


def _shade_scores(axes: Any, trials: list[dict[str, Any]]) -> None:
    """Draw filled contours of the validation score, over the trials of the best variant."""
    variants = [(trial["recipe"], trial["composition"], trial["augment"]) for trial in trials]
    best = [variant for variant, trial in zip(variants, trials, strict=True) if trial["is_winner"]]
    points = [
        (trial["lambda"], trial["alpha"], 100 * trial["score"])
        for trial, variant in zip(trials, variants, strict=True)
        if variant in best and trial["score"] is not None
    ]
    if len(points) > 2 and len({score for *_, score in points}) > 1:
        # Triangulation fails if the points span no area.
        with suppress(RuntimeError, ValueError):
            contours = axes.tricontourf(*zip(*points, strict=True), cmap="Blues", alpha=0.6)
            axes.figure.colorbar(contours, label="validation score, %")
            axes.use_sticky_edges = False


def grid_chart(grid: GridView) -> str:
    """Draw each combination's accuracy as a heat map, for a grid too large for a table."""
    scores = np.full((len(grid.rows), len(grid.columns)), np.nan)
    roles = np.full(scores.shape, "hole", object)
    for row, (_, cells) in enumerate(grid.rows):
        for column, cell in enumerate(cells):
            if cell is not None:
                roles[row, column] = cell["role"]
                if cell["accuracy"] is not None:
                    scores[row, column] = 100 * cell["accuracy"]
    with styled_axes(width=8.5, height=min(8, 2 + 0.14 * len(scores))) as axes:
        colors = mpl.colormaps["Blues"].with_extremes(bad="#d9d9d9")
        image = axes.imshow(scores, colors, vmin=0, vmax=100, aspect="auto", interpolation="none")
        marker_size = min(20, 4e4 / scores.size)
        y, x = np.nonzero(roles == "held out")
        axes.scatter(x, y, s=marker_size, c="#f08c1a", linewidths=0)
        y, x = np.nonzero(roles == "hole")
        axes.scatter(x, y, s=marker_size, c="#555555", marker="x", linewidths=0.6)
        row_titles = [title for title, _ in grid.rows]
        for axis, titles in ((axes.xaxis, grid.columns), (axes.yaxis, row_titles)):
            step = math.ceil(len(titles) / _MAX_TICKS)
            axis.set_ticks(range(0, len(titles), step), [title[:28] for title in titles[::step]])
        axes.tick_params("x", labelrotation=90)
        axes.set_title(grid.corner, loc="left")
        axes.figure.colorbar(image, label="accuracy, %", shrink=0.6)
        return to_data_uri(axes)


def summary_charts(summary: GridSummary) -> dict[str, str]:
    """Draw two heat maps of a large grid's blocks, keyed by what they show."""
    charts = {}
    for label, values, top in (
        ("combinations in the data, %", summary.filled, None),
        ("accuracy, %", summary.accuracy, 100),
    ):
        if np.isnan(values).all():
            continue
        with styled_axes(width=4.7, height=4) as axes:
            colors = mpl.colormaps["Blues"].with_extremes(bad="#d9d9d9")
            image = axes.imshow(
                100 * values, colors, vmin=0, vmax=top, aspect="auto", interpolation="none"
            )
            for axis, titles in (
                (axes.xaxis, summary.column_titles),
                (axes.yaxis, summary.row_titles),
            ):
                axis.set_ticks(
                    range(len(titles)), [f"{title[:20]}, …" for title in titles], fontsize=7
                )
            axes.tick_params("x", labelrotation=90)
            axes.set_title(summary.corner, loc="left")
            axes.figure.colorbar(image, label=label, shrink=0.6)
            charts[label] = to_data_uri(axes)
    return charts


def attention_chart(attention: np.ndarray, words: list[str], symbols: list[str]) -> str:
    """Draw attention weights of shape (output symbols, input words) as a heat map."""
    with styled_axes(width=1.3 + 0.2 * len(words), height=0.9 + 0.16 * len(symbols)) as axes:
        axes.imshow(attention, "Blues", vmin=0, vmax=1, aspect="auto", interpolation="none")
        axes.set_xticks(range(len(words)), [word[:14] for word in words], rotation=90)
        axes.set_yticks(range(len(symbols)), [symbol[:14] for symbol in symbols], fontsize=7)
        axes.xaxis.tick_top()
        axes.spines[:].set_visible(True)
        return to_data_uri(axes)
