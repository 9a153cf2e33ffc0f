"""train: fits g, h and f on all the training combinations, with the winning settings."""

from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import numpy as np

from recombo.ablations import TRAINED_ABLATIONS, ablated
from recombo.backend import Backend, Call, TrainJob
from recombo.bundle import Bundle, save_bundle
from recombo.data.grid import cells_of
from recombo.data.parquet import read_labels
from recombo.data.schema import EXTRAS, FINAL_FIT, SPLITS, Samples
from recombo.files import content_hash, file_hash, read_json, replacing, write_json
from recombo.jobs import fit_weights
from recombo.presets import Planner, Variant
from recombo.record import Progress, Record, phase_of
from recombo.steps.shared import tuning_data
from recombo.study import Study
from recombo.training.plan import FitPlan


def train(study: Study, backend: Backend, progress: Progress) -> Record:
    choices = read_json(study.outputs / "tune/choices.json")
    plans = [FitPlan.from_json(choice["plan"]) for choice in choices]
    fits: list[tuple[int, str, tuple[str, ...]]] = [(r, "model", FINAL_FIT) for r in study.repeats]
    if study.settings.train.refit:
        unused = ("unused",) if study.settings.data.path else ()
        fits.append((0, "deploy", (*SPLITS, *EXTRAS, *unused)))
    jobs = [_job(study, repeat, plans[repeat], splits) for repeat, _, splits in fits]
    cells = [_cells(study, repeat, splits) for repeat, _, splits in fits]
    # Each repeat's ablations count as much as the final fits.
    phases = 1 + len(plans) * any(name in TRAINED_ABLATIONS for name in study.settings.ablations)
    results = backend.train(jobs, phase_of(progress, 0, phases))
    record, schema = Record(), study.splits.schema()
    with replacing(study.outputs / "train") as folder:
        for (repeat, name, _), job, result, seen in zip(fits, jobs, results, cells, strict=True):
            save_bundle(folder / str(repeat) / name, Bundle(schema, job.plan, result.weights, seen))
            record.curves[f"repeat{repeat}." if name == "model" else f"{name}."] = result.curve
        write_json(folder / "curves.json", [result.curve for result in results[: len(plans)]])
        for repeat in study.repeats:
            own = phase_of(progress, 1 + repeat, phases)
            _train_ablations(study, repeat, plans[repeat], folder / str(repeat), backend, own)
    plan = asdict(plans[0])
    record.params = {**plan.pop("model"), **plan.pop("loss"), **plan}
    losses = ", ".join(f"{result.curve[-1]['loss']:.3g}" for result in results)
    record.summary = f"{plans[0].steps} steps; final loss {losses}"
    return record


def _job(study: Study, repeat: int, plan: FitPlan, splits: tuple[str, ...]) -> TrainJob:
    name = content_hash(
        asdict(plan),
        study.settings.train.model_dump(exclude={"refit"}),
        [file_hash(study.splits.path(repeat, split)) for split in splits],
        study.code_hash("models", "training", "jobs.py", "cluster/training.py"),
    )
    return TrainJob(name, plan, partial(study.splits.read, repeat, splits))


def _cells(study: Study, repeat: int, splits: tuple[str, ...]) -> np.ndarray:
    return cells_of(np.concatenate([read_labels(study.splits.path(repeat, s)) for s in splits]))


def _train_ablations(
    study: Study, repeat: int, winner: FitPlan, folder: Path, backend: Backend, progress: Progress
) -> None:
    names = [name for name in study.settings.ablations if name in TRAINED_ABLATIONS]
    if not names:
        return
    data, training = tuning_data(study, repeat), study.splits.read(repeat, FINAL_FIT)
    planner = Planner(study.settings, data.train)
    variant = Variant("paper", winner.model.composition or "sum", winner.augment)
    paper_loss = planner.plan(variant, *planner.start(variant), winner.seed).loss
    plans = {name: ablated(name, winner, replace(winner, loss=paper_loss)) for name in names}
    fits: dict[str, tuple[FitPlan, Samples]] = {
        name: (plan, training) for name, plan in plans.items()
    }
    if len(data.val_unseen):
        fits |= {f"{n}.probe": (planner.trial_plan(plan), data.train) for n, plan in plans.items()}
    found = backend.run([Call(fit_weights, fit) for fit in fits.values()], progress)
    for (name, (plan, samples)), weights in zip(fits.items(), found, strict=True):
        save_bundle(folder / name, Bundle(samples.schema, plan, weights, cells_of(samples.labels)))
