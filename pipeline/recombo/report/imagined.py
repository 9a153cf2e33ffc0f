"""Charts of imagined rows beside real ones, from the values that `infer` stored."""

from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure

from recombo.report.charts import BLUE, CHART_STYLE, ORANGE, to_data_uri

_LABELS = {
    "real": "real, never trained on",
    "imagined": "imagined",
    "nearest": "nearest seen combination",
}
_COLORS = {"real": BLUE, "imagined": ORANGE, "nearest": "#9aa3af"}
_TITLE_COLORS = _COLORS | {"nearest": "#556070"}
_MARKERS = {"real": "o", "imagined": "^", "nearest": "s"}
_MAX_NAME_LENGTH = 26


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
