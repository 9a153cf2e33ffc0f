"""Test-time adaptation to a new recording session, or to a new subject, from unlabelled rows.

The rows of one session and one subject share a latent offset. Each of their combinations also moves
a little on its own. EM fits both, which gives a cluster of rows for each combination. A cluster may
have started from the wrong mean, so clusters are then matched to combinations, one to one at most,
by Sinkhorn's algorithm. That matching's uncertainty is shared by all the rows of a cluster.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax
from scipy.stats import gmean

from recombo.core.serialization import Storable
from recombo.methods.grid import Grid
from recombo.model.distribution import NOT_GIVEN, agrees_with
from recombo.model.shifts.adaptation import Adaptation, Subgrid, log_likelihoods, log_of
from recombo.training.gaussians import squared_distances

# A session needs this many rows, and this many for each combination that they may be of.
_MIN_ROWS, _MIN_ROWS_PER_COMBINATION = 10, 5
# The lowest values of `breadth` at which rows count as spread over the grid.
_MIN_EVENNESS, _MIN_PREDICTED_EVENNESS, _MIN_VARIANCE_RATIO = 0.8, 0.55, 0.9
# A combination's own move has this share of the variance of the noise and the interaction.
_MOVE_VARIANCE = 0.3
# The offset's prior variance in any direction, beside that between the given factors' levels.
_OFFSET_VARIANCE = 1.0
_EM_PASSES = 10
# The first passes fit the offset alone, from soft assignments.
_OFFSET_PASSES = 2
_OFFSET_TEMPERATURE = 3.0
# A cluster's mean errs in fewer directions than it has features, so the matching trusts it less.
_MATCHING_TEMPERATURE = 6.6
_SINKHORN_STEPS = 50
# The matching weighs the log of the model's mean probability, which drift can take to zero.
_MIN_VOTE = 0.02
# The log odds that a row is like the training rows, and not of an adapted session.
_TRAINING_LOG_ODDS = 3.0


@dataclass(frozen=True)
class Session(Storable):
    """The clusters of one session's rows with the same given levels."""

    levels: np.ndarray  # (factors,): one row of `known`
    means: np.ndarray  # (clusters, features), in the basis of the `Adaptation`
    variances: np.ndarray  # (clusters, features)
    matching: np.ndarray  # (clusters, candidates of the `Subgrid`): probabilities


def rows_needed(grid: Grid, levels: np.ndarray) -> int:
    """The fewest rows of a session whose given levels are `levels`."""
    count = np.prod(grid.levels, where=levels == NOT_GIVEN)
    return max(_MIN_ROWS, _MIN_ROWS_PER_COMBINATION * int(count))


def breadth(
    model: Adaptation, grid: Grid, levels: np.ndarray, whitened: np.ndarray, predicted: np.ndarray
) -> tuple[float, float, float]:
    """Three measures that are near 1 for rows that are spread evenly over the combinations.

    They are the evenness of the centred rows' nearest means, that of the unadapted model's
    `predicted` columns, and the rows' variance between the means, relative to that of even rows.
    """
    deviations, means = np.sqrt(1 + model.variances), Subgrid.of(model, grid, levels).means
    rows, means = ((values - values.mean(0)) / deviations for values in (whitened, means))
    _, singular_values, axes = np.linalg.svd(means, full_matrices=False)
    variances = np.square(singular_values) / len(means)
    is_kept = variances >= min(0.5, variances[0])
    ratio = gmean((rows @ axes[is_kept].T).var(0) / (1 + variances[is_kept]))

    def evenness(labels: np.ndarray) -> float:
        """The inverse Simpson index, as a share of the combinations."""
        counts = np.bincount(labels)
        return 1 / max(len(means) * int(counts @ (counts - 1)) / (len(rows) * (len(rows) - 1)), 1)

    return evenness(squared_distances(rows, means).argmin(1)), evenness(predicted), float(ratio)


def is_broad(evenness: float, predicted_evenness: float, variance_ratio: float) -> bool:
    """An offset of a few clusters would turn them into other combinations just as well.

    Noise alone spreads centred rows over the means, so one of the other measures must agree.
    """
    is_confirmed = (
        predicted_evenness >= _MIN_PREDICTED_EVENNESS or variance_ratio >= _MIN_VARIANCE_RATIO
    )
    return evenness >= _MIN_EVENNESS and is_confirmed


def fit_session(
    model: Adaptation, grid: Grid, levels: np.ndarray, whitened: np.ndarray, unadapted: np.ndarray
) -> Session:
    """Fits the offset and the clusters of (rows, features) `whitened`, which all have `levels`.

    `unadapted` is the model's (rows, combinations) probabilities, which the matching also weighs.
    """
    subgrid = Subgrid.of(model, grid, levels)
    prior_means, moves = subgrid.means, _move_variances(model, subgrid)
    width = whitened.shape[1]
    offset_covariance = subgrid.level_covariance + _OFFSET_VARIANCE * np.eye(width)
    offset_precision = np.linalg.inv(offset_covariance)
    means, variances = prior_means, 1 + moves
    for index in range(_EM_PASSES):
        temperature = _OFFSET_TEMPERATURE if index <= _OFFSET_PASSES else 1
        responsibilities = softmax(log_likelihoods(whitened, means, variances) / temperature, 1)
        counts = responsibilities.sum(0)[:, None]
        residuals = responsibilities.T @ whitened - counts * prior_means
        weights = 1 / (1 + moves * counts)
        precision = offset_precision + np.diag((counts * weights).sum(0))
        offset = np.linalg.solve(precision, (residuals * weights).sum(0))
        means = prior_means + offset
        if index >= _OFFSET_PASSES:
            means += moves * weights * (residuals - counts * offset)
            variances = 1 + moves * weights
    responsibilities = softmax(log_likelihoods(whitened, means, variances), 1)
    counts = responsibilities.sum(0)
    # An empty cluster keeps its own mean.
    centres = (responsibilities.T @ whitened + 1e-3 * means) / (counts[:, None] + 1e-3)
    votes = responsibilities.T @ (unadapted @ (subgrid.to_columns > 0).T) / (counts[:, None] + 1e-3)

    matching = _match(centres, counts, prior_means + offset, moves, np.log(votes + _MIN_VOTE))
    return Session(levels, *(array.astype(np.float32) for array in (means, variances, matching)))


def _move_variances(model: Adaptation, subgrid: Subgrid) -> np.ndarray:
    return np.asarray(subgrid.variances + _MOVE_VARIANCE * (1 + model.variances))


def _match(
    centres: np.ndarray,
    counts: np.ndarray,
    means: np.ndarray,
    moves: np.ndarray,
    log_prior: np.ndarray,
) -> np.ndarray:
    """(clusters, candidates) probabilities. No candidate gets more than one cluster's worth."""
    typical_count = np.median(counts[counts >= min(0.5, counts.max())])
    scores = log_likelihoods(centres, means, moves + 1 / typical_count) / _MATCHING_TEMPERATURE
    scores += log_prior
    sizes = np.minimum(counts / typical_count, 1)
    penalties = np.zeros(len(means))
    for _ in range(_SINKHORN_STEPS):
        claims = sizes @ softmax(scores + penalties, 1)
        penalties = np.minimum(penalties - np.log(claims + 1e-9), 0)
    return np.asarray(softmax(scores + penalties, 1))


class SessionMixture:
    """Predicts a row by the sessions or by the model, whichever explains it better.

    So rows like those of training keep their predictions, whatever the model was adapted to.
    """

    def __init__(self, model: Adaptation, grid: Grid, sessions: Sequence[Session]) -> None:
        self._model = model
        self._grid = grid
        self._sessions = [(s, Subgrid.of(model, grid, s.levels)) for s in sessions]

    def apply(
        self, log_probabilities: np.ndarray, whitened: np.ndarray, known: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The mixed log probabilities, and each row's probability of being of any session."""
        is_possible = agrees_with(self._grid, known)
        unmoved = self._model.log_likelihoods(whitened).max(1, where=is_possible, initial=-np.inf)
        scores = []
        for session, subgrid in self._sessions:
            is_open = (known == NOT_GIVEN) | (session.levels == NOT_GIVEN)
            applies = (is_open | (known == session.levels)).all(1)
            moved = log_likelihoods(whitened, session.means, session.variances)
            scores.append(np.where(applies[:, None], moved, -np.inf))
            # A session gets no credit for its wider variances alone.
            variances = 1 + _move_variances(self._model, subgrid)
            widened = log_likelihoods(whitened, subgrid.means, variances).max(1)
            unmoved = np.where(applies, np.maximum(unmoved, widened), unmoved)
        weights = softmax(np.column_stack([unmoved + _TRAINING_LOG_ODDS, *scores]), 1)
        edges = np.cumsum([1, *(len(session.means) for session, _ in self._sessions)])
        model_weights, *cluster_weights = np.split(weights, edges[:-1], 1)
        probabilities = model_weights * np.exp(log_probabilities)
        for (session, subgrid), clusters in zip(self._sessions, cluster_weights, strict=True):
            probabilities += clusters @ session.matching @ subgrid.to_columns
        return log_of(probabilities), 1 - model_weights[:, 0]
