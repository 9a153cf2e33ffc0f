"""The part of `recombo check` that names the combinations that the data lacks."""

from typing import Any

import numpy as np

from recombo.data.holes import holes_of
from recombo.data.schema import Schema

_SHOWN = 15


def describe_holes(schema: Schema, facts: dict[str, Any]) -> list[str]:
    holes = holes_of(np.array([own["levels"] for own in facts["cells"]]), schema.level_counts)
    if not holes.count:
        return []

    def names(combinations: np.ndarray) -> str:
        shown = "; ".join(" / ".join(schema.names_of(own)) for own in combinations[:_SHOWN])
        return shown + "; …" * (len(combinations) > _SHOWN)

    lines = [f"The data lacks {holes.count:,} combination(s), the holes (-): {names(holes.named)}."]
    if len(apart := holes.named[~holes.is_reachable]):
        lines.append(f"No model can reach these, whose levels are not connected: {names(apart)}.")
    return lines
