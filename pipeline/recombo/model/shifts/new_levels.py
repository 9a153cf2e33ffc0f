"""Predicts rows whose subject, site or other unscored factor has a level that training lacked.

Such a level is a random effect: a draw from the factor's levels. Its mean is theirs, and the
covariance between them, and that of the interaction, are added to the noise.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, softmax

from recombo.core.serialization import Storable
from recombo.methods.grid import Grid
from recombo.model.distribution import NEW_LEVEL, NOT_GIVEN, agrees_with
from recombo.model.shifts.adaptation import Adaptation, Subgrid, log_likelihoods, log_of
from recombo.training.gaussians import whitening


@dataclass(frozen=True)
class NewLevelConfig(Storable):
    """Chosen by leaving levels out."""

    # The weight of the covariances that are added to the noise.
    scale: float = 0.3
    inverse_temperature: float = 0.1
    # The factors that were validated. Where one is not given, any row may have a new level of it.
    factors: tuple[int, ...] = ()


class NewLevelScorer:
    """Linear discriminant analysis for rows that are new in the factors that `levels` marks."""

    def __init__(self, model: Adaptation, grid: Grid, levels: np.ndarray, scale: float) -> None:
        self.subgrid = Subgrid.of(model, grid, np.where(levels == NEW_LEVEL, NEW_LEVEL, NOT_GIVEN))
        added = np.diag(model.variances) + self.subgrid.level_covariance
        self._metric = whitening(np.eye(len(added)) + scale * added)
        self._means = self.subgrid.means @ self._metric

    def __call__(self, whitened: np.ndarray) -> np.ndarray:
        """(rows, candidates) log likelihoods."""
        scores = log_likelihoods(whitened @ self._metric, self._means, np.ones(len(self._metric)))
        return np.asarray(scores + np.log(self._metric.diagonal()).sum())


class NewLevels:
    """Mixes a model's probabilities with those for a new level."""

    def __init__(self, model: Adaptation, grid: Grid, config: NewLevelConfig) -> None:
        self._model = model
        self._grid = grid
        self._config = config
        self._scorers: dict[bytes, NewLevelScorer] = {}

    def apply(
        self, log_probabilities: np.ndarray, whitened: np.ndarray, known: np.ndarray
    ) -> np.ndarray:
        """A level that is said to be new is certain. For the others, the likelihoods decide."""
        is_validated = np.isin(np.arange(known.shape[1]), self._config.factors)
        may_be_new = (known == NEW_LEVEL) | ((known == NOT_GIVEN) & is_validated)
        mixed = log_probabilities.copy()
        for is_new in np.unique(may_be_new[may_be_new.any(1)], axis=0):
            rows = (may_be_new == is_new).all(1)
            mixed[rows] = self._mix(log_probabilities[rows], whitened[rows], known[rows], is_new)
        return mixed

    def _mix(
        self,
        log_probabilities: np.ndarray,
        whitened: np.ndarray,
        known: np.ndarray,
        is_new: np.ndarray,
    ) -> np.ndarray:
        if (key := is_new.tobytes()) not in self._scorers:
            levels = np.where(is_new, NEW_LEVEL, NOT_GIVEN)
            self._scorers[key] = NewLevelScorer(self._model, self._grid, levels, self._config.scale)
        scorer, is_possible = self._scorers[key], agrees_with(self._grid, known)
        subgrid = scorer.subgrid
        scores = np.where(is_possible @ subgrid.to_columns.T > 0, scorer(whitened), -np.inf)
        # As in calibration, the holes together are as likely as the seen combinations.
        log_prior = -np.log(np.bincount(subgrid.is_seen)[subgrid.is_seen.astype(int)])
        as_new = softmax(self._config.inverse_temperature * scores + log_prior, 1)

        # A model takes a new level's row for a hole. So each kind competes with it on its own.
        old_scores = np.where(is_possible, self._model.log_likelihoods(whitened), -np.inf)
        kept = np.exp(log_probabilities) * (known != NEW_LEVEL).all(1, keepdims=True)
        for columns in (self._grid.is_seen, ~self._grid.is_seen):
            margins = old_scores[:, columns].max(1, initial=-np.inf) - scores.max(1)
            kept[:, columns] *= expit(self._config.inverse_temperature * margins)[:, None]
        moved = (1 - kept.sum(1, keepdims=True)).clip(min=0)
        return log_of(kept + moved * (as_new @ subgrid.to_columns))
