"""The report's charts, each as an image that the page can hold."""

import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, MaxNLocator, NullFormatter

from recombo.report.grid import GridView

BLUE, ORANGE = "#2563a8", "#b4500a"
_STYLE: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    # Levels are text, whatever signs they hold, and the browser's fonts have more of them.
    "text.parse_math": False,
    "svg.fonttype": "none",
    "font.family": "sans-serif",
    "svg.hashsalt": "recombo",
}


@contextmanager
def _axes(width: float, height: float) -> Iterator[Any]:
    with mpl.rc_context(_STYLE):
        yield Figure((width, height), layout="constrained").add_subplot()


def _image(axes: Any) -> str:
    stream = io.BytesIO()
    axes.figure.savefig(stream, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(stream.getvalue()).decode()


def steps_chart(curve: list[dict[str, float]], measure: str) -> str:
    with _axes(4.2, 2.5) as axes:
        for side, color in (("unseen", ORANGE), ("seen", BLUE)):
            points = [(p["steps"], 100 * p[side]) for p in curve if p.get(side) is not None]
            if points:
                axes.plot(*zip(*points, strict=True), ".-", color=color, label=side)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set(xlabel="search steps", ylabel=f"validation {measure}, %")
        axes.legend()
        return _image(axes)


def tuning_chart(trials: list[dict[str, Any]]) -> str:
    with _axes(5.4, 3.2) as axes:
        _shade_scores(axes, trials)
        spots: dict[tuple[float, float], list[str]] = {}
        for trial in trials:
            at = (trial["lambda"], trial["alpha"])
            marker, size = ("*", 200) if trial["is_winner"] else ("o", 36)
            color = ORANGE if trial["is_winner"] else "black"
            fill = color if trial["outcome"] == "finished" else "white"
            axes.scatter(*at, size, marker=marker, edgecolors=color, facecolors=fill, zorder=size)
            spots.setdefault(at, []).append(str(trial["number"]))
        for at, numbers in spots.items():
            axes.annotate(", ".join(numbers), at, (7, 0), textcoords="offset points", va="center")
        axes.margins(0.12)
        for name, axis in (("lambda", axes.xaxis), ("alpha", axes.yaxis)):
            values = [trial[name] for trial in trials]
            if min(values) > 0:
                # Trials that lie close together still get an axis with round numbers on it.
                limits = (min(values) / 1.5, max(values) * 1.5)
                axes.set(**{f"{axis.axis_name}scale": "log", f"{axis.axis_name}lim": limits})
                axis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
                axis.set_major_formatter(FormatStrFormatter("%.2g"))
                axis.set_minor_formatter(NullFormatter())
        axes.set(xlabel="norm weight λ", ylabel="noise α")
        return _image(axes)


def _shade_scores(axes: Any, trials: list[dict[str, Any]]) -> None:
    """Between the trials of the winner's variant, if they span an area."""
    variants = [(t["recipe"], t["composition"], t["augment"]) for t in trials]
    winners = [own for own, trial in zip(variants, trials, strict=True) if trial["is_winner"]]
    points = [
        (trial["lambda"], trial["alpha"], 100 * trial["val_unseen"])
        for trial, own in zip(trials, variants, strict=True)
        if own in winners and trial["val_unseen"] is not None
    ]
    if len(points) > 2 and len({score for *_, score in points}) > 1:
        with suppress(RuntimeError, ValueError):
            shaded = axes.tricontourf(*zip(*points, strict=True), cmap="Blues", alpha=0.6)
            axes.figure.colorbar(shaded, label="validation score, %")
            axes.use_sticky_edges = False


def grid_chart(grid: GridView) -> str:
    """For a grid too large to print its numbers."""
    combinations = [combinations for _, combinations in grid.rows]
    scores = [
        [np.nan if not c or c["accuracy"] is None else 100 * c["accuracy"] for c in row]
        for row in combinations
    ]
    held = np.argwhere(
        [[c is not None and c["role"] == "held out" for c in row] for row in combinations]
    )
    with _axes(8.5, min(8, 2 + 0.14 * len(combinations))) as axes:
        colors = mpl.colormaps["Blues"].with_extremes(bad="#d9d9d9")
        shown = axes.imshow(scores, colors, vmin=0, vmax=100, aspect="auto", interpolation="none")
        axes.scatter(*held.T[::-1], min(20, 4e4 / np.size(scores)), "#f08c1a", linewidths=0)
        lacking = np.argwhere(
            [[c is None or c["role"] == "hole" for c in row] for row in combinations]
        )
        axes.scatter(
            *lacking.T[::-1], min(20, 4e4 / np.size(scores)), "#555555", marker="x", linewidths=0.6
        )
        for axis, titles in ((axes.xaxis, grid.columns), (axes.yaxis, [t for t, _ in grid.rows])):
            every = -(-len(titles) // 40)
            axis.set_ticks(range(0, len(titles), every), [title[:28] for title in titles[::every]])
        axes.tick_params("x", labelrotation=90)
        axes.set_title(grid.corner, loc="left")
        axes.figure.colorbar(shown, label="accuracy, %", shrink=0.6)
        return _image(axes)


def attention_chart(attention: np.ndarray, words: list[str], symbols: list[str]) -> str:
    with _axes(1.3 + 0.2 * len(words), 0.9 + 0.16 * len(symbols)) as axes:
        axes.imshow(attention, "Blues", vmin=0, vmax=1, aspect="auto", interpolation="none")
        axes.set_xticks(range(len(words)), [word[:14] for word in words], rotation=90)
        axes.set_yticks(range(len(symbols)), [word[:14] for word in symbols], fontsize=7)
        axes.xaxis.tick_top()
        axes.spines[:].set_visible(True)
        return _image(axes)
