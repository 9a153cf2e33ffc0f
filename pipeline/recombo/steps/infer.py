"""infer: chooses the search and the method, writes the model, and predicts the test inputs."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from recombo.core.progress import Progress, Record, no_progress, phase_progress
from recombo.core.settings import Settings
from recombo.data.holes import held_out_notes
from recombo.data.pretrained.store import FeatureStore
from recombo.data.study import Study
from recombo.methods import JOINED, JOINED_FROZEN
from recombo.methods.base import Fits, TrainingContext
from recombo.methods.grid import Grid
from recombo.methods.networks import ENCODER_ONLY, SLOTS, Slots
from recombo.model.hole_prior import level_name_vectors, possible_hole_count
from recombo.model.model import Model
from recombo.steps.context import (
    all_splits,
    has_refit,
    load_context,
    load_possible,
    methods_to_fit,
    training_set,
)
from recombo.steps.exhibits import measure_cost, report_examples
from recombo.steps.export import (
    assess_holes,
    complete_model,
    export,
    left_out_accuracies,
    required_fits,
)
from recombo.steps.predictions import predict_tests
from recombo.steps.selection import Selection, select_model
from recombo.steps.slots import search_slots, with_search
from recombo.steps.validation import fit_all
from recombo.training.backend import Backend
from recombo.training.embedding import find_name_encoder
from recombo.training.planner import active_ablations
from recombo.training.search_tuning import SearchChoice

_ABLATION = "An ablation of slots: no_… removes a part, and only_… adds one to the paper's recipe."
# The role and the description of the results that are not a method of the registry.
_DERIVED = {
    ENCODER_ONLY: ("method", "g and f of slots, without the search."),
    "plain_seen_softmax": ("rival", "The ordinary network, trained as seen_softmax is."),
    "ceiling": (
        "reference",
        "The ordinary network, also trained on other rows of the held-out combinations. It shows "
        "what collecting those rows would give an ordinary network, and is not an upper bound.",
    ),
}
_ADAPTED = (
    "The model after it has read all the test inputs, but no label. It is not comparable with the "
    "others."
)


def infer(study: Study, backend: Backend, progress: Progress) -> Record:
    searches, choices, record, possible = [], [], Record(), load_possible(study)
    cells = study.splits.facts()[0].get("cells", [])
    record.notes += held_out_notes(study.splits.schema().crossed, cells, possible)
    for repeat in study.repeats:
        selecting, testing = (
            phase_progress(progress, 2 * repeat + k, 2 * len(study.repeats)) for k in (0, 1)
        )
        context = load_context(study, repeat)
        selection, ablations, search_choices = select(study, repeat, context, backend, selecting)
        # The model that a user gets is the first repeat's, never the best one.
        if repeat == 0:
            model = complete_model(study, "model", selection, required_fits(selection), backend)
            export(study, "model", model)
            record.notes += selection.notes
        if not study.is_evaluated:
            return record
        grid = Grid.of(context.training.rows)
        allowed = possible and possible.including(grid.trained)
        left_out = left_out_accuracies(selection, allowed)
        if repeat == 0:
            export(
                study, "deploy", _refit(study, context, selection, search_choices["model"], backend)
            )
            study.save("infer/exhibits.json", report_examples(study, context, model))
            study.save("infer/cost.json", measure_cost(study))
            study.save("infer/holes.json", assess_holes(study, selection, left_out))
        adapted = predict_tests(study, repeat, context, selection, ablations, backend, testing)
        searches.append({name: choice.describe() for name, choice in search_choices.items()})
        choices.append(
            {
                "chosen": selection.name,
                "members": selection.members,
                "is_gated": bool(selection.calibration and selection.calibration.gate),
                "validation": selection.validation,
                "left_out": left_out,
                "transfer": selection.transfer,
                "adaptation": selection.adaptation and vars(selection.adaptation),
                "adapted": adapted,
                "plausibility": selection.plausibility and selection.plausibility.weights,
                "possible_holes": allowed and possible_hole_count(grid, allowed),
                "methods": _describe_methods(study.settings, selection, adapted is not None),
            }
        )
        params = {"method": selection.name, **searches[-1]["model"]["chosen"]}
        record.params |= {f"repeat{repeat}.{key}": value for key, value in params.items()}
    study.save("infer/searches.json", searches)
    study.save("infer/choices.json", choices)
    record.summary = "; ".join(
        f"chose {choice['chosen']}, {search['model']['described']}"
        for choice, search in zip(choices, searches, strict=True)
    )
    return record


def select(
    study: Study, repeat: int, context: TrainingContext, backend: Backend, progress: Progress
) -> tuple[Selection, Mapping[str, Slots], dict[str, SearchChoice]]:
    """What is settled before any test row is read: the model, the ablations and the searches."""
    candidates, ablations, searches = {}, dict[str, Slots](), dict[str, SearchChoice]()
    if SLOTS in methods_to_fit(study):
        candidates[SLOTS], ablations, searches = search_slots(
            study, repeat, context, backend, progress
        )
    for name in (f"finetune/{repeat}/model/candidates", f"baselines/candidates-{repeat}"):
        candidates |= study.load(name) if study.has(name) else {}
    input_encoder = FeatureStore(study.outputs / "embed").encoder
    encoder = find_name_encoder(study.settings.embed.level_names, input_encoder, study.folder)
    name_vectors = partial(level_name_vectors, context.training.rows.schema, encoder, backend)
    return select_model(context, candidates, name_vectors, backend), ablations, searches


def _refit(
    study: Study,
    context: TrainingContext,
    selection: Selection,
    search: SearchChoice,
    backend: Backend,
) -> Model | None:
    """The same choices, fitted on every row. train and finetune have fitted their networks."""
    if not has_refit(study):
        return None
    fits: Fits = {SLOTS: with_search(context, study.load("train/0/deploy"), search)}
    if study.has(name := "finetune/0/deploy/candidates"):
        fits |= {key: candidate.fit for key, candidate in study.load(name).items()}
    others = {key: fit for key, fit in required_fits(selection).items() if key not in fits}
    fits |= fit_all(others, training_set(study, 0, all_splits(study)), backend, no_progress)
    return complete_model(study, "deploy", selection, fits, backend)


def _describe_methods(
    settings: Settings, selection: Selection, is_adapted: bool
) -> dict[str, dict[str, Any]]:
    """Each result's role, description and source of predictions, in the order of the report."""
    rows = {"model": ("selected", f"The selected model: {selection.name}.")}
    for name, candidate in selection.candidates.items():
        described = ("rival" if candidate.fit.is_rival else "method", candidate.fit.description)
        for variant in candidate.fit.with_variants(name):
            rows[variant] = _DERIVED.get(variant, described)
    for name in (JOINED, JOINED_FROZEN):
        if name in selection.calibrations:
            members = ", ".join(selection.calibrations[name].members)
            rows[name] = ("method", f"An ensemble of {members}, weighted by cross-validation.")
    for name in active_ablations(settings):
        rows.setdefault(name, ("ablation", _ABLATION))
    if is_adapted:
        rows["adapted"] = ("reference", _ADAPTED)
    roles = ["selected", "method", "rival", "reference", "ablation"]
    aliases = {"model": selection.name, "no_search": ENCODER_ONLY}
    return {
        name: {"role": role, "description": description, "source": aliases.get(name, name)}
        for name, (role, description) in sorted(
            rows.items(), key=lambda row: roles.index(row[1][0])
        )
    }
