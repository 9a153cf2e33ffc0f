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
    """How new levels are predicted. The defaults apply where none could be left out."""

    # The weight of the covariances that are added to the noise.
    scale: float = 0.3
    inverse_temperature: float = 0.1
    # The factors that were validated. Where one is not given, any row may have a new level of it.
    factors: tuple[int, ...] = ()


def new_level_scores(
    model: Adaptation, grid: Grid, scale: float, whitened: np.ndarray, is_new: np.ndarray
) -> tuple[Subgrid, np.ndarray]:
    """Linear discriminant analysis for rows that are new in the factors that `is_new` marks.

    Returns the candidates, and their (rows, candidates) log likelihoods.
    """
    subgrid = Subgrid.of(model, grid, np.where(is_new, NEW_LEVEL, NOT_GIVEN))
    added = np.diag(model.variances) + subgrid.level_covariance
    metric = whitening(np.eye(len(added)) + scale * added)
    scores = log_likelihoods(whitened @ metric, subgrid.means @ metric, np.ones(len(metric)))
    return subgrid, scores + np.log(metric.diagonal()).sum()


def allow_for_new_levels(
    model: Adaptation,
    grid: Grid,
    config: NewLevelConfig,
    log_probabilities: np.ndarray,
    whitened: np.ndarray,
    known: np.ndarray,
) -> np.ndarray:
    """Mixes a model's log probabilities with those for a new level.

    A level that is said to be new is certain. For the others, the likelihoods decide.
    """
    is_validated = np.isin(np.arange(known.shape[1]), config.factors)
    may_be_new = (known == NEW_LEVEL) | ((known == NOT_GIVEN) & is_validated)
    mixed = log_probabilities.copy()
    for is_new in np.unique(may_be_new[may_be_new.any(1)], axis=0):
        rows = (may_be_new == is_new).all(1)
        subgrid, scores = new_level_scores(model, grid, config.scale, whitened[rows], is_new)
        is_possible = agrees_with(grid, known[rows])
        scores = np.where(is_possible @ subgrid.to_columns.T > 0, scores, -np.inf)
        # As in calibration, the holes together are as likely as the seen combinations.
        log_prior = -np.log(np.bincount(subgrid.is_seen)[subgrid.is_seen.astype(int)])
        as_new = softmax(config.inverse_temperature * scores + log_prior, 1)

        # A model takes a new level's row for a hole. So each kind competes with it on its own.
        old_scores = np.where(is_possible, model.log_likelihoods(whitened[rows]), -np.inf)
        kept = np.exp(mixed[rows]) * (known[rows] != NEW_LEVEL).all(1, keepdims=True)
        for columns in (grid.is_seen, ~grid.is_seen):
            margins = old_scores[:, columns].max(1, initial=-np.inf) - scores.max(1)
            kept[:, columns] *= expit(config.inverse_temperature * margins)[:, None]
        moved = (1 - kept.sum(1, keepdims=True)).clip(min=0)
        mixed[rows] = log_of(kept + moved * (as_new @ subgrid.to_columns))
    return mixed
