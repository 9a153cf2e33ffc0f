"""Scores a tuning trial on the validation rows, by `tune.metric`."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from recombo.core.errors import RecomboError
from recombo.data.grid import combination_ids, combinations_of
from recombo.data.schema import Samples, Schema
from recombo.data.splitting.folds import HoldoutSplit
from recombo.methods.base import TrainingSet
from recombo.methods.grid import Grid
from recombo.methods.networks import Slots
from recombo.methods.scores import Scores
from recombo.model.calibration import softmax_of
from recombo.model.distribution import keep_factors
from recombo.steps.trade_off import seen_unseen_area
from recombo.training.batches import Examples
from recombo.training.finetuning.loop import FinetuneTrainer, LabelledRows
from recombo.training.loop import Trainer
from recombo.training.search import local_searcher
from recombo.training.search_tuning import balanced_accuracy, trial_searches
from recombo.training.targets import TARGETS

_RESAMPLES = 200


@dataclass(frozen=True)
class RowScores:
    """How a fit did on each validation row. Every array is (rows,)."""

    metric: str
    # 1 is perfect.
    scores: np.ndarray
    is_seen: np.ndarray
    combinations: np.ndarray
    # The best unseen combination's score minus the best seen one's.
    margins: np.ndarray
    # Whether the prediction is right when it is known if the row's combination is seen or unseen.
    is_right_in_kind: np.ndarray

    def summary(self, rows: Any = slice(None)) -> dict[str, float]:
        scores, is_seen = self.scores[rows], self.is_seen[rows]
        unseen, seen = (float(scores[m].mean()) if m.any() else None for m in (~is_seen, is_seen))
        score = balanced_accuracy(unseen, None if self.metric == "unseen" else seen)
        if self.metric == "area" and None not in (unseen, seen):
            arrays = self.margins[rows], self.is_right_in_kind[rows]
            score = seen_unseen_area(*(array[m] for m in (is_seen, ~is_seen) for array in arrays))
        elif self.metric == "worst_combination" and unseen is not None:
            holes = np.unique(self.combinations[rows][~is_seen], return_inverse=True)[1]
            score = float((np.bincount(holes, scores[~is_seen]) / np.bincount(holes)).min())
        return {"val_unseen": unseen or 0.0, "val_seen": seen or 0.0, "score": score}

    def resampled(self) -> list[float]:
        """Returns the score on each bootstrap resample. A fixed seed pairs them across trials.

        Errors within a combination are correlated, so this is a Bayesian cluster bootstrap.
        """
        random, scores = np.random.default_rng(0), []
        kinds = [np.flatnonzero(mask) for mask in (~self.is_seen, self.is_seen) if mask.any()]
        for _ in range(_RESAMPLES):
            weights = random.exponential(size=self.combinations.max() + 1)[self.combinations]
            rows = [random.choice(k, len(k), p=weights[k] / weights[k].sum()) for k in kinds]
            scores.append(self.summary(np.concatenate(rows))["score"])
        return scores


def score_labels(
    metric: str, scores: Scores, grid: Grid, labels: np.ndarray, is_gated: bool
) -> RowScores:
    """With `is_gated`, approximates calibration by the best bias on unseen combinations' scores."""
    distribution = softmax_of(scores, grid, keep_factors(labels, grid.known_factors))
    best_seen, best_hole, margins = distribution.best_seen_and_hole()
    is_seen = grid.has_seen(labels)
    is_right = grid.is_correct(np.where(is_seen[:, None], best_seen, best_hole), labels)
    threshold = 0.0
    if is_gated:
        # The change in balanced accuracy when each row is classified as seen instead of unseen.
        gains = is_right * np.where(is_seen, 1, -1) / np.bincount(is_seen)[is_seen.astype(int)]
        order = margins.argsort(kind="stable")
        threshold = np.r_[-np.inf, margins[order]][np.r_[0, gains[order].cumsum()].argmax()]
    is_correct = is_right & ((margins <= threshold) == is_seen)
    combinations = combination_ids(labels[:, : len(grid.crossed.levels)])
    return RowScores(metric, is_correct, is_seen, combinations, margins, is_right)


@dataclass(frozen=True)
class NetworkValidation:
    """Scores a network with the better of no search and one fixed search.

    It reads no search setting, so that changing one never retrains.
    """

    metric: str
    split: HoldoutSplit
    is_gated: bool

    def __call__(self, fit: Trainer) -> RowScores:
        unseen, seen = self.split.validation_parts()
        rows, results = Samples.concatenate([unseen, seen]), list[RowScores]()
        is_seen = np.arange(len(rows)) >= len(unseen)
        slots = Slots(fit.plan, weights=fit.weights()).with_memory(TrainingSet(self.split.train))
        for search in trial_searches(fit.plan):
            searched = replace(slots, search=search)
            try:
                results.append(self._score(searched, rows, is_seen, str(fit.model.device)))
            except RecomboError:
                # A gradient search may diverge, and is then skipped. The first has no gradients.
                if not results:
                    raise
        return max(results, key=lambda result: result.summary()["score"])

    def _score(self, fit: Slots, rows: Samples, is_seen: np.ndarray, device: str) -> RowScores:
        model = fit.config.model
        if (target := TARGETS[model.target]).uses_labels:
            grid = Grid.of(self.split.train)
            scores = fit.scorer(grid, device, "fp32")(rows.inputs)
            return score_labels(self.metric, scores, grid, rows.labels, self.is_gated)
        examples = Examples.from_samples(rows, model.target)
        searcher = local_searcher(model, fit.weights, "fp32", device)
        results = searcher(examples.inputs, [fit.search], target.scores_errors)
        (values,) = target.validation_scores(results, model, examples)
        # This target uses no labels, so all the rows count as one combination.
        return RowScores(self.metric, values, is_seen, np.zeros(len(rows), int), values, values)


@dataclass(frozen=True)
class EncoderValidation:
    """Scores a fine-tuned encoder and its head, on rows of both unseen and seen combinations."""

    metric: str
    train: LabelledRows
    rows: LabelledRows
    schema: Schema

    def __call__(self, fit: FinetuneTrainer) -> RowScores:
        grid = Grid.of_schema(self.schema, combinations_of(self.train.labels))
        scores = Scores(grid.from_level_logits(fit.level_logits(self.rows)))
        return score_labels(self.metric, scores, grid, self.rows.labels, is_gated=True)
