"""What the report shows of a model: the outcome over the grid, and each factor's effects."""

import math
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from recombo.core.serialization import Storable
from recombo.data.design import Design
from recombo.data.grid import is_among
from recombo.data.possible import Possible
from recombo.model.outcomes import ResponseSurface
from recombo.model.suggest import is_possible

# A grid of more combinations than this is shown by its two largest factors.
_MAX_CELLS = 15_000
_MAX_LEVELS_SHOWN = 120
# The partial dependence plots of all factors together predict about this many rows.
_EFFECT_ROWS = 20_000
_MAX_BACKGROUND_ROWS = 200


@dataclass(frozen=True)
class Overview(Storable):
    """A two-way table of predictions, which averages over any other factors, and the effects."""

    # The factors of the table's rows and of its columns, and how many levels of each are shown.
    rows: list[int]
    columns: list[int]
    counts: list[int]
    # NaN for a combination that is not possible.
    values: np.ndarray
    is_measured: np.ndarray
    # For each of `Design.level_sets`, the centred partial dependence on its levels.
    effects: list[np.ndarray]


def outcome_overview(
    model: ResponseSurface, measured: np.ndarray, possible: Possible | None
) -> Overview:
    design, random = model.design, np.random.default_rng(0)
    row_factors, column_factors = _table_layout(design)
    shown = [*row_factors, *column_factors]
    counts = [design.level_counts[factor] for factor in shown]
    if math.prod(counts) > _MAX_CELLS:
        counts = [min(count, _MAX_LEVELS_SHOWN) for count in counts]
    cells = np.indices(counts).reshape(len(counts), -1).T
    is_whole_grid = len(shown) == len(design.level_counts)
    background = random.permutation(measured)[
        : 1 if is_whole_grid else 1 + _MAX_CELLS // len(cells)
    ]
    values = partial_dependence(model, shown, cells, background)
    is_measured = np.any(
        [is_among(cells, measured[:, order][:, shown]) for order in design.factor_orders], axis=0
    )
    if is_whole_grid:
        labels = design.schema.unordered.canonical(cells[:, np.argsort(shown)])
        values[~is_possible(design, labels, possible) & ~is_measured] = np.nan
    shape = (math.prod(counts[: len(row_factors)]), -1)
    effects = []

    size = np.clip(_EFFECT_ROWS // sum(design.level_counts), 2, _MAX_BACKGROUND_ROWS)
    background = random.permutation(measured)[:size]
    for factor, *others in design.level_sets:
        partners = background.copy()
        # Shuffle the unordered levels. They are stored sorted, which would bias the mean.
        partners[:, [factor, *others]] = random.permuted(partners[:, [factor, *others]], axis=1)
        levels = np.arange(design.level_counts[factor])[:, None]
        means = partial_dependence(model, [factor], levels, partners)
        effects.append(means - means.mean())
    tables = values.reshape(shape), is_measured.reshape(shape)
    return Overview(row_factors, column_factors, counts, *tables, effects)


def partial_dependence(
    model: ResponseSurface, factors: list[int], cells: np.ndarray, background: np.ndarray
) -> np.ndarray:
    """(cells,): the mean prediction for `background`, with `factors` set to each row of `cells`."""
    labels = np.tile(background, (len(cells), 1))
    labels[:, factors] = cells.repeat(len(background), axis=0)
    return np.asarray(model.predict(labels).reshape(len(cells), -1).mean(1))


def _table_layout(design: Design) -> tuple[list[int], list[int]]:
    """The factors of the rows and of the columns, chosen to make the table nearly square."""
    counts = design.level_counts
    factors = list(range(len(counts)))
    if math.prod(counts) > _MAX_CELLS:
        factors = sorted(sorted(factors, key=lambda factor: -counts[factor])[:2])

    def longer_side(rows: tuple[int, ...]) -> int:
        row_count = math.prod(counts[factor] for factor in rows)
        return max(row_count, math.prod(counts[factor] for factor in factors) // row_count)

    options = [
        rows for size in range(len(factors) // 2 + 1) for rows in combinations(factors, size)
    ]
    rows = min(options, key=longer_side)
    return list(rows), [factor for factor in factors if factor not in rows]
