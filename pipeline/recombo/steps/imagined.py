"""Compares imagined rows with the real rows of held-out combinations, and with two baselines."""

from typing import Any

import numpy as np

from recombo.data.grid import combinations_of
from recombo.data.kinds import KINDS
from recombo.data.schema import InputSpec, Samples, evenly_spaced
from recombo.model.imagining.column_means import CombinationGroups
from recombo.model.imagining.sampler import RowSampler
from recombo.model.model import Model
from recombo.training.gaussians import design_matrix

_MAX_SCORED_COMBINATIONS = 16
# The number of rows to imagine for each combination, by sampler.
_TABULAR_ROWS = 500
_DECODER_ROWS = 100
# Limits on what the report shows.
_MAX_SHOWN_COMBINATIONS = 3
_MAX_PICTURES = 6
_MAX_POINTS = 80
_MAX_COLUMNS = 8
# For one held-out combination, (rows, columns) in the scored units: its "real" and its "imagined"
# rows, those of the "nearest" seen combination, and the mean of the "additive" model.
Comparison = dict[str, np.ndarray]


def explained(predicted: np.ndarray, real: np.ndarray, baseline: np.ndarray) -> float:
    """R² against a baseline: 1 - ‖predicted - real‖² / ‖real - baseline‖², or NaN if undefined."""
    baseline_error = np.square(real - baseline).sum()
    return float(1 - np.square(predicted - real).sum() / (baseline_error or np.nan))


def score_comparisons(comparisons: list[Comparison]) -> dict[str, float]:
    """The finite metrics of `model.imagined`. The baseline is the nearest seen combination."""
    means = {name: np.array([c[name].mean(0) for c in comparisons]) for name in comparisons[0]}
    variances = {name: np.array([_total_variance(c[name]) for c in comparisons]) for name in means}
    real, nearest, varies = means["real"], means["nearest"], variances["real"] > 0
    sampling_error = (variances["real"] / [len(c["real"]) for c in comparisons]).sum()
    scores = {
        "explained": explained(means["imagined"], real, nearest),
        "explained_additive": explained(means["additive"], real, nearest),
        "explained_nearest": explained(nearest, real, nearest),
        "explained_ceiling": 1 - sampling_error / (np.square(real - nearest).sum() or np.nan),
    }
    if varies.any():
        for key, name in (("spread", "imagined"), ("spread_nearest", "nearest")):
            scores[key] = np.sqrt(np.median(variances[name][varies] / variances["real"][varies]))
    scores["combinations"] = len(comparisons)
    return {name: float(score) for name, score in scores.items() if np.isfinite(score)}


def _total_variance(rows: np.ndarray) -> float:
    return float(rows.var(0, ddof=1).sum()) if len(rows) > 1 else 0.0


def evaluate_imagined_rows(model: Model, training: Samples, held_out: Samples) -> dict[str, Any]:
    """Imagine the held-out combinations, and return the scores and the report's examples as JSON.

    Both sets of rows are unprojected. Columns of tables and of features are standardised, but
    pictures and spectrograms are only centred.
    """
    imaginer, training = RowSampler(model), training.with_mirrors()
    if not len(held_out := held_out.take(imaginer.can_draw(held_out.labels))):
        return {}
    schema = training.schema.crossed
    spec = training.schema.input
    is_flat = imaginer.returns_features or not KINDS[spec.kind].conv_domain
    training_rows = _flatten_and_impute(training)
    centre = training_rows.mean(0)
    scale = np.ones(1, np.float32)
    if is_flat:
        std = training_rows.std(0)
        # An infinite scale leaves a constant column out of the scores.
        scale = np.where(std > 1e-7 * np.abs(centre), std, np.inf)
    training_rows = (training_rows - centre) / scale
    held_out_rows = (_flatten_and_impute(held_out) - centre) / scale
    training_groups = CombinationGroups.of(training.crossed.labels)
    means = training_groups.means(training_rows)
    effects = training_groups.effects(means, schema.level_counts)

    rng = np.random.default_rng(0)
    n_rows = _DECODER_ROWS if imaginer.uses_decoder else _TABULAR_ROWS
    combinations = _subsample(combinations_of(held_out.crossed.labels), _MAX_SCORED_COMBINATIONS)
    shown = _subsample(np.arange(len(combinations)), _MAX_SHOWN_COMBINATIONS)
    comparisons, examples = [], []
    for number, combination in enumerate(combinations):
        mask = (held_out.crossed.labels == combination).all(1)
        # Resample the real labels, so that nuisance factors have the same distribution.
        labels = rng.choice(held_out.labels[mask], n_rows)
        additive = design_matrix(combination[None], schema.level_counts) @ effects
        # Nearest means the fewest different levels, and then the closest to the additive mean.
        n_different = (training_groups.combinations != combination).sum(1)
        nearest = np.lexsort([np.square(means - additive).sum(1), n_different])[0]
        series = {
            "real": held_out_rows[mask],
            "imagined": (imaginer.sample_flat(labels, rng) - centre) / scale,
            "nearest": training_rows[training_groups.row_groups == nearest],
        }
        comparisons.append(series | {"additive": additive})
        if number not in shown:
            continue
        if is_flat:
            data = _table_data(series, imaginer.column_names)
        else:
            data = _picture_data({name: rows + centre for name, rows in series.items()}, spec)
        nearest_name = schema.describe(training_groups.combinations[nearest])
        examples.append({"name": schema.describe(combination), "nearest": nearest_name, **data})
    section = {"shown": examples, "caveat": imaginer.caveat, "is_flat": is_flat}
    return {"imagined": section, "imagined_scores": score_comparisons(comparisons)}


def _flatten_and_impute(samples: Samples) -> np.ndarray:
    """The (rows, columns) inputs, with each NaN replaced by the mean of its combination."""
    flat = samples.inputs.reshape(len(samples), -1).astype(np.float32)
    rows, columns = np.nonzero(np.isnan(flat))
    if len(rows):
        groups = CombinationGroups.of(samples.labels)
        flat[rows, columns] = groups.means(flat)[groups.row_groups[rows], columns]
    return flat


def _subsample(rows: np.ndarray, count: int) -> np.ndarray:
    return rows[evenly_spaced(len(rows), count)]


def _table_data(series: dict[str, np.ndarray], column_names: list[str]) -> dict[str, Any]:
    """Points for a 2-D PCA plot, and the mean and 80% range of the columns that change most."""
    points = {name: _subsample(rows, _MAX_POINTS) for name, rows in series.items()}
    all_points = np.concatenate(list(points.values()))
    centre = all_points.mean(0)
    axes = np.linalg.svd(all_points - centre, full_matrices=False)[2][:2].T
    axes = np.pad(axes, ((0, 0), (0, 2 - axes.shape[1])))
    change = np.abs(series["real"].mean(0) - series["nearest"].mean(0))
    columns = np.argsort(-change, kind="stable")[:_MAX_COLUMNS]
    ranges = {}
    for name, rows in series.items():
        low, high = np.quantile(rows[:, columns], [0.1, 0.9], 0)
        ranges[name] = _to_json(np.array([rows[:, columns].mean(0), low, high]))
    return {
        "points": {name: _to_json((rows - centre) @ axes) for name, rows in points.items()},
        "columns": [column_names[column] for column in columns],
        "ranges": ranges,
    }


def _picture_data(series: dict[str, np.ndarray], spec: InputSpec) -> dict[str, Any]:
    """A few rendered rows of each series. Spectrograms have no fixed range, and stay numbers."""
    kind = KINDS[spec.kind]
    data = {}
    for name, rows in series.items():
        pictures = _subsample(rows, _MAX_PICTURES).reshape(-1, *spec.shape)
        if kind.full_scale:
            data[name] = [kind.show(picture / kind.full_scale, spec) for picture in pictures]
        else:
            data[name] = _to_json(pictures[: _MAX_PICTURES // 2])
    return {"rows" if kind.full_scale else "spectra": data}


def _to_json(values: np.ndarray) -> Any:
    return values.astype(float).round(2).tolist()
