"""Brings g, h and f into the contest, and chooses the method to hand over."""

from dataclasses import dataclass, replace
from typing import Any

from recombo.core.journal import Result
from recombo.core.record import Progress
from recombo.core.results import read_result, unpacked
from recombo.experiment.adaptation_choice import choose_adaptation
from recombo.experiment.backend import Backend
from recombo.experiment.contest import (
    Choice,
    Contest,
    Entry,
    choose,
    choose_slots,
    fold_calls,
    fold_result,
    grid_of,
)
from recombo.experiment.planner import chosen
from recombo.experiment.study import Study
from recombo.experiment.study_data import contest_of, is_cross_validated, validation_fit_folder
from recombo.methods.adaptation import Extent
from recombo.methods.slots import options_of
from recombo.search.objective import SearchSpec
from recombo.serving.bundle import Bundle, load_bundle
from recombo.steps.infer.searches import search_choice, search_for, searched_models


@dataclass(frozen=True)
class Decided:
    """All that is settled for one repeat, before any test row is read."""

    repeat: int
    contest: Contest
    networks: Bundle
    entries: dict[str, Entry]
    choice: Choice
    searches: dict[str, Any]
    adaptation: Extent | None

    @property
    def described(self) -> dict[str, Any]:
        calibration = self.choice.calibrations.get(self.choice.name)
        return {
            "chosen": self.choice.name,
            "members": calibration.members if calibration else ["slots"],
            "validation": self.choice.validation,
            "adaptation": self.adaptation and vars(self.adaptation),
        }


def decide(study: Study, repeat: int, backend: Backend, progress: Progress) -> Decided:
    contest, is_validated = contest_of(study, repeat), is_cross_validated(study)
    schema, searches, entries = contest.training.rows.schema, {}, {}
    for method, (name, settings) in searched_models(study).items():
        bundle = load_bundle(study.outputs / "train" / str(repeat) / name)
        own = searches[method] = search_choice(study, repeat, name, settings, backend)
        options = options_of(bundle.plan, search_for(study, repeat, bundle, own))
        entry = Entry("slots", options, Result(bundle.weights, options))
        if method == "model":
            folds = _folds(study, repeat, contest, bundle, own, backend, progress)
            entry = replace(entry, folds=folds)
            if is_validated and settings.steps == "auto" and options["search"]["steps"]:
                entry = choose_slots(schema, entry, is_validated)
            networks = replace(bundle, search=SearchSpec(**entry.options["search"]))
            own["skipped_share"] *= bool(networks.search.steps)
        own["chosen"] = entry.options["search"]
        own["described"] = str(SearchSpec(**own["chosen"]))
        entries["slots" if method == "model" else method] = entry
    stored = unpacked(read_result(study.outputs / "baselines" / f"entries-{repeat}"))
    entries |= {name: Entry.from_stored(own) for name, own in stored.items()}
    # A built-in task says how its parts compose, and an entangled output has no other method.
    wanted = chosen(study.settings.methods.choose, "auto" if is_validated else "slots")
    choice = choose(schema, entries, wanted, is_validated)
    return Decided(
        repeat,
        contest,
        networks,
        entries,
        choice,
        searches,
        choose_adaptation(contest, entries, choice),
    )


def _folds(
    study: Study,
    repeat: int,
    contest: Contest,
    bundle: Bundle,
    search: Any,
    backend: Backend,
    progress: Progress,
) -> list[Result]:
    spec = SearchSpec(**search["chosen"])
    if is_cross_validated(study):
        return backend.run(fold_calls(contest, "slots", options_of(bundle.plan, spec)), progress)
    if not (study.target.uses_labels and contest.tuning):
        return []
    # The winning trial is the fit of the one fold that there is.
    trial, (rows, tested) = (
        load_bundle(validation_fit_folder(study, repeat, "model")),
        contest.tuning.parts(),
    )
    fit = Result(trial.weights, options_of(trial.plan, spec))
    return [fold_result("slots", fit, grid_of(rows), tested, None, "cpu")]
