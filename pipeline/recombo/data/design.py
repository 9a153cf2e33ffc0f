"""The factors of an outcome study: their descriptors, and numeric levels such as 90C or 10 nM."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from itertools import compress

import numpy as np
from scipy import sparse

from recombo.data.levels import find_level, round_off
from recombo.data.readers.cells import BOTH_MARKS, OTHER_MARK, parse_number, split_unit, unit_of
from recombo.data.schema import MAX_LEVELS, InputSpec, Schema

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
# The input kind of an outcome study. Its rows are (outcomes,) of float64, with NaN for a gap.
OUTCOMES = "outcomes"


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


def outcome_spec(
    names: Sequence[str], descriptors: dict[str, np.ndarray], numeric: list[str] | None = None
) -> InputSpec:
    """Builds the `InputSpec` that stores the outcomes' names and the levels' descriptors.

    `descriptors` has a standardised (levels, columns) array for some of the factors. `numeric`
    names the factors whose levels are numbers. By default, they are those written in one unit.
    """
    stored = {factor: values.round(6).tolist() for factor, values in descriptors.items()}
    options = {"names": list(names), "descriptors": stored, "numeric": numeric}
    return InputSpec(OUTCOMES, (len(names),), options)


@dataclass(frozen=True)
class Design:
    """A view of the schema of an outcome study. It includes levels that were never measured."""

    schema: Schema

    @property
    def outcomes(self) -> list[str]:
        return list(self.schema.input.options["names"])

    @property
    def level_counts(self) -> tuple[int, ...]:
        return self.schema.level_counts

    @cached_property
    def level_sets(self) -> list[list[int]]:
        """The factors' indices, grouped so that the unordered ones, which share levels, are one."""
        unordered = list(self.schema.unordered.factors)
        others = [[k] for k in range(len(self.level_counts)) if k not in unordered]
        return sorted([*others, unordered] if unordered else others)

    @cached_property
    def factor_orders(self) -> list[np.ndarray]:
        """Every order of a row's columns that names the same combination."""
        return self.schema.unordered.orders(len(self.level_counts))

    @cached_property
    def descriptors(self) -> list[np.ndarray]:
        """For each factor, a (levels, columns) array. It may have no columns."""
        stored = self.schema.input.options["descriptors"]
        return [
            np.array(stored[factor]) if factor in stored else np.zeros((len(levels), 0))
            for factor, levels in self.schema.factors.items()
        ]

    @cached_property
    def quantities(self) -> list[Quantities | None]:
        """For each factor, its levels as numbers, or None if they are not numeric."""
        numeric, factors = self.schema.input.options.get("numeric"), self.schema.factors
        if numeric is None:
            numeric = [factor for factor, levels in factors.items() if _has_one_unit(levels)]
        return [Quantities.parse(factors[name]) if name in numeric else None for name in factors]

    def features(self, labels: np.ndarray, level_counts: Sequence[int]) -> sparse.csr_array:
        """One-hot levels and their descriptors, the same in any order of the unordered factors.

        Only the first `level_counts` levels have a column, so levels added later change no width.
        """
        blocks = []
        for factors in self.level_sets:
            levels, count = labels[:, factors], level_counts[factors[0]]
            one_hot = sparse.eye_array(self.level_counts[factors[0]], count, format="csr")
            blocks.append(sum(one_hot[column] for column in levels.T))
            descriptors = np.sort(self.descriptors[factors[0]][levels], axis=1)
            blocks.append(sparse.csr_array(descriptors.reshape(len(labels), -1)))
        return sparse.hstack(blocks, format="csr", dtype=np.float32)

    def is_measured(self, measured: np.ndarray) -> list[np.ndarray]:
        """For each factor, a mask of its levels that occur in the (rows, factors) `measured`."""
        masks: dict[int, np.ndarray] = {}
        for factors in self.level_sets:
            mask = np.isin(np.arange(self.level_counts[factors[0]]), measured[:, factors])
            masks |= dict.fromkeys(factors, mask)
        return [masks[factor] for factor in sorted(masks)]

    def has_new_level(self, labels: np.ndarray, measured: np.ndarray) -> np.ndarray:
        """(rows,): whether a row has a level that `measured` lacks, numeric factors aside."""
        is_new = np.zeros(len(labels), bool)
        for factor, mask in enumerate(self.is_measured(measured)):
            if not self.quantities[factor]:
                is_new |= ~mask[labels[:, factor]]
        return is_new

    def with_levels(self, factor: int, names: Sequence[str]) -> "Design":
        """Returns a copy in which `factor` has the further levels `names`.

        A new level's descriptors (features) are interpolated from the known levels' if the factor
        is numeric. Otherwise they are zero, which is the mean after standardisation.
        """
        if not names:
            return self
        known = self.descriptors[factor]
        added = np.zeros((len(names), known.shape[1]))
        if quantities := self.quantities[factor]:
            from scipy.interpolate import make_interp_spline

            order = np.argsort(quantities.values)
            line = make_interp_spline(quantities.values[order], known[order], k=1)
            added = line([quantities.value_of(name) for name in names])
        factors = dict(self.schema.factors)
        descriptors = dict(zip(factors, self.descriptors, strict=True))
        for index in next(indices for indices in self.level_sets if factor in indices):
            name = list(factors)[index]
            factors[name] += tuple(names)
            descriptors[name] = np.vstack([known, added])
        numeric = list(compress(factors, self.quantities))
        spec = outcome_spec(
            self.outcomes, {k: v for k, v in descriptors.items() if v.size}, numeric
        )
        return Design(replace(self.schema, factors=factors, input=spec))


def _has_one_unit(levels: Sequence[str]) -> bool:
    units = {split_unit(level)[1] for level in levels} - {""}
    return len(units) <= 1 and all(re.fullmatch(r"[-+−]?[.,]?\d[^$€£]*(?<!-)", s) for s in levels)
