"""The part of `recombo check` that lists the combinations missing from the data (the holes)."""

from typing import Any

import numpy as np

from recombo.data.fill_pattern import FillPattern
from recombo.data.holes import MAX_LISTED_HOLES, find_holes, held_out_notes
from recombo.data.possible import Possible
from recombo.data.schema import Schema

_MAX_COMBINATIONS_SHOWN = 15


def describe_holes(schema: Schema, facts: dict[str, Any], possible: Possible | None) -> list[str]:
    """Return lines that list the missing combinations, and those that cannot be predicted."""
    present = np.array([cell["levels"] for cell in facts["cells"]])
    lines = held_out_notes(schema, facts["cells"], possible)
    is_ranked = schema.grid_size - len(present) > MAX_LISTED_HOLES

    def plausibility(holes: np.ndarray) -> np.ndarray:
        return np.asarray(FillPattern(present, schema.level_counts).features(holes).sum(-1))

    ranking = plausibility if is_ranked else None
    holes = find_holes(present, schema.level_counts, schema.unordered, possible, ranking)
    if not holes.count:
        return lines
    names = _format_combinations(holes.combinations, schema)
    kind = "possible combination(s)" if possible else "combination(s)"
    lead = ". The likeliest, judged by the filled cells" if is_ranked else ""
    lines.append(f"The data lacks {holes.count:,} {kind}, the holes (-){lead}: {names}.")
    unreachable = holes.combinations[~holes.is_reachable]
    if len(unreachable):
        names = _format_combinations(unreachable, schema)
        lines.append(
            f"No model can predict these, because the data does not link their levels: {names}."
        )
    return lines


def _format_combinations(combinations: np.ndarray, schema: Schema) -> str:
    """Name the first few rows of an (n_combinations, n_factors) array of level indices."""
    names = [" / ".join(schema.names_of(row)) for row in combinations[:_MAX_COMBINATIONS_SHOWN]]
    if len(combinations) > _MAX_COMBINATIONS_SHOWN:
        names.append("…")
    return "; ".join(names)
