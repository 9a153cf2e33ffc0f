"""tune: searches the settings of g, h and f and of fine-tuning, and writes up the trials."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import optuna
import pandas as pd
from optuna.importance import PedAnovaImportanceEvaluator
from optuna.trial import create_trial

from recombo.core.files import write_text
from recombo.core.params import dump_yaml
from recombo.core.progress import Progress, Record, no_progress
from recombo.core.space import Space, Values
from recombo.data.study import Study
from recombo.data.writers import write_predictions
from recombo.methods.base import TrainingContext, TrainingSet
from recombo.methods.networks import Slots
from recombo.steps import LACKED_GPU
from recombo.steps.context import load_context
from recombo.steps.finetune import encoder_searches
from recombo.steps.slots import needs_slots
from recombo.steps.trial_scores import NetworkValidation
from recombo.steps.validation import fit_method
from recombo.training.backend import Backend
from recombo.training.halving import distributions_of
from recombo.training.jobs import SearchJob, TrainJob, Trial, winner
from recombo.training.planner import Planner

# The header of trials.csv if nothing was tuned.
_COLUMNS = ["search", "repeat", "trial", "outcome", "is_winner", "rungs", "steps"]
_SCORES = ["score", "val_unseen", "val_seen", "first_score", "noise"]
# With fewer trials, no setting has two values to compare on each side.
_MIN_TRIALS_FOR_EFFECTS = 4


def network_search(context: TrainingContext, repeat: int) -> SearchJob:
    settings, split = context.settings, context.tuning_split
    validation = NetworkValidation(settings.tune.metric, split, settings.is_cross_validated)

    def job(planner: Planner) -> TrainJob:
        return TrainJob(planner.trial_plan(context.seed), split.train, validation)

    return SearchJob(f"trial {repeat}", context.seed, settings.tune.trials, context.planner, job)


def tune(study: Study, backend: Backend, progress: Progress) -> Record:
    """Runs every repeat's hyperparameter searches concurrently, and saves the winners."""
    contexts = [load_context(study, repeat) for repeat in study.repeats]
    searches = {}
    if needs_slots(study):
        contexts[0].planner.check()
        searches = {
            ("networks", repeat): network_search(context, repeat)
            for repeat, context in enumerate(contexts)
            if context.can_tune and study.settings.tune.trials
        }
    decision, of_encoder = encoder_searches(study, contexts, backend)
    searches |= {("finetune", repeat): search for repeat, search in of_encoder.items()}
    results = backend.tune(list(searches.values()), progress) if searches else []
    trials = dict(zip(searches, results, strict=True))
    values = {key: found[winner(found)].values for key, found in trials.items()}
    chosen = [values.get(("finetune", repeat), {}) for repeat in study.repeats]
    study.save("tune/encoder", replace(decision, values=chosen))
    if decision.profile and not decision.layers:
        study.save(LACKED_GPU, decision.description)
    for repeat, context in enumerate(contexts) if needs_slots(study) else ():
        _save_networks(study, repeat, context, trials.get(("networks", repeat), []), backend)
    if not study.is_evaluated:
        return Record()
    study.save("tune/trials", trials.get(("networks", 0), []))
    return _write_results(study, [_describe(*key, searches[key], trials[key]) for key in searches])


def _save_networks(
    study: Study, repeat: int, context: TrainingContext, trials: Sequence[Trial], backend: Backend
) -> None:
    """Saves the final fit's hyperparameters, and a model on which to tune the latent search."""
    best = trials[winner(trials)] if trials else None
    plan = context.planner.with_values(best.values if best else {}).plan(context.seed)
    study.save(f"tune/networks/config-{repeat}", plan)
    if best and best.weights:
        study.save(f"tune/networks/best-{repeat}", Slots(best.plan, weights=best.weights))
    elif context.can_tune and plan.model.composition:
        training = TrainingSet(context.tuning_split.train)
        call = Slots(plan).for_folds(context).call(fit_method, training)
        study.save(f"tune/networks/best-{repeat}", backend.run([call], no_progress)[0])


def _describe(kind: str, repeat: int, search: SearchJob, trials: Sequence[Trial]) -> dict[str, Any]:
    """A search's entry in choices.json."""
    best, rows = winner(trials), []
    keys = list({key: None for trial in trials for key in (*trial.values, *search.planner.space())})
    for number, trial in enumerate(trials):
        last = {} if trial.failure else trial.curve[-1]
        named = {
            "search": kind,
            "repeat": repeat,
            "trial": number,
            "outcome": trial.outcome,
            "is_winner": number == best,
            "rungs": len(trial.scores),
            "steps": last.get("step"),
            **{name: last.get(name) for name in ("score", "val_unseen", "val_seen")},
            "first_score": trial.scores[0] if trial.scores else None,
            "noise": trial.noise(trials[0]),
        }
        rows.append(named | {key: trial.resolved[key] for key in keys})
    return {
        "search": kind,
        "repeat": repeat,
        "values": {key: rows[best][key] for key in keys},
        "plan": asdict(trials[best].plan),
        "trials": rows,
        "effects": setting_effects(rows, keys),
    }


def setting_effects(rows: list[dict[str, Any]], keys: list[str]) -> list[dict[str, Any]]:
    """Each setting's importance and effect at the first rung, which every trial reaches.

    The effect is the mean score of its best choice minus that of its worst. A number's choices are
    its lower and its upper half. The noise is two standard errors of that difference.
    """
    table = pd.DataFrame(rows).dropna(subset="first_score")
    varied = [key for key in keys if table[key].nunique() > 1]
    if len(table) < _MIN_TRIALS_FOR_EFFECTS or table.first_score.nunique() < 2 or not varied:
        return []
    scores, space, effects = table.first_score, Space(), []
    for key in varied:
        space[key], groups = table[key].drop_duplicates().tolist(), table[key].astype(str)
        if len(values := space[key]) > 3 and all(type(value) in (int, float) for value in values):
            space[key] = {"low": min(values), "high": max(values), "log": min(values) > 0}
            groups = np.where(table[key].rank(method="dense", pct=True) > 0.5, "higher", "lower")
        by_group = scores.groupby(groups)
        means, counts = by_group.mean(), by_group.size()
        best, worst = means.idxmax(), means.idxmin()
        squares = np.square(scores - by_group.transform("mean")).sum()
        variance = squares / max(len(table) - len(means), 1)
        noise = 2 * np.sqrt(variance * (1 / counts[best] + 1 / counts[worst]))
        effect = means[best] - means[worst]
        effects.append({"setting": key, "better": best, "effect": effect, "noise": noise})
    study, distributions = optuna.create_study(direction="maximize"), distributions_of(space)
    for score, params in zip(scores, table[varied].to_dict("records"), strict=True):
        study.add_trial(create_trial(value=score, params=params, distributions=distributions))
    importances = PedAnovaImportanceEvaluator(target_quantile=1 / 3).evaluate(study)
    for effect in effects:
        effect["importance"] = importances[effect["setting"]] / (sum(importances.values()) or 1)
    return sorted(effects, key=lambda effect: -effect["importance"])


def _write_results(study: Study, searches: list[dict[str, Any]]) -> Record:
    """Writes trials.csv and best.yaml. The latter has the first repeat's winning values."""
    rows = [row for search in searches for row in search["trials"]]
    table = pd.DataFrame(rows, dtype=object) if rows else pd.DataFrame(columns=_COLUMNS + _SCORES)
    write_predictions(table, study.outputs / "tune/trials.csv")
    study.save("tune/choices.json", searches)
    record, lines, best = Record(), [], dict[str, Values]()
    for search in searches:
        row = next(row for row in search["trials"] if row["is_winner"])
        name = f"trial {row['trial']}" if row["trial"] else "the starting values"
        lines.append(f"{name}, {row['score']:.1%} in validation")
        for key, value in search["values"].items():
            record.params[f"repeat{search['repeat']}.{key}"] = value
            if search["repeat"] == 0:
                record.study_params[f"tuned.{key}"] = value
                section, name = key.split(".")
                best.setdefault(section, {})[name] = value
    write_text(study.outputs / "tune/best.yaml", dump_yaml(best))
    record.summary = "; ".join(lines) or "nothing was tuned"
    record.artifacts = [study.outputs / "tune" / name for name in ("trials.csv", "best.yaml")]
    return record
