"""How unlike every combination, seen or not, an input is.

It reads what the projection reads, since the projection clips and drops just what gives a foreign
input away. The yardstick is how strange the rows of combinations were that a fit had not seen.
"""

from dataclasses import replace

import numpy as np
from scipy.special import expit, logit, logsumexp

from recombo.core.journal import Result
from recombo.data.grid import is_among
from recombo.data.lazy import AnyRows, blocks
from recombo.data.projection import Projection
from recombo.data.schema import InputSpec, Samples
from recombo.data.splitting.folds import folds_of
from recombo.methods.additive import Additive
from recombo.methods.base import Training
from recombo.methods.grid import Grid

# Half of the rows of a hole get less than TYPICAL, and the share RARE gets more than one half.
TYPICAL, RARE = 0.05, 0.02
_AXES, _FOLDS, _FITTED_FOLDS, _LEAST_TESTED = (32, 128), 5, 3, 20
_LARGEST_FITTED, _LARGEST = 10.0, 1e12
# Signs are logarithms, so a change of less than a tenth never counts as a whole unit.
_LEAST_UNIT = 0.1
_HARMLESS_GAIN = 3.0
# In so many columns, equal values are no accident.
_LEAST_BLANK = 8


def fit_novelty(rows: Samples, projection: Projection) -> Result | None:
    """`rows` hold what the projection reads. None if they are too few to set some aside."""
    grid, signs, is_hole = Grid.of(rows.schema, rows.labels), [], []
    for fold in folds_of(rows, _FOLDS, 0)[:_FITTED_FOLDS]:
        fitted, tested = fold.parts()
        if len(fitted) > 1 and len(tested):
            signs.append(_signs(_fit(fitted, projection), projection, grid, tested.inputs))
            is_hole.append(~is_among(tested.labels, fitted.labels))
    if not signs:
        return None
    ordinary, of_holes = np.concatenate(signs), np.concatenate(is_hole)
    ordinary = ordinary[of_holes] if of_holes.sum() >= _LEAST_TESTED else ordinary
    usual, high = np.quantile(ordinary, [0.5, 0.9], 0)
    unit = (high - usual).clip(min=_LEAST_UNIT)
    typical, rare = np.quantile(_strangeness(ordinary, usual, unit), [0.5, 1 - RARE])
    notes = {"typical": typical, "rare": max(rare, typical + 1)}
    return Result({**_fit(rows, projection), "usual": usual, "unit": unit}, notes)


def novelty(stored: Result, projection: Projection, grid: Grid, rows: AnyRows) -> np.ndarray:
    """From 0 to 1."""
    arrays, typical, rare = stored.arrays, stored.notes["typical"], stored.notes["rare"]
    signs = np.concatenate([_signs(arrays, projection, grid, own) for own in blocks(rows)])
    strangeness = _strangeness(signs, arrays["usual"], arrays["unit"])
    return np.asarray(expit(logit(TYPICAL) * (rare - strangeness) / (rare - typical)))


def _strangeness(signs: np.ndarray, usual: np.ndarray, unit: np.ndarray) -> np.ndarray:
    """The sign that is most out of the ordinary. A soft maximum, or a constant one makes ties."""
    return np.asarray(logsumexp(2 * (signs - usual) / unit, 1) / 2)


def _scaled(rows: np.ndarray, projection: Projection) -> np.ndarray:
    flat, arrays = rows.reshape(len(rows), -1).astype(np.float32), projection.arrays
    with np.errstate(over="ignore"):
        flat = np.arcsinh(flat / arrays["knee"]) if projection.view.is_squashed else flat
        return np.nan_to_num((flat - arrays["mean"]) / arrays["scale"]).clip(-_LARGEST, _LARGEST)


def _principal_axes(scaled: np.ndarray) -> np.ndarray:
    rows, width = scaled.shape
    if width <= _AXES[0]:
        return np.eye(width, dtype=np.float32)
    from sklearn.utils.extmath import randomized_svd

    count = min(int(np.clip(width // 2, *_AXES)), max(1, rows // 4))
    return np.ascontiguousarray(randomized_svd(scaled, count, n_iter=1, random_state=0)[2].T)


def _fit(rows: Samples, projection: Projection) -> dict[str, np.ndarray]:
    """The projection's own axes will not do: they were fitted on the rows that a fold tests."""
    scaled = _scaled(rows.inputs, projection).clip(-_LARGEST_FITTED, _LARGEST_FITTED)
    axes = _principal_axes(scaled)
    inside = scaled @ axes
    left = np.square(scaled - inside @ axes.T).mean(0)
    schema = replace(rows.schema, input=InputSpec("features", inside.shape[1:]))
    additive = Additive().fit({}, Training(replace(rows, schema=schema, inputs=inside)), "cpu")
    largest = np.nan_to_num(np.abs(rows.inputs.reshape(len(rows), -1), dtype=np.float32)).max(0)
    return additive.arrays | {
        "axes": axes,
        "left": left + 0.1 * left.mean() + 1e-6,
        "size": np.array(np.median(np.square(scaled).mean(1)) + 1e-6),
        "largest": np.where(largest > 0, largest, np.inf),
    }


def _signs(
    fit: dict[str, np.ndarray], projection: Projection, grid: Grid, rows: np.ndarray
) -> np.ndarray:
    scaled, flat = _scaled(rows, projection), rows.reshape(len(rows), -1).astype(float)
    inside = scaled @ fit["axes"]
    outside = np.square(scaled - inside @ fit["axes"].T, dtype=float)
    scores = Additive().scorer(Result(fit), grid, "cpu", "fp32")(inside).values
    sizes = [
        # The distance from the nearest combination of the whole grid.
        -2 * scores.max(1) / inside.shape[1],
        # What lies off the axes: its amount, and its share of the row.
        (outside / fit["left"]).mean(1),
        outside.mean(1) / np.square(scaled, dtype=float).mean(1).clip(min=fit["size"]),
        # A gain, which squashing would hide: most columns lie far past all that was seen.
        np.median(np.nan_to_num(np.abs(flat)) / fit["largest"], 1).clip(min=_HARMLESS_GAIN),
    ]
    is_blank = (flat == flat[:, :1]).all(1) | np.isnan(flat).all(1)
    return np.column_stack(
        [*np.log(np.array(sizes) + 1e-3), is_blank & (flat.shape[1] >= _LEAST_BLANK)]
    )
