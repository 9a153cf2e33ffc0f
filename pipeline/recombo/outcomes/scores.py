"""The usual scores of a regression."""

import numpy as np
from scipy.stats import spearmanr


def regression_scores(truth: np.ndarray, predictions: np.ndarray) -> dict[str, float | None]:
    """R², Spearman's rank correlation, and the errors. A score that is undefined is None."""
    errors = predictions - truth
    scores: dict[str, float | None] = dict.fromkeys(["r2", "spearman", "rmse", "mae"])
    if len(truth):
        scores["rmse"] = float(np.sqrt(np.square(errors).mean()))
        scores["mae"] = float(np.abs(errors).mean())
    if len(truth) and np.ptp(truth):
        scores["r2"] = float(1 - np.square(errors).mean() / truth.var())
        if np.ptp(predictions):
            scores["spearman"] = float(spearmanr(truth, predictions).statistic)
    return scores
