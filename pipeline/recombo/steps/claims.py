"""The paper's claims about slots, measured on the final model and on each tuning trial.

Conditional independence is tested by the mutual information between slots and factors. A linear
probe is fitted on half the rows and scored on the rest, so each figure is a lower bound.
"""

import warnings
from typing import Any

import numpy as np
import torch

from recombo.data.schema import Samples
from recombo.data.splitting.folds import HoldoutSplit
from recombo.data.study import Study
from recombo.methods.networks import Slots
from recombo.nn.model import EntropyRegularizer
from recombo.training.targets import best_slots

_MIN_ROWS = 8
_MIN_PROBABILITY = 1e-4
# In nats. A factor with less entropy than this leaves nothing for a slot to explain.
_MIN_ENTROPY = 0.1
# The number of probes is the square of the number of factors.
MAX_PROBED_FACTORS = 6
_MAX_ROWS = 1600
_ENTROPY_ABLATIONS = ("no_entropy", "no_norm", "no_noise")


def slot_information(slots: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Estimate the fraction of each factor's entropy that each slot explains.

    `slots` is (rows, factors, slot_size) and `labels` is (rows, factors). Entry [k, j] of the
    result is for slot k and factor j. It is NaN if there is no entropy to explain, or too few rows.

    For j ≠ k, the estimate is conditional on factor k. Factors are correlated in the training
    combinations, so even a slot that encodes only factor k would otherwise predict factor j.
    """
    n_factors = labels.shape[1]
    fractions = np.full((n_factors, n_factors), np.nan)
    if len(slots) < _MIN_ROWS:
        return fractions
    order = np.random.default_rng(0).permutation(len(slots))
    slots, labels = slots[order], labels[order]
    for k, j in np.ndindex(n_factors, n_factors):
        if j == k:
            covariates = np.ones((len(slots), 1))
        else:
            covariates = 3.0 * (labels[:, k, None] == np.unique(labels[:, k]))
        centred = slots[:, k] - slots[:, k].mean(0)
        # Use one scale for the whole slot, so that a dimension which the norm penalty has
        # shrunk to zero is not amplified again.
        scaled = 3 * centred / (np.sqrt(np.square(centred).mean()) + 1e-9)
        loss_without_slot = _probe_cross_entropy(covariates, labels[:, j])
        if loss_without_slot > _MIN_ENTROPY:
            loss_with_slot = _probe_cross_entropy(np.hstack([covariates, scaled]), labels[:, j])
            fractions[k, j] = max(0.0, 1 - loss_with_slot / loss_without_slot)
    return fractions


def _probe_cross_entropy(features: np.ndarray, labels: np.ndarray) -> float:
    """Fit a logistic regression on the first half of the rows, and return its loss on the rest."""
    from sklearn.linear_model import LogisticRegression

    half = len(labels) // 2
    if len(set(labels[:half])) < 2:
        return 0.0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        probe = LogisticRegression(C=0.3, max_iter=60).fit(features[:half], labels[:half])
    one_hot = labels[half:, None] == probe.classes_
    # Skip rows of a class that the probe never saw.
    likelihoods = (probe.predict_proba(features[half:]) * one_hot).sum(1)[one_hot.any(1)]
    if not len(likelihoods):
        return 0.0
    return float(-np.log(likelihoods.clip(min=_MIN_PROBABILITY)).mean())


def diagonal_and_off_diagonal_means(matrix: np.ndarray) -> tuple[float | None, float | None]:
    """Return the means of the diagonal and off-diagonal entries. Each is None if all are NaN."""
    is_diagonal = np.eye(len(matrix), dtype=bool)
    return _nan_mean(matrix[is_diagonal]), _nan_mean(matrix[~is_diagonal])


def _nan_mean(values: np.ndarray) -> float | None:
    values = values[~np.isnan(values)]
    return float(values.mean()) if len(values) else None


def measure_information(fit: Slots, rows: Samples, with_noise: bool = False) -> np.ndarray:
    """(slots, factors): `slot_information` of g's slots, with or without the training noise."""
    model, rows = fit.network(), rows.subsample(_MAX_ROWS)
    slots = model.encode_stored(rows.inputs)
    # Without labels in training, any slot may have learnt any factor.
    if not model.target.uses_labels:
        slots = slots[:, best_slots(slots, torch.tensor(rows.labels))]
    if with_noise:
        noise = torch.randn(slots.shape, generator=torch.Generator().manual_seed(0))
        slots = EntropyRegularizer(fit.config.loss.alpha, 0)(slots, noise)
    return slot_information(
        slots[:, :MAX_PROBED_FACTORS].numpy(), rows.labels[:, :MAX_PROBED_FACTORS]
    )


def measure_ablations(study: Study, rows: Samples) -> list[dict[str, Any]]:
    """The final model beside its ablations of λ and α. Empty if it has none."""
    names = [name for name in study.settings.ablations if name in _ENTROPY_ABLATIONS]
    results = []
    for name in ["model", *names] if names else []:
        fit = study.load(f"train/0/{name}")
        weights = {"lambda": fit.config.loss.norm_weight, "alpha": fit.config.loss.alpha}
        results.append({"name": name, **weights, "measures": _mean_information(fit, rows)})
    return results


def measure_trials(study: Study, split: HoldoutSplit) -> list[dict[str, Any]]:
    """The first repeat's trials. Each finished one gets its information on validation rows."""
    trials, stored = study.load("tune/choices.json")[0]["trials"], study.load("tune/trials")
    finished = [number for number, trial in enumerate(trials) if trial["outcome"] == "finished"]
    best = max(finished, key=lambda number: trials[number]["score"], default=None)
    rows = Samples.concatenate([split.val_seen.sample(), split.val_unseen.sample()])
    results = []
    for number, trial in enumerate(trials):
        measures: tuple[float | None, ...] = (None, None, None)
        if rows.schema.factors and number in finished:
            fit = Slots(stored[number].plan, weights=stored[number].weights)
            measures = _mean_information(fit, rows)
        named = dict(zip(("own", "others", "noisy_others"), measures, strict=True))
        results.append({**trial, "number": number, "is_winner": number == best, **named})
    return results


def _mean_information(fit: Slots, rows: Samples) -> tuple[float | None, ...]:
    """What a slot tells of its own factor, of the others, and of the others with noise added."""
    _, noisy_others = diagonal_and_off_diagonal_means(
        measure_information(fit, rows, with_noise=True)
    )
    return *diagonal_and_off_diagonal_means(measure_information(fit, rows)), noisy_others
