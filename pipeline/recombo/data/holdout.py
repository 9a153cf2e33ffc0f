"""Chooses the combinations of a user's data to hold out, and refuses an impossible choice."""

import math
from collections.abc import Sequence

import numpy as np

from recombo.config.settings import Split
from recombo.data.grid import block_count, is_among, missing_levels, spare_cells
from recombo.data.schema import Schema
from recombo.errors import RecomboError


def held_out_cells(
    cells: np.ndarray, schema: Schema, split: Split, random: np.random.Generator
) -> np.ndarray:
    if split.holdout == "list":
        return _listed(cells, schema, split.combinations)
    spare = spare_cells(cells, random)
    if not len(spare):
        raise RecomboError(_nothing_to_spare(cells, schema))
    wanted = max(1, round(split.share * len(cells)))
    if split.holdout == "corner":
        return _corner(cells, schema, wanted)
    if wanted > len(spare) and split.share > Split.model_fields["share"].default:
        raise RecomboError(
            f"split.share: {split.share:g} asks for {wanted} of {len(cells)} combinations, but "
            f"only {len(spare)} can go before a level is lost or the grid is cut in two. "
            f"Use a share of {math.floor(1000 * len(spare) / len(cells)) / 1000:g} or less."
        )
    return cells[np.sort(spare[:wanted])]


def refuse_lost_levels(cells: np.ndarray, held_out: np.ndarray, schema: Schema, key: str) -> None:
    lost = missing_levels(cells[~is_among(cells, held_out)], cells)
    if lost:
        raise RecomboError(
            f"{key} leaves no training row for {_level_names(lost, schema)}. A level must be "
            "seen in some combination: keep one of its combinations for training."
        )


def _level_names(levels: list[tuple[int, int]], schema: Schema) -> str:
    factors = list(schema.factors.items())
    names = [f"{factors[k][0]}={factors[k][1][i]}" for k, i in levels]
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def _nothing_to_spare(cells: np.ndarray, schema: Schema) -> str:
    reasons = []
    for row, cell in enumerate(cells[:6]):
        lost = missing_levels(np.delete(cells, row, 0), cells)
        effect = f"leaves no training row for {_level_names(lost, schema)}" if lost else None
        reasons.append(f"  {schema.describe(cell)}: {effect or 'cuts the grid in two'}")
    return (
        f"No combination of {' and '.join(schema.factors)} can be held out. The data has "
        f"{len(cells)} of {math.prod(schema.level_counts)}, and holding out\n"
        + "\n".join(reasons)
        + "\nChoose factors that cross more fully, merge rare levels, or add rows of other "
        "combinations."
    )


def _listed(
    cells: np.ndarray, schema: Schema, combinations: Sequence[list[str] | dict[str, str]]
) -> np.ndarray:
    factors = schema.factors
    chosen = []
    for entry in combinations:
        if len(entry) != len(factors) or (isinstance(entry, dict) and set(entry) != set(factors)):
            raise RecomboError(
                f"split.combinations: {entry} should give one level each of {', '.join(factors)}."
            )
        names = [entry[factor] for factor in factors] if isinstance(entry, dict) else entry
        for name, (factor, levels) in zip(names, factors.items(), strict=True):
            if name not in levels:
                raise RecomboError(
                    f"split.combinations: {name!r} is no level of {factor}. "
                    f"Its levels are {', '.join(levels[:20])}."
                )
        chosen.append([levels.index(n) for n, levels in zip(names, factors.values(), strict=True)])
    held_out = np.unique(chosen, axis=0)
    absent = held_out[~is_among(held_out, cells)]
    if len(absent):
        raise RecomboError(
            f"split.combinations: no row has {schema.describe(absent[0])}, so it cannot be "
            "tested. Remove it from the list."
        )
    refuse_lost_levels(cells, held_out, schema, "split.combinations")
    return held_out


def _corner(cells: np.ndarray, schema: Schema, wanted: int) -> np.ndarray:
    """The combinations of the last levels of every factor, as near `wanted` as is possible."""
    counts = np.array(schema.level_counts)
    # How far a cell is from the far corner, as a share of each factor's levels.
    depth = np.where(cells.all(1), ((counts - 1 - cells) / counts).max(1), np.inf)
    edges, sizes = np.unique(depth[np.isfinite(depth)], return_counts=True)
    blocks = block_count(cells)
    for edge in edges[np.argsort(np.abs(sizes.cumsum() - wanted), kind="stable")]:
        kept = cells[depth > edge]
        if not missing_levels(kept, cells) and block_count(kept) == blocks:
            return cells[depth <= edge]
    raise RecomboError(
        "split.holdout: corner is impossible here: every corner of the last levels is empty, "
        "takes all of a level's rows, or cuts the grid in two. Use random or list."
    )
