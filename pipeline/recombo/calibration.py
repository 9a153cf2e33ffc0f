"""Chooses the latent search's objective, weight, steps and stride on validation rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from recombo.config.settings import Search
from recombo.data.schema import Samples
from recombo.metrics import accuracy
from recombo.models.slot_model import SlotModel
from recombo.search import Answers, SearchSpec, predict
from recombo.training.plan import FitPlan

STEPS = (2, 5, 10, 25)
STRIDES = (1.0, 0.8, 0.7, 0.6, 0.5)
# A search may cost this much accuracy on seen combinations, against g(X) alone. Each point
# beyond that counts as several lost on unseen ones.
SEEN_TOLERANCE, SEEN_PENALTY = 0.02, 5
UNSEEN_ROWS, SEEN_ROWS = 1250, 1000
_TRIAL_ROWS, _TRIAL_STEPS = 1000, 8

Searcher = Callable[[np.ndarray, Sequence[SearchSpec]], Answers]


@dataclass(frozen=True)
class Scored:
    spec: SearchSpec
    unseen: float
    seen: float | None


def candidates(settings: Search, plan: FitPlan) -> list[SearchSpec]:
    """The searches to try. The first is the default."""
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
    fixed = (plan.loss.reconstruction_weight, settings.learning_rate)
    return [
        SearchSpec(steps, objective, weight, *fixed, stride)
        for objective in objectives
        for weight in (weights[objective] if settings.weight == "auto" else [settings.weight])
        for stride in (STRIDES if settings.stride == "auto" else [settings.stride])
        for steps in (STEPS if settings.steps == "auto" else [settings.steps])
    ]


def unvalidated(settings: Search, plan: FitPlan) -> SearchSpec:
    """With nothing to choose on, there is no search unless the settings give its steps."""
    if plan.model.composition is None or settings.steps in ("auto", 0):
        return SearchSpec()
    return candidates(settings, plan)[0]


def calibrate(
    search: Searcher, settings: Search, plan: FitPlan, unseen: Samples, seen: Samples
) -> tuple[SearchSpec, list[Scored]]:
    """`search` must run a model that was trained without the validation combinations."""
    unseen, seen = unseen.at_most(UNSEEN_ROWS), seen.at_most(SEEN_ROWS)
    specs = [SearchSpec(), *candidates(settings, plan)]
    found = search(np.concatenate([unseen.inputs, seen.inputs]), specs).labels
    scores = [
        Scored(
            spec,
            accuracy(labels[: len(unseen)], unseen.labels) or 0.0,
            accuracy(labels[len(unseen) :], seen.labels),
        )
        for spec, labels in zip(specs, found, strict=True)
    ]
    return choose(scores, may_skip=settings.steps == "auto"), scores


def choose(scores: list[Scored], may_skip: bool) -> SearchSpec:
    """The best on unseen combinations; among equals, the fewest steps. scores[0] has no steps."""

    def merit(score: Scored) -> tuple[float, int]:
        lost = (scores[0].seen or 0.0) - (score.seen or 0.0)
        return score.unseen - SEEN_PENALTY * max(0.0, lost - SEEN_TOLERANCE), -score.spec.steps

    return max(scores[not may_skip :], key=merit).spec


def trial_scores(
    model: SlotModel, plan: FitPlan, unseen: Samples, seen: Samples
) -> dict[str, float]:
    """How a tuning trial is judged: the better of no search and one short, fixed search.

    It reads no search setting, so that changing one never retrains.
    """
    unseen, seen = unseen.at_most(_TRIAL_ROWS), seen.at_most(_TRIAL_ROWS)
    specs = [SearchSpec()]
    if model.h is not None:
        specs.append(candidates(Search.model_validate({"steps": _TRIAL_STEPS}), plan)[0])
    found = predict(model, unseen.inputs, specs).labels
    encoded = predict(model, seen.inputs).labels[0]
    return {
        "val_unseen": max(accuracy(labels, unseen.labels) or 0.0 for labels in found),
        "val_seen": accuracy(encoded, seen.labels) or 0.0,
    }
