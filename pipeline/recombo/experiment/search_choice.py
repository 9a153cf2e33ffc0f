"""Chooses the latent search's objective, weight, optimizer, steps and stride on validation rows."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from recombo.core.settings import Search
from recombo.data.schema import Samples
from recombo.models.build import Model
from recombo.models.spec import ModelSpec
from recombo.models.targets import TARGETS
from recombo.search.answers import LocalSearcher, Searcher
from recombo.search.descent import RATES
from recombo.search.objective import SearchSpec
from recombo.training.examples import Examples
from recombo.training.plan import FitPlan

STEPS = (2, 5, 10, 25)
STRIDES = (1.0, 0.8, 0.7, 0.6, 0.5, 0.4)
# Beyond so many numbers in a row's slots, the curvature is too slow to measure.
_MOST_NEWTON_SIZE = 512
UNSEEN_ROWS, SEEN_ROWS = 1250, 1000
# On fewer rows, one of so many more searches would win by chance.
_ROWS_FOR_OPTIMIZERS = 200
_TRIAL_ROWS, _TRIAL_STEPS = 1000, 8
_DIVERGED_SCORE = -1.0


@dataclass(frozen=True)
class Scored:
    spec: SearchSpec
    unseen: float
    seen: float | None


def scores_of(
    search: Searcher, model: ModelSpec, specs: list[SearchSpec], examples: Examples
) -> list[float]:
    target = TARGETS[model.target]
    found = search(examples.inputs, specs, with_errors=target.needs_errors, may_diverge=True)
    scores = target.validation_scores(found, model, examples)
    return list(np.where(found.has_diverged, _DIVERGED_SCORE, scores).tolist())


def _optimizers(settings: Search, plan: FitPlan) -> list[tuple[str, float]]:
    """Each with a learning rate. The first is the default."""
    names = list(RATES) if settings.optimizer == "auto" else [settings.optimizer]
    if settings.learning_rate != "auto":
        return [(names[0], settings.learning_rate)]
    if plan.model.slots * plan.model.slot_size > _MOST_NEWTON_SIZE:
        names = names[:1]
    return [(name, rate) for name in names for rate in RATES[name]]


def candidates(settings: Search, plan: FitPlan) -> list[SearchSpec]:
    """The searches to try first. The first is the default."""
    has_prior = plan.model.prior_scale is not None
    # A weight of λ matches the pull that the slots felt in training.
    pull = plan.loss.norm_weight or 0.1
    weights = {
        "memory": [pull, pull / 2, 2 * pull, 4 * pull],
        "prior": [1.0],
        "reconstruction": [0.0],
    }
    objectives = ["prior"] * has_prior + ["memory"]
    # A recipe or an ablation without the level prior falls back on the memory.
    if settings.objective != "auto" and (has_prior or settings.objective != "prior"):
        objectives = [settings.objective]
    optimizer, rate = _optimizers(settings, plan)[0]
    fixed = SearchSpec(0, "", 0, plan.loss.reconstruction_weight, rate, optimizer=optimizer)
    # A short stride guards answers that f was sure of, which only labels can show.
    strides = STRIDES if TARGETS[plan.model.target].uses_labels else STRIDES[:1]
    return [
        replace(fixed, steps=steps, objective=objective, weight=weight, stride=stride)
        for objective in objectives
        for weight in (weights[objective] if settings.weight == "auto" else [settings.weight])
        for stride in (strides if settings.stride == "auto" else [settings.stride])
        for steps in (STEPS if settings.steps == "auto" else [settings.steps])
    ]


def unvalidated(settings: Search, plan: FitPlan) -> SearchSpec:
    """With nothing to choose on, there is no search unless the settings give its steps."""
    if plan.model.composition is None or settings.steps in ("auto", 0):
        return SearchSpec()
    return candidates(settings, plan)[0]


def choose_search(
    search: Searcher, settings: Search, plan: FitPlan, unseen: Examples, seen: Examples
) -> tuple[SearchSpec, list[Scored]]:
    """`search` must run a model that was trained without the validation combinations."""

    def scored(specs: list[SearchSpec]) -> list[Scored]:
        on_seen = scores_of(search, plan.model, specs, seen) if len(seen) else [None] * len(specs)
        return list(map(Scored, specs, scores_of(search, plan.model, specs, unseen), on_seen))

    first, target = candidates(settings, plan), plan.model.target
    scores = scored([SearchSpec(), *first])
    if len(unseen) >= _ROWS_FOR_OPTIMIZERS and (others := _optimizers(settings, plan)[1:]):
        leader = choose(scores, may_skip=False, target=target)
        same = [s for s in first if (s.objective, s.weight) == (leader.objective, leader.weight)]
        scores += scored(
            [replace(s, optimizer=o, learning_rate=r) for o, r in others for s in same]
        )
    return choose(scores, may_skip=settings.steps == "auto", target=target), scores


def choose(scores: list[Scored], may_skip: bool, target: str = "labels") -> SearchSpec:
    """The best on unseen combinations; among equals, the fewest steps. scores[0] has no steps."""

    def merit(score: Scored) -> tuple[float, int]:
        lost = (scores[0].seen or 0.0) - (score.seen or 0.0)
        penalty = TARGETS[target].search_cost(lost, score.spec.steps)
        return score.unseen - penalty, -score.spec.steps

    return max(scores[not may_skip :], key=merit).spec


def by_steps(scores: list[Scored], target: str) -> list[dict[str, Any]]:
    """The best search's scores at each number of steps that was tried, and at none."""
    best = choose(scores, may_skip=False, target=target)
    own = [s for s in scores if not s.spec.steps or replace(s.spec, steps=best.steps) == best]
    return [{"steps": s.spec.steps, "unseen": s.unseen, "seen": s.seen} for s in own]


def trial_scores(model: Model, plan: FitPlan, unseen: Samples, seen: Samples) -> dict[str, float]:
    """How a tuning trial is judged: the better of no search and one short, fixed search.

    It reads no search setting, so that changing one never retrains.
    """
    specs = [SearchSpec()]
    if plan.model.composition is not None:
        specs.append(candidates(Search.model_validate({"steps": _TRIAL_STEPS}), plan)[0])

    def best(samples: Samples, specs: list[SearchSpec]) -> float:
        examples = Examples.of(samples.at_most(_TRIAL_ROWS), plan.model.target)
        return max(scores_of(search, plan.model, specs, examples)) if len(examples) else 0.0

    search = LocalSearcher(model)
    return {"val_unseen": best(unseen, specs), "val_seen": best(seen, specs[:1])}
