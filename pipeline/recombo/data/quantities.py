"""Level names that are numbers with one unit, such as 90C, 105C and 120C."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from recombo.data.readers.numeric import BOTH_MARKS, OTHER_MARK, parse_number, split_unit


@dataclass(frozen=True)
class Quantities:
    """The values of a numeric factor's levels. A level may leave out the unit."""

    values: np.ndarray  # (levels,)
    unit: str
    decimal_mark: str

    @classmethod
    def parse(cls, levels: Sequence[str]) -> "Quantities | None":
        """Parses levels such as "10 mM". None unless all are numbers of one unit and two differ."""
        numbers, units = zip(*map(split_unit, levels), strict=True)
        named_units = set(units) - {""}
        if len(named_units) > 1 or not all(numbers):
            return None
        for mark in BOTH_MARKS:
            values = np.array([parse_number(number, mark) for number in numbers])
            if np.isfinite(values).all() and values.min() < values.max():
                return cls(values, min(named_units, default=""), mark)
        return None

    def value_of(self, name: str) -> float:
        """The number that `name` stands for, or NaN if it is none in this unit."""
        number, unit = split_unit(name)
        if unit not in ("", self.unit):
            return math.nan
        # The file may use either decimal mark. If both parse, prefer the value of a known level.
        marks = (self.decimal_mark, OTHER_MARK[self.decimal_mark])
        readings = [value for mark in marks if math.isfinite(value := parse_number(number, mark))]
        # np.arange gives 0.30000000000000004 for the level 0.3.
        readings = [next((v for v in self.values if math.isclose(v, r)), r) for r in readings]
        return min(readings, key=lambda value: value not in self.values, default=math.nan)

    @property
    def descriptors(self) -> np.ndarray:
        """(levels, 2): the value, and its rank, which suits a series such as 1, 10, 100."""
        return np.stack([self.values, self.values.argsort().argsort()], axis=1)
