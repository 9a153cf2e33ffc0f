"""Chooses the latent search on validation rows: its objective, steps, stride and early stopping."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from recombo.core.sections import Search
from recombo.core.serialization import Storable
from recombo.data.splitting.folds import HoldoutSplit, Rows
from recombo.training.batches import Examples
from recombo.training.config import SearchSpec, TrainConfig
from recombo.training.planner import resolve_auto
from recombo.training.search import (
    LEARNING_RATES,
    Searcher,
    StoppingRule,
    choose_stopping,
)
from recombo.training.targets import TARGETS

STEPS: tuple[int, ...] = (2, 5, 10, 25)
UNSEEN_ROWS = 1250
SEEN_ROWS = 1000
DIVERGED_SCORE = -1.0
# With more values than this in a row's slots, Gauss-Newton's curvature is too slow to measure.
_MAX_NEWTON_SIZE = 512
# On fewer rows, one of the many further candidates would win by chance.
_MIN_ROWS_FOR_OPTIMIZERS = 200
_TRIAL_SEARCH_STEPS = 8


@dataclass(frozen=True)
class SearchScore(Storable):
    """A search's validation scores. `seen` is None where there are no such rows."""

    spec: SearchSpec
    unseen: float
    seen: float | None


@dataclass(frozen=True)
class SearchChoice(Storable):
    """The chosen search, the scores of all that were tried, and its scores after each step."""

    rule: StoppingRule
    tried: Sequence[SearchScore] = ()
    curve: Sequence[dict[str, Any]] = ()
    # If the folds had to confirm the search, their balanced accuracy with it and without it.
    on_folds: Sequence[float] = ()

    def describe(self) -> dict[str, Any]:
        """Its entry in searches.json."""
        return {
            "chosen": asdict(self.rule.spec),
            "described": str(self.rule.spec),
            "skipped_share": self.rule.skipped_share,
            "tried": list(map(asdict, self.tried)),
            "curve": self.curve,
            "on_folds": self.on_folds,
        }


def balanced_accuracy(unseen: float | None, seen: float | None) -> float:
    """The criterion of every choice: the mean of both accuracies. None means no such rows."""
    scores = [score for score in (unseen, seen) if score is not None]
    return sum(scores) / len(scores) if scores else 0.0


def tune_search(
    searcher: Searcher, settings: Search, plan: TrainConfig, split: HoldoutSplit
) -> SearchChoice:
    """Chooses the search and its early stopping. `searcher` runs a model of `split.train`."""
    target = TARGETS[plan.model.target]
    unseen = _examples(split.val_unseen, UNSEEN_ROWS, plan)
    seen = _examples(split.val_seen, SEEN_ROWS, plan)
    candidates = search_candidates(settings, plan)
    scores = _score_searches(searcher, plan, [SearchSpec(), *candidates], unseen, seen)
    best_of = partial(best_search, no_search=scores[0], plan=plan, is_balanced=split.is_balanced)
    other_optimizers = _optimizers(settings, plan)[1:]
    if other_optimizers and len(unseen) >= _MIN_ROWS_FOR_OPTIMIZERS:
        leader = best_of(scores[1:])
        further = [
            replace(spec, optimizer=optimizer, learning_rate=rate)
            for optimizer, rate in other_optimizers
            for spec in candidates
            if (spec.objective, spec.weight) == (leader.objective, leader.weight)
        ]
        scores += _score_searches(searcher, plan, further, unseen, seen)
    leader = best_of(scores[1:])
    spec = best_of(scores) if settings.steps == "auto" else leader
    stopping = StoppingRule(spec)
    # The scores of the best search at each number of steps that was tried, and without a search.
    curve: Sequence[dict[str, Any]] = [
        {"steps": score.spec.steps, "unseen": score.unseen, "seen": score.seen}
        for score in scores
        if not score.spec.steps or replace(score.spec, steps=leader.steps) == leader
    ]
    stops_early = resolve_auto(settings.early_stop, settings.steps == "auto")
    # A short search is traced step by step in any case, for the report's curve.
    if spec.steps and target.uses_labels and (stops_early or spec.steps <= STEPS[-1]):
        early_stopping, curve = choose_stopping(searcher, spec, unseen, seen)
        if stops_early:
            stopping = early_stopping
    stopping = replace(stopping, spec=replace(stopping.spec, is_exact=_is_exact(settings, plan)))
    return SearchChoice(stopping, scores, curve)


def trial_searches(plan: TrainConfig) -> list[SearchSpec]:
    """The searches that a tuning trial is scored with, whatever the settings say."""
    if plan.model.product_rank or plan.model.composition is None:
        return [SearchSpec(is_exact=plan.model.product_rank > 0)]
    settings = Search.model_validate({"steps": _TRIAL_SEARCH_STEPS})
    return [SearchSpec(), search_candidates(settings, plan)[0]]


def default_search(settings: Search, plan: TrainConfig) -> SearchSpec:
    """The search without validation rows. It takes no step, unless the settings give those."""
    if plan.model.composition is None or settings.steps in ("auto", 0):
        return SearchSpec(is_exact=_is_exact(settings, plan))
    return search_candidates(settings, plan)[0]


def _is_exact(settings: Search, plan: TrainConfig) -> bool:
    """A number of steps in the settings asks for the paper's search, after which f decides."""
    return plan.model.product_rank > 0 and settings.steps == "auto"


def search_candidates(settings: Search, plan: TrainConfig) -> list[SearchSpec]:
    """The searches to try with the default optimizer. The first is the default."""
    has_prior = plan.model.prior_scale is not None
    # A weight of λ matches the penalty on the slots in training.
    penalty = plan.loss.norm_weight or 0.1
    weights = {
        "memory": [penalty, penalty / 2, 2 * penalty, 4 * penalty],
        "prior": [1.0],
        "reconstruction": [0.0],
    }
    if plan.warm_start:
        # A linear h is exact enough to be trusted more than the prior.
        weights |= {"memory": [penalty], "prior": [0.3, 1.0]}
    objectives = ["prior", "memory"] if has_prior else ["memory"]
    # A recipe or an ablation without the level prior falls back on the memory.
    if settings.objective != "auto" and (has_prior or settings.objective != "prior"):
        objectives = [settings.objective]
    optimizer, rate = _optimizers(settings, plan)[0]
    shared = SearchSpec(
        reconstruction_weight=plan.loss.reconstruction_weight,
        learning_rate=rate,
        optimizer=optimizer,
    )
    strides, step_counts = TARGETS[plan.model.target].search_strides, STEPS
    if plan.warm_start:
        strides, step_counts = strides[:1], STEPS[:2]
    return [
        replace(shared, steps=steps, objective=objective, weight=weight, stride=stride)
        for objective in objectives
        for weight in (weights[objective] if settings.weight == "auto" else [settings.weight])
        for stride in (strides if settings.stride == "auto" else [settings.stride])
        for steps in (step_counts if settings.steps == "auto" else [settings.steps])
    ]


def best_search(
    scores: list[SearchScore], no_search: SearchScore, plan: TrainConfig, is_balanced: bool
) -> SearchSpec:
    """The search with the best score. Among equals it is the one with the fewest steps."""

    def criterion(score: SearchScore) -> tuple[float, int]:
        if is_balanced:
            return balanced_accuracy(score.unseen, score.seen), -score.spec.steps
        lost_on_seen = (no_search.seen or 0.0) - (score.seen or 0.0)
        cost = TARGETS[plan.model.target].search_cost(lost_on_seen, score.spec.steps)
        return score.unseen - cost, -score.spec.steps

    return max(scores, key=criterion).spec


def _score_searches(
    searcher: Searcher, plan: TrainConfig, specs: list[SearchSpec], unseen: Examples, seen: Examples
) -> list[SearchScore]:
    target = TARGETS[plan.model.target]

    def score(examples: Examples) -> list[float]:
        results = searcher(examples.inputs, specs, target.scores_errors, may_diverge=True)
        scores = target.validation_scores(results, plan.model, examples).mean(1)
        return list(np.where(results.has_diverged, DIVERGED_SCORE, scores).tolist())

    on_seen = score(seen) if len(seen) else [None] * len(specs)
    return list(map(SearchScore, specs, score(unseen), on_seen))


def _examples(rows: Rows, limit: int, plan: TrainConfig) -> Examples:
    return Examples.from_samples(rows.sample().subsample(limit).scored, plan.model.target)


def _optimizers(settings: Search, plan: TrainConfig) -> list[tuple[str, float]]:
    """Pairs of an optimizer and a learning rate. The first is the default."""
    names = list(LEARNING_RATES) if settings.optimizer == "auto" else [settings.optimizer]
    if plan.warm_start and settings.optimizer == "auto":
        # h is nearly linear, so its curvature is known, and whole steps converge at once.
        return [("newton", resolve_auto(settings.learning_rate, 1.0))]
    if settings.learning_rate != "auto":
        return [(names[0], settings.learning_rate)]
    if plan.model.slots * plan.model.slot_size > _MAX_NEWTON_SIZE:
        names = names[:1]
    return [(name, rate) for name in names for rate in LEARNING_RATES[name]]
