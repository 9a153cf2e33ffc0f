"""tune: chooses λ, α and the variant on validation combinations."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from recombo.core.errors import RecomboError
from recombo.core.files import replacing, write_json
from recombo.core.record import Progress, Record
from recombo.experiment.backend import Backend, Trial, TuneJob
from recombo.experiment.study import Study
from recombo.experiment.study_data import planner_for, tuning_data
from recombo.serving.bundle import bundle_of, save_bundle


def tune(study: Study, backend: Backend, progress: Progress) -> Record:
    count = study.settings.tune.trials
    jobs = [
        TuneJob(planner_for(study, r), study.seed(r), tuning_data(study, r), count)
        for r in study.repeats
    ]
    jobs[0].planner.check()
    # Without trials, one short fit still runs to judge the search on. Sequences have no search.
    has_work = count > 0 or study.target.has_slots
    tunable = {r: job for r, job in enumerate(jobs) if has_work and len(job.data.val_unseen)}
    found = backend.tune(list(tunable.values()), progress) if tunable else []
    trials = dict(zip(tunable, found, strict=True))
    record, choices, summaries = Record(), [], []
    with replacing(study.outputs / "tune") as folder:
        for repeat, job in enumerate(jobs):
            own = trials.get(repeat, [])
            variant = job.planner.variants()[0]
            norm_weight, alpha = job.planner.start(variant)
            if own:
                winner = _winner(own)
                variant, loss = winner.variant, winner.plan.loss
                norm_weight, alpha = loss.norm_weight, loss.alpha
                _save_trials(folder, repeat, job, own)
            choice = {**asdict(variant), "lambda": norm_weight, "alpha": alpha}
            summaries.append(f"λ {norm_weight:.3g}, α {alpha:.3g}, {variant}")
            record.params |= {f"repeat{repeat}.{key}": value for key, value in choice.items()}
            tried = [_describe(trial) for trial in own]
            plan = job.planner.plan(variant, norm_weight, alpha, job.seed)
            choices.append({**choice, "plan": asdict(plan), "trials": tried})
            for number, trial in enumerate(own):
                params = {key: tried[number][key] for key in (*choice, "outcome")}
                record.trials[f"trial {repeat}.{number}"] = Record(
                    params=params, curves={"": trial.curve}
                )
        write_json(folder / "choices.json", choices)
    record.summary = "; ".join(summaries)
    return record


def _winner(trials: list[Trial]) -> Trial:
    finished = [trial for trial in trials if trial.weights is not None]
    if not finished:
        raise RecomboError(f"No tuning trial finished. {trials[0].failure}")
    return max(finished, key=lambda trial: trial.curve[-1]["val_unseen"])


def _save_trials(folder: Path, repeat: int, job: TuneJob, trials: list[Trial]) -> None:
    """The winner, for infer. Of the first repeat, also every finished trial, for the report."""
    kept = {str(repeat): _winner(trials)}
    if repeat == 0:
        kept |= {f"trials/{number}": trial for number, trial in enumerate(trials)}
    for name, trial in kept.items():
        if trial.weights is not None:
            save_bundle(folder / name, bundle_of(trial.plan, trial.weights, job.data.train))


def _describe(trial: Trial) -> dict[str, Any]:
    last = trial.curve[-1] if trial.curve else {}
    outcome = "diverged" if trial.failure else "stopped" if trial.weights is None else "finished"
    return {
        **asdict(trial.variant),
        "lambda": trial.plan.loss.norm_weight,
        "alpha": trial.plan.loss.alpha,
        "outcome": outcome,
        **{key: last.get(key) for key in ("step", "val_unseen", "val_seen")},
    }
