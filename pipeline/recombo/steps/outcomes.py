"""What `fit_methods` and `infer` do for outcomes. Each outcome gets a fit of its own."""

import math
from dataclasses import dataclass, replace
from itertools import chain, combinations, islice, product
from typing import Any

import numpy as np

from recombo.core.progress import Progress
from recombo.core.serialization import Storable
from recombo.data.design import Design
from recombo.data.grid import is_among
from recombo.data.holes import Possible
from recombo.data.loading.possible import read_possible_for_outcomes
from recombo.data.schema import Samples, Schema
from recombo.data.shards import UNLIMITED_MIB
from recombo.data.splitting.outcomes import OUTCOME_SPLITS, PENDING, combination_folds, level_folds
from recombo.data.study import Study
from recombo.methods import JOINED
from recombo.model.model import Model
from recombo.model.outcomes import (
    MEASURED_LEVELS,
    NEW_LEVELS,
    Estimate,
    OutcomeFit,
    ResponseSurface,
)
from recombo.model.suggest import Unmeasured, is_possible, unmeasured_combinations
from recombo.steps.context import has_refit, methods_to_fit
from recombo.steps.outcome_selection import (
    Measurements,
    OutcomeSelection,
    OutOfFold,
    choose_scale,
    select_outcome_model,
)
from recombo.steps.validation import Entry, Validated
from recombo.training.backend import Backend

_JOINED_DESCRIPTION = "A weighted average of the built-in methods, with weights from validation."
# A grid of more combinations than this is shown by its two largest factors.
_MAX_CELLS = 15_000
_MAX_LEVELS_SHOWN = 120
# The partial dependence plots of all factors together predict about this many rows.
_EFFECT_ROWS = 20_000
_MAX_BACKGROUND_ROWS = 200


@dataclass(frozen=True)
class OutcomeTest(Storable):
    """One outcome of one repeat's test rows. `truth` is NaN where it was not measured."""

    labels: np.ndarray  # (rows, factors)
    truth: np.ndarray
    predictions: dict[str, np.ndarray]
    # The model's 90% intervals.
    low: np.ndarray
    high: np.ndarray
    # The validation rows, and the model's out-of-fold predictions for them.
    validation_truth: np.ndarray
    validation_predictions: np.ndarray


def _training_rows(study: Study, name: str) -> Samples:
    """The rows of a repeat, which `name` gives by its number, or all the rows for "deploy"."""
    repeat, splits = (0, OUTCOME_SPLITS) if name == "deploy" else (int(name), ("train",))
    return study.splits.read(repeat, splits, UNLIMITED_MIB)


class OutcomeComparison:
    """The methods of one outcome, on the rows of one repeat or of the refit."""

    @staticmethod
    def keys(study: Study) -> list[tuple[str, int]]:
        # The refit is cross-validated too, so that its intervals reflect the extra rows.
        names = [*map(str, study.repeats), *["deploy"] * has_refit(study)]
        return list(product(names, range(len(study.settings.data.outcome))))

    def __init__(
        self, study: Study, key: tuple[str, int], backend: Backend, progress: Progress
    ) -> None:
        (name, outcome), count = key, study.settings.methods.folds
        self._study, self._path = study, f"train/{name}-{outcome}"
        seed = study.seed(0 if name == "deploy" else int(name))
        data = Measurements.of(_training_rows(study, name), outcome, study.settings.data)
        self._data = data = choose_scale(data, count, seed, backend, progress)
        self._folds = {
            MEASURED_LEVELS: combination_folds(data.rows, count, seed),
            NEW_LEVELS: level_folds(data.rows, count, seed),
        }
        training, calls = data.training_data(), data.fold_calls([*chain(*self._folds.values())])
        self.entries = {
            key: Entry([replace(method, seed=seed)], training, calls)
            for key, method in methods_to_fit(study).items()
        }

    def save(self, results: Validated) -> dict[str, Any]:
        remaining, out_of_fold = {key: iter(by_fold) for key, (_, by_fold) in results.items()}, {}
        for kind, folds in self._folds.items():
            if folds:
                by_method = {key: list(islice(r, len(folds))) for key, r in remaining.items()}
                out_of_fold[kind] = self._data.out_of_fold(folds, by_method)
        fits = {key: fit for key, (fit, _) in results.items()}
        self._study.save(self._path, (self._data.knee, out_of_fold, fits))
        return {}


@dataclass(frozen=True)
class _Selected:
    """One outcome's selection. `fit` holds every method, so that all can be tested."""

    selection: OutcomeSelection
    fit: OutcomeFit
    validation_rows: OutOfFold

    @classmethod
    def of(cls, study: Study, name: str, outcome: int) -> "_Selected":
        knee, out_of_fold, fits = study.load(f"train/{name}-{outcome}")
        data = Measurements.of(_training_rows(study, name), outcome, study.settings.data)
        data = replace(data, knee=knee)
        training, choose = data.training_data(), study.settings.methods.choose
        selection = select_outcome_model(out_of_fold, choose, fits, training.means.min(), knee)
        fit = OutcomeFit(
            method=selection.method,
            averages=selection.averages,
            fits=fits,
            offset=training.offset,
            scale=training.scale,
            bounds=data.bounds,
            combinations=training.labels,
            means=training.means,
            validation=selection.validation[MEASURED_LEVELS],
            knee=knee,
        )
        return cls(selection, fit, out_of_fold[MEASURED_LEVELS])


class OutcomeRepeat:
    """Selects, builds and tests the regression model for one train/test split."""

    def __init__(self, study: Study, repeat: int, backend: Backend, progress: Progress) -> None:
        self._study, self._repeat = study, repeat
        self._design, self._possible = Design(study.splits.schema()), None
        if path := study.possible_path:
            self._design, self._possible = read_possible_for_outcomes(path, self._design)
        self._selected = self._select(str(repeat))
        self.notes = [note for selected in self._selected for note in selected.selection.notes]
        chosen = ", ".join(selected.fit.method for selected in self._selected)
        self.summary, self.params = f"chose {chosen}", {"chosen": chosen}

    def _select(self, name: str) -> list[_Selected]:
        return [_Selected.of(self._study, name, k) for k in range(len(self._design.outcomes))]

    def _model_of(self, selected: list[_Selected]) -> Model:
        fits = [
            replace(s.fit, fits={k: s.fit.fits[k] for k in s.selection.required}) for s in selected
        ]
        runs = self._study.splits.read(0, [*OUTCOME_SPLITS, PENDING], UNLIMITED_MIB)
        listed = np.unique(runs.labels, axis=0)
        return Model.of_outcomes(self._design.schema, fits, listed, self._possible)

    def model(self) -> Model:
        return self._model_of(self._selected)

    def refit(self) -> Model:
        return self._model_of(self._select("deploy"))

    def save_exhibits(self, model: Model, refit: Model | None) -> None:
        grid = _predict_grid(refit or model, _training_rows(self._study, "deploy"))
        self._study.save("infer/grid", grid)

    def test(self, progress: Progress) -> dict[str, Any]:
        rows = self._study.splits.read(self._repeat, ["test_unseen"], UNLIMITED_MIB)
        tests = [
            _test(selected, self._design, rows.labels, truth)
            for selected, truth in zip(self._selected, rows.inputs.T, strict=True)
        ]
        self._study.save(f"infer/predictions-{self._repeat}", tests)
        return {"choices": list(map(_describe, self._selected))}


def _test(
    selected: _Selected, design: Design, labels: np.ndarray, truth: np.ndarray
) -> OutcomeTest:
    """Every method's predictions, the model's intervals, and its out-of-fold predictions."""
    fit, selection = selected.fit, selected.selection
    surface = ResponseSurface(fit, design)
    estimate = surface.estimate(labels)
    joined = ResponseSurface(replace(fit, averages=selection.joined_averages), design)
    predictions = {"model": estimate.prediction, JOINED: joined.predict(labels)}
    alone = surface.to_user_scale(surface.method_predictions(labels, fit.fits))
    predictions |= dict(zip(fit.fits, alone.T, strict=True))
    validation = map(surface.to_user_scale, (selected.validation_rows.truth, selection.predictions))
    return OutcomeTest(labels, truth, predictions, estimate.low, estimate.high, *validation)


def _describe(selected: _Selected) -> dict[str, Any]:
    selection = selected.selection
    methods = {
        "model": {"role": "selected", "description": "The selected model."},
        JOINED: {"role": "method", "description": _JOINED_DESCRIPTION},
    }
    for name, method in selected.fit.fits.items():
        role = "rival" if method.is_rival else "method"
        methods[name] = {"role": role, "description": method.description}
    return {
        "chosen": selection.method,
        "scale": "log" if selected.fit.knee else "linear",
        "chosen_for_new_levels": selection.method_for_new_levels,
        "weights": selection.averages[MEASURED_LEVELS].weights,
        "validation": selection.validation,
        "methods": methods,
    }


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


@dataclass(frozen=True)
class GridPredictions(Storable):
    """The final model's predictions for the combinations in which some outcome is unmeasured."""

    schema: Schema
    holes: Unmeasured
    # For each outcome.
    estimates: list[Estimate]
    overviews: list[Overview]


def _predict_grid(model: Model, rows: Samples) -> GridPredictions:
    surfaces = [ResponseSurface(fit, model.design) for fit in model.outcomes]
    measured = [rows.labels[np.isfinite(column)] for column in rows.inputs.T]
    is_complete = np.all([is_among(rows.labels, labels) for labels in measured], 0)
    holes = unmeasured_combinations(model.design, rows.labels[is_complete], model.possible)
    estimates = [surface.estimate(holes.labels) for surface in surfaces]
    pairs = zip(surfaces, measured, strict=True)
    overviews = [outcome_overview(surface, labels, model.possible) for surface, labels in pairs]
    return GridPredictions(model.schema, holes, estimates, overviews)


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
