"""train: fits g, h and f with the tuned settings.

Their latent search is chosen last, in infer, so that changing it trains nothing again.
"""

from dataclasses import asdict, replace
from typing import cast

from recombo.core.errors import RecomboError
from recombo.core.progress import Progress, Record, phase_progress
from recombo.core.sections import Search
from recombo.core.serialization import digest_of
from recombo.data.splitting.folds import Rows
from recombo.data.study import Study
from recombo.methods.base import TrainingContext, TrainingSet
from recombo.methods.networks import ENCODER_ONLY, SLOTS, Slots
from recombo.steps.calibrating import FoldPredictions
from recombo.steps.context import (
    all_splits,
    final_splits,
    has_refit,
    load_context,
    methods_to_fit,
    network_rows,
)
from recombo.steps.validation import (
    Candidate,
    fit_method,
    fold_calls,
    score_validation_rows,
    validation_score,
)
from recombo.training.backend import Backend
from recombo.training.config import SearchSpec, TrainConfig
from recombo.training.jobs import TrainJob
from recombo.training.planner import TRAINED_ABLATIONS, ablated_plan, active_ablations
from recombo.training.search import Searcher, StoppingRule, local_searcher, parallel_searcher
from recombo.training.search_tuning import SEEN_ROWS, SearchChoice, default_search, tune_search
from recombo.training.targets import TARGETS


def needs_slots(study: Study) -> bool:
    """An evaluated study always does, so its stages do not depend on the `methods` settings."""
    return study.is_evaluated or SLOTS in methods_to_fit(study)


def train(study: Study, backend: Backend, progress: Progress) -> Record:
    """Fits each repeat's model on all its training rows, and any refit and ablations."""
    if not needs_slots(study):
        return Record()
    plans = [study.load(f"tune/networks/config-{repeat}") for repeat in study.repeats]
    jobs = {
        (repeat, "model"): TrainJob(
            plan, network_rows(study, repeat, final_splits(study)), name=f"repeat{repeat}"
        )
        for repeat, plan in enumerate(plans)
    }
    if has_refit(study):
        jobs[0, "deploy"] = TrainJob(plans[0], _all_rows(study), name="deploy")
    active = active_ablations(study.settings)
    ablations = [name for name in active if name in TRAINED_ABLATIONS]
    # For the progress bar, each repeat's ablations count as much as the final fits.
    phases = 1 + len(plans) if ablations else 1
    results = backend.train(list(jobs.values()), phase_progress(progress, 0, phases))
    record = Record()
    for ((repeat, name), job), trained in zip(jobs.items(), results, strict=True):
        study.save(
            f"train/{repeat}/{name}", _finish(Slots(job.plan, weights=trained.weights), job.rows)
        )
    study.save("train/curves.json", [trained.curve for trained in results[: len(plans)]])
    for repeat in study.repeats if ablations else ():
        part = phase_progress(progress, 1 + repeat, phases)
        _train_ablations(study, repeat, plans[repeat], ablations, backend, part)
    params = asdict(plans[0])
    record.params = {**params.pop("model"), **params.pop("loss"), **params}
    losses = ", ".join(f"{trained.curve[-1]['loss']:.3g}" for trained in results)
    record.summary = f"{plans[0].steps} steps; final loss {losses}"
    if unused := [name for name in study.settings.ablations if name not in active]:
        record.notes.append(f"This model has no part for these ablations: {', '.join(unused)}.")
    return record


def _finish(fit: Slots, rows: Rows) -> Slots:
    """The fit, with its memory and whatever its target fits once g and h are final."""
    network = fit.network()
    TARGETS[network.spec.target].finish(network, rows.sample(), fit.config.seed)
    return replace(fit, weights=network.weights()).with_memory(TrainingSet(rows))


def _all_rows(study: Study) -> Rows:
    if (TARGETS[study.settings.target].truth(study.splits.read(0, ["test_unseen"])) < 0).any():
        raise RecomboError(
            "train.refit cannot learn test outputs that the training file's words and lengths do "
            "not cover. Add such lines to the training file, or set train.refit: false."
        )
    return network_rows(study, 0, all_splits(study))


def _train_ablations(
    study: Study,
    repeat: int,
    tuned: TrainConfig,
    names: list[str],
    backend: Backend,
    progress: Progress,
) -> None:
    """Each ablation's full fit, and a short one on the tuning split to choose its search on."""
    context, calls = load_context(study, repeat), {}
    variant = {"model.composition": tuned.model.composition or "sum"}
    untuned = context.planner.with_values(variant | {"train.augment": tuned.augment})
    paper_loss = untuned.with_values({"model.recipe": "paper"}).plan(tuned.seed).loss
    paper = replace(untuned.plan(tuned.seed), loss=paper_loss)
    for name in names:
        method = Slots(ablated_plan(name, tuned, paper))
        calls[name] = method.call(fit_method, context.training, name=name)
        if method.config.model.composition and context.can_tune:
            training = TrainingSet(context.tuning_split.train)
            calls[f"{name}.short"] = method.for_folds(context).call(fit_method, training, name=name)
    for name, fit in zip(calls, backend.run(list(calls.values()), progress), strict=True):
        study.save(
            f"train/{repeat}/{name}", _finish(fit, context.training.rows) if name in names else fit
        )


def search_slots(
    study: Study, repeat: int, context: TrainingContext, backend: Backend, progress: Progress
) -> tuple[Candidate, dict[str, Slots], dict[str, SearchChoice]]:
    """Chooses the searches. Returns the model, the ablations, and the choice for each of them."""
    search, active = study.settings.search, active_ablations(study.settings)
    # For each result, the trained model that it uses, and its settings.
    results = {
        name: (name, search) for name in ("model", *active) if name in ("model", *TRAINED_ABLATIONS)
    }
    if "no_memory" in active:
        results["no_memory"] = ("model", search.model_copy(update={"objective": "reconstruction"}))
    fits, choices, folds = {}, {}, list[FoldPredictions]()
    for name, (trained_as, settings) in results.items():
        fit = study.load(f"train/{repeat}/{trained_as}")
        path = (
            f"tune/networks/best-{repeat}"
            if trained_as == "model"
            else f"train/{repeat}/{name}.short"
        )
        short_fit = study.load(path) if study.has(path) else None
        choice = _choose_search(context, fit.config, short_fit, settings, backend)
        if name == "no_memory":
            fit = replace(fit, memory=None)
        if name == "model":
            choice, folds = _validate(context, fit, short_fit, choice, backend, progress)
        fits[name] = with_search(context, fit, choice)
        choices[name] = replace(choice, rule=replace(choice.rule, spec=fits[name].search))
    return Candidate(fits.pop("model"), folds), fits, choices


def _choose_search(
    context: TrainingContext,
    plan: TrainConfig,
    short_fit: Slots | None,
    settings: Search,
    backend: Backend,
) -> SearchChoice:
    """Compares searches on the tuning split's validation rows, which `short_fit` has not seen."""
    if short_fit is None or settings.steps == 0 or plan.model.composition is None:
        return SearchChoice(StoppingRule(default_search(settings, plan)))

    precision, network = (
        context.settings.infer.precision,
        (short_fit.config.model, short_fit.weights),
    )
    inputs = (plan, digest_of(short_fit), context.tuning_split, settings, precision)
    file = backend.journal.entry_location("search", *inputs)
    if (choice := file.load()) is None:
        # A linear h is searched in less time than actors take to start.
        if plan.warm_start:
            searcher: Searcher = local_searcher(*network, "fp32", "cpu")
        else:
            searcher = parallel_searcher(*network, precision, backend)
        file.save(choice := tune_search(searcher, settings, plan, context.tuning_split))
    return cast(SearchChoice, choice)


def _validate(
    context: TrainingContext,
    fit: Slots,
    short_fit: Slots | None,
    choice: SearchChoice,
    backend: Backend,
    progress: Progress,
) -> tuple[SearchChoice, list[FoldPredictions]]:
    """Scores the folds. One tuning split may favour a search by luck, so they must confirm it."""
    spec = choice.rule.spec
    if not context.settings.is_cross_validated:
        if short_fit is None or not context.planner.target.uses_labels:
            return choice, []
        # The one fold is the tuning split, on which the best trial was fitted already.
        short_fit = replace(short_fit, search=spec)
        if spec.is_exact:
            short_fit = short_fit.with_memory(TrainingSet(context.tuning_split.train))
        return choice, [score_validation_rows(short_fit, SLOTS, context.tuning_split, "cpu")]
    folds = backend.run(fold_calls(context, SLOTS, replace(fit, search=spec)), progress)
    if spec.is_exact or not spec.steps or context.settings.search.steps != "auto":
        return choice, folds
    scores = [validation_score(name, folds, is_gated=True) for name in (SLOTS, ENCODER_ONLY)]
    choice = replace(choice, on_folds=scores)
    if scores[0] > scores[1]:
        return choice, folds
    unsearched = [replace(f, scores=f.scores | {SLOTS: f.scores[ENCODER_ONLY]}) for f in folds]
    return replace(choice, rule=StoppingRule(SearchSpec())), unsearched


def with_search(context: TrainingContext, fit: Slots, choice: SearchChoice) -> Slots:
    """The error below which a row skips the search is measured on this fit."""
    if not choice.rule.spec.is_exact:
        fit = replace(fit, memory=None)
    if not choice.rule.skipped_share:
        return replace(fit, search=choice.rule.spec)
    searcher = local_searcher(
        fit.config.model, fit.weights, context.settings.infer.precision, "cpu"
    )
    rows = context.seen_rows.sample().subsample(SEEN_ROWS).inputs
    return replace(fit, search=choice.rule.spec_for(searcher, rows))
