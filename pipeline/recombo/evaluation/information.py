"""How much each slot tells of each factor: the paper's conditional independence, measured.

A linear probe is fitted on half the rows and scored on the rest, so each figure is a lower bound.
"""

import warnings

import numpy as np

_FLOOR = 1e-4
# With less uncertainty than this, in nats, there is nothing left for a slot to tell.
_LEAST_UNCERTAINTY = 0.1


def slot_information(slots: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Entry [k, j] is the share of factor j's uncertainty that slot k removes; NaN if it has none.

    For j ≠ k, factor k is given. Training combinations tie the factors together, and a slot that
    holds factor k alone should not be blamed for what that implies.
    """
    count = labels.shape[1]
    shares = np.full((count, count), np.nan)
    order = np.random.default_rng(0).permutation(len(slots))
    slots, labels = slots[order], labels[order]
    for k, j in np.ndindex(count, count) if len(slots) >= 8 else ():
        known = np.ones((len(slots), 1))
        if j != k:
            known = 3.0 * (labels[:, k, None] == np.unique(labels[:, k]))
        centred = slots[:, k] - slots[:, k].mean(0)
        # One scale for the whole slot: a dimension that the norm has emptied stays empty.
        scaled = 3 * centred / (np.sqrt(np.square(centred).mean()) + 1e-9)
        before = _cross_entropy(known, labels[:, j])
        if before > _LEAST_UNCERTAINTY:
            after = _cross_entropy(np.hstack([known, scaled]), labels[:, j])
            shares[k, j] = max(0.0, 1 - after / before)
    return shares


def _cross_entropy(features: np.ndarray, levels: np.ndarray) -> float:
    from sklearn.linear_model import LogisticRegression

    half = len(levels) // 2
    if len(set(levels[:half])) < 2:
        return 0.0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        probe = LogisticRegression(C=0.3, max_iter=60).fit(features[:half], levels[:half])
    is_true = levels[half:, None] == probe.classes_
    chances = (probe.predict_proba(features[half:]) * is_true).sum(1)[is_true.any(1)]
    return float(-np.log(chances.clip(min=_FLOOR)).mean()) if len(chances) else 0.0


def own_and_others(shares: np.ndarray) -> tuple[float | None, float | None]:
    """The mean of the diagonal, and of the rest."""
    is_own = np.eye(len(shares), dtype=bool)
    own, others = (part[~np.isnan(part)] for part in (shares[is_own], shares[~is_own]))
    return (float(own.mean()) if len(own) else None, float(others.mean()) if len(others) else None)
