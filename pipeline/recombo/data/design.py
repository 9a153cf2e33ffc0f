"""The factors of an outcome study, with what is known about their levels."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress

import numpy as np
from scipy import sparse

from recombo.data.quantities import Quantities
from recombo.data.readers.cells import split_unit
from recombo.data.schema import InputSpec, Schema

# The input kind of an outcome study. Its rows are (outcomes,) of float64, with NaN for a gap.
OUTCOMES = "outcomes"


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
