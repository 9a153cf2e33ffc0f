"""A study's rows in the forms that its stages fit on: the shared features, and the folds."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from recombo.core.settings import Settings
from recombo.data.holes import Possible
from recombo.data.kinds import KINDS
from recombo.data.lazy import AnyRows
from recombo.data.loading.possible import read_possible
from recombo.data.pretrained.store import FeatureStore
from recombo.data.projection import Projection, View
from recombo.data.schema import EXTRAS, FINAL_FIT, SPLITS, InputSpec, Samples, Schema, evenly_spaced
from recombo.data.shards import UNLIMITED_MIB, Shards, SplitStore
from recombo.data.splitting.folds import HoldoutSplit, Rows, Subset, make_folds
from recombo.data.study import Study
from recombo.methods import GAUSSIAN_PROCESS, study_methods
from recombo.methods.base import TrainingContext, TrainingSet, row_limit
from recombo.training.backend import Backend, side_by_side

# The names of a `HoldoutSplit`'s parts, which are also those of the tuning split's files.
PARTS = ("train", "val_unseen", "val_seen")
_PROJECTION_ROWS = 4000
# Limits the driver's memory, which holds a sample of rows for each projection being fitted.
_PROJECTIONS_AT_ONCE = 5


def networks_read_features(settings: Settings, spec: InputSpec, view: View) -> bool:
    """Convolutions do better on raw pictures and sound than on their principal components."""
    is_flat = bool(view.layers) or not KINDS[spec.kind].conv_domain
    return not settings.needs_raw_inputs and (is_flat or settings.model.inputs == "features")


def view_inputs(rows: Samples, view: View, store: FeatureStore | None) -> AnyRows:
    """What a projection reads of these rows: an encoder's layers, or the stored inputs."""
    return store.rows(rows.ids, view.layers) if store and view.layers else rows.inputs


def deferred_projection(
    rows: Samples, view: View, store: FeatureStore | None, width: int | None = None
) -> Callable[[], Projection]:
    """Reads a sample of the rows, and returns the fit of their projection for any worker to run."""
    sample = rows.take(evenly_spaced(len(rows), _PROJECTION_ROWS))
    inputs = np.asarray(view_inputs(sample, view, store))
    has_units = KINDS[rows.schema.input.kind].has_units
    return partial(Projection.fit, view, inputs, has_units, width, sum(rows.schema.level_counts))


def fit_projection(rows: Samples, view: View, store: FeatureStore | None) -> Projection:
    return deferred_projection(rows, view, store)()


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

    def holdouts(
        self, splits: Sequence[Mapping[str, Rows]], backend: Backend | None = None
    ) -> Iterator[HoldoutSplit]:
        """Yields each split's features, with the projection refitted on its training rows."""
        for start in range(0, len(splits), _PROJECTIONS_AT_ONCE):
            batch, fits = dict(enumerate(splits[start : start + _PROJECTIONS_AT_ONCE], start)), {}
            if self.projection:
                view, width = self.projection.view, self.projection.width
                for number, parts in batch.items():
                    rows = parts["train"].sample()
                    fits[number] = deferred_projection(rows, view, self.store, width)
            fitted = side_by_side(backend, fits) if backend else {n: f() for n, f in fits.items()}
            for number, parts in batch.items():
                refitted = replace(self, projection=fitted.get(number))
                train, unseen, seen = (refitted.training_set(parts[name]) for name in PARTS)
                yield HoldoutSplit(train.rows, unseen.rows, seen.rows, train.projection)


def fold_parts(rows: Samples | Shards, count: int, seed: int) -> list[dict[str, Rows]]:
    """The `PARTS` of each cross-validation fold. Any without a row to validate on is dropped."""
    sample, splits = rows.sample(), list[dict[str, Rows]]()
    for fold in make_folds(sample, count, seed):
        if len(fold.val_unseen) or len(fold.val_seen):
            limit = row_limit(sample.schema.level_counts)
            train = fold.train[subsample(sample.labels[fold.train], limit)]
            indices = vars(replace(fold, train=train))
            splits.append({name: Subset(rows, indices[name]) for name in PARTS})
    return splits


def all_splits(study: Study) -> tuple[str, ...]:
    """The splits that hold labelled rows."""
    return (*SPLITS, *EXTRAS, "unused") if study.settings.data.path else (*SPLITS, *EXTRAS)


def final_splits(study: Study) -> tuple[str, ...]:
    """The splits that the final model is fitted on."""
    return (*FINAL_FIT, "unused") if study.settings.split.holdout == "none" else FINAL_FIT


def methods_to_fit(study: Study) -> dict[str, Any]:
    """All that a study compares. An estimator leaves out what its chosen method does not need."""
    settings = study.settings.methods
    methods = study_methods(study.settings)
    if study.is_evaluated or settings.choose not in methods:
        return methods
    # Intervals and suggestions rest on the one, and adapting on the other.
    needed = (settings.choose, *settings.compare, GAUSSIAN_PROCESS, "mixed_effects")
    return {name: method for name, method in methods.items() if name in needed}


def has_refit(study: Study) -> bool:
    """Whether the study also fits a model on all the rows. Real holes call for one."""
    return needs_refit(study.settings, study.splits.facts()[0], study.splits.schema())


def needs_refit(settings: Settings, facts: dict[str, Any], schema: Schema) -> bool:
    """`has_refit`, for splits that have not been written."""
    if settings.train.refit != "auto" or not settings.data.path:
        return settings.train.refit is True
    has_holes = bool(settings.data.outcome) or len(facts["cells"]) < schema.crossed.grid_size
    return has_holes and settings.split.holdout != "none"


def load_possible(study: Study) -> Possible | None:
    """The table of `predict.possible`, without the seen combinations."""
    path = study.possible_path
    return read_possible(path, study.splits.schema()) if path else None


def network_splits(study: Study, repeat: int) -> SplitStore:
    """What the networks read: the splits of `project` where it wrote any, or else the raw ones."""
    return study.projected if study.projected.has(repeat, "train") else study.splits


def load_features(study: Study, repeat: int) -> FeatureSpace:
    if not study.has(name := f"project/projection-{repeat}"):
        return FeatureSpace(None)
    store = FeatureStore(study.outputs / "embed")
    return FeatureSpace(study.load(name), store, study.projected.has(repeat, "train"))


def raw_rows(study: Study, repeat: int, splits: Sequence[str]) -> Any:
    """The splits as `generate` wrote them, for this process to read."""
    return study.splits.shards(repeat, splits, study.settings.train.memory_mib)


def network_rows(study: Study, repeat: int, splits: Sequence[str]) -> Any:
    """The splits as the networks read them, for any worker to read."""
    store = network_splits(study, repeat)
    return _share(study, store, repeat, splits, study.settings.train.memory_mib)


def training_set(study: Study, repeat: int, splits: Sequence[str]) -> TrainingSet:
    features = load_features(study, repeat)
    projection = None if features.is_projected else features.projection
    return TrainingSet(network_rows(study, repeat, splits), projection)


def load_context(study: Study, repeat: int) -> TrainingContext:
    tuning_split, *folds = load_holdouts(study, repeat)
    has_scores = tuning_split.projection is not None and len(tuning_split.val_unseen) > 0
    if has_scores and not study.settings.is_cross_validated:
        folds = [tuning_split]
    return TrainingContext(
        study.settings,
        study.seed(repeat),
        training=training_set(study, repeat, final_splits(study)),
        tuning_split=tuning_split,
        folds=folds,
        seen_rows=network_rows(study, repeat, ["val_seen"]),
    )


def save_holdouts(study: Study, repeat: int, holdouts: Iterable[HoldoutSplit]) -> None:
    """Stores projected rows as one split for each hold-out, and raw rows by their indices alone."""
    stored = []
    for number, split in enumerate(holdouts):
        parts: list[Rows] = [getattr(split, part) for part in PARTS]
        indices = [rows.indices for rows in parts if isinstance(rows, Subset)]
        if split.train.schema.input.kind == "features":
            joined = Samples.concatenate([rows.sample() for rows in parts])
            study.projected.write(repeat, f"holdout-{number}", iter([joined]))
            indices = np.split(np.arange(len(joined)), np.cumsum(list(map(len, parts)))[:-1])
        stored.append((indices, split.projection))
    study.save(f"project/holdouts-{repeat}", stored)


def load_holdouts(study: Study, repeat: int) -> Iterator[HoldoutSplit]:
    """The tuning split, and then the folds."""
    for number, (indices, projection) in enumerate(study.load(f"project/holdouts-{repeat}")):
        if study.projected.has(repeat, name := f"holdout-{number}"):
            # These rows were in memory when they were written, and are read whole.
            rows = _share(study, study.projected, repeat, [name], UNLIMITED_MIB)
        else:
            rows = network_rows(study, repeat, final_splits(study))
        train, val_unseen, val_seen = (
            Subset(rows, indices[k]) if indices else network_rows(study, repeat, [part])
            for k, part in enumerate(PARTS)
        )
        is_balanced = study.settings.is_cross_validated
        yield HoldoutSplit(train, val_unseen, val_seen, projection, is_balanced)


def _share(
    study: Study, store: SplitStore, repeat: int, splits: Sequence[str], memory_mib: int
) -> Any:
    """Where there is a shared storage, the files are copied there once, under their hashes."""
    shards = store.shards(repeat, splits, memory_mib)
    if not study.settings.cluster.storage:
        return shards
    copies = tuple(study.storage / "splits" / f"{digest}.parquet" for digest in shards.hashes)
    for split, copy in zip(splits, copies, strict=True):
        if not copy.exists():
            copy.write(store.path(repeat, split))
    return replace(shards, files=copies)
