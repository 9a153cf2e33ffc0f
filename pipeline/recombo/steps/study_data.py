"""A study's rows, in the forms that its stages fit on."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from recombo.core.journal import Result, pack_results, read_result, unpack_results, write_result
from recombo.core.settings import Settings
from recombo.data.loading.possible import read_possible
from recombo.data.parquet import write_samples
from recombo.data.possible import Possible
from recombo.data.pretrained.store import FeatureStore
from recombo.data.projection import Projection
from recombo.data.schema import EXTRAS, FINAL_FIT, SPLITS, Samples, Schema
from recombo.data.shards import Shards, SplitStore
from recombo.data.splitting.folds import HoldoutSplit, Rows, Subset
from recombo.methods.base import FitContext, TrainingSet
from recombo.selection.cross_validation import FittedCandidate
from recombo.selection.features import PARTS, Features, is_cross_validated
from recombo.study import Study

TUNING_SPLIT = "tuning"
# The rows of a validation split were in memory when they were written, and are read whole.
_UNLIMITED_MIB = 1 << 30


def all_splits(study: Study) -> tuple[str, ...]:
    """The splits that hold labelled rows."""
    return (*SPLITS, *EXTRAS, "unused") if study.settings.data.path else (*SPLITS, *EXTRAS)


def final_splits(study: Study) -> tuple[str, ...]:
    """The splits that the final model is fitted on."""
    return (*FINAL_FIT, "unused") if study.settings.split.holdout == "none" else FINAL_FIT


def has_refit(study: Study) -> bool:
    """Whether the study also fits a model on all the rows. Real holes call for one."""
    return needs_refit(study.settings, study.splits.facts()[0], study.splits.schema())


def needs_refit(settings: Settings, facts: dict[str, Any], schema: Schema) -> bool:
    """`has_refit`, for splits that have not been written."""
    if settings.train.refit != "auto" or not settings.data.path:
        return settings.train.refit is True
    has_holes = len(facts["cells"]) < schema.crossed.grid_size
    return has_holes and settings.split.holdout != "none"


def load_possible(study: Study) -> Possible | None:
    """The table of `predict.possible`, without the seen combinations."""
    path = study.possible_path
    return read_possible(path, study.splits.schema()) if path else None


def network_splits(study: Study, repeat: int) -> SplitStore:
    """What the networks read: the splits of `project` where it wrote any, or else the raw ones."""
    projected = SplitStore(study.outputs / "project")
    return projected if projected.path(repeat, "train").exists() else study.splits


def load_features(study: Study, repeat: int) -> Features:
    path = study.outputs / "project" / f"projection-{repeat}"
    if not path.exists():
        return Features(None)
    projection = Projection.from_stored(read_result(path))
    is_projected = network_splits(study, repeat) != study.splits
    return Features(projection, FeatureStore(study.outputs / "embed"), is_projected)


def raw_rows(study: Study, repeat: int, splits: Sequence[str]) -> Shards:
    """The splits as `generate` wrote them, for this process to read."""
    return study.splits.shards(repeat, splits, study.settings.train.memory_mib)


def network_rows(study: Study, repeat: int, splits: Sequence[str]) -> Shards:
    """The splits as the networks read them, for any worker to read."""
    return _share(study, network_splits(study, repeat), repeat, splits)


def training_set(study: Study, repeat: int, splits: Sequence[str]) -> TrainingSet:
    features = load_features(study, repeat)
    projection = None if features.is_projected else features.projection
    return TrainingSet(network_rows(study, repeat, splits), projection)


def load_context(study: Study, repeat: int) -> FitContext:
    holdouts = load_holdouts(study, repeat)
    tuning_split = holdouts.pop(TUNING_SPLIT)
    folds = list(holdouts.values())
    has_scores = tuning_split.projection is not None and len(tuning_split.val_unseen) > 0
    if has_scores and not is_cross_validated(study.settings):
        folds = [tuning_split]
    return FitContext(
        study.settings,
        study.seed(repeat),
        training=training_set(study, repeat, final_splits(study)),
        tuning_split=tuning_split,
        folds=folds,
        seen_rows=network_rows(study, repeat, ["val_seen"]),
    )


def save_holdouts(folder: Path, repeat: int, holdouts: dict[str, HoldoutSplit]) -> None:
    """Stores projected rows as a Parquet file a split, and raw rows by their indices alone."""
    stored = {}
    for name, split in holdouts.items():
        parts: list[Rows] = [getattr(split, part) for part in PARTS]
        indices = [rows.indices for rows in parts if isinstance(rows, Subset)]
        if isinstance(split.train, Samples):
            joined = Samples.concatenate([rows.sample() for rows in parts])
            write_samples(SplitStore(folder).path(repeat, f"holdout-{name}"), joined)
            indices = np.split(np.arange(len(joined)), np.cumsum(list(map(len, parts)))[:-1])
        contents = {"indices": Result(dict(zip(PARTS, indices, strict=False)))}
        if split.projection:
            contents["projection"] = split.projection.stored()
        stored[name] = pack_results(contents)
    write_result(folder / f"holdouts-{repeat}", pack_results(stored))


def load_holdouts(study: Study, repeat: int) -> dict[str, HoldoutSplit]:
    """The tuning split and the folds, by name."""
    store, holdouts = SplitStore(study.outputs / "project"), {}
    for name, stored in unpack_results(read_result(store.folder / f"holdouts-{repeat}")).items():
        contents = unpack_results(stored)
        indices = contents["indices"].arrays
        if store.path(repeat, f"holdout-{name}").exists():
            rows = _share(study, store, repeat, [f"holdout-{name}"])
            rows = replace(rows, memory_mib=_UNLIMITED_MIB)
        else:
            rows = network_rows(study, repeat, final_splits(study))
        train, val_unseen, val_seen = (
            Subset(rows, indices[part]) if indices else network_rows(study, repeat, [part])
            for part in PARTS
        )
        projection = contents.get("projection")
        holdouts[name] = HoldoutSplit(
            train,
            val_unseen,
            val_seen,
            Projection.from_stored(projection) if projection else None,
            is_balanced=is_cross_validated(study.settings),
        )
    return holdouts


def finetuned_folder(study: Study, repeat: int, name: str = "model") -> Path:
    """Where the finetune stage keeps "model" or "deploy". It is absent if nothing was trained."""
    return study.outputs / "finetune" / str(repeat) / name


def finetuned_features(study: Study, repeat: int) -> FeatureStore | None:
    folder = finetuned_folder(study, repeat)
    return FeatureStore(folder) if folder.exists() else None


def load_candidates(path: Path) -> dict[str, FittedCandidate]:
    """What the baselines or the finetune stage fitted, by name."""
    stored = unpack_results(read_result(path))
    return {name: FittedCandidate.from_stored(result) for name, result in stored.items()}


def save_candidates(path: Path, candidates: Mapping[str, FittedCandidate]) -> None:
    write_result(path, pack_results({name: c.stored() for name, c in candidates.items()}))


def trial_folder(study: Study, repeat: int, name: str) -> Path:
    """Where a short fit on the tuning split lies, on which searches can be compared."""
    if name == "model":
        return study.outputs / "tune" / str(repeat)
    return study.outputs / "train" / str(repeat) / f"{name}.validation"


def _share(study: Study, store: SplitStore, repeat: int, splits: Sequence[str]) -> Shards:
    """Where there is a shared storage, the files are copied there once, under their hashes."""
    shards = store.shards(repeat, splits, study.settings.train.memory_mib)
    if not study.settings.cluster.storage:
        return shards
    copies = tuple(study.storage / "splits" / f"{digest}.parquet" for digest in shards.hashes)
    for split, copy in zip(splits, copies, strict=True):
        if not copy.exists():
            copy.write(store.path(repeat, split))
    return replace(shards, files=copies)
