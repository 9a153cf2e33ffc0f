"""Chooses the combinations of a user's data to hold out, and refuses an impossible choice."""

import math
from collections.abc import Sequence

import numpy as np

from recombo.core.errors import RecomboError
from recombo.core.settings import Split
from recombo.data.grid import block_count, is_among, missing_levels, removable, spare_combinations
from recombo.data.levels import level_index
from recombo.data.schema import Schema


def held_out_combinations(
    combinations: np.ndarray, schema: Schema, split: Split, random: np.random.Generator
) -> np.ndarray:
    if split.holdout == "list":
        return _listed(combinations, schema, split.combinations)
    if split.holdout == "none":
        return combinations[:0]
    if split.holdout == "like_holes":
        spare = removable(combinations, _by_likeness_to_holes(combinations, schema, random))
    else:
        spare = spare_combinations(combinations, random)
    if not len(spare):
        raise RecomboError(_nothing_to_spare(combinations, schema))
    wanted = max(1, round(split.share * len(combinations)))
    if split.holdout == "corner":
        return _corner(combinations, schema, wanted)
    if wanted > len(spare) and split.share > Split.model_fields["share"].default:
        raise RecomboError(
            f"split.share: {split.share:g} asks for {wanted} of {len(combinations)} "
            f"combinations, but only {len(spare)} can go before a level is lost or the grid is "
            "cut in two. "
            f"Use a share of {math.floor(1000 * len(spare) / len(combinations)) / 1000:g} or less."
        )
    return combinations[np.sort(spare[:wanted])]


def _by_likeness_to_holes(
    combinations: np.ndarray, schema: Schema, random: np.random.Generator
) -> np.ndarray:
    """Indices in a random order, in which levels that have many holes tend to come first."""
    likeness = np.zeros(len(combinations))
    for column, count in zip(combinations.T, schema.level_counts, strict=True):
        room = float(math.prod(schema.level_counts) // count)
        likeness += np.log(room - np.bincount(column)[column] + 0.1)
    return np.argsort(-(likeness + random.gumbel(size=len(combinations))))


def refuse_lost_levels(
    combinations: np.ndarray, held_out: np.ndarray, schema: Schema, key: str
) -> None:
    lost = missing_levels(combinations[~is_among(combinations, held_out)], combinations)
    if lost:
        raise RecomboError(
            f"{key} leaves no training row for {_level_names(lost, schema)}. A level must be "
            "seen in some combination: keep one of its combinations for training."
        )


def _level_names(levels: list[tuple[int, int]], schema: Schema) -> str:
    factors = list(schema.factors.items())
    names = [f"{factors[k][0]}={factors[k][1][i]}" for k, i in levels]
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def _nothing_to_spare(combinations: np.ndarray, schema: Schema) -> str:
    reasons = []
    for row, combination in enumerate(combinations[:6]):
        lost = missing_levels(np.delete(combinations, row, 0), combinations)
        effect = f"leaves no training row for {_level_names(lost, schema)}" if lost else None
        reasons.append(f"  {schema.describe(combination)}: {effect or 'cuts the grid in two'}")
    return (
        f"No combination of {' and '.join(schema.factors)} can be held out. The data has "
        f"{len(combinations)} of {math.prod(schema.level_counts)}, and holding out\n"
        + "\n".join(reasons)
        + "\nChoose factors that cross more fully, merge rare levels, or add rows of other "
        "combinations. With split.holdout: none, the study just fits a model."
    )


def _listed(
    combinations: np.ndarray, schema: Schema, listed: Sequence[list[str] | dict[str, str]]
) -> np.ndarray:
    factors = schema.factors
    chosen = []
    for entry in listed:
        if len(entry) != len(factors) or (isinstance(entry, dict) and set(entry) != set(factors)):
            raise RecomboError(
                f"split.combinations: {entry} should give one level each of {', '.join(factors)}."
            )
        names = [entry[factor] for factor in factors] if isinstance(entry, dict) else entry
        pairs = zip(factors.items(), names, strict=True)
        chosen.append([level_index(name, *factor, "split.combinations") for factor, name in pairs])
    held_out = np.unique(chosen, axis=0)
    absent = held_out[~is_among(held_out, combinations)]
    if len(absent):
        raise RecomboError(
            f"split.combinations: no row has {schema.describe(absent[0])}, so it cannot be "
            "tested. Remove it from the list."
        )
    refuse_lost_levels(combinations, held_out, schema, "split.combinations")
    return held_out


def _corner(combinations: np.ndarray, schema: Schema, wanted: int) -> np.ndarray:
    """The combinations of the last levels of every factor, as near `wanted` as is possible."""
    counts = np.array(schema.level_counts)
    # How far a combination is from the far corner, as a share of each factor's levels.
    depth = np.where(combinations.all(1), ((counts - 1 - combinations) / counts).max(1), np.inf)
    edges, sizes = np.unique(depth[np.isfinite(depth)], return_counts=True)
    blocks = block_count(combinations)
    for edge in edges[np.argsort(np.abs(sizes.cumsum() - wanted), kind="stable")]:
        kept = combinations[depth > edge]
        if not missing_levels(kept, combinations) and block_count(kept) == blocks:
            return combinations[depth <= edge]
    raise RecomboError(
        "split.holdout: corner is impossible here: every corner of the last levels is empty, "
        "takes all of a level's rows, or cuts the grid in two. Use random or list."
    )
