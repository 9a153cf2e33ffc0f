"""A study's rows, in the forms that its stages fit on."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from recombo.core.settings import Settings
from recombo.data.holes import Possible
from recombo.data.loading.possible import read_possible
from recombo.data.pretrained.store import FeatureStore
from recombo.data.schema import EXTRAS, FINAL_FIT, SPLITS, Samples, Schema
from recombo.data.shards import UNLIMITED_MIB, SplitStore
from recombo.data.splitting.folds import HoldoutSplit, Rows, Subset
from recombo.data.study import Study
from recombo.methods import GAUSSIAN_PROCESS, study_methods
from recombo.methods.base import TrainingContext, TrainingSet
from recombo.steps.features import PARTS, FeatureSpace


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


def save_holdouts(study: Study, repeat: int, holdouts: list[HoldoutSplit]) -> None:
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
