"""baselines: linear, plain and ceiling, on the same data as the model."""

from dataclasses import replace

from recombo.core.files import replacing, write_json
from recombo.core.record import Progress, Record, phase_of
from recombo.data.schema import FINAL_FIT, TESTS
from recombo.evaluation.predictions import Predictions, save_predictions
from recombo.experiment.ablations import applying
from recombo.experiment.backend import Backend, Call
from recombo.experiment.baselines import linear_predictions, plain_candidates, plain_plan
from recombo.experiment.jobs import fit_and_predict, score_plan
from recombo.experiment.study import Study
from recombo.experiment.study_data import for_workers, planner_for, tests_for_workers, tuning_data
from recombo.training.plan import FitPlan, LossSpec


def baselines(study: Study, backend: Backend, progress: Progress) -> Record:
    calls: dict[tuple[str, int], Call] = {}
    choices = []
    tuned = _tune_plain(study, backend, phase_of(progress, 0, 2))
    for repeat, (for_unseen, for_seen) in enumerate(tuned):
        training, tests = for_workers(study, repeat, FINAL_FIT), tests_for_workers(study, repeat)
        fits = {"plain": (for_unseen, training)}
        if len(study.splits.shards(repeat, ["ceiling"])):
            # Every combination is seen by the ceiling, so its settings are chosen on seen ones.
            fits["ceiling"] = (for_seen, for_workers(study, repeat, (*FINAL_FIT, "ceiling")))
        if "plain_seen_softmax" in applying(study.settings):
            rival = replace(for_unseen, loss=LossSpec(seen_softmax=True))
            fits["plain_seen_softmax"] = (rival, training)
        calls |= {
            (name, repeat): Call(fit_and_predict, (*fit, tests)) for name, fit in fits.items()
        }
        if (target := for_unseen.model.target) != "sequence":
            calls["linear", repeat] = Call(linear_predictions, (target, training, tests))
        choices.append(
            {
                f"{name}.{key}": getattr(plan, key)
                for name, (plan, _) in fits.items()
                for key in ("steps", "learning_rate", "weight_decay", "augment")
            }
        )
    found = backend.run(list(calls.values()), phase_of(progress, 1, 2))
    predictions: Predictions = {
        (*key, split): result.arrays[split]
        for key, result in zip(calls, found, strict=True)
        for split in TESTS
    }
    with replacing(study.outputs / "baselines") as folder:
        write_json(folder / "choices.json", choices)
        save_predictions(folder / "predictions.parquet", predictions)
    return Record(
        summary=", ".join(dict.fromkeys(name for name, _ in calls)),
        params={f"repeat{r}.{k}": v for r, choice in enumerate(choices) for k, v in choice.items()},
    )


def _tune_plain(
    study: Study, backend: Backend, progress: Progress
) -> list[tuple[FitPlan, FitPlan]]:
    """For each repeat, the plans that did best on unseen and on seen validation rows."""
    calls, candidates = [], []
    for repeat in study.repeats:
        data = tuning_data(study, repeat)
        planner = planner_for(study, repeat)
        variants = planner.variants()
        start = plain_plan(planner.plan(variants[0], 0.0, 0.0, study.seed(repeat)))
        trials = study.settings.tune.trials if len(data.val_unseen) else 0
        plans = plain_candidates(start, trials, list(dict.fromkeys(v.augment for v in variants)))
        candidates.append(plans)
        if len(plans) > 1:
            calls += [Call(score_plan, (planner.trial_plan(plan), data)) for plan in plans]
    scores = iter(backend.run(calls, progress))
    winners = []
    for plans in candidates:
        scored = [(plan, next(scores).notes if len(plans) > 1 else {}) for plan in plans]
        for_unseen = max(scored, key=lambda pair: pair[1].get("val_unseen", 0))[0]
        for_seen = max(scored, key=lambda pair: pair[1].get("val_seen", 0))[0]
        winners.append((for_unseen, for_seen))
    return winners
