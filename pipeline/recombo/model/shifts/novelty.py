"""Out-of-distribution detection: how different an input is from every combination, seen or not.

The score is computed from the inputs of the projection, because the projection clips and drops
exactly what reveals an outlier. It is calibrated by cross-validation, on the rows of combinations
that a fold's detector was not fitted on.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit, logit, logsumexp

from recombo.core.serialization import Storable
from recombo.data.grid import is_among
from recombo.data.lazy import AnyRows, blocks
from recombo.data.projection import Projection
from recombo.data.schema import InputSpec, Samples
from recombo.data.splitting.folds import make_folds
from recombo.methods.additive import Additive
from recombo.methods.base import TrainingSet
from recombo.methods.grid import Grid

# The median novelty of the rows of an unseen combination.
MEDIAN_NOVELTY = 0.05
# A row whose novelty is above this counts as novel.
NOVELTY_THRESHOLD = 0.5
# The fraction of the rows of unseen combinations that do.
_FALSE_POSITIVE_RATE = 0.02
# A batch is flagged as out of distribution when the median of its rows' scores reaches this.
# It is about 0.19: halfway between MEDIAN_NOVELTY and NOVELTY_THRESHOLD on the logit scale.
BATCH_NOVELTY_THRESHOLD = float(expit(logit(MEDIAN_NOVELTY) / 2))
_MIN_COMPONENTS = 32
_MAX_COMPONENTS = 128
_N_FOLDS = 5
_N_FITTED_FOLDS = 3
# With fewer validation rows of unseen combinations, all validation rows are used to calibrate.
_MIN_UNSEEN_ROWS = 20
# Standardised inputs are clipped to these magnitudes.
_MAX_FITTED_VALUE = 10.0
_MAX_SCORED_VALUE = 1e12
# The statistics are logarithms, so a change of less than 10% never counts as a whole unit.
_MIN_STATISTIC_SCALE = 0.1
# An input up to this many times as large as the training maximum does not count as rescaled.
_MAX_NORMAL_GAIN = 3.0
# A constant row counts as blank only if it is too wide to be constant by chance.
_MIN_BLANK_COLUMNS = 8


@dataclass(frozen=True)
class AnomalyStatistics(Storable):
    """PCA of the standardised inputs, and the additive model of its components."""

    axes: np.ndarray
    additive: Additive
    # Each column's mean squared reconstruction error, regularised, and its largest raw magnitude.
    residual_variances: np.ndarray
    max_abs: np.ndarray
    # Of a typical standardised row.
    mean_square: np.ndarray

    def __call__(self, projection: Projection, grid: Grid, rows: np.ndarray) -> np.ndarray:
        """The (rows, 5) anomaly statistics. Each is larger for a more unusual row."""
        flat = rows.reshape(len(rows), -1).astype(float)
        standardised = _standardise(rows, projection)
        components = standardised @ self.axes
        squared_errors = np.square(standardised - components @ self.axes.T, dtype=float)
        mean_squares = np.square(standardised, dtype=float).mean(1).clip(min=self.mean_square)
        scores = self.additive.scorer(grid, "cpu", "fp32")(components).values
        gains = np.median(np.nan_to_num(np.abs(flat)) / self.max_abs, 1)
        magnitudes = [
            # The squared distance from the nearest combination of the whole grid.
            -2 * scores.max(1) / components.shape[1],
            # The PCA reconstruction error, relative to that in training and to the row's size.
            (squared_errors / self.residual_variances).mean(1),
            squared_errors.mean(1) / mean_squares,
            # A rescaled input, which arcsinh would hide: most columns far exceed their maximum.
            gains.clip(min=_MAX_NORMAL_GAIN),
        ]
        is_constant = (flat == flat[:, :1]).all(1) | np.isnan(flat).all(1)
        is_blank = is_constant & (flat.shape[1] >= _MIN_BLANK_COLUMNS)
        return np.column_stack([*np.log(np.array(magnitudes) + 1e-3), is_blank])


@dataclass(frozen=True)
class NoveltyDetector(Storable):
    """The anomaly statistics, calibrated to a novelty from 0 to 1."""

    statistics: AnomalyStatistics
    medians: np.ndarray
    scales: np.ndarray
    # The raw scores that map to a novelty of `MEDIAN_NOVELTY`, and of 0.5.
    median_score: float
    threshold: float

    def __call__(self, projection: Projection, grid: Grid, rows: AnyRows) -> np.ndarray:
        """The novelty of each unprojected row."""
        statistics = np.concatenate([self.statistics(projection, grid, b) for b in blocks(rows)])
        margins = self.threshold - _raw_scores(statistics, self.medians, self.scales)
        slope = logit(MEDIAN_NOVELTY) / (self.threshold - self.median_score)
        return np.asarray(expit(slope * margins))


def fit_novelty(rows: Samples, projection: Projection) -> NoveltyDetector | None:
    """Fit and calibrate the detector on unprojected `rows`. None if they are too few to split."""
    grid = Grid.of(rows)
    fold_statistics = []
    fold_is_unseen = []
    for fold in make_folds(rows, _N_FOLDS, 0)[:_N_FITTED_FOLDS]:
        training = rows.take(fold.train)
        validation = rows.take(np.concatenate([fold.val_unseen, fold.val_seen]))
        if len(training) > 1 and len(validation):
            detector = _fit_statistics(training, projection)
            fold_statistics.append(detector(projection, grid, validation.inputs))
            fold_is_unseen.append(~is_among(validation.labels, training.labels))
    if not fold_statistics:
        return None
    statistics = np.concatenate(fold_statistics)
    is_unseen = np.concatenate(fold_is_unseen)
    if is_unseen.sum() >= _MIN_UNSEEN_ROWS:
        statistics = statistics[is_unseen]
    median, upper_decile = np.quantile(statistics, [0.5, 0.9], 0)
    scale = (upper_decile - median).clip(min=_MIN_STATISTIC_SCALE)
    scores = _raw_scores(statistics, median, scale)
    median_score, threshold = np.quantile(scores, [0.5, 1 - _FALSE_POSITIVE_RATE])
    threshold = max(threshold, median_score + 1)
    return NoveltyDetector(
        _fit_statistics(rows, projection), median, scale, median_score, threshold
    )


def _raw_scores(statistics: np.ndarray, median: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """The smooth maximum of each row's standardised statistics.

    A hard maximum would give ties wherever a constant statistic is the largest.
    """
    return np.asarray(logsumexp(2 * (statistics - median) / scale, 1) / 2)


def _standardise(rows: np.ndarray, projection: Projection) -> np.ndarray:
    """Flatten and standardise as the projection does, but with almost no clipping."""
    flat = rows.reshape(len(rows), -1).astype(np.float32)
    arrays = projection.arrays
    with np.errstate(over="ignore"):
        if projection.view.is_squashed:
            flat = np.arcsinh(flat / arrays["knee"])
        standardised = np.nan_to_num((flat - arrays["mean"]) / arrays["scale"])
    return standardised.clip(-_MAX_SCORED_VALUE, _MAX_SCORED_VALUE)


def _principal_axes(standardised: np.ndarray) -> np.ndarray:
    """The (columns, components) PCA axes, or the identity if there are few columns."""
    n_rows, n_columns = standardised.shape
    if n_columns <= _MIN_COMPONENTS:
        return np.eye(n_columns, dtype=np.float32)
    from sklearn.utils.extmath import randomized_svd

    n_components = int(np.clip(n_columns // 2, _MIN_COMPONENTS, _MAX_COMPONENTS))
    n_components = min(n_components, max(1, n_rows // 4))
    _, _, components = randomized_svd(standardised, n_components, n_iter=1, random_state=0)
    return np.ascontiguousarray(components.T)


def _fit_statistics(rows: Samples, projection: Projection) -> AnomalyStatistics:
    """The projection's axes cannot be reused, since they were fitted on validation rows too."""
    standardised = _standardise(rows.inputs, projection).clip(-_MAX_FITTED_VALUE, _MAX_FITTED_VALUE)
    axes = _principal_axes(standardised)
    components = standardised @ axes
    residual_variances = np.square(standardised - components @ axes.T).mean(0)
    schema = replace(rows.schema, input=InputSpec("features", components.shape[1:]))
    additive = Additive().fit(TrainingSet(replace(rows, schema=schema, inputs=components)), "cpu")
    max_abs = np.nan_to_num(np.abs(rows.inputs.reshape(len(rows), -1), dtype=np.float32)).max(0)
    return AnomalyStatistics(
        axes,
        additive,
        residual_variances=residual_variances + 0.1 * residual_variances.mean() + 1e-6,
        max_abs=np.where(max_abs > 0, max_abs, np.inf),
        mean_square=np.array(np.median(np.square(standardised).mean(1)) + 1e-6),
    )
