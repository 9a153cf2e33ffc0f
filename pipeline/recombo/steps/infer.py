"""infer: chooses the search on validation rows, then runs it on the test inputs."""

import shutil
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from recombo.ablations import TRAINED_ABLATIONS
from recombo.backend import Backend
from recombo.bundle import Bundle, load_bundle, save_bundle
from recombo.calibration import Scored, calibrate, unvalidated
from recombo.config.settings import Search
from recombo.data.schema import TESTS
from recombo.files import replacing, write_json, write_text
from recombo.predictions import Predictions, save_predictions
from recombo.record import Progress, Record
from recombo.search import SearchSpec
from recombo.steps.shared import probe_folder, unlabelled_tests
from recombo.study import Study


def infer(study: Study, backend: Backend, progress: Progress) -> Record:
    settings = study.settings
    # Each method's trained model and search settings.
    methods = {"model": ("model", settings.search)}
    methods |= {
        name: (name, settings.search) for name in settings.ablations if name in TRAINED_ABLATIONS
    }
    if "no_memory" in settings.ablations:
        methods["no_memory"] = (
            "model",
            settings.search.model_copy(update={"objective": "reconstruction"}),
        )
    predictions: Predictions = {}
    searches: list[dict[str, Any]] = [{} for _ in study.repeats]
    for repeat in study.repeats:
        tests = unlabelled_tests(study, repeat)
        for number, (method, (name, search)) in enumerate(methods.items()):
            progress(repeat * len(methods) + number, settings.repeats * len(methods))
            bundle = load_bundle(study.outputs / "train" / str(repeat) / name)
            spec, scores = _choose(study, repeat, name, bundle, search, backend)
            searches[repeat][method] = {"chosen": asdict(spec), "tried": list(map(asdict, scores))}
            searcher = backend.searcher(bundle.plan.model, bundle.weights)
            for split, inputs in zip(TESTS, tests, strict=True):
                encoded, searched = searcher(inputs, [SearchSpec(), spec]).labels
                predictions[method, repeat, split] = searched
                if method == "model":
                    predictions["encoder_only", repeat, split] = encoded
                    if "no_search" in settings.ablations:
                        predictions["no_search", repeat, split] = encoded
    chosen = [search["model"]["chosen"] for search in searches]
    _hand_over(study, SearchSpec(**chosen[0]))
    with replacing(study.outputs / "infer") as folder:
        write_json(folder / "searches.json", searches)
        save_predictions(folder / "predictions.parquet", predictions)
    return Record(
        summary="; ".join(str(SearchSpec(**spec)) for spec in chosen),
        params={f"repeat{r}.{k}": v for r, spec in enumerate(chosen) for k, v in spec.items()},
    )


def _choose(
    study: Study, repeat: int, name: str, bundle: Bundle, settings: Search, backend: Backend
) -> tuple[SearchSpec, list[Scored]]:
    unseen, seen = (study.splits.read(repeat, [split]) for split in ("val_unseen", "val_seen"))
    if not len(unseen) or settings.steps == 0 or bundle.plan.model.composition is None:
        return unvalidated(settings, bundle.plan), []
    probe = load_bundle(probe_folder(study, repeat, name))
    searcher = backend.searcher(probe.plan.model, probe.weights)
    return calibrate(searcher, settings, bundle.plan, unseen, seen)


def _hand_over(study: Study, search: SearchSpec) -> None:
    """The first repeat's model, never the best one."""
    _export(study, "model", search)
    if study.settings.train.refit:
        _export(study, "deploy", search)
    else:
        with replacing(study.outputs / "deploy") as folder:
            write_text(
                folder / "README.txt", "Set train.refit: true to fit a model on all the data.\n"
            )


def _export(study: Study, name: str, search: SearchSpec) -> None:
    with replacing(study.outputs / name) as folder:
        save_bundle(folder, replace(load_bundle(study.outputs / "train/0" / name), search=search))
        for source in study.plugin_sources():
            if source.parent == study.folder:
                _copy_code(
                    source, folder / "plugins" / ("" if source.name == "plugins" else source.name)
                )


def _copy_code(source: Path, target: Path) -> None:
    target.parent.mkdir(exist_ok=True)
    if source.is_dir():
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(source, target, ignore=ignore, dirs_exist_ok=True)
    else:
        shutil.copyfile(source, target)
