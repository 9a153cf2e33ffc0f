"""The part of `recombo check` that lists the combinations missing from the data (the holes)."""

from typing import Any

import numpy as np

from recombo.data.holes import find_holes
from recombo.data.schema import Schema

_MAX_COMBINATIONS_SHOWN = 15


def describe_holes(schema: Schema, facts: dict[str, Any]) -> list[str]:
    """Return lines that list the missing combinations, and those that cannot be predicted."""
    holes = find_holes(
        np.array([cell["levels"] for cell in facts["cells"]]), schema.level_counts, schema.unordered
    )
    if not holes.count:
        return []
    names = _format_combinations(holes.combinations, schema)
    lines = [f"The data lacks {holes.count:,} combination(s), the holes (-): {names}."]
    unreachable = holes.combinations[~holes.is_reachable]
    if len(unreachable):
        names = _format_combinations(unreachable, schema)
        lines.append(f"No model can reach these, whose levels are not connected: {names}.")
    return lines


def _format_combinations(combinations: np.ndarray, schema: Schema) -> str:
    """Name the first few rows of an (n_combinations, n_factors) array of level indices."""
    names = [" / ".join(schema.names_of(row)) for row in combinations[:_MAX_COMBINATIONS_SHOWN]]
    if len(combinations) > _MAX_COMBINATIONS_SHOWN:
        names.append("…")
    return "; ".join(names)
