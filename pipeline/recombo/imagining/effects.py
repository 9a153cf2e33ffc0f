"""Each feature's mean change between two combinations, with an interval."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri, stdtrit

from recombo.core.journal import Arrays
from recombo.data.grid import combination_ids
from recombo.imagining.column_means import (
    CombinationGroups,
    MeanModel,
    can_show_interaction,
    distances_between_levels,
    predict_with_counts,
)
from recombo.models.additive import design_matrix

# The most means that a model stores. Combinations with more rows have priority.
_MAX_VALUES = 1 << 21
_MIN_COMBINATIONS = 300
# The Gaussian process conditions on at most this many combinations, those nearest to the query.
_MAX_CONDITIONED = 1000
_PREFIX = "observed_"


@dataclass(frozen=True)
class Effect:
    """The estimated change in each column's mean. The arrays have the shape (columns,)."""

    change: np.ndarray
    half_width: np.ndarray
    # The change if every level's effect simply adds.
    additive: np.ndarray
    # True if an unseen combination is involved, and interactions are not identifiable.
    assumes_additivity: bool


@dataclass(frozen=True)
class ObservedMeans:
    """The training rows' statistics by combination. The field names are stored keys."""

    combinations: np.ndarray  # (combinations, factors)
    counts: np.ndarray  # (combinations,)
    means: np.ndarray  # (combinations, columns)
    stds: np.ndarray  # (combinations, columns)

    @classmethod
    def of(cls, groups: CombinationGroups, means: np.ndarray, stds: np.ndarray) -> "ObservedMeans":
        order = np.argsort(-groups.counts, kind="stable")
        one_per_level = [
            order[np.unique(levels, True)[1]] for levels in groups.combinations[order].T
        ]
        limit = max(_MIN_COMBINATIONS, _MAX_VALUES // means.shape[1])
        kept = np.unique(np.concatenate([order[:limit], *one_per_level]))
        statistics = (values[kept].astype(np.float32) for values in (means, stds))
        return cls(groups.combinations[kept], groups.counts[kept], *statistics)

    def stored(self) -> Arrays:
        return {_PREFIX + name: array for name, array in vars(self).items()}

    @classmethod
    def pop_from(cls, arrays: Arrays) -> "ObservedMeans | None":
        """Takes its arrays out of `arrays`. A model of format 3 has none."""
        keys = [key for key in arrays if key.startswith(_PREFIX)]
        return cls(**{key.removeprefix(_PREFIX): arrays.pop(key) for key in keys}) if keys else None

    def effect(
        self,
        combinations: np.ndarray,
        contrast: np.ndarray,
        level_counts: tuple[int, ...],
        is_count: np.ndarray,
        coverage: float,
    ) -> Effect:
        """The sum of the means of the distinct `combinations`, each times its `contrast`.

        Seen combinations get their observed means and Welch's interval. If any is a hole, all get
        the Gaussian process's posterior. `is_count` marks the count-like columns.
        """
        shared_levels = np.max([(self.combinations == row).sum(1) for row in combinations], axis=0)
        kept = np.sort(np.argsort(-shared_levels, kind="stable")[:_MAX_CONDITIONED])
        groups = CombinationGroups(self.combinations[kept], np.arange(0), self.counts[kept])
        means, stds = self.means[kept].astype(float), self.stds[kept].astype(float).clip(min=1e-35)
        effects = groups.effects(means, level_counts)
        additive = contrast @ (design_matrix(combinations, level_counts) @ effects)

        ids = combination_ids(np.vstack([combinations, groups.combinations]))
        is_same = ids[: len(combinations), None] == ids[len(combinations) :]
        quantile = (1 + coverage) / 2
        if is_same.any(1).all():
            weights = contrast @ is_same
            variances = (np.square(weights) / groups.counts)[:, None] * np.square(stds)
            shares = variances / variances.sum(0).clip(min=1e-300)
            inverse_degrees = (np.square(shares) / (groups.counts - 1).clip(min=1)[:, None]).sum(0)
            multiple = stdtrit(1 / inverse_degrees.clip(min=1e-9), quantile)
            return Effect(weights @ means, multiple * np.sqrt(variances.sum(0)), additive, False)

        noise_std = np.sqrt(groups.counts @ np.square(stds) / groups.counts.sum())
        scale = np.sqrt(np.square(noise_std) + means.var(0))
        distances = distances_between_levels(effects / scale, level_counts)
        predictions = predict_with_counts(
            groups, means, noise_std, is_count, distances, combinations
        )
        model = MeanModel(groups, means, noise_std, distances, len(combinations))
        return Effect(
            change=contrast @ predictions,
            half_width=ndtri(quantile) * model.contrast_std(combinations, contrast),
            additive=additive,
            assumes_additivity=not can_show_interaction(groups.combinations, level_counts),
        )
