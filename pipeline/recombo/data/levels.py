"""Normalises and looks up level names, and bins numeric columns into levels."""

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from recombo.core.errors import RecomboError, did_you_mean, nfkc_casefold


def normalize_text(text: str) -> str:
    """Collapses whitespace and applies Unicode NFC normalisation."""
    return unicodedata.normalize("NFC", " ".join(text.split()))


def level_index(value: object, factor: str, levels: Sequence[str], key: str) -> int:
    """Like `find_level`, but raises if there is none. `key` names the setting in the message."""
    index = find_level(value, levels)
    if index is None:
        name = normalize_text(str(value))
        raise RecomboError(
            f"{key}: {name!r} is not a level of {factor}.{did_you_mean(name, levels)} "
            f"Its levels are {', '.join(levels[:20])}."
        )
    return index


def find_level(value: object, levels: Sequence[str]) -> int | None:
    """The index of the level named `value`, or else of the only level or bin with that value.

    The fallback is needed because DVC and Python turn 01 into 1, 1.10 into 1.1, and TRUE into True.
    """
    name = normalize_text(str(value))
    if name in levels:
        return levels.index(name)
    parsed = _parse_value(name)
    matches = [
        index
        for index, level in enumerate(levels)
        if _parse_value(level) == parsed or _is_in_bin(parsed, level)
    ]
    return matches[0] if len(matches) == 1 else None


def _is_in_bin(value: float | str, level: str) -> bool:
    """Reads the edges back from a name that `bin_values` gave."""
    edge = r"(-?\d+(?:\.\d+)?)"
    match = re.fullmatch(rf"\d+ \((?:{edge} to |below )?{edge}( and up)?\)", level)
    if match is None or isinstance(value, str):
        return False
    if match[3]:
        return value >= float(match[2])
    return float(match[1] or -math.inf) <= value < float(match[2])


def round_off(value: float) -> float:
    """Removes the error of arithmetic, as in 0.30000000000000004, or of a float32 made wider."""
    if value % 1 == 0:
        return value
    return float(str(np.float32(value)) if float(np.float32(value)) == value else f"{value:.12g}")


def _parse_value(name: str) -> float | str:
    """A canonical form, equal for different spellings of one number, boolean or date."""
    if re.fullmatch(r"[-+]?(\d{1,15}(\.\d*)?|\.\d+)([eE][-+]?\d+)?", name):
        return round_off(float(name))
    return name.lower() if name.lower() in ("true", "false") else name.removesuffix(" 00:00:00")


def bin_values(values: np.ndarray, bins: int | Sequence[float]) -> np.ndarray:
    """The name of each value's bin, or None for NaN. A bin includes its lower edge.

    `bins` is a number of quantile bins, or the edges between the bins.
    """
    edges = _quantile_edges(values[~np.isnan(values)], bins) if isinstance(bins, int) else bins
    edge_names = [np.format_float_positional(edge, trim="-") for edge in edges]
    if edge_names:
        inner = [f"{low} to {high}" for low, high in pairwise(edge_names)]
        intervals = [f"below {edge_names[0]}", *inner, f"{edge_names[-1]} and up"]
    else:
        intervals = ["all"]
    # A zero-padded number keeps the levels in order wherever they are sorted as text.
    width = len(str(len(intervals)))
    levels = [f"{number:0{width}} ({interval})" for number, interval in enumerate(intervals, 1)]
    names = np.array(levels, object)[np.searchsorted(edges, values, "right")]
    return np.where(np.isnan(values), None, names)  # type: ignore[call-overload]


def _quantile_edges(values: np.ndarray, bins: int) -> list[float]:
    """Bin edges at quantiles, rounded to the fewest decimals that separate the same values."""
    distinct = np.unique(values)
    if len(distinct) < 2:
        return []
    quantiles = np.sort(values)[len(values) * np.arange(1, bins) // bins]
    edges = []
    for index in np.unique(np.searchsorted(distinct, quantiles).clip(1)):
        lower, upper = distinct[index - 1 : index + 1].tolist()
        rounded = (math.floor(upper * 10.0**digits) / 10.0**digits for digits in range(16))
        edges.append(next((edge for edge in rounded if lower < edge <= upper), upper))
    return edges


def note_similar_levels(factor: str, levels: Sequence[str], notes: list[str]) -> None:
    """Warn about levels that are probably one level written two ways, such as 1 and 1.0."""
    spellings: dict[float | str, list[str]] = defaultdict(list)
    for level in levels:
        if re.fullmatch(r"\d{1,12}([.,]\d+)?", level):
            spellings[float(level.replace(",", "."))].append(level)
        else:
            spellings[nfkc_casefold(level).rstrip(".")].append(level)
    for similar in spellings.values():
        if len(similar) > 1:
            differ_in_case = len(set(map(str.casefold, similar))) == 1
            difference = "case" if differ_in_case else "how they are written"
            notes.append(
                f"{factor} has levels that differ only by {difference}: {' and '.join(similar)}. "
                "They count as different levels."
            )
