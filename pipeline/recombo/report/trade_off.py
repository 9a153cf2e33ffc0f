"""The report's seen-unseen curves: the model, ordinary practice and the strongest rival."""

from dataclasses import dataclass

import numpy as np

from recombo.data.schema import TESTS, evenly_spaced
from recombo.evaluation.area import seen_unseen_curve
from recombo.evaluation.headline import Metrics, best_rival, ordinary_method
from recombo.evaluation.scoring import TestSplit, curve_arguments
from recombo.report.charts import BLUE, ORANGE, styled_axes, to_data_uri

_MAX_POINTS = 500
_GREY = "#6b7480"


@dataclass(frozen=True)
class Curve:
    """One method's test accuracies, in per cent."""

    label: str
    color: str
    seen: np.ndarray
    unseen: np.ndarray
    # The (seen, unseen) accuracy of its actual predictions.
    point: tuple[float, float]


def compared_curves(metrics: Metrics, splits: dict[str, TestSplit]) -> list[Curve]:
    """The curves on one repeat's test `splits`. Empty if the study has no such curve."""
    is_closed = bool(metrics["model"].get("told_possible"))
    if not curve_arguments("model", splits, is_closed):
        return []
    styles = {"model": ("selected model", BLUE)}
    ordinary, rival = ordinary_method(metrics), best_rival(metrics)
    styles[ordinary] = (f"ordinary practice ({ordinary})", ORANGE)
    if rival and rival not in (ordinary, metrics["model"]["chosen"][0]):
        styles[rival] = (f"strongest rival ({rival})", _GREY)
    curves = []
    for method, (label, color) in styles.items():
        seen, unseen = seen_unseen_curve(*curve_arguments(method, splits, is_closed))
        kept = evenly_spaced(len(seen), _MAX_POINTS)
        accuracy = {split: 100 * splits[split].is_correct(method).mean() for split in TESTS}
        curves.append(
            Curve(
                label,
                color,
                seen=100 * np.append(seen[kept], seen[-1]),
                unseen=100 * np.append(unseen[kept], 0),
                point=(accuracy["test_seen"], accuracy["test_unseen"]),
            )
        )
    return curves


def trade_off_chart(curves: list[Curve]) -> str:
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
