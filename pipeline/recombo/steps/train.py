"""train: fits g, h and f on all the training combinations, with the winning settings."""

from dataclasses import asdict, replace
from pathlib import Path

from recombo.core.errors import RecomboError
from recombo.core.files import read_json, replacing, write_json
from recombo.core.record import Progress, Record, phase_of
from recombo.data.shards import Shards
from recombo.experiment.ablations import TRAINED_ABLATIONS, ablated, applying
from recombo.experiment.backend import Backend, Call
from recombo.experiment.checkpoints import TrainJob
from recombo.experiment.jobs import fit_weights
from recombo.experiment.planner import Variant
from recombo.experiment.study import Study
from recombo.experiment.study_data import (
    every_split,
    final_splits,
    for_workers,
    is_refitted,
    planner_for,
    tuning_data,
)
from recombo.models.build import frozen
from recombo.models.network import Weights
from recombo.serving.bundle import bundle_of, save_bundle
from recombo.training.plan import FitPlan


def train(study: Study, backend: Backend, progress: Progress) -> Record:
    choices = read_json(study.outputs / "tune/choices.json")
    plans = [FitPlan.from_json(choice["plan"]) for choice in choices]
    jobs = {
        (r, "model"): TrainJob(plans[r], for_workers(study, r, final_splits(study)))
        for r in study.repeats
    }
    if is_refitted(study):
        jobs[0, "deploy"] = TrainJob(plans[0], _all_rows(study))
    ablations = [name for name in applying(study.settings) if name in TRAINED_ABLATIONS]
    # Each repeat's ablations count as much as the final fits.
    phases = 1 + len(plans) * bool(ablations)
    fits = backend.train(list(jobs.values()), phase_of(progress, 0, phases))
    record = Record()
    with replacing(study.outputs / "train") as folder:
        for ((repeat, name), job), fit in zip(jobs.items(), fits, strict=True):
            _save(folder / str(repeat) / name, job.plan, fit.arrays, job.rows)
            record.curves[f"repeat{repeat}." if name == "model" else f"{name}."] = fit.notes
        write_json(folder / "curves.json", [fit.notes for fit in fits[: len(plans)]])
        for repeat in study.repeats if ablations else ():
            own = _ablation_fits(study, repeat, plans[repeat], ablations)
            calls = [Call(fit_weights, fit) for fit in own.values()]
            found = backend.run(calls, phase_of(progress, 1 + repeat, phases))
            for (name, (plan, rows)), result in zip(own.items(), found, strict=True):
                _save(folder / str(repeat) / name, plan, result.arrays, rows)
    params = asdict(plans[0])
    record.params = {**params.pop("model"), **params.pop("loss"), **params}
    losses = ", ".join(f"{fit.notes[-1]['loss']:.3g}" for fit in fits)
    record.summary = f"{plans[0].steps} steps; final loss {losses}"
    if idle := [name for name in study.settings.ablations if name not in applying(study.settings)]:
        record.notes.append(f"This model has no part for these ablations: {', '.join(idle)}.")
    return record


def _all_rows(study: Study) -> Shards:
    if (study.target.truth(study.splits.read(0, ["test_unseen"])) < 0).any():
        raise RecomboError(
            "train.refit cannot learn test outputs that the training file's words and lengths do "
            "not cover. Add such lines to the training file, or set train.refit: false."
        )
    return for_workers(study, 0, every_split(study))


def _save(folder: Path, plan: FitPlan, weights: Weights, rows: Shards) -> None:
    if folder.suffix != ".validation":
        model = frozen(plan.model, weights)
        model.target.finish(model, rows.sample(), plan.seed)
        weights = model.weights()
    save_bundle(folder, bundle_of(plan, weights, rows))


def _ablation_fits(
    study: Study, repeat: int, winner: FitPlan, names: list[str]
) -> dict[str, tuple[FitPlan, Shards]]:
    data, training = tuning_data(study, repeat), for_workers(study, repeat, final_splits(study))
    planner = planner_for(study, repeat)
    variant = Variant("paper", winner.model.composition or "sum", winner.augment)
    paper_loss = planner.plan(variant, *planner.start(variant), winner.seed).loss
    plans = {name: ablated(name, winner, replace(winner, loss=paper_loss)) for name in names}
    return {name: (plan, training) for name, plan in plans.items()} | {
        f"{name}.validation": (planner.trial_plan(plan), data.train)
        for name, plan in plans.items()
        if plan.model.composition and len(data.val_unseen)
    }
