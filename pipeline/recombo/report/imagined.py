"""The report's section on imagined rows, from the values that `infer` stored."""

from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure

from recombo.report.charts import _STYLE, BLUE, ORANGE, _image

_SIDES = {
    "real": ("real, never trained on", BLUE, "o"),
    "imagined": ("imagined", ORANGE, "^"),
    "nearest": ("nearest seen combination", "#9aa3af", "s"),
}
_LONGEST_NAME = 26


def imagined_section(exhibits: dict[str, Any]) -> dict[str, Any] | None:
    """None if the study held no combination out, or cannot imagine."""
    if not (stored := exhibits.get("imagined")):
        return None
    with mpl.rc_context(_STYLE):
        shown = [own | {"chart": _chart(own)} for own in stored["shown"]]
    titles = {side: title for side, (title, *_) in _SIDES.items()}
    return stored | {"shown": shown, "scores": exhibits["imagined_scores"], "sides": titles}


def _chart(shown: dict[str, Any]) -> str | None:
    if "points" in shown:
        return _measurements(shown)
    return _spectra(shown["spectra"]) if "spectra" in shown else None


def _measurements(shown: dict[str, Any]) -> str:
    figure = Figure((9, 3.1), layout="constrained")
    rows, columns = figure.subplots(1, 2)
    places = np.arange(len(shown["columns"]))
    for at, (side, (title, color, marker)) in enumerate(_SIDES.items()):
        points, height = np.array(shown["points"][side]).T, places + 0.24 * (at - 1)
        rows.scatter(*points, 16, color, marker=marker, alpha=0.7, lw=0, label=title, zorder=-at)
        mean, low, high = shown["ranges"][side]
        columns.hlines(height, low, high, color)
        columns.plot(mean, height, marker, color=color, markersize=4)
    rows.set(xlabel="the direction in which these rows differ most", ylabel="the next direction")
    columns.set_yticks(places, [name[:_LONGEST_NAME] for name in shown["columns"]])
    columns.set(xlabel="standard deviations from the training mean", ylabel="column")
    columns.invert_yaxis()
    figure.legend(loc="outside upper left", ncols=len(_SIDES), markerscale=1.5)
    return _image(rows)


def _spectra(sides: dict[str, Any]) -> str:
    figure, every = Figure((9, 2.1), layout="constrained"), np.concatenate(list(sides.values()))
    titles = [side for side, own in sides.items() for _ in own]
    panels = figure.subplots(1, len(every), sharey=True, squeeze=False)[0]
    for axes, title, spectrum in zip(panels, titles, every, strict=True):
        limits = {"vmin": every.min(), "vmax": every.max()}
        drawn = axes.imshow(spectrum, "magma", origin="lower", aspect="auto", **limits)
        axes.set_title(title, color=_SIDES[title][1] if title != "nearest" else "#556070")
        axes.set(xlabel="time, frame")
    panels[0].set(ylabel="pitch, mel band")
    figure.colorbar(drawn, label="loudness, log scale")
    return _image(panels[0])
