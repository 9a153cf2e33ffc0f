"""Chooses what the features are made from, by cross-validation of one quick method."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from recombo.core.settings import Settings
from recombo.data.kinds import KINDS
from recombo.data.lazy import AnyRows, LazyRows
from recombo.data.pretrained.store import FeatureStore
from recombo.data.projection import Projection, View, views_of
from recombo.data.schema import InputSpec, Samples
from recombo.data.splitting.folds import folds_of
from recombo.experiment.contest import merit, score_fold, tested_rows
from recombo.methods.calibration import accuracies, calibrate
from recombo.methods.grid import Grid
from recombo.models.targets import TARGETS

_ROWS, _PROJECTION_ROWS, _THREADS = 8000, 4000, 2
# The rows' inputs as a view has them, before the projection.
Source = Callable[[Samples, View], AnyRows]


def source_of(store: FeatureStore | None) -> Source:
    return lambda rows, view: (
        store.rows(rows.ids, view.layers) if store and view.layers else rows.inputs
    )


def needs_raw_inputs(settings: Settings) -> bool:
    """Whether the networks must read the inputs as they are stored."""
    model = settings.model
    if model.inputs != "auto":
        return model.inputs == "raw"
    return bool(
        settings.data.task
        or not TARGETS[settings.target].uses_labels
        or model.encoder not in ("auto", "mlp", "linear")
        or model.composition not in ("auto", "sum", "interacting")
        or model.decoder != "mlp"
        or settings.train.augment is True
    )


def networks_read_features(settings: Settings, spec: InputSpec, view: View) -> bool:
    """Convolutions do better on raw pictures and sound than on their principal components."""
    is_flat = bool(view.layers) or not KINDS[spec.kind].convolved
    return not needs_raw_inputs(settings) and (is_flat or settings.model.inputs == "features")


def projected(rows: Samples, source: Source, projection: Projection) -> Samples:
    """Computed as they are read."""
    given, shape = source(rows, projection.view), (projection.width,)
    inputs = LazyRows(
        lambda own: projection(given[own]), np.arange(len(rows)), shape, np.dtype(np.float32)
    )
    return replace(
        rows, schema=replace(rows.schema, input=InputSpec("features", shape)), inputs=inputs
    )


def choose_view(
    settings: Settings, training: Samples, layers: list[str], source: Source, seed: int
) -> tuple[Projection, list[dict[str, Any]]]:
    """Also gives each view's scores. Every method then gets the same features."""
    rows, spec = training.at_most(_ROWS), training.schema.input
    views = views_of(spec, [] if needs_raw_inputs(settings) else layers)

    def fit(view: View) -> Projection:
        inputs = np.asarray(source(rows.at_most(_PROJECTION_ROWS), view))
        return Projection.fit(view, inputs, KINDS[spec.kind].has_units)

    def scored(view: View) -> tuple[Projection, dict[str, Any]]:
        features = projected(rows, source, projection := fit(view)).sample()
        name = "mixed_effects" if Grid.of(rows.schema, rows.labels).is_listed else "additive"
        results = [
            score_fold(name, {}, fold, None, "cpu")
            for fold in folds_of(features, settings.methods.folds, seed)
        ]
        folds = tested_rows(rows.schema, [results])
        return projection, {"view": str(view), **accuracies(calibrate([name], folds, True), folds)}

    with threadpool_limits(1, "blas"), ThreadPoolExecutor(_THREADS) as threads:
        if len(views) == 1:
            return fit(views[0]), []
        found = list(threads.map(scored, views))
    return max(found, key=lambda own: merit(own[1]))[0], [scores for _, scores in found]
