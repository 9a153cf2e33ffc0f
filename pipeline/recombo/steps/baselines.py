"""baselines: tunes, cross-validates and fits every method but g, h and f, on the same rows."""

from typing import Any

from recombo.core.files import replacing, write_json
from recombo.core.record import Progress, Record, phase_progress
from recombo.data.schema import FINAL_FIT
from recombo.execution.backend import Backend
from recombo.methods import staged_methods
from recombo.methods.base import FitContext, Tuning
from recombo.methods.plain import best_on_seen, with_seen_softmax
from recombo.selection.checks import check_methods, method_names
from recombo.selection.choice import JOINED
from recombo.selection.cross_validation import (
    FitRequest,
    FittedCandidate,
    cross_validate,
    tune_methods,
)
from recombo.selection.features import is_cross_validated
from recombo.steps.study_data import load_context, save_candidates, training_set
from recombo.study import Study
from recombo.tuning.planner import active_ablations

_SHOWN_PLAN_KEYS = ("steps", "learning_rate", "weight_decay", "augment")


def baselines(study: Study, backend: Backend, progress: Progress) -> Record:
    check_methods(study.settings)
    choices = []
    with replacing(study.outputs / "baselines") as folder:
        for repeat in study.repeats:
            repeat_progress = phase_progress(progress, repeat, len(study.repeats))
            candidates = _fit_baselines(study, repeat, backend, repeat_progress)
            save_candidates(folder / f"candidates-{repeat}", candidates)
            choices.append(_chosen_options(candidates))
        write_json(folder / "choices.json", choices)
    return Record(
        summary=", ".join(candidates),
        params={f"repeat{r}.{k}": v for r, choice in enumerate(choices) for k, v in choice.items()},
    )


def _fit_baselines(
    study: Study, repeat: int, backend: Backend, progress: Progress
) -> dict[str, FittedCandidate]:
    context, settings = load_context(study, repeat), study.settings
    names = [name for name in method_names(settings) if name not in staged_methods()]
    tunings = tune_methods(context, names, backend, phase_progress(progress, 0, 2))
    to_validate, fit_only = {}, {}
    for name, tuning in tunings.items():
        may_be_selected = is_cross_validated(settings) or settings.methods.choose in (name, JOINED)
        if may_be_selected or len(tuning.candidates) > 1:
            to_validate[name] = tuning.candidates
        else:
            fit_only[name] = FitRequest(name, tuning.candidates[0], context.training)
    fit_only |= _further_plain_fits(study, repeat, context, tunings["plain"])
    fitted = cross_validate(context, to_validate, backend, phase_progress(progress, 1, 2), fit_only)
    return {name: fitted[name] for name in {**tunings, **fit_only}}


def _further_plain_fits(
    study: Study, repeat: int, context: FitContext, tuning: Tuning
) -> dict[str, FitRequest]:
    """Two fits of the plain network that are only compared, and never selected."""
    requests = {}
    # A linear layer makes little of raw pixels, so there this is the strongest rival.
    reads_raw = context.training.projection is not None and study.settings.target == "labels"
    if reads_raw or "plain_seen_softmax" in active_ablations(study.settings):
        options = with_seen_softmax(tuning)
        requests["plain_seen_softmax"] = FitRequest("plain", options, context.training)
    if len(study.splits.shards(repeat, ["ceiling"])):
        # It sees every combination, so its options are chosen on seen ones.
        training = training_set(study, repeat, (*FINAL_FIT, "ceiling"))
        requests["ceiling"] = FitRequest("plain", best_on_seen(tuning), training)
    return requests


def _chosen_options(candidates: dict[str, FittedCandidate]) -> dict[str, Any]:
    chosen: dict[str, Any] = {}
    for name, candidate in candidates.items():
        options = candidate.options
        if "plan" in options:
            options = {key: options["plan"][key] for key in _SHOWN_PLAN_KEYS}
        chosen |= {f"{name}.{key}": value for key, value in options.items()}
    return chosen
