"""Guesses the bounds of numeric columns, such as 0 for a count and 100 for a percentage."""

import numpy as np

# A value is a point mass if this fraction of the rows have it. For the maximum, fewer suffice.
POINT_MASS_FRACTION = 0.1
_MAXIMUM_MASS_FRACTION = 0.02
_MIN_TIES = 3
# A column whose maximum is close to one of these is taken for a percentage or a proportion.
_ROUND_BOUNDS = (100.0, 1.0)
_CLOSE_TO_BOUND = 0.9


def is_point_mass(
    rows: np.ndarray, values: np.ndarray, fraction: float = POINT_MASS_FRACTION
) -> np.ndarray:
    """For each column j, whether `values[j]` makes up `fraction` or more of its non-NaN rows."""
    counts = (~np.isnan(rows)).sum(0)
    return np.asarray((rows == values).sum(0) >= (fraction * counts).clip(min=_MIN_TIES))


def natural_bounds(
    rows: np.ndarray, minimum: np.ndarray, maximum: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each column's lower and upper bound, which are infinite where it seems to have none."""
    low = np.where(is_point_mass(rows, minimum), minimum, np.where(minimum >= 0, 0, -np.inf))
    high = np.where(is_point_mass(rows, maximum, _MAXIMUM_MASS_FRACTION), maximum, np.inf)
    for bound in _ROUND_BOUNDS:
        high[(minimum >= 0) & (maximum > _CLOSE_TO_BOUND * bound) & (maximum <= bound)] = bound
    return low, high
