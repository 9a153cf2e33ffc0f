"""Chooses a batch of combinations to measure, by batch Bayesian optimization.

Each pick has the highest upper confidence bound. The picks before it count as measured, which
lowers the uncertainty around them (GP-BUCB; Desautels et al. 2014), and those that share its
levels add a penalty.
"""

import math
from dataclasses import dataclass

import numpy as np

from recombo.core.serialization import Storable
from recombo.data.design import Design
from recombo.data.grid import combination_ids, is_among
from recombo.data.holes import Possible
from recombo.model.outcomes import ResponseSurface, in_blocks

# A larger grid is sampled.
_MAX_ENUMERATED = 250_000
_SAMPLE_SIZE = 50_000
MAX_SUGGESTIONS = 1000
# The ensemble scores at most this many promising candidates, and this many random ones.
_PROMISING_CANDIDATES = 6000
_RANDOM_CANDIDATES = 3000
# The batch is chosen from this many candidates with the highest upper confidence bounds.
_SHORTLIST_SIZE = 2000
# The coverage of a Gaussian's mean ± one standard deviation.
_ONE_STD_COVERAGE = 0.6827
# The penalty for an earlier pick that has all the same levels, in standard deviations.
_OVERLAP_PENALTY = 0.5


@dataclass(frozen=True)
class Unmeasured(Storable):
    """Possible combinations that were not measured, each once, as (rows, factors) `labels`."""

    labels: np.ndarray
    # False if they are only a sample.
    is_complete: bool


def unmeasured_combinations(
    design: Design,
    measured: np.ndarray,
    possible: Possible | None,
    near: np.ndarray | None = None,
) -> Unmeasured:
    """Lists the possible combinations that are not in `measured`.

    On a huge grid, it lists only a random sample and the neighbours of the rows of `near`.
    """
    listed = possible.factors if possible else ()
    free = [factor for factor in range(len(design.level_counts)) if factor not in listed]
    shape = [len(possible.combinations) if possible else 1, *np.take(design.level_counts, free)]
    is_complete = math.prod(map(int, shape)) <= max(_MAX_ENUMERATED, shape[0])
    if is_complete:
        indices = np.indices(shape).reshape(len(shape), -1).T
    else:
        indices = np.random.default_rng(0).integers(shape, size=(_SAMPLE_SIZE, len(shape)))
    labels = np.empty((len(indices), len(design.level_counts)), np.int64)
    labels[:, free] = indices[:, 1:]
    if possible:
        labels[:, listed] = possible.combinations[indices[:, 0]]
    if not is_complete and near is not None:
        labels = np.vstack([labels, _neighbours(design, near)])
    labels = design.schema.unordered.canonical(labels)
    labels = labels[is_possible(design, labels, possible) & ~is_among(labels, measured)]
    return Unmeasured(labels[np.unique(combination_ids(labels), True)[1]], is_complete)


def is_possible(design: Design, labels: np.ndarray, possible: Possible | None) -> np.ndarray:
    """A mask over canonical `labels`. A + A is possible if the table or else the data has it."""
    unordered = design.schema.unordered
    mask = possible.allows(labels) if possible else np.ones(len(labels), bool)
    is_listed = possible and set(unordered.factors) <= set(possible.factors)
    return mask if is_listed else mask & unordered.is_valid(labels)


def _neighbours(design: Design, labels: np.ndarray) -> np.ndarray:
    """The combinations that differ from a row of `labels` in at most one factor."""
    parts = []
    for factor, count in enumerate(design.level_counts):
        changed = labels.repeat(count, axis=0)
        changed[:, factor] = np.tile(np.arange(count), len(labels))
        parts.append(changed)
    return np.vstack(parts)


def choose_batch(
    model: ResponseSurface, candidates: np.ndarray, count: int, sign: int, explore: float
) -> np.ndarray:
    """Up to `count` rows of `candidates`. `sign` is 1 to maximise, and -1 to minimise.

    `explore` multiplies the standard deviation and the penalty, so 0 takes the best predictions.
    """
    candidates = _screen(model, candidates, sign)
    centres, stds = model.centres_and_half_widths(candidates, _ONE_STD_COVERAGE)
    means = sign * centres
    if not model.fit.scale:
        # Every result so far is equal, so only the distance from those runs tells candidates apart.
        stds = in_blocks(model.posterior.std, candidates)
    # A random order breaks ties, which are common among levels that were never measured.
    order = np.random.default_rng(0).permutation(len(candidates))
    order = order[np.argsort(-(means + explore * stds)[order], kind="stable")][:_SHORTLIST_SIZE]
    candidates, means, stds = candidates[order], means[order], stds[order]

    covariance = model.posterior.covariance(candidates)
    noise = model.posterior.noise_variance
    variances = covariance.diagonal() + noise
    remaining, penalties = variances.copy(), np.zeros(len(candidates))
    # A pivoted Cholesky factor of the posterior covariance, with a column for each pick.
    explained = np.zeros((len(candidates), min(count, len(candidates))))
    picks: list[int] = []
    for step in range(explained.shape[1]):
        bonus = np.sqrt(remaining.clip(min=0) / variances) * stds - penalties
        scores = means + explore * bonus
        scores[picks] = -np.inf
        pick = int(scores.argmax())
        picks.append(pick)
        residual_covariance = covariance[pick] - explained @ explained[pick]
        explained[:, step] = residual_covariance / np.sqrt(max(remaining[pick], noise))
        remaining -= np.square(explained[:, step])
        overlap = _shared_levels(model.design, candidates, candidates[pick])
        penalties += _OVERLAP_PENALTY * stds.mean() * np.square(overlap)
    return candidates[picks]


def _screen(model: ResponseSurface, candidates: np.ndarray, sign: int) -> np.ndarray:
    """Keeps the candidates with the best Gaussian process means, and a random sample of the rest.

    Those means are cheap to compute. The sample includes uncertain candidates, for exploration.
    """
    if len(candidates) <= _PROMISING_CANDIDATES + _RANDOM_CANDIDATES:
        return candidates
    order = np.argsort(-sign * in_blocks(model.posterior.mean, candidates))
    best, rest = np.split(order, [_PROMISING_CANDIDATES])
    sample = np.random.default_rng(0).choice(rest, _RANDOM_CANDIDATES, replace=False)
    return candidates[np.append(best, sample)]


def _shared_levels(design: Design, labels: np.ndarray, combination: np.ndarray) -> np.ndarray:
    """(rows,): the share of the factors in which each row has the level of `combination`."""
    shares = [(labels == combination[order]).mean(1) for order in design.factor_orders]
    return np.asarray(np.max(shares, axis=0))
