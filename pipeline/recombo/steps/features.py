"""The features that all methods share, and validation splits that have had no part in them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from recombo.core.settings import Settings
from recombo.data.kinds import KINDS
from recombo.data.lazy import AnyRows
from recombo.data.pretrained.store import FeatureStore
from recombo.data.projection import Projection, View
from recombo.data.schema import InputSpec, Samples, evenly_spaced
from recombo.data.shards import Shards
from recombo.data.splitting.folds import HoldoutSplit, Rows, Subset, make_folds
from recombo.methods.base import TrainingSet, row_limit

# The names of a `HoldoutSplit`'s parts, which are also those of the tuning split's files.
PARTS = ("train", "val_unseen", "val_seen")
_PROJECTION_ROWS = 4000


def networks_read_features(settings: Settings, spec: InputSpec, view: View) -> bool:
    """Convolutions do better on raw pictures and sound than on their principal components."""
    is_flat = bool(view.layers) or not KINDS[spec.kind].conv_domain
    return not settings.needs_raw_inputs and (is_flat or settings.model.inputs == "features")


def view_inputs(rows: Samples, view: View, store: FeatureStore | None) -> AnyRows:
    """What a projection reads of these rows: an encoder's layers, or the stored inputs."""
    return store.rows(rows.ids, view.layers) if store and view.layers else rows.inputs


def fit_projection(
    rows: Samples, view: View, store: FeatureStore | None, width: int | None = None
) -> Projection:
    sample = rows.take(evenly_spaced(len(rows), _PROJECTION_ROWS))
    inputs = np.asarray(view_inputs(sample, view, store))
    has_units = KINDS[rows.schema.input.kind].has_units
    return Projection.fit(view, inputs, has_units, width, sum(rows.schema.level_counts))


def project_rows(rows: Samples, projection: Projection, store: FeatureStore | None) -> Samples:
    """The rows with features as their inputs, which are computed as they are read."""
    schema = replace(rows.schema, input=InputSpec("features", (projection.width,)))
    features = projection.lazily(view_inputs(rows, projection.view, store))
    return replace(rows, schema=schema, inputs=features)


def subsample(labels: np.ndarray, count: int) -> np.ndarray:
    """Indices of about `count` evenly spaced rows, with at least one of each combination."""
    indices = np.arange(len(labels))[evenly_spaced(len(labels), count)]
    first_rows = np.unique(labels, axis=0, return_index=True)[1]
    return np.union1d(indices, first_rows) if len(first_rows) <= count else indices


@dataclass(frozen=True)
class FeatureSpace:
    """The chosen projection, and how rows reach the networks and the other methods."""

    # None where the output is an image or a sequence, so that no method reads features.
    projection: Projection | None
    store: FeatureStore | None = None
    # Whether the networks read the features too. If not, rows stay raw until a method needs them.
    is_projected: bool = False

    def training_set(self, rows: Rows) -> TrainingSet:
        if self.projection is None or not self.is_projected:
            return TrainingSet(rows, self.projection)
        return TrainingSet(project_rows(rows.sample(), self.projection, self.store).sample())

    def holdout(self, parts: Mapping[str, Rows], is_balanced: bool = True) -> HoldoutSplit:
        """A split of raw `PARTS`, with a projection of the same kind fitted on `train` alone."""
        refitted = self
        if self.projection:
            view, width = self.projection.view, self.projection.width
            projection = fit_projection(parts["train"].sample(), view, self.store, width)
            refitted = replace(self, projection=projection)
        train, val_unseen, val_seen = (refitted.training_set(parts[name]) for name in PARTS)
        return HoldoutSplit(
            train.rows, val_unseen.rows, val_seen.rows, train.projection, is_balanced
        )

    def folds(self, rows: Samples | Shards, count: int, seed: int) -> list[HoldoutSplit]:
        """Cross-validation folds of raw rows. Any without a row to validate on is dropped."""
        sample, splits = rows.sample(), []
        for fold in make_folds(sample, count, seed):
            if len(fold.val_unseen) or len(fold.val_seen):
                limit = row_limit(sample.schema.level_counts)
                train = fold.train[subsample(sample.labels[fold.train], limit)]
                indices = vars(replace(fold, train=train))
                splits.append(self.holdout({name: Subset(rows, indices[name]) for name in PARTS}))
        return splits
