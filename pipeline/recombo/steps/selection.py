"""Calibrates every candidate and their ensemble, and selects the best."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any, cast

import numpy as np

from recombo.core.errors import RecomboError
from recombo.core.serialization import Arrays
from recombo.data.splitting.folds import HoldoutSplit
from recombo.methods import JOINED, JOINED_FROZEN
from recombo.methods.base import TrainingContext
from recombo.methods.grid import MAX_ENUMERATED, Grid
from recombo.methods.networks import SLOTS, Slots
from recombo.methods.zero_shot import ZERO_SHOT
from recombo.model.calibration import Calibration, Conformal
from recombo.model.distribution import Distribution
from recombo.model.hole_prior import (
    HolePrior,
    NameVectors,
    OutOfFoldRows,
    Plausibility,
    fit_plausibility,
    is_sparse,
)
from recombo.model.shifts.adaptation import AdaptationConfig
from recombo.model.shifts.new_levels import NewLevelConfig
from recombo.steps.calibrating import (
    MIN_ROWS_FOR_GATE,
    Accuracies,
    FoldPredictions,
    accuracies,
    cross_fit,
    cross_fitted,
    fit_calibration,
    join_folds,
)
from recombo.steps.shifts import ValidationBatch, best_config, drift_reference, tune_new_levels
from recombo.steps.validation import Candidate
from recombo.training.backend import Backend, side_by_side
from recombo.training.search_tuning import balanced_accuracy

# The folds have few combinations, so the best of several single methods is often best by luck. To
# replace the ensemble, it must save this share of the error, or else lead by this much.
_MIN_SAVED_SHARE, _MIN_LEAD = 1 / 3, 0.05
# The ensemble's members where there are too few rows to validate them.
_FALLBACK_MEMBERS = ("seen_softmax", "additive", ZERO_SHOT)


@dataclass(frozen=True)
class Selection:
    """Every choice that makes a model. No test row has had a part in it."""

    # The selected method, or JOINED.
    name: str
    candidates: Mapping[str, Candidate]
    # For each method that the folds scored, its variants, and JOINED.
    calibrations: dict[str, Calibration]
    validation: dict[str, Accuracies]
    # None if the model cannot adapt.
    adaptation: AdaptationConfig | None = None
    # For the user.
    notes: Sequence[str] = ()
    # If the selected model needs the fine-tuned encoder, the best one that does not.
    frozen_name: str | None = None
    # For the prediction sets of those two models, by name.
    conformal: Mapping[str, Conformal] = field(default_factory=dict)
    # The prior over the holes of a sparse grid, if validation showed a gain from it.
    plausibility: Plausibility | None = None
    # The selected model's cross-fitted probabilities.
    out_of_fold: OutOfFoldRows = ()
    # What the stored model needs to detect drift and to predict new levels.
    drift: Arrays | None = None
    new_levels: NewLevelConfig = NewLevelConfig()
    # The validation accuracy on "new_session" and "new_level", where the folds left any out.
    transfer: Mapping[str, float] = field(default_factory=dict)

    @property
    def frozen(self) -> "Selection":
        """The model to use where rows have no fine-tuned features, or a refit would be too slow."""
        return replace(self, name=self.frozen_name or self.name, frozen_name=None)

    @property
    def calibration(self) -> Calibration | None:
        return self.calibrations.get(self.name)

    @property
    def members(self) -> list[str]:
        return self.calibration.members if self.calibration else [self.name]


@dataclass(frozen=True)
class _Model:
    """One method or an ensemble, with the folds in which all its members were scored."""

    members: list[str]
    is_gated: bool
    is_finetuned: bool
    folds: list[FoldPredictions]

    def alone(self) -> "_Model":
        """A copy with only its own members' scores, which is smaller to send to a worker."""
        folds = [replace(f, scores={m: f.scores[m] for m in self.members}) for f in self.folds]
        return replace(self, folds=folds)

    def evaluate(self, limit: int | None) -> tuple[Any, ...]:
        """Its calibration on all the folds, and its cross-fitted scores on the first `limit`.

        An ensemble also gives `out_of_fold`, since it is slow to calibrate and is usually selected.
        """
        rows = [fold.of_members(self.members) for fold in self.folds]
        out_of_fold = cross_fit(self.members, rows, self.is_gated)
        kept = list(out_of_fold) if len(self.members) > 1 else []
        scores = accuracies(islice(kept or out_of_fold, limit))
        return fit_calibration(self.members, rows, self.is_gated), scores, kept

    def out_of_fold(self) -> list[tuple[np.ndarray, Distribution]]:
        """Each fold's labels and cross-fitted probabilities."""
        return list(cross_fitted(self.members, self.folds, self.is_gated))


def best_method(errors: Mapping[str, float], names: Iterable[str]) -> str:
    """The one of `names` with the lowest validation error, after a discount for an ensemble.

    The error is one minus the balanced accuracy or, for an outcome, the relative RMSE.
    """

    def discounted(name: str) -> float:
        is_ensemble = name in (JOINED, JOINED_FROZEN)
        return errors[name] - is_ensemble * min(_MIN_SAVED_SHARE * errors[name], _MIN_LEAD)

    return min(names, key=discounted)


def check_requested(requested: str, eligible: Sequence[str], scored: Collection[str]) -> None:
    """Refuses a value of `methods.choose` that is not among the `eligible` methods."""
    if requested not in eligible:
        cause = "cannot be stored without pickle" if requested in scored else "is not in this study"
        raise RecomboError(
            f"methods.choose: {requested} {cause}. Use one of: {', '.join(['auto', *eligible])}."
        )


def unstorable_notes(errors: Mapping[str, float], selected: str, names: list[str]) -> list[str]:
    """A note on each of `names` that would have been selected if it could be stored."""
    return [
        f"{name} did better on validation than {selected} (an error of {errors[name]:.1%} against "
        f"{errors[selected]:.1%}), but is not selected: it cannot be stored without pickle."
        for name in names
        if best_method(errors, [selected, name]) == name
    ]


def select_model(
    context: TrainingContext,
    candidates: Mapping[str, Candidate],
    name_vectors: NameVectors,
    backend: Backend,
) -> Selection:
    """Selects by cross-fitted balanced accuracy, unless `methods.choose` names the method.

    `name_vectors` embeds the levels' names, and is called only for a sparse grid.
    """
    may_gate = context.settings.is_cross_validated
    requested = context.settings.methods.choose
    if requested == "auto" and not may_gate:
        requested = SLOTS
    # Data that is too small for any fold still gets a model, with equal weights and no gate.
    is_unvalidated = may_gate and not context.folds
    scored = {name: c for name, c in candidates.items() if c.folds or is_unvalidated}
    schema = context.training.rows.schema
    models = _list_models(scored, may_gate, may_join=may_gate or requested == JOINED)

    # Fine-tuned methods have only the first folds. To compete with them, all are scored on those.
    limit = None
    if JOINED_FROZEN in models and len(models[JOINED].folds) < len(context.folds):
        limit = len(models[JOINED].folds)
    # The ensembles are last and take longest, so they start first.
    results = side_by_side(
        backend, {n: partial(models[n].alone().evaluate, limit) for n in reversed(models)}
    )
    calibrations, validation = ({name: results[name][k] for name in models} for k in (0, 1))
    eligible = [name for name in (JOINED, JOINED_FROZEN) if name in models]
    eligible += [name for name, candidate in scored.items() if candidate.fit.can_be_stored]

    errors = {name: 1 - balanced_accuracy(**scores) for name, scores in validation.items()}

    def comparable(names: list[str]) -> list[str]:
        if schema.prompt and Grid.of(context.training.rows).lacks_levels:
            # Validation has no row of those levels, so it cannot show what the others would lose.
            names = [name for name in names if ZERO_SHOT in models[name].members]
        return [name for name in names if _has_enough_rows(models[name].folds)] or names[:1]

    name, notes = requested, []
    if requested == "auto":
        name = best_method(errors, comparable(eligible))
        notes = unstorable_notes(errors, name, [n for n in scored if n not in eligible])
    elif requested != SLOTS:
        check_requested(requested, eligible, scored)
    is_enumerated = math.prod(schema.level_counts) <= MAX_ENUMERATED
    if may_gate and not is_enumerated:
        notes.append(
            f"The grid has {math.prod(schema.level_counts):,} combinations. Above "
            f"{MAX_ENUMERATED:,}, the model cannot adapt, warn of drift or handle new levels."
        )
    model, frozen_name = models.get(name), None
    if model and model.is_finetuned:
        frozen_name = best_method(
            errors, comparable([n for n in eligible if not models[n].is_finetuned])
        )
    out_of_fold = {
        n: results[n][2] or m.out_of_fold() for n, m in models.items() if n in (name, frozen_name)
    }
    plausibility, folds = None, out_of_fold.get(name)
    if may_gate and folds and is_sparse(folds[0][1].grid):
        plausibility = fit_plausibility([(y, d.given_labels(y)) for y, d in folds], name_vectors())
    conformal = {
        n: Conformal.of((y, HolePrior(d.grid, plausibility, True).apply(d)) for y, d in pairs)
        for n, pairs in out_of_fold.items()
    }
    selection = Selection(
        name,
        candidates,
        calibrations,
        validation,
        None,
        notes,
        frozen_name,
        conformal,
        plausibility,
        folds or (),
    )
    if model and model.folds and is_enumerated and "mixed_effects" in candidates:
        selection = _with_adaptation(selection, context.folds, model.folds, backend)
    if model and model.folds and schema.session:
        selection = _with_session_score(selection, context.folds[0])
    return selection


def _with_session_score(selection: Selection, fold: HoldoutSplit) -> Selection:
    trained, validated = fold.train.sample().sessions, fold.validation_rows().sessions
    assert trained is not None and validated is not None
    if set(trained) & set(validated):
        note = (
            "Validation could not leave a session out. That needs two or more sessions, of which "
            "the others have every level, and groups that lie within one. Rows of a new session "
            "may be predicted far worse than validation says."
        )
        return replace(selection, notes=[*selection.notes, note])
    accuracy = balanced_accuracy(**selection.validation[selection.name])
    return replace(selection, transfer={**selection.transfer, "new_session": accuracy})


def _with_adaptation(
    selection: Selection,
    splits: Sequence[HoldoutSplit],
    folds: list[FoldPredictions],
    backend: Backend,
) -> Selection:
    """Adds all that rests on mixed effects: adapting, the test for drift, and new levels."""
    scored_splits, calibration = splits[: len(folds)], selection.calibrations[selection.name]
    work: dict[str, Any] = {"new levels": partial(tune_new_levels, splits)}
    for number, (split, fold) in enumerate(zip(scored_splits, folds, strict=True)):
        work[f"adapting fold {number}"] = partial(ValidationBatch.of, split, fold, calibration)
    (new_levels, accuracy), *batches = side_by_side(backend, work).values()
    transfer = {} if accuracy is None else {"new_level": accuracy}
    return replace(
        selection,
        adaptation=best_config(batches),
        drift=drift_reference(batches),
        new_levels=new_levels,
        transfer=transfer,
    )


def _list_models(
    candidates: Mapping[str, Candidate], may_gate: bool, may_join: bool
) -> dict[str, _Model]:
    """Every model to compare: each candidate, its variants, and the ensembles."""
    frozen = {n: c for n, c in candidates.items() if c.fit.reads != "finetuned"}
    all_folds = join_folds(c.folds for c in frozen.values())
    is_finetuned = len(frozen) < len(candidates)
    first_folds = join_folds(c.folds for c in candidates.values()) if is_finetuned else []
    models = {}
    for name, candidate in candidates.items():
        is_gated = may_gate and candidate.fit.is_gated
        folds = all_folds if name in frozen else first_folds
        for variant in candidate.fit.with_variants(name):
            members = candidate.fit.members(name) if variant == name else [variant]
            models[variant] = _Model(members, is_gated, name not in frozen, folds)
    members = _ensemble_members(frozen, _has_enough_rows(all_folds))
    if may_join and len(members) > 1:
        models[JOINED] = _Model(members, may_gate, False, all_folds)
        if _has_enough_rows(first_folds):
            models[JOINED_FROZEN] = models[JOINED]
            members = _ensemble_members(candidates, can_compare=True)
            models[JOINED] = _Model(members, may_gate, True, first_folds)
    return models


def _ensemble_members(candidates: Mapping[str, Candidate], can_compare: bool) -> list[str]:
    if not can_compare:
        return [name for name in candidates if name in _FALLBACK_MEMBERS]
    fits = {name: c.fit for name, c in candidates.items() if c.fit.in_ensemble}
    if SLOTS in fits and cast(Slots, fits[SLOTS]).memory:
        # It adds nothing beside the exact search.
        fits.pop("additive", None)
    return [member for name, fit in fits.items() for member in fit.members(name)]


def _has_enough_rows(folds: list[FoldPredictions]) -> bool:
    seen = sum(int(fold.is_seen.sum()) for fold in folds)
    unseen = sum(len(fold.labels) for fold in folds) - seen
    return min(seen, unseen) >= MIN_ROWS_FOR_GATE
