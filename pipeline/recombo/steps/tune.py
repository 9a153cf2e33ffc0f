"""tune: chooses λ, α and the variant on validation combinations."""

from dataclasses import asdict
from typing import Any

from recombo.backend import Backend, Trial, TuneJob
from recombo.bundle import Bundle, save_bundle
from recombo.data.grid import cells_of
from recombo.errors import RecomboError
from recombo.files import replacing, write_json
from recombo.presets import Planner
from recombo.record import Progress, Record
from recombo.steps.shared import tuning_data
from recombo.study import Study


def tune(study: Study, backend: Backend, progress: Progress) -> Record:
    jobs = []
    for repeat in study.repeats:
        data = tuning_data(study, repeat)
        planner = Planner(study.settings, data.train)
        jobs.append(TuneJob(planner, study.seed(repeat), data, study.settings.tune.trials))
    jobs[0].planner.check()
    tunable = {repeat: job for repeat, job in enumerate(jobs) if len(job.data.val_unseen)}
    found = backend.tune(list(tunable.values()), progress) if tunable else []
    trials = dict(zip(tunable, found, strict=True))
    record, choices, summaries = Record(), [], []
    with replacing(study.outputs / "tune") as folder:
        for repeat, job in enumerate(jobs):
            variant = job.planner.variants()[0]
            norm_weight, alpha = job.planner.start(variant)
            if repeat in trials:
                winner = _winner(trials[repeat])
                variant, loss = winner.variant, winner.plan.loss
                norm_weight, alpha = loss.norm_weight, loss.alpha
                train = job.data.train
                probe = Bundle(
                    train.schema, winner.plan, winner.weights or {}, cells_of(train.labels)
                )
                save_bundle(folder / str(repeat), probe)
            choice = {**asdict(variant), "lambda": norm_weight, "alpha": alpha}
            summaries.append(f"λ {norm_weight:.3g}, α {alpha:.3g}, {variant}")
            record.params |= {f"repeat{repeat}.{key}": value for key, value in choice.items()}
            tried = [_describe(trial) for trial in trials.get(repeat, [])]
            plan = job.planner.plan(variant, norm_weight, alpha, job.seed)
            choices.append({**choice, "plan": asdict(plan), "trials": tried})
            for number, trial in enumerate(trials.get(repeat, [])):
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
