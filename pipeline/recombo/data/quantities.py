"""Numeric levels such as 90C or 10 nM, and the matching of names to levels."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from decimal import Decimal

import numpy as np

from recombo.data.levels import find_level, round_off
from recombo.data.limits import MAX_LEVELS
from recombo.data.readers.cells import BOTH_MARKS, OTHER_MARK, parse_number, split_unit, unit_of

# A table, and not Pint, which would read the compound 1a as a year and 90C as a charge.
_PREFIXES = {"p": 1e-12, "n": 1e-9, "u": 1e-6, "µ": 1e-6, "μ": 1e-6, "m": 1e-3, "c": 0.01, "k": 1e3}
_PREFIXES |= {"M": 1e6, "G": 1e9, "": 1.0}
_SYMBOLS = ("M", "mol", "g", "L", "m", "s", "Hz", "Pa", "bar", "V", "A", "W", "J", "Gy", "Da")
_UNITS = {
    **{p + s: (s, scale) for p, scale in _PREFIXES.items() for s in _SYMBOLS},
    **{f"{prefix}l": ("L", scale) for prefix, scale in _PREFIXES.items()},
    **dict.fromkeys(["sec", "second", "seconds"], ("s", 1.0)),
    **dict.fromkeys(["min", "mins", "minute", "minutes"], ("s", 60.0)),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], ("s", 3600.0)),
    **dict.fromkeys(["d", "day", "days"], ("s", 86_400.0)),
    **dict.fromkeys(["C", "°C", "ºC", "℃", "degC", "oC"], ("°C", 1.0)),
    **dict.fromkeys(["eq", "equiv", "equivalent", "equivalents"], ("eq", 1.0)),
}
# A number is a level if it is this near, relative to the level and to the gap to the next one.
_TOLERANCE = 2e-3


def _base_unit(unit: str) -> tuple[str, float]:
    """Return a unit without its prefixes, and its size in that: ("g/L", 0.001) for µg/mL."""
    top, _, bottom = re.sub(r"[\s.]", "", unit).partition("/")
    (top, scale), (bottom, divisor) = (_UNITS.get(part, (part, 1.0)) for part in (top, bottom))
    base = f"{top}/{bottom}" if bottom else top
    return "M" if base == "mol/L" else base, scale / divisor


def _convert(value: float, unit: str, target: str) -> float:
    """Express a value in the unit `target`. NaN if the two units measure different things."""
    (base, scale), (target_base, target_scale) = _base_unit(unit or target), _base_unit(target)
    if base != target_base:
        return math.nan
    return value if scale == target_scale else round_off(value * scale / target_scale)


@dataclass(frozen=True)
class Quantities:
    """The values of a numeric factor's levels, in one of their units."""

    values: np.ndarray  # (levels,)
    unit: str
    decimal_mark: str
    # Whether the levels have units of several sizes. Only zero may then leave its unit out.
    has_prefixes: bool = False

    @classmethod
    def parse(cls, levels: Sequence[str]) -> "Quantities | None":
        """Parses levels such as "10 mM". None unless all measure one thing, and two differ."""
        numbers, units = zip(*map(split_unit, levels), strict=True)
        unit = next(filter(None, units), "")
        has_prefixes = len({_base_unit(other)[1] for other in units if other}) > 1
        for mark in BOTH_MARKS if all(numbers) else "":
            pairs = [(parse_number(n, mark), u) for n, u in zip(numbers, units, strict=True)]
            values = np.array([_convert(*pair, unit) for pair in pairs])
            if has_prefixes and any(value and not written for value, written in pairs):
                return None
            if np.isfinite(values).all() and values.min() < values.max():
                return cls(values, unit, mark, has_prefixes)
        return None

    def value_of(self, name: str) -> float:
        """The number that `name` stands for, or NaN. Within rounding of a level, it is that."""
        number, unit = split_unit(name)
        # The file may use either decimal mark. If both parse, prefer the value of a known level.
        marks = (self.decimal_mark, OTHER_MARK[self.decimal_mark])
        readings = [_convert(parse_number(number, mark), unit, self.unit) for mark in marks]
        readings = [
            r for r in readings if math.isfinite(r) and (unit or not r or not self.has_prefixes)
        ]
        for reading in readings:
            level = self.values[np.abs(self.values - reading).argmin()]
            gap = np.abs(self.values[self.values != level] - level).min()
            if abs(reading - level) <= _TOLERANCE * min(gap, abs(level) or 1e-6 * gap):
                return float(level)
        return readings[0] if readings else math.nan

    @property
    def descriptors(self) -> np.ndarray:
        """(levels, 2): the value, and its rank, which suits a series such as 1, 10, 100."""
        return np.stack([self.values, self.values.argsort().argsort()], axis=1)


def numeric_levels(levels: Sequence[str]) -> Quantities | None:
    """Like `Quantities.parse`, but None for names that only look like numbers.

    Those are compounds such as 1a, and codes that would be equal as numbers: 1.1 and 1.10, or 7 and
    007. As a whole number, 1.0 is another spelling of 1.
    """
    codes = {re.sub(r"\.0+$", "", level) for level in levels if re.fullmatch(r"\d+(\.\d+)?", level)}
    if len(set(map(Decimal, codes))) < len(codes) or None in map(unit_of, levels):
        return None
    return Quantities.parse(levels)


def match_levels(
    names: Collection[str], levels: Sequence[str], quantities: Quantities | None
) -> tuple[np.ndarray, list[str]]:
    """The index of each name, and the unknown names, which are numbered after `levels`.

    Numeric levels match by value, so that 105, 105.0 and 105 °C are one level.
    """
    index_of_name = {level: index for index, level in enumerate(levels)}
    index_of_value = {} if quantities is None else {v: i for i, v in enumerate(quantities.values)}
    unknown: list[str] = []
    for name in [name for name in dict.fromkeys(names) if name not in index_of_name]:
        value = quantities.value_of(name) if quantities else math.nan
        index = None if math.isnan(value) else index_of_value.get(value)
        # `find_level` is slow, so skip it once the unknown names exceed the limit anyway.
        if math.isnan(value) and len(unknown) <= MAX_LEVELS:
            index = find_level(name, levels)
        if index is None:
            index = index_of_value[value] = len(levels) + len(unknown)
            unknown.append(name)
        index_of_name[name] = index
    return np.array([index_of_name[name] for name in names], np.int64), unknown
