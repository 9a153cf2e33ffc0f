"""Calibrates every candidate and their ensemble, and selects the best."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from recombo.calibration import MIN_ROWS_FOR_GATE, Calibration, FoldPredictions, calibrate
from recombo.core.errors import RecomboError
from recombo.data.schema import Schema
from recombo.methods import get_method, staged_methods
from recombo.methods.base import FitContext
from recombo.methods.grid import MAX_ENUMERATED
from recombo.monitoring.adaptation import AdaptationConfig
from recombo.selection.adaptation import tune_adaptation
from recombo.selection.cross_validation import FittedCandidate
from recombo.selection.features import is_cross_validated
from recombo.selection.scores import Accuracies, fold_predictions, validation_scores
from recombo.tuning.criterion import balanced_accuracy

# The name of the ensemble, and where that has fine-tuned members, of the ensemble of the others.
JOINED = "joined"
JOINED_FROZEN = "joined_frozen"
# The best of several single methods is often best by luck. So it must make a tenth fewer errors
# than the ensemble to replace it.
_ENSEMBLE_DISCOUNT = 0.9


@dataclass(frozen=True)
class Selection:
    """Every choice that makes a model. No test row has had a part in it."""

    # The selected method, or JOINED.
    name: str
    candidates: Mapping[str, FittedCandidate]
    # For each method that the folds scored, its variants, and JOINED.
    calibrations: dict[str, Calibration]
    validation: dict[str, Accuracies]
    # None if the model cannot adapt.
    adaptation: AdaptationConfig | None = None
    # For the user.
    notes: Sequence[str] = ()
    # If the selected model needs the fine-tuned encoder, the best one that does not.
    frozen_name: str | None = None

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


def select_model(context: FitContext, candidates: Mapping[str, FittedCandidate]) -> Selection:
    """Selects by cross-fitted balanced accuracy, unless `methods.choose` names the method."""
    may_gate = is_cross_validated(context.settings)
    requested = context.settings.methods.choose
    if requested == "auto" and not may_gate:
        requested = next(iter(staged_methods()))
    # Data that is too small for any fold still gets a model, with equal weights and no gate.
    is_unvalidated = may_gate and not context.folds
    scored = {name: c for name, c in candidates.items() if c.folds or is_unvalidated}
    frozen = {name: c for name, c in scored.items() if not get_method(c.method).reads_finetuned}
    schema = context.training.rows.schema
    all_folds, shared_folds = _common_folds(schema, frozen), _common_folds(schema, scored)
    can_compare = _has_enough_rows(shared_folds)

    # The members of each model to compare, and whether it has a gate.
    models = {
        variant: ([variant], may_gate and get_method(candidate.method).is_gated)
        for name, candidate in scored.items()
        for variant in candidate.fitted.with_variants(name)
    }
    ensembles = {JOINED: _ensemble_members(scored, can_compare)}
    if len(frozen) < len(scored):
        ensembles[JOINED_FROZEN] = _ensemble_members(frozen, _has_enough_rows(all_folds))
    if not (may_gate or requested == JOINED):
        ensembles = {}
    ensembles = {name: members for name, members in ensembles.items() if len(members) > 1}
    models |= {name: (members, may_gate) for name, members in ensembles.items()}
    eligible = [*ensembles, *(name for name, c in scored.items() if _can_be_stored(c))]

    # Fine-tuned methods have only the first folds, so every model is scored on those.
    limit = len(shared_folds) if len(shared_folds) < len(all_folds) else None
    calibrations, validation, folds = {}, {}, {}
    for name, (members, is_gated) in models.items():
        folds[name] = shared_folds if _any_finetuned(members, scored) else all_folds
        calibrations[name] = calibrate(members, folds[name], is_gated)
        validation[name] = validation_scores(members, folds[name], is_gated, limit)

    def best_of(names: list[str]) -> str:
        return _best({name: validation[name] for name in (names if can_compare else names[:1])})

    name, notes = requested, []
    if requested == "auto":
        name = best_of(eligible)
        notes = [
            _unstorable_note(other, name, validation)
            for other in scored
            if other not in eligible and _best({n: validation[n] for n in (name, other)}) == other
        ]
    elif requested not in (*eligible, *staged_methods()):
        cause = "cannot be stored without pickle" if requested in scored else "is not in this study"
        raise RecomboError(
            f"methods.choose: {requested} {cause}. Use one of: {', '.join(['auto', *eligible])}."
        )
    if may_gate and math.prod(schema.level_counts) > MAX_ENUMERATED:
        notes.append(
            f"The grid has {math.prod(schema.level_counts):,} combinations. Above "
            f"{MAX_ENUMERATED:,}, each factor is scored on its own, without mixed_effects, the "
            "gate or adapting, so accuracy is lower where factors interact."
        )
    adaptation = frozen_name = None
    if folds.get(name) and "mixed_effects" in candidates:
        splits = context.folds[: len(folds[name])]
        adaptation = tune_adaptation(splits, folds[name], calibrations[name])
    if name in models and _any_finetuned(models[name][0], scored):
        frozen_name = best_of([n for n in eligible if not _any_finetuned(models[n][0], scored)])
    return Selection(name, candidates, calibrations, validation, adaptation, notes, frozen_name)


def _common_folds(
    schema: Schema, candidates: Mapping[str, FittedCandidate]
) -> list[FoldPredictions]:
    """The folds in which all these candidates were scored."""
    count = min((len(candidate.folds) for candidate in candidates.values()), default=0)
    return fold_predictions(schema, [candidate.folds[:count] for candidate in candidates.values()])


def _ensemble_members(candidates: Mapping[str, FittedCandidate], can_compare: bool) -> list[str]:
    methods = {name: get_method(candidate.method) for name, candidate in candidates.items()}
    return [
        name
        for name, method in methods.items()
        if (method.in_ensemble if can_compare else method.is_fallback)
    ]


def _any_finetuned(members: list[str], candidates: Mapping[str, FittedCandidate]) -> bool:
    names = [candidates[name].method for name in members if name in candidates]
    return any(get_method(name).reads_finetuned for name in names)


def _best(validation: Mapping[str, Accuracies]) -> str:
    """The name with the lowest balanced error. An ensemble's error is discounted."""
    errors = {name: 1 - balanced_accuracy(**scores) for name, scores in validation.items()}
    for name in errors.keys() & {JOINED, JOINED_FROZEN}:
        errors[name] *= _ENSEMBLE_DISCOUNT
    return min(errors, key=errors.__getitem__)


def _unstorable_note(name: str, selected: str, validation: Mapping[str, Accuracies]) -> str:
    score, selected_score = (balanced_accuracy(**validation[n]) for n in (name, selected))
    return (
        f"{name} did better on validation than {selected} ({score:.1%} against "
        f"{selected_score:.1%}), but is not selected: it cannot be stored without pickle."
    )


def _has_enough_rows(folds: list[FoldPredictions]) -> bool:
    seen = sum(int(fold.is_seen.sum()) for fold in folds)
    unseen = sum(len(fold.labels) for fold in folds) - seen
    return min(seen, unseen) >= MIN_ROWS_FOR_GATE


def _can_be_stored(candidate: FittedCandidate) -> bool:
    return get_method(candidate.method).can_be_stored(candidate.fit)
