"""Chooses what the features are computed from, by cross-validation of one quick method."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

from threadpoolctl import threadpool_limits

from recombo.core.settings import Settings
from recombo.data.pretrained.store import FeatureStore
from recombo.data.projection import Projection, View, candidate_views
from recombo.data.schema import Samples
from recombo.models.targets import TARGETS
from recombo.selection.calibrating import fold_predictions, validation_scores
from recombo.selection.cross_validation import score_fold
from recombo.selection.features import (
    Features,
    fit_projection,
    needs_raw_inputs,
    networks_read_features,
    subsample,
)
from recombo.tuning.jobs import balanced_accuracy

_METHOD = "mixed_effects"
_MAX_ROWS = 8000
# With fewer, a fold's gate is fitted on too few combinations to tell the views apart.
_MIN_FOLDS = 4
_THREADS = 2


def select_features(
    settings: Settings, training: Samples, store: FeatureStore | None, seed: int
) -> tuple[Features, list[dict[str, Any]]]:
    """The features that every method gets, and the validation scores of each view."""
    if not TARGETS[settings.target].predicts_levels:
        return Features(None), []
    rows = training.take(subsample(training.labels, _MAX_ROWS)).sample()
    layers = store.layers if store and not needs_raw_inputs(settings) else []
    views = candidate_views(rows.schema.input, layers)

    def evaluate(view: View) -> tuple[Projection, dict[str, Any]]:
        projection = fit_projection(rows, view, store)
        features = Features(projection, store, is_projected=True)
        folds = features.folds(rows, max(settings.methods.folds, _MIN_FOLDS), seed)
        results = [score_fold(_METHOD, {}, fold, "cpu") for fold in folds]
        scores = validation_scores([_METHOD], fold_predictions(rows.schema, [results]), True)
        return projection, {"view": str(view), **scores}

    with threadpool_limits(1, "blas"), ThreadPoolExecutor(_THREADS) as threads:
        if len(views) == 1:
            projection, tried = fit_projection(rows, views[0], store), []
        else:
            projections, tried = map(list, zip(*threads.map(evaluate, views), strict=True))
            criteria = [balanced_accuracy(view["unseen"], view["seen"]) for view in tried]
            projection = projections[criteria.index(max(criteria))]
    is_projected = networks_read_features(settings, rows.schema.input, projection.view)
    return Features(projection, store, is_projected), tried
