"""Which holes occur: what the user's `possible` table says, or else what validation learnt.

Calibration takes all holes to be equally likely. Bayes' rule replaces that prior with another.

The combinations that cross-validation left out are cells that do occur. If the other filled cells
tell them from the real holes, the same pattern should also point to the real holes that will occur.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import combinations as pairs_of
from itertools import starmap

import numpy as np
from scipy.optimize import minimize, minimize_scalar
from scipy.special import log_expit

from recombo.core.serialization import Storable
from recombo.data.grid import combination_ids, combination_keys, find_among
from recombo.data.holes import Possible
from recombo.data.pretrained.weights import EncoderSpec
from recombo.data.schema import Schema
from recombo.methods.grid import Grid
from recombo.model.distribution import Distribution, log_sum_exp
from recombo.training.backend import Backend
from recombo.training.embedding import embed_texts

# Stored models hold weights for these features, so their definitions must not change.
_SMOOTHING = 0.1
_NAME_SHARPNESS = 8.0
_MAX_PAIR_CELLS = 1 << 24
# With fewer filled cells, a pattern among them is more likely the design of an experiment.
_MIN_FILLED = 50
_MIN_LEFT_OUT = 20
# A gain counts if it is this many standard errors above zero.
_MIN_GAIN = 2.0
_MAX_WEIGHT = 3.0
_MAX_BIAS = 20.0
_MAX_COLUMNS = 200
# Each fold's labels and cross-fitted probabilities.
OutOfFoldRows = Sequence[tuple[np.ndarray, Distribution]]
NameVectors = Callable[[], np.ndarray | None]


class FillPattern:
    """Features of a combination that are higher the more it resembles the `filled` ones.

    1. How many filled cells its levels have, as a log ratio to the average level.
    2. For each pair of its levels, how often levels with the same partners go together. This is
       the pointwise mutual information of a three-step random walk, as in collaborative filtering.
    3. With `name_vectors`, (all levels, any), the same for levels with similar names.
    """

    def __init__(
        self,
        filled: np.ndarray,
        level_counts: tuple[int, ...],
        name_vectors: np.ndarray | None = None,
    ) -> None:
        self._shares = [
            (np.bincount(column, minlength=count) + _SMOOTHING) / (len(filled) + _SMOOTHING * count)
            for column, count in zip(filled.T, level_counts, strict=True)
        ]
        neighbours = []
        if name_vectors is not None:
            by_factor = np.split(name_vectors.astype(np.float32), np.cumsum(level_counts)[:-1])
            neighbours = list(map(_neighbour_weights, by_factor))
        self._feature_count = 3 if neighbours else 2
        self._tables = {}
        cells = 0
        for first, second in pairs_of(range(len(level_counts)), 2):
            cells += level_counts[first] * level_counts[second]
            if cells > _MAX_PAIR_CELLS:
                break
            joint = np.zeros((level_counts[first], level_counts[second]), np.float32)
            np.add.at(joint, (filled[:, first], filled[:, second]), 1 / len(filled))
            row_shares, column_shares = self._shares[first][:, None], self._shares[second]
            by_row = (joint / row_shares).astype(np.float32)
            by_column = (joint / column_shares).astype(np.float32)
            ratios = [by_column @ by_row.T @ joint / row_shares / column_shares]
            if neighbours:
                of_like_rows = neighbours[first] @ by_row / column_shares
                ratios.append((of_like_rows + by_column @ neighbours[second].T / row_shares) / 2)
            self._tables[first, second] = np.log(np.dstack(ratios) + _SMOOTHING, dtype=np.float32)

    def features(self, combinations: np.ndarray) -> np.ndarray:
        """(..., features) of the (..., factors) `combinations`."""
        features = np.zeros((*combinations.shape[:-1], self._feature_count), np.float32)
        for factor, shares in enumerate(self._shares):
            features[..., 0] += np.log(shares * len(shares))[combinations[..., factor]]
        for (first, second), table in self._tables.items():
            features[..., 1:] += table[combinations[..., first], combinations[..., second]]
        return features


def _neighbour_weights(vectors: np.ndarray) -> np.ndarray:
    """(levels, levels): a softmax over the other levels, by the cosine between centred names."""
    centred = vectors - vectors.mean(0)
    unit = centred / np.linalg.norm(centred, axis=1, keepdims=True).clip(min=1e-9)
    weights = np.exp(_NAME_SHARPNESS * unit @ unit.T)
    np.fill_diagonal(weights, 0)
    return np.asarray(weights / weights.sum(1, keepdims=True).clip(min=1e-9))


@dataclass(frozen=True)
class Plausibility(Storable):
    """A log-linear prior over the holes."""

    # Of the features of `FillPattern`.
    weights: list[float]
    bias: float
    # The share of the holes that the gate, in effect, takes to occur.
    effective_share: float
    # A text encoder's features of the levels' names, if they are used.
    name_vectors: np.ndarray | None = field(default=None, repr=False)


class HolePrior:
    """Applies a model's prior over the holes of its grid. `is_gated` is true of its calibration."""

    def __init__(self, grid: Grid, plausibility: Plausibility | None, is_gated: bool) -> None:
        self._grid = grid
        self._plausibility = plausibility
        self._is_gated = is_gated
        if plausibility:
            self._pattern = FillPattern(grid.trained, grid.levels, plausibility.name_vectors)

    def log_weights(self, combinations: np.ndarray) -> np.ndarray:
        """How much likelier than calibration assumes each of the (..., factors) holes is."""
        assert self._plausibility is not None
        features = self._pattern.features(combinations)
        return np.asarray(features @ self._plausibility.weights + self._plausibility.bias)

    def apply(self, distribution: Distribution, possible: Possible | None = None) -> Distribution:
        """`possible` must include the seen combinations. It replaces the plausibility."""
        if possible:
            return self._restrict(distribution, possible)
        if self._plausibility is None:
            return distribution
        is_hole = self._grid.find_trained(distribution.combinations) < 0
        log_weights = self.log_weights(distribution.combinations) * is_hole
        if distribution.remainder is None:
            return distribution.reweighted(log_weights)
        # The unlisted holes are taken to be as plausible as the listed ones.
        is_listed = is_hole & distribution.remainder.is_listed
        mean_weight = ((np.exp(log_weights) * is_listed).sum(1) + 1) / (is_listed.sum(1) + 1)
        return distribution.reweighted(log_weights, np.log(mean_weight))

    def _restrict(self, distribution: Distribution, possible: Possible) -> Distribution:
        grid, log_gain = self._grid, 0.0
        count = possible_hole_count(grid, possible)
        if self._is_gated and count:
            # The gate gives the holes half of the prior, which the possible ones now share.
            share = self._plausibility.effective_share if self._plausibility else 1.0
            log_gain = max(0.0, float(np.log(share * grid.hole_count / count)))
        is_allowed = possible.allows(distribution.combinations)
        # Given levels that the table rules out still get an answer.
        has_answer = (is_allowed & (distribution.log_probabilities > -np.inf)).any(1, keepdims=True)
        is_hole = grid.find_trained(distribution.combinations) < 0
        log_weights = np.where(is_allowed | ~has_answer, log_gain * is_hole, -np.inf)
        return distribution.reweighted(log_weights, -np.inf)


def possible_hole_count(grid: Grid, possible: Possible) -> int:
    """`possible` must include the seen combinations."""
    seen = grid.unordered.grid_size(grid.levels) - grid.hole_count
    return possible.count(grid.levels, grid.unordered) - seen


def is_sparse(grid: Grid) -> bool:
    return grid.is_mostly_holes and len(grid.trained) >= _MIN_FILLED


def level_name_vectors(
    schema: Schema, encoder: EncoderSpec | None, backend: Backend
) -> np.ndarray | None:
    """(all levels, features): a text encoder's features of the levels' names."""
    if encoder is None:
        return None
    names = [name.replace("_", " ") for levels in schema.factors.values() for name in levels]
    return embed_texts(encoder, names, backend).astype(np.float16)


def fit_plausibility(folds: OutOfFoldRows, name_vectors: np.ndarray | None) -> Plausibility | None:
    """None unless validation shows a gain. The names are used only if they add a further one."""
    patterns = [FillPattern(d.grid.trained, d.grid.levels, name_vectors) for _, d in folds]
    parts = [_unseen_rows(*fold, pattern) for fold, pattern in zip(folds, patterns, strict=True)]
    ids = combination_ids(np.concatenate([labels for labels, _, _ in parts]))
    if len(np.unique(ids)) < _MIN_LEFT_OUT:
        return None

    def by_combination(weights: np.ndarray) -> np.ndarray:
        """Each left-out combination's mean log likelihood, given the feature weights."""
        logits = (values + features[..., : len(weights)] @ weights for _, values, features in parts)
        log_likelihoods = np.concatenate([part[:, 0] - log_sum_exp(part) for part in logits])
        return np.bincount(ids, log_likelihoods) / np.bincount(ids)

    weights = np.zeros(0)
    for count in [2] if name_vectors is None else [2, 3]:
        bounds = [(0, _MAX_WEIGHT)] * count
        fitted = minimize(lambda w: -by_combination(w).mean(), np.full(count, 0.5), bounds=bounds).x
        gains = by_combination(fitted) - by_combination(weights)
        if gains.mean() > _MIN_GAIN * gains.std() / np.sqrt(len(gains)):
            weights = fitted
    if not len(weights):
        return None
    plausible = (
        pattern.features(found.combinations)[..., : len(weights)] @ weights
        for pattern, (_, found) in zip(patterns, folds, strict=True)
    )
    share = min(1.0, float(np.exp(_fit_bias(folds, starmap(_only_left_out, folds)))))
    used_names = name_vectors if len(weights) > 2 else None
    return Plausibility(weights.tolist(), _fit_bias(folds, plausible), share, used_names)


def _unseen_rows(
    labels: np.ndarray, found: Distribution, pattern: FillPattern
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The labels of a fold's rows of holes, and their likeliest holes, with the true one first.

    The holes are given as (rows, holes) log probabilities, and as (rows, holes, features).
    """
    is_hole = found.grid.find_trained(found.combinations) < 0
    values = np.where(is_hole, found.log_probabilities, -np.inf)
    is_true = combination_keys(found.combinations) == combination_keys(labels)[:, None]
    is_true &= values > -np.inf
    rows = is_true.any(1)
    columns = np.argsort(-np.where(is_true, np.inf, values)[rows], 1)[:, :_MAX_COLUMNS]
    combinations = np.broadcast_to(found.combinations, (*values.shape, labels.shape[1]))
    holes = np.take_along_axis(combinations[rows], columns[:, :, None], 1)
    return labels[rows], np.take_along_axis(values[rows], columns, 1), pattern.features(holes)


def _only_left_out(labels: np.ndarray, found: Distribution) -> np.ndarray:
    """The log weights if a fold's left-out combinations were the only possible holes."""
    left_out = np.unique(labels[found.grid.find_trained(labels) < 0], axis=0)
    log_gain = np.log(found.grid.hole_count / max(len(left_out), 1))
    return np.where(find_among(found.combinations, left_out) >= 0, log_gain, -np.inf)


def _fit_bias(folds: OutOfFoldRows, log_weights: Iterable[np.ndarray]) -> float:
    """The further log weight for all holes that best tells seen rows from unseen ones."""
    log_odds, is_unseen = [], []
    for (labels, distribution), weights in zip(folds, log_weights, strict=True):
        combinations, values = distribution.combinations, distribution.log_probabilities
        is_hole = distribution.grid.find_trained(combinations) < 0
        holes = np.where(is_hole, values + weights, -np.inf)
        totals = [log_sum_exp(kind) for kind in (holes, np.where(is_hole, -np.inf, values))]
        log_odds.append(np.subtract(*np.clip(totals, -_MAX_BIAS, None)))
        is_unseen.append(distribution.grid.find_trained(labels) < 0)
    odds, unseen = np.concatenate(log_odds), np.concatenate(is_unseen)

    def loss(bias: float) -> float:
        sides = log_expit(odds[unseen] + bias), log_expit(-odds[~unseen] - bias)
        return -sum(float(side.mean()) for side in sides if len(side))

    return float(minimize_scalar(loss, bounds=(-_MAX_BIAS, _MAX_BIAS)).x)
