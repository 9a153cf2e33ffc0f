"""train: fits g, h and f on all the training combinations, with the tuned settings."""

from dataclasses import asdict, replace
from pathlib import Path

from recombo.bundle import Bundle, save_bundle
from recombo.core.errors import RecomboError
from recombo.core.files import read_json, replacing, write_json
from recombo.core.journal import Result
from recombo.core.record import Progress, Record, phase_progress
from recombo.data.shards import Shards
from recombo.execution.backend import Backend, Call
from recombo.methods.base import FitContext
from recombo.methods.network import network_options
from recombo.methods.slots import Slots
from recombo.steps.study_data import all_splits, final_splits, has_refit, load_context, network_rows
from recombo.study import Study
from recombo.training.plan import FitPlan
from recombo.tuning.planner import TRAINED_ABLATIONS, Variant, ablated_plan, active_ablations
from recombo.tuning.trials import TrainJob, fit_weights


def train(study: Study, backend: Backend, progress: Progress) -> Record:
    choices = read_json(study.outputs / "tune/choices.json")
    plans = [FitPlan.from_json(choice["plan"]) for choice in choices]
    jobs = {
        (repeat, "model"): TrainJob(plan, network_rows(study, repeat, final_splits(study)))
        for repeat, plan in enumerate(plans)
    }
    if has_refit(study):
        jobs[0, "deploy"] = TrainJob(plans[0], _all_rows(study))
    active = active_ablations(study.settings)
    ablations = [name for name in active if name in TRAINED_ABLATIONS]
    # For the progress bar, each repeat's ablations count as much as the final fits.
    phases = 1 + len(plans) if ablations else 1
    requests = [(network_options(job.plan), job.rows) for job in jobs.values()]
    fits = Slots().train(requests, backend, phase_progress(progress, 0, phases))
    curves = [fit.notes["curve"] for fit in fits]
    record = Record()
    with replacing(study.outputs / "train") as folder:
        for ((repeat, name), job), fit, curve in zip(jobs.items(), fits, curves, strict=True):
            save_bundle(folder / str(repeat) / name, Bundle.of_networks(fit, job.rows))
            record.curves[f"repeat{repeat}." if name == "model" else f"{name}."] = curve
        write_json(folder / "curves.json", curves[: len(plans)])
        for repeat in study.repeats if ablations else ():
            ablation_jobs = _ablation_jobs(load_context(study, repeat), plans[repeat], ablations)
            ablation_progress = phase_progress(progress, 1 + repeat, phases)
            _train_ablations(folder / str(repeat), ablation_jobs, backend, ablation_progress)
    params = asdict(plans[0])
    record.params = {**params.pop("model"), **params.pop("loss"), **params}
    losses = ", ".join(f"{curve[-1]['loss']:.3g}" for curve in curves)
    record.summary = f"{plans[0].steps} steps; final loss {losses}"
    if unused := [name for name in study.settings.ablations if name not in active]:
        record.notes.append(f"This model has no part for these ablations: {', '.join(unused)}.")
    return record


def _all_rows(study: Study) -> Shards:
    if (study.target.truth(study.splits.read(0, ["test_unseen"])) < 0).any():
        raise RecomboError(
            "train.refit cannot learn test outputs that the training file's words and lengths do "
            "not cover. Add such lines to the training file, or set train.refit: false."
        )
    return network_rows(study, 0, all_splits(study))


def _ablation_jobs(context: FitContext, tuned: FitPlan, names: list[str]) -> dict[str, TrainJob]:
    """Each ablation's full fit, and a short one on the tuning split to choose its search on."""
    planner, jobs = context.planner, {}
    variant = Variant("paper", tuned.model.composition or "sum", tuned.augment)
    paper_loss = planner.plan(variant, *planner.initial_values(variant), tuned.seed).loss
    for name in names:
        plan = ablated_plan(name, tuned, replace(tuned, loss=paper_loss))
        jobs[name] = TrainJob(plan, context.training.rows)
        if plan.model.composition and context.can_tune:
            short_plan = planner.trial_plan(plan)
            jobs[f"{name}.validation"] = TrainJob(short_plan, context.tuning_split.train)
    return jobs


def _train_ablations(
    folder: Path, jobs: dict[str, TrainJob], backend: Backend, progress: Progress
) -> None:
    calls = [Call(fit_weights, (job.plan, job.rows)) for job in jobs.values()]
    for (name, job), trained in zip(jobs.items(), backend.run(calls, progress), strict=True):
        if name.endswith(".validation"):
            fit = Result(trained.arrays, network_options(job.plan))
        else:
            fit = Slots().finish(job, trained)
        save_bundle(folder / name, Bundle.of_networks(fit, job.rows))
