"""tune: chooses λ, α and the variant of g, h and f on validation combinations."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from recombo.bundle import Bundle, save_bundle
from recombo.core.files import replacing, write_json
from recombo.core.record import Progress, Record
from recombo.execution.backend import Backend
from recombo.methods.base import FitContext
from recombo.methods.network import trial_fit
from recombo.methods.slots import Slots
from recombo.steps.study_data import load_context
from recombo.study import Study
from recombo.tuning.trials import Trial


def tune(study: Study, backend: Backend, progress: Progress) -> Record:
    contexts = [load_context(study, repeat) for repeat in study.repeats]
    tunings = Slots().tune(contexts, backend, progress)
    record, choices, summaries = Record(), [], []
    with replacing(study.outputs / "tune") as folder:
        for repeat, (context, tuning) in enumerate(zip(contexts, tunings, strict=True)):
            best = tuning.best_trial
            assert best is not None
            # `infer` compares searches on the best trial. The report shows the first repeat's.
            _save_trial(folder / str(repeat), best, context)
            for number, trial in enumerate(tuning.trials):
                if repeat == 0:
                    _save_trial(folder / f"trials/{number}", trial, context)
                params = {**_hyperparameters(trial), "outcome": trial.outcome}
                trial_record = Record(params=params, curves={"": trial.curve})
                record.trials[f"trial {repeat}.{number}"] = trial_record
            choice = _hyperparameters(best)
            record.params |= {f"repeat{repeat}.{key}": value for key, value in choice.items()}
            summaries.append(f"λ {choice['lambda']:.3g}, α {choice['alpha']:.3g}, {best.variant}")
            trials = list(map(_describe, tuning.trials))
            choices.append({**choice, "plan": tuning.candidates[0]["plan"], "trials": trials})
        write_json(folder / "choices.json", choices)
    record.summary = "; ".join(summaries)
    return record


def _save_trial(folder: Path, trial: Trial, context: FitContext) -> None:
    if fit := trial_fit(trial):
        save_bundle(folder, Bundle.of_networks(fit, context.tuning_split.train))


def _hyperparameters(trial: Trial) -> dict[str, Any]:
    loss = trial.plan.loss
    return {**asdict(trial.variant), "lambda": loss.norm_weight, "alpha": loss.alpha}


def _describe(trial: Trial) -> dict[str, Any]:
    last_point = trial.curve[-1] if trial.curve else {}
    scores = {key: last_point.get(key) for key in ("step", "val_unseen", "val_seen", "score")}
    return {**_hyperparameters(trial), "outcome": trial.outcome, **scores}
