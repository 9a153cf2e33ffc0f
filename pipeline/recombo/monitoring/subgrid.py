"""The combinations that a row can be of, when some of its levels are given or are new."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from recombo.decision.known import NEW_LEVEL, NOT_GIVEN, agrees_with
from recombo.methods.grid import Grid
from recombo.monitoring.adaptation import Adaptation


@dataclass(frozen=True)
class Subgrid:
    """Gaussians in the basis of an `Adaptation`. A new level gets the mean over the levels."""

    # (candidates, features)
    means: np.ndarray
    # (candidates, features): the variance of the interaction, or 0 if the mean was measured.
    variances: np.ndarray
    # (features, features): the covariance between the levels of the given and the new factors.
    level_covariance: np.ndarray
    # (candidates, columns of the grid): spreads each candidate's probability over its columns.
    to_columns: sparse.csr_array
    # (candidates,): whether training had the candidate with any level of the new factors.
    is_seen: np.ndarray

    @classmethod
    def of(cls, model: Adaptation, grid: Grid, levels: np.ndarray) -> "Subgrid":
        """`levels` is one row of `known`."""
        columns = np.flatnonzero(agrees_with(grid, levels[None])[0])
        old_levels = np.where(levels == NEW_LEVEL, 0, grid.combinations[columns])
        candidates = np.unique(old_levels, axis=0, return_inverse=True)[1].ravel()

        def averaging(weights: np.ndarray) -> sparse.csr_array:
            shares = weights / np.bincount(candidates, weights)[candidates]
            shape = (candidates.max() + 1, len(grid.combinations))
            return sparse.csr_array((shares, (candidates, columns)), shape)

        is_seen = np.bincount(candidates, grid.is_seen[columns]) > 0
        is_measured = is_seen & (levels != NEW_LEVEL).all()
        covariance = np.zeros((model.means.shape[1],) * 2)
        for factor in np.flatnonzero(levels != NOT_GIVEN):
            by_level = np.moveaxis(model.means.reshape(*grid.levels, -1), factor, 0)
            effects = by_level.reshape(len(by_level), -1, len(covariance)).mean(1)
            effects -= effects.mean(0)
            covariance += effects.T @ effects / max(len(effects) - 1, 1)
        return cls(
            means=averaging(np.ones(len(columns))) @ model.means,
            variances=np.outer(~is_measured, model.variances),
            level_covariance=covariance,
            # Seen columns come first, so that the share of unseen rows says nothing of a new level.
            to_columns=averaging((grid.is_seen[columns] | ~is_seen[candidates]).astype(float)),
            is_seen=is_seen,
        )
