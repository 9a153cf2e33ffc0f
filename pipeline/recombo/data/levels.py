"""The names of a factor's levels."""

import math
import re
import unicodedata
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from recombo.core.errors import RecomboError


def tidy(text: str) -> str:
    return unicodedata.normalize("NFC", " ".join(text.split()))


def level_index(given: object, factor: str, levels: Sequence[str], key: str) -> int:
    """The level of that name, or else the only one of that value.

    DVC and Python turn 01 into 1, 1.10 into 1.1, and TRUE into True.
    """
    name = tidy(str(given))
    if name in levels:
        return levels.index(name)
    alike = [at for at, level in enumerate(levels) if _value(level) == _value(name)]
    if len(alike) != 1:
        raise RecomboError(
            f"{key}: {name!r} is no level of {factor}. Its levels are {', '.join(levels[:20])}."
        )
    return alike[0]


def _value(name: str) -> float | str:
    if re.fullmatch(r"[-+]?(\d{1,15}(\.\d*)?|\.\d+)([eE][-+]?\d+)?", name):
        # A float32 0.1 has been spelled 0.10000000149011612.
        is_widened = len(name) > 15 and "." in name and float(np.float32(name)) == float(name)
        return float(str(np.float32(name)) if is_widened else name)
    return name.lower() if name.lower() in ("true", "false") else name.removesuffix(" 00:00:00")


def binned(values: np.ndarray, bins: int | Sequence[float]) -> np.ndarray:
    """Each value's level, or None for a gap. A bin has its lower edge."""
    edges = _quantiles(values[~np.isnan(values)], bins) if isinstance(bins, int) else bins
    spelled = [np.format_float_positional(edge, trim="-") for edge in edges]
    spans = [f"{low} to {high}" for low, high in pairwise(spelled)]
    spans = [f"below {spelled[0]}", *spans, f"{spelled[-1]} and up"] if spelled else ["all"]
    # The number keeps them in order wherever they are sorted as text.
    levels = [f"{n:0{len(str(len(spans)))}} ({span})" for n, span in enumerate(spans, 1)]
    names = np.array(levels, object)[np.searchsorted(edges, values, "right")]
    return np.where(np.isnan(values), None, names)  # type: ignore[call-overload]


def _quantiles(values: np.ndarray, count: int) -> list[float]:
    """Edges between distinct values, with no more digits than it takes to part them."""
    distinct = np.unique(values)
    if len(distinct) < 2:
        return []
    cuts = np.sort(values)[len(values) * np.arange(1, count) // count]
    edges = []
    for at in np.unique(np.searchsorted(distinct, cuts).clip(1)):
        below, cut = distinct[at - 1 : at + 1].tolist()
        rounded = (math.floor(cut * 10.0**digits) / 10.0**digits for digits in range(16))
        edges.append(next((edge for edge in rounded if below < edge <= cut), cut))
    return edges
