"""Chooses the combinations to hold out, for testing and for validation."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from recombo.core.errors import RecomboError
from recombo.data.grid import (
    component_ids,
    count_components,
    is_among,
    missing_levels,
    removable_indices,
    spare_combinations,
)
from recombo.data.levels import level_index
from recombo.data.schema import Schema

if TYPE_CHECKING:
    # The built-in tasks must import without pydantic, as `make gpu` does.
    from recombo.core.sections import Split

_VALIDATION_SHARE = 0.2
# Limits for bisecting the connected components.
_MAX_CROSSING_SHARE = 0.6
_MAX_ATTEMPTS = 20


def held_out_combinations(
    combinations: np.ndarray, schema: Schema, split: "Split", random: np.random.Generator
) -> np.ndarray:
    """The subset of `combinations` to hold out for testing, as `split.holdout` specifies."""
    if split.holdout == "list":
        held_out = listed_combinations(combinations, schema, split.combinations)
        check_no_level_lost(combinations, held_out, schema, "split.combinations")
        return held_out
    if split.holdout == "none":
        return combinations[:0]
    if split.holdout == "like_holes":
        spare = removable_indices(combinations, _order_like_holes(combinations, schema, random))
    else:
        spare = spare_combinations(combinations, random)
    if not len(spare):
        raise RecomboError(_explain_no_holdout(combinations, schema))
    size = max(1, round(split.share * len(combinations)))
    if split.holdout == "corner":
        return _corner_combinations(combinations, schema, size)
    if size > len(spare) and split.share > type(split).model_fields["share"].default:
        max_share = math.floor(1000 * len(spare) / len(combinations)) / 1000
        raise RecomboError(
            f"split.share: {split.share:g} asks for {size} of {len(combinations)} "
            f"combinations, but only {len(spare)} can be held out without losing a level or "
            f"cutting the grid in two. Use a share of {max_share:g} or less."
        )
    return combinations[np.sort(spare[:size])]


def _order_like_holes(
    combinations: np.ndarray, schema: Schema, random: np.random.Generator
) -> np.ndarray:
    """A weighted random permutation (the Gumbel trick) of the combinations' indices.

    Combinations whose levels occur in many missing combinations tend to come first.
    """
    log_weights = np.zeros(len(combinations))
    for column, count in zip(combinations.T, schema.level_counts, strict=True):
        possible_per_level = float(math.prod(schema.level_counts) // count)
        log_weights += np.log(possible_per_level - np.bincount(column)[column] + 0.1)
    return np.argsort(-(log_weights + random.gumbel(size=len(combinations))))


def check_no_level_lost(
    combinations: np.ndarray, held_out: np.ndarray, schema: Schema, key: str
) -> None:
    """Raises if holding out leaves a level with no training row. `key` names the setting."""
    training = schema.unordered.with_mirrors(combinations[~is_among(combinations, held_out)])
    # A level that a prompt names needs no row.
    missing = [m for m in missing_levels(training, combinations) if m[0] not in schema.prompted]
    if missing:
        raise RecomboError(
            f"{key} leaves no training row for {_format_levels(missing, schema)}. A level must be "
            "seen in some combination: keep one of its combinations for training."
        )


def _format_levels(levels: list[tuple[int, int]], schema: Schema) -> str:
    names = ", ".join(schema.describe_level(*level) for level in levels[:5])
    return f"{names} and {len(levels) - 5} more" if len(levels) > 5 else names


def _explain_no_holdout(combinations: np.ndarray, schema: Schema) -> str:
    """The error message for a grid from which no combination can be held out."""
    reasons = []
    for row, combination in enumerate(combinations[:6]):
        if missing := missing_levels(np.delete(combinations, row, 0), combinations):
            effect = f"leaves no training row for {_format_levels(missing, schema)}"
        else:
            effect = "cuts the grid in two"
        reasons.append(f"  {schema.describe(combination)}: {effect}")
    return (
        f"No combination of {' and '.join(schema.factors)} can be held out. The data has "
        f"{len(combinations)} of {schema.grid_size}, and holding out\n"
        + "\n".join(reasons)
        + "\nChoose factors that cross more fully, merge rare levels, or add rows of other "
        "combinations. With split.holdout: none, the study just fits a model."
    )


def listed_combinations(
    combinations: np.ndarray, schema: Schema, listed: Sequence[list[str] | dict[str, str]]
) -> np.ndarray:
    """The level indices of `split.combinations`. Raises if the data lacks one of them."""
    factors = schema.factors
    indices = []
    for entry in listed:
        if len(entry) != len(factors) or (isinstance(entry, dict) and set(entry) != set(factors)):
            raise RecomboError(
                f"split.combinations: {entry} should give one level each of {', '.join(factors)}."
            )
        names = [entry[factor] for factor in factors] if isinstance(entry, dict) else entry
        indices.append(
            [
                level_index(name, factor, factors[factor], "split.combinations")
                for factor, name in zip(factors, names, strict=True)
            ]
        )
    held_out = np.unique(schema.unordered.canonical(np.array(indices)), axis=0)
    absent = held_out[~is_among(held_out, combinations)]
    if len(absent):
        raise RecomboError(
            f"split.combinations: no row has {schema.describe(absent[0])}, so it cannot be "
            "tested. Remove it from the list."
        )
    return held_out


def _corner_combinations(combinations: np.ndarray, schema: Schema, size: int) -> np.ndarray:
    """The corner of the last levels of every factor that has closest to `size` combinations."""
    counts = np.array(schema.level_counts)
    # Chebyshev distance from the last combination, as a share of each factor's levels.
    distances = ((counts - 1 - combinations) / counts).max(1)
    # A combination with the first level of any factor is never held out.
    distances = np.where(combinations.all(1), distances, np.inf)
    radii, counts_by_radius = np.unique(distances[np.isfinite(distances)], return_counts=True)
    components = count_components(combinations)
    for radius in radii[np.argsort(np.abs(counts_by_radius.cumsum() - size), kind="stable")]:
        training = combinations[distances > radius]
        if not missing_levels(training, combinations) and count_components(training) == components:
            return combinations[distances <= radius]
    raise RecomboError(
        "split.holdout: corner is impossible here: every corner of the last levels is empty, "
        "takes all of a level's rows, or cuts the grid in two. Use random or list."
    )


def validation_combinations(training: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """A subset of `training` that stands in for unseen combinations. Empty if all are needed.

    If the training combinations form several connected components, the unseen combinations lie
    between components. A network can learn to tell the components apart, which helps within one
    and misleads between them. To pose the same problem, validation bisects each component and
    holds out the combinations that cross the cut.
    """
    if training.shape[1] == 1:
        # With one factor, each combination is the only one of its level.
        return training[:0]
    if count_components(training) > 1:
        is_crossing = _bisect_components(training, random)
        if is_crossing is not None:
            return training[is_crossing]
    count = max(1, round(_VALIDATION_SHARE * len(training)))
    return training[np.sort(spare_combinations(training, random)[:count])]


def _bisect_components(combinations: np.ndarray, random: np.random.Generator) -> np.ndarray | None:
    """Halves each component's levels at random, and marks the combinations that span both halves.

    Returns None if every attempt marks none, marks too many, or loses a level.
    """
    components = component_ids(combinations)
    for _ in range(_MAX_ATTEMPTS):
        in_first_half = np.zeros(combinations.shape, bool)
        for component in np.unique(components):
            mask = components == component
            for factor, column in enumerate(combinations[mask].T):
                levels = random.permutation(np.unique(column))
                in_first_half[mask, factor] = np.isin(column, levels[: len(levels) // 2])
        is_crossing = np.asarray(in_first_half.any(1) & ~in_first_half.all(1))
        has_valid_size = 0 < is_crossing.mean() <= _MAX_CROSSING_SHARE
        if has_valid_size and not missing_levels(combinations[~is_crossing], combinations):
            return is_crossing
    return None
