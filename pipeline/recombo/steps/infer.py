"""infer: selects the model, stores it, and predicts the test inputs, for labels or outcomes."""

from collections import defaultdict
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Protocol

from recombo.core.progress import Progress, Record, no_progress, phase_progress
from recombo.core.settings import Settings
from recombo.data.holes import held_out_notes
from recombo.data.pretrained.store import FeatureStore
from recombo.data.study import Study
from recombo.methods import JOINED, JOINED_FROZEN
from recombo.methods.base import Fits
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
from recombo.steps.outcomes import OutcomeRepeat
from recombo.steps.predictions import predict_tests
from recombo.steps.selection import Selection, select_model
from recombo.steps.slots import search_slots, with_search
from recombo.steps.validation import fit_all
from recombo.training.backend import Backend
from recombo.training.config import SearchSpec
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


class Repeat(Protocol):
    """One repeat of a study. Building it makes every choice, before any test row is read."""

    # Messages for the user, a phrase that says what was chosen, and the same for MLflow.
    notes: list[str]
    summary: str
    params: dict[str, Any]

    def model(self) -> Model:
        """The selected model, as it is stored."""

    def refit(self) -> Model:
        """The same kind of model, fitted on all the rows."""

    def save_exhibits(self, model: Model, refit: Model | None) -> None:
        """Saves what the report shows of the model, and of the refit if there is one."""

    def test(self, progress: Progress) -> dict[str, Any]:
        """Saves the test predictions. Returns this repeat's entry in each JSON file, by name."""


def infer(study: Study, backend: Backend, progress: Progress) -> Record:
    select = OutcomeRepeat if study.settings.data.outcome else LabelRepeat
    record, summaries, files = Record(), [], defaultdict(list)
    for number in study.repeats:
        part = phase_progress(progress, number, len(study.repeats))
        repeat: Repeat = select(study, number, backend, phase_progress(part, 0, 2))
        # The model that a user gets is the first repeat's, never the best one.
        if number == 0:
            record.notes += repeat.notes
            export(study, "model", model := repeat.model())
            if not study.is_evaluated:
                return record
            export(study, "deploy", refit := repeat.refit() if has_refit(study) else None)
            repeat.save_exhibits(model, refit)
            study.save("infer/cost.json", measure_cost(study))
        for name, entry in repeat.test(phase_progress(part, 1, 2)).items():
            files[name].append(entry)
        summaries.append(repeat.summary)
        record.params |= {f"repeat{number}.{key}": value for key, value in repeat.params.items()}
    for name, entries in files.items():
        study.save(f"infer/{name}.json", entries)
    return replace(record, summary="; ".join(summaries))


class LabelRepeat:
    """Selects, builds and tests a model of labels, images or sequences for one train/test split."""

    def __init__(self, study: Study, repeat: int, backend: Backend, progress: Progress) -> None:
        self._study, self._repeat, self._backend = study, repeat, backend
        self._context = context = load_context(study, repeat)
        self._possible, candidates = load_possible(study), {}
        self._ablations, self._searches = dict[str, Slots](), dict[str, SearchChoice]()
        if SLOTS in methods_to_fit(study):
            found = search_slots(study, repeat, context, backend, progress)
            candidates[SLOTS], self._ablations, self._searches = found
        for name in (f"finetune/{repeat}/model/candidates", f"baselines/candidates-{repeat}"):
            candidates |= study.load(name) if study.has(name) else {}
        input_encoder = FeatureStore(study.outputs / "embed").encoder
        encoder = find_name_encoder(study.settings.embed.level_names, input_encoder, study.folder)
        name_vectors = partial(level_name_vectors, context.training.rows.schema, encoder, backend)
        self._selection = selection = select_model(context, candidates, name_vectors, backend)

        cells = study.splits.facts()[0].get("cells", [])
        held_out = held_out_notes(study.splits.schema().crossed, cells, self._possible)
        self.notes = [*held_out, *selection.notes]
        search = self._searches["model"].rule.spec if self._searches else SearchSpec()
        self.summary = f"chose {selection.name}, {search}"
        self.params = {"method": selection.name, **asdict(search)}

    def model(self) -> Model:
        fits = required_fits(self._selection)
        return complete_model(self._study, "model", self._selection, fits, self._backend)

    def refit(self) -> Model:
        """It has the same choices. train and finetune have fitted its networks already."""
        study, selection, backend = self._study, self._selection, self._backend
        slots = with_search(self._context, study.load("train/0/deploy"), self._searches["model"])
        fits: Fits = {SLOTS: slots}
        if study.has(name := "finetune/0/deploy/candidates"):
            fits |= {key: candidate.fit for key, candidate in study.load(name).items()}
        others = {key: fit for key, fit in required_fits(selection).items() if key not in fits}
        fits |= fit_all(others, training_set(study, 0, all_splits(study)), backend, no_progress)
        return complete_model(study, "deploy", selection, fits, backend)

    def save_exhibits(self, model: Model, refit: Model | None) -> None:
        study = self._study
        study.save("infer/exhibits.json", report_examples(study, model, self._backend))

    def test(self, progress: Progress) -> dict[str, Any]:
        study, selection, grid = self._study, self._selection, Grid.of(self._context.training.rows)
        allowed = self._possible and self._possible.including(grid.trained)
        left_out = left_out_accuracies(selection, allowed)
        if self._repeat == 0:
            study.save("infer/holes.json", assess_holes(study, selection, left_out))
        adapted = predict_tests(
            study, self._repeat, self._context, selection, self._ablations, self._backend, progress
        )
        choices = {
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
        searches = {name: choice.describe() for name, choice in self._searches.items()}
        return {"choices": choices, "searches": searches}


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
