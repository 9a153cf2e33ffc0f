"""infer: chooses the search on validation rows, then runs it on the test inputs."""

import time
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from recombo.core.files import replacing, write_json
from recombo.core.journal import Result
from recombo.core.record import Progress, Record, phase_of
from recombo.core.settings import Search
from recombo.data.schema import TESTS
from recombo.data.shards import InputShard
from recombo.evaluation.predictions import Predictions, save_predictions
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
from recombo.experiment.stopping_choice import choose_stopping
from recombo.experiment.study import Study
from recombo.experiment.study_data import validation_fit_folder
from recombo.search.answers import Searcher
from recombo.search.objective import SearchSpec
from recombo.serving.bundle import bundle_hash, load_bundle
from recombo.steps.handover import hand_over
from recombo.training.examples import Examples


def infer(study: Study, backend: Backend, progress: Progress) -> Record:
    methods = _methods(study)
    predictions: Predictions = {}
    steps: Predictions = {}
    searches: list[dict[str, Any]] = [{} for _ in study.repeats]
    seconds = 0.0
    for number, (repeat, method) in enumerate((r, m) for r in study.repeats for m in methods):
        name, settings = methods[method]
        folder = study.outputs / "train" / str(repeat) / name
        searches[repeat][method] = _choice(study, repeat, folder, settings, backend)
        spec = SearchSpec(**searches[repeat][method]["chosen"])
        own = phase_of(progress, number, len(study.repeats) * len(methods))
        for split, results in _search_tests(study, repeat, folder, spec, backend, own).items():
            encoded, searched = np.concatenate([result.arrays["outputs"] for result in results], 1)
            predictions[method, repeat, split] = searched
            if method == "model" and study.target.has_slots:
                predictions["encoder_only", repeat, split] = encoded
                if "no_search" in study.settings.ablations:
                    predictions["no_search", repeat, split] = encoded
                steps[method, repeat, split] = np.concatenate([p.arrays["steps"] for p in results])
                seconds += sum(result.notes["seconds"] for result in results)
    specs = [search["model"]["chosen"] for search in searches]
    hand_over(study, SearchSpec(**specs[0]))
    with replacing(study.outputs / "infer") as folder:
        write_json(folder / "searches.json", searches)
        save_predictions(folder / "predictions.parquet", predictions)
        if steps:
            save_predictions(folder / "steps.parquet", steps)
            write_json(
                folder / "cost.json", {"rows": sum(map(len, steps.values())), "seconds": seconds}
            )
    return Record(
        summary="; ".join(str(SearchSpec(**spec)) for spec in specs),
        params={f"repeat{r}.{k}": v for r, spec in enumerate(specs) for k, v in spec.items()},
    )


def _methods(study: Study) -> dict[str, tuple[str, Search]]:
    """Each method's trained model and search settings."""
    search, ablations = study.settings.search, applying(study.settings)
    methods = {name: (name, search) for name in ("model", *ablations)}
    methods = {name: own for name, own in methods.items() if name in ("model", *TRAINED_ABLATIONS)}
    if "no_memory" in ablations:
        methods["no_memory"] = ("model", search.model_copy(update={"objective": "reconstruction"}))
    return methods


def _searcher(backend: Backend, folder: Path) -> Searcher:
    bundle = load_bundle(folder)
    return backend.searcher(bundle.plan.model, bundle.weights)


def _choice(study: Study, repeat: int, folder: Path, settings: Search, backend: Backend) -> Any:
    plan, validation_fit = (
        load_bundle(folder).plan,
        validation_fit_folder(study, repeat, folder.name),
    )
    validation = [study.splits.shards(repeat, [split]) for split in ("val_unseen", "val_seen")]
    if not len(validation[0]) or settings.steps == 0 or plan.model.composition is None:
        return {"chosen": asdict(unvalidated(settings, plan)), "tried": [], "curve": []}

    def choose() -> Result:
        unseen, seen = (
            Examples.of(shards.sample().at_most(rows), plan.model.target)
            for shards, rows in zip(validation, (UNSEEN_ROWS, SEEN_ROWS), strict=True)
        )
        search = _searcher(backend, validation_fit)
        spec, scores = choose_search(search, settings, plan, unseen, seen)
        curve = by_steps(scores, plan.model.target)
        stops_early = chosen(settings.early_stop, settings.steps == "auto")
        # A short search is traced in any case, for the report's curve.
        if spec.steps and study.target.uses_labels and (stops_early or spec.steps <= STEPS[-1]):
            stopping, curve = choose_stopping(search, spec, unseen, seen)
            if stops_early:
                spec = stopping.spec_for(_searcher(backend, folder), seen.inputs)
        tried = list(map(asdict, scores))
        return Result(notes={"chosen": asdict(spec), "tried": tried, "curve": curve})

    inputs = (bundle_hash(folder), bundle_hash(validation_fit), validation, settings)
    return backend.once("choice", inputs, choose).notes


def _search_tests(
    study: Study, repeat: int, folder: Path, spec: SearchSpec, backend: Backend, progress: Progress
) -> dict[str, list[Result]]:
    """A result for each shard. No test label is read."""
    searcher, model = cache(partial(_searcher, backend, folder)), bundle_hash(folder)

    def search(shard: InputShard) -> Result:
        started = time.monotonic()
        found = searcher()(shard.read(), [SearchSpec(), spec])
        arrays = {"outputs": found.outputs, "steps": found.steps[1, :, None]}
        return Result(arrays, {"seconds": time.monotonic() - started})

    results: dict[str, list[Result]] = {split: [] for split in TESTS}
    shards = [
        (s, shard) for s in TESTS for shard in study.splits.shards(repeat, [s]).input_shards()
    ]
    for number, (split, shard) in enumerate(shards):
        progress(number, len(shards))
        results[split].append(backend.once("shard", (model, spec, shard), partial(search, shard)))
    return results
