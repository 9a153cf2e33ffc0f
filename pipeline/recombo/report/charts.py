"""The report's Matplotlib charts. Each is returned as an SVG data URI, to embed in the page."""

import base64
import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, MaxNLocator, NullFormatter

from recombo.data.schema import TESTS, evenly_spaced
from recombo.report.grid import GridView
from recombo.report.metrics import Metrics
from recombo.report.scoring import TestSplit, curve_arguments
from recombo.report.verdict import compared_methods
from recombo.steps.trade_off import seen_unseen_curve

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
_MAX_POINTS = 500
_GREY = "#6b7480"
_LABELS = {
    "real": "real, never trained on",
    "imagined": "imagined",
    "nearest": "nearest seen combination",
}
_COLORS = {"real": BLUE, "imagined": ORANGE, "nearest": "#9aa3af"}
_TITLE_COLORS = _COLORS | {"nearest": "#556070"}
_MARKERS = {"real": "o", "imagined": "^", "nearest": "s"}
_MAX_NAME_LENGTH = 26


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


def tuning_chart(trials: list[dict[str, Any]], key: str) -> str:
    """Plot each trial's first score against one setting. The winner is a star."""
    scored = [trial for trial in trials if trial["first_score"] is not None]
    values = [trial[key] for trial in scored]
    is_numeric = all(type(value) in (int, float) for value in values)
    with styled_axes(width=2.9, height=2.2) as axes:
        for trial, value in zip(scored, values if is_numeric else map(str, values), strict=True):
            marker, size, color = ("*", 160, ORANGE) if trial["is_winner"] else ("o", 24, BLUE)
            axes.scatter(value, 100 * trial["first_score"], size, color, marker=marker, zorder=size)
        if is_numeric:
            axes.xaxis.set_major_locator(MaxNLocator(4))
        if is_numeric and 0 < 10 * min(values) < max(values):
            axes.set_xscale("log")
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 3), numticks=6))
            axes.xaxis.set_major_formatter(FormatStrFormatter("%.2g"))
            axes.xaxis.set_minor_formatter(NullFormatter())
        axes.set(xlabel=key, ylabel="first validation %")
        return to_data_uri(axes)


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
        heat_map(axes, scores, "Blues", "accuracy, %", vmin=0, vmax=100)
        marker_size = min(20, 4e4 / scores.size)
        y, x = np.nonzero(roles == "held out")
        axes.scatter(x, y, s=marker_size, c="#f08c1a", linewidths=0)
        y, x = np.nonzero(roles == "hole")
        axes.scatter(x, y, s=marker_size, c="#555555", marker="x", linewidths=0.6)
        set_titles(axes.xaxis, [title[:28] for title in grid.columns])
        set_titles(axes.yaxis, [title[:28] for title, _ in grid.rows])
        axes.set_title(grid.corner, loc="left")
        return to_data_uri(axes)


def attention_chart(attention: np.ndarray, words: list[str], symbols: list[str]) -> str:
    """Draw attention weights of shape (output symbols, input words) as a heat map."""
    with styled_axes(width=1.3 + 0.2 * len(words), height=0.9 + 0.16 * len(symbols)) as axes:
        axes.imshow(attention, "Blues", vmin=0, vmax=1, aspect="auto", interpolation="none")
        axes.set_xticks(range(len(words)), [word[:14] for word in words], rotation=90)
        axes.set_yticks(range(len(symbols)), [symbol[:14] for symbol in symbols], fontsize=7)
        axes.xaxis.tick_top()
        axes.spines[:].set_visible(True)
        return to_data_uri(axes)


@dataclass(frozen=True)
class TradeOffCurve:
    """One method's test accuracies, in per cent."""

    label: str
    color: str
    seen: np.ndarray
    unseen: np.ndarray
    # The (seen, unseen) accuracy of its actual predictions.
    point: tuple[float, float]


def compared_curves(metrics: Metrics, splits: dict[str, TestSplit]) -> list[TradeOffCurve]:
    """The curves on one repeat's test `splits`. Empty if the study has no such curve."""
    is_closed = bool(metrics["model"].get("told_possible"))
    if not curve_arguments("model", splits, is_closed):
        return []
    curves, titles = [], compared_methods(metrics)
    for (method, label), color in zip(titles.items(), (BLUE, ORANGE, _GREY), strict=False):
        if method not in splits["test_unseen"].predictions:
            continue
        seen, unseen = seen_unseen_curve(*curve_arguments(method, splits, is_closed))
        kept = evenly_spaced(len(seen), _MAX_POINTS)
        accuracy = {split: 100 * splits[split].is_correct(method).mean() for split in TESTS}
        curves.append(
            TradeOffCurve(
                label,
                color,
                seen=100 * np.append(seen[kept], seen[-1]),
                unseen=100 * np.append(unseen[kept], 0),
                point=(accuracy["test_seen"], accuracy["test_unseen"]),
            )
        )
    return curves


def trade_off_chart(curves: list[TradeOffCurve]) -> str:
    """Draws each curve, with a dot at the method's actual predictions."""
    with styled_axes(width=3.9, height=4) as axes:
        for curve in reversed(curves):
            style = {"color": curve.color, "clip_on": False}
            axes.step(curve.seen, curve.unseen, where="pre", label=curve.label, **style)
            axes.plot(*curve.point, "o", markersize=8, markeredgecolor="white", zorder=3, **style)
        top = max(5, *(max(curve.seen[-1], curve.unseen[0]) for curve in curves))
        limits = (0, min(1.1 * top, 102))
        axes.set(xlim=limits, ylim=limits)
        axes.set(xlabel="accuracy on seen combinations, %")
        axes.set(ylabel="accuracy on unseen combinations, %")
        axes.figure.legend(loc="outside upper left", reverse=True)
        return to_data_uri(axes)


def imagined_examples(exhibits: dict[str, Any]) -> dict[str, Any] | None:
    """The template's context. None if the study held out no combination, or cannot imagine."""
    stored = exhibits.get("imagined")
    if not stored:
        return None
    with mpl.rc_context(CHART_STYLE):
        examples = [example | {"chart": _chart(example)} for example in stored["shown"]]
    return stored | {"shown": examples, "labels": _LABELS}


def _chart(example: dict[str, Any]) -> str | None:
    """The chart as a data URL. None for pictures and words, which the template shows itself."""
    if "points" in example:
        return _table_chart(example)
    return _spectrogram_chart(example["spectra"]) if "spectra" in example else None


def _table_chart(example: dict[str, Any]) -> str:
    """A PCA scatter plot of the rows, next to the mean and range of some columns."""
    figure = Figure((9, 3.1), layout="constrained")
    pca_axes, range_axes = figure.subplots(1, 2)
    ticks = np.arange(len(example["columns"]))
    for index, (name, label) in enumerate(_LABELS.items()):
        style = {"color": _COLORS[name], "marker": _MARKERS[name]}
        x, y = np.array(example["points"][name]).T
        pca_axes.scatter(x, y, s=16, alpha=0.7, lw=0, label=label, zorder=-index, **style)
        mean, low, high = example["ranges"][name]
        positions = ticks + 0.24 * (index - 1)
        range_axes.hlines(positions, low, high, _COLORS[name])
        range_axes.plot(mean, positions, linestyle="none", markersize=4, **style)
    pca_axes.set(xlabel="first principal component", ylabel="second principal component")
    range_axes.set_yticks(ticks, [name[:_MAX_NAME_LENGTH] for name in example["columns"]])
    range_axes.set(xlabel="standard deviations from the training mean", ylabel="column")
    range_axes.invert_yaxis()
    figure.legend(loc="outside upper left", ncols=len(_LABELS), markerscale=1.5)
    return to_data_uri(pca_axes)


def _spectrogram_chart(series: dict[str, Any]) -> str:
    """The spectrograms of every series in one row, on a shared color scale."""
    spectrograms = np.concatenate(list(series.values()))
    names = [name for name, rows in series.items() for _ in rows]
    limits = {"vmin": spectrograms.min(), "vmax": spectrograms.max()}
    figure = Figure((9, 2.1), layout="constrained")
    panels = figure.subplots(1, len(spectrograms), sharey=True, squeeze=False)[0]
    for axes, name, spectrogram in zip(panels, names, spectrograms, strict=True):
        image = axes.imshow(spectrogram, cmap="magma", origin="lower", aspect="auto", **limits)
        axes.set_title(name, color=_TITLE_COLORS[name])
        axes.set(xlabel="time, frame")
    panels[0].set(ylabel="pitch, mel band")
    figure.colorbar(image, label="loudness, log scale")
    return to_data_uri(panels[0])


def heat_map(axes: Any, values: np.ndarray, colors: str, label: str, **limits: Any) -> None:
    """Draws a table of values, which is grey where they are NaN, and its color bar."""
    palette = mpl.colormaps[colors].with_extremes(bad="#d9d9d9")
    image = axes.imshow(values, palette, aspect="auto", interpolation="none", **limits)
    axes.tick_params("x", labelrotation=90)
    axes.figure.colorbar(image, label=label, shrink=0.6)


def set_titles(axis: Any, titles: list[str], **style: Any) -> None:
    """Labels the rows or the columns of a heat map, or every n-th one if there are many."""
    step = math.ceil(len(titles) / _MAX_TICKS)
    axis.set_ticks(range(0, len(titles), step), titles[::step], **style)
