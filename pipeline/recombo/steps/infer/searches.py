"""Chooses the search of each trained model, on validation rows."""

from dataclasses import asdict
from typing import Any

from recombo.core.journal import Result
from recombo.core.settings import Search
from recombo.experiment.ablations import TRAINED_ABLATIONS, applying
from recombo.experiment.backend import Backend
from recombo.experiment.planner import chosen
from recombo.experiment.search_choice import (
    SEEN_ROWS,
    STEPS,
    UNSEEN_ROWS,
    by_steps,
    choose_search,
    unvalidated,
)
from recombo.experiment.stopping_choice import Stopping, choose_stopping
from recombo.experiment.study import Study
from recombo.experiment.study_data import validation_fit_folder, working_splits
from recombo.search.answers import local_searcher
from recombo.search.objective import SearchSpec
from recombo.serving.bundle import Bundle, bundle_hash, load_bundle
from recombo.training.examples import Examples


def searched_models(study: Study) -> dict[str, tuple[str, Search]]:
    """For the model and each ablation, the trained model that it uses and its search settings."""
    search, ablations = study.settings.search, applying(study.settings)
    names = ("model", *(name for name in ablations if name in TRAINED_ABLATIONS))
    models = {name: (name, search) for name in names}
    if "no_memory" in ablations:
        models["no_memory"] = ("model", search.model_copy(update={"objective": "reconstruction"}))
    return models


def search_choice(study: Study, repeat: int, name: str, settings: Search, backend: Backend) -> Any:
    """`chosen` skips no row: `search_for` adds that, in the scale of one model's errors."""
    plan = load_bundle(study.outputs / "train" / str(repeat) / name).plan
    store, folder = working_splits(study, repeat), validation_fit_folder(study, repeat, name)
    validation = [store.shards(repeat, [split]) for split in ("val_unseen", "val_seen")]
    if not len(validation[0]) or settings.steps == 0 or plan.model.composition is None:
        spec = unvalidated(settings, plan)
        return {"chosen": asdict(spec), "skipped_share": 0.0, "tried": [], "curve": []}

    def choose() -> Result:
        unseen, seen = (
            Examples.of(shards.sample().at_most(rows), plan.model.target)
            for shards, rows in zip(validation, (UNSEEN_ROWS, SEEN_ROWS), strict=True)
        )
        bundle = load_bundle(folder)
        search = backend.searcher(bundle.plan.model, bundle.weights)
        spec, scores = choose_search(search, settings, plan, unseen, seen)
        stopping, curve = Stopping(spec), by_steps(scores, plan.model.target)
        stops_early = chosen(settings.early_stop, settings.steps == "auto")
        # A short search is traced in any case, for the report's curve.
        if spec.steps and study.target.uses_labels and (stops_early or spec.steps <= STEPS[-1]):
            early, curve = choose_stopping(search, spec, unseen, seen)
            stopping = early if stops_early else stopping
        found = {"chosen": asdict(stopping.spec), "skipped_share": stopping.skipped_share}
        return Result(notes={**found, "tried": list(map(asdict, scores)), "curve": curve})

    return backend.once("choice", (plan, bundle_hash(folder), validation, settings), choose).notes


def search_for(study: Study, repeat: int, bundle: Bundle, choice: Any) -> SearchSpec:
    stopping = Stopping(SearchSpec(**choice["chosen"]), choice["skipped_share"])
    if not stopping.skipped_share:
        return stopping.spec
    familiar = working_splits(study, repeat).read(repeat, ["val_seen"]).at_most(SEEN_ROWS).inputs
    precision = study.settings.infer.precision
    return stopping.spec_for(
        local_searcher(bundle.plan.model, bundle.weights, precision, "cpu"), familiar
    )
