"""The two regressions of a calibration: the members' weights, and the gate."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_expit

# Added to a probability in the loss, so that a mislabelled row has a bounded cost.
_PROBABILITY_FLOOR = 2e-3
# Below this, exp is slow and its result negligible.
_MIN_LOGIT = -100.0
_GATE_PENALTY = 0.2


def fit_member_weights(
    values: np.ndarray,
    targets: np.ndarray,
    is_allowed: np.ndarray,
    row_weights: np.ndarray,
    blocks: list[slice],
) -> np.ndarray:
    """The members' positive weights that maximise the likelihood of the true combinations.

    `values` is (rows, columns, members), and `targets` (rows, blocks). The softmax of a row runs
    over the columns that `is_allowed` marks.
    """
    row_weights = row_weights / row_weights.sum()
    rows, members = np.arange(len(values)), values.shape[2]
    by_member = np.ascontiguousarray(np.moveaxis(values, 2, 0), float).reshape(members, -1)
    mask = np.where(is_allowed, 0, -np.inf)
    # This keeps the weights finite where validation makes no mistake.
    penalty = 0.05 / len(values)

    def loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        loss = penalty * weights @ weights
        # The logits become their own gradient, in place.
        logits = np.dot(weights, by_member).reshape(mask.shape)
        logits += mask
        for block, target in zip(blocks, targets.T, strict=True):
            part, true_column = logits[:, block], (rows, target - block.start)
            part -= part.max(1, keepdims=True)
            np.exp(part.clip(min=_MIN_LOGIT, out=part), out=part)
            totals = part.sum(1)
            true_probability = part[true_column] / totals
            floored = true_probability + _PROBABILITY_FLOOR
            loss -= row_weights @ np.log(floored)
            part[true_column] -= totals
            part *= (row_weights * true_probability / floored / totals)[:, None]
        return loss, 2 * penalty * weights + by_member @ logits.ravel()

    start, bounds = np.full(members, 0.5 / members), [(1e-3, None)] * members
    return minimize(loss_and_gradient, start, jac=True, bounds=bounds, options={"maxiter": 30}).x


def fit_gate(inputs: np.ndarray, is_seen: np.ndarray, row_weights: np.ndarray) -> list[float]:
    """L2-penalised logistic regression. No slope is negative, so odd folds cannot flip a sign."""
    mean, deviation = inputs.mean(0), inputs.std(0) + 1e-9
    design = np.column_stack([(inputs - mean) / deviation, np.ones(len(inputs))])
    signs = np.where(is_seen, 1, -1)

    def loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        margins = signs * (design @ weights)
        loss = _GATE_PENALTY / 2 * weights @ weights - row_weights @ log_expit(margins)
        return loss, _GATE_PENALTY * weights - (row_weights * signs * expit(-margins)) @ design

    bounds = [*[(0, None)] * len(mean), (None, None)]
    weights = minimize(loss_and_gradient, np.zeros(len(bounds)), jac=True, bounds=bounds).x
    slopes = weights[:-1] / deviation
    return [*slopes.tolist(), float(weights[-1] - mean @ slopes)]
