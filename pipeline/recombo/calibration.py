"""Chooses the latent search's objective, weight and steps on validation rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from recombo.config.settings import Search
from recombo.data.schema import Samples
from recombo.metrics import accuracy
from recombo.models.slot_model import SlotModel
from recombo.search import Answers, SearchSpec, predict
from recombo.training.plan import FitPlan

STEP_CANDIDATES = (0, 2, 5, 10, 25)
# A search may cost this much accuracy on seen combinations, against g(X) alone.
SEEN_TOLERANCE = 0.02
UNSEEN_ROWS, SEEN_ROWS = 1250, 1000
_TRIAL_ROWS, _TRIAL_STEPS = 1000, 8

Searcher = Callable[[np.ndarray, SearchSpec, Sequence[int]], Answers]


@dataclass(frozen=True)
class Scored:
    spec: SearchSpec
    unseen: float
    seen: float | None


def candidates(settings: Search, plan: FitPlan) -> list[SearchSpec]:
    """The objectives and weights to try. The first is the default."""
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
    return [
        SearchSpec(0, objective, weight, plan.loss.reconstruction_weight, settings.learning_rate)
        for objective in objectives
        for weight in (weights[objective] if settings.weight == "auto" else [settings.weight])
    ]


def unvalidated(settings: Search, plan: FitPlan) -> SearchSpec:
    """With nothing to choose on, there is no search unless the settings give its steps."""
    if plan.model.composition is None or settings.steps in ("auto", 0):
        return SearchSpec()
    return replace(candidates(settings, plan)[0], steps=int(settings.steps))


def calibrate(
    search: Searcher, settings: Search, plan: FitPlan, unseen: Samples, seen: Samples
) -> tuple[SearchSpec, list[Scored]]:
    """`search` must run a model that was trained without the validation combinations."""
    stops = STEP_CANDIDATES if settings.steps == "auto" else (0, settings.steps)
    unseen, seen = unseen.at_most(UNSEEN_ROWS), seen.at_most(SEEN_ROWS)
    inputs = np.concatenate([unseen.inputs, seen.inputs])
    scores = [
        Scored(
            replace(spec, steps=stop),
            accuracy(labels[: len(unseen)], unseen.labels) or 0.0,
            accuracy(labels[len(unseen) :], seen.labels),
        )
        for spec in candidates(settings, plan)
        for stop, labels in zip(stops, search(inputs, spec, stops).labels, strict=True)
    ]
    # The paper's recipe owes nearly all of its gain to the search, and pays for it on seen rows.
    has_additions = plan.loss.replay or plan.loss.seen_softmax or plan.model.prior_scale
    penalty = (
        (5.0 if has_additions else 0.4)
        if settings.seen_penalty == "auto"
        else settings.seen_penalty
    )
    return choose(scores, penalty, may_skip=settings.steps == "auto"), scores


def choose(scores: list[Scored], seen_penalty: float, may_skip: bool) -> SearchSpec:
    """The best on unseen combinations; among equals, the fewest steps. scores[0] has no steps.

    Each point lost on seen combinations beyond the tolerance counts `seen_penalty` times.
    """

    def merit(score: Scored) -> tuple[float, int]:
        lost = (scores[0].seen or 0.0) - (score.seen or 0.0)
        return score.unseen - seen_penalty * max(0.0, lost - SEEN_TOLERANCE), -score.spec.steps

    return max((score for score in scores if may_skip or score.spec.steps), key=merit).spec


def trial_scores(
    model: SlotModel, plan: FitPlan, unseen: Samples, seen: Samples
) -> dict[str, float]:
    """How a tuning trial is judged: the better of no search and one short, fixed search.

    It reads no search setting, so that changing one never retrains.
    """
    unseen, seen = unseen.at_most(_TRIAL_ROWS), seen.at_most(_TRIAL_ROWS)
    spec, stops = SearchSpec(), [0]
    if model.h is not None:
        spec, stops = candidates(Search.model_validate({}), plan)[0], [0, _TRIAL_STEPS]
    found = predict(model, unseen.inputs, spec, stops).labels
    encoded = predict(model, seen.inputs, SearchSpec()).labels[0]
    return {
        "val_unseen": max(accuracy(labels, unseen.labels) or 0.0 for labels in found),
        "val_seen": accuracy(encoded, seen.labels) or 0.0,
    }
