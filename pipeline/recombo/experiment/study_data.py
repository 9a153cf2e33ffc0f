"""A study's rows, in the forms that its stages fit on."""

import math
from collections.abc import Sequence
from pathlib import Path

from recombo.core.results import read_result
from recombo.data.projection import Projection
from recombo.data.schema import EXTRAS, FINAL_FIT, SPLITS
from recombo.data.shards import Shards
from recombo.data.splitting.folds import Fold, folds_of
from recombo.data.store import SplitStore
from recombo.experiment.contest import Contest
from recombo.experiment.jobs import TuningData
from recombo.experiment.planner import Planner
from recombo.experiment.study import Study
from recombo.methods.base import Training


def working_splits(study: Study, repeat: int) -> SplitStore:
    """What the networks read: the splits of `project` where it wrote any, or else the raw ones."""
    features = SplitStore(study.outputs / "project")
    return features if features.path(repeat, "train").exists() else study.splits


def projection_of(study: Study, repeat: int) -> Projection | None:
    """None where Y is entangled, so that no method reads features."""
    path = study.outputs / "project" / f"projection-{repeat}"
    return Projection.from_stored(read_result(path)) if study.target.names_levels else None


def training_of(study: Study, repeat: int, splits: Sequence[str]) -> Training:
    rows = for_workers(study, repeat, splits)
    is_projected = rows.schema.input.kind == "features"
    return Training(rows, None if is_projected else projection_of(study, repeat))


def every_split(study: Study) -> tuple[str, ...]:
    """Those that hold labelled rows."""
    return (*SPLITS, *EXTRAS, *(("unused",) if study.settings.data.path else ()))


def final_splits(study: Study) -> tuple[str, ...]:
    """Those that the final model is fitted on."""
    return every_split(study) if study.settings.split.holdout == "none" else FINAL_FIT


def is_refitted(study: Study) -> bool:
    """Whether there is a model of all the rows. Real holes call for one."""
    settings = study.settings
    if settings.train.refit != "auto" or not settings.data.path:
        return settings.train.refit is True
    facts, levels = study.splits.facts()[0], study.splits.schema().scored.level_counts
    return len(facts["cells"]) < math.prod(levels) and settings.split.holdout != "none"


def is_cross_validated(study: Study) -> bool:
    """A built-in task keeps its published protocol: one validation split, and no gate."""
    return study.target.uses_labels and not study.settings.data.task


def contest_of(study: Study, repeat: int) -> Contest:
    settings, seed = study.settings, study.seed(repeat)
    training, split = training_of(study, repeat, final_splits(study)), tuning_data(study, repeat)
    tuning = split if len(split.val_unseen) else None
    folds: Sequence[Fold | TuningData] = [split] * bool(tuning and study.target.names_levels)
    if is_cross_validated(study):
        folds = folds_of(training.rows, settings.methods.folds, seed)
    return Contest(planner_for(study, repeat).setting(seed), training, tuning, folds)


def for_workers(study: Study, repeat: int, splits: Sequence[str]) -> Shards:
    """Where there is a shared storage, the files are copied there, once, under their hashes."""
    store = working_splits(study, repeat)
    shards = store.shards(repeat, splits, study.settings.train.memory_mib)
    if not study.settings.cluster.storage:
        return shards
    copies = tuple(study.storage / "splits" / f"{digest}.parquet" for digest in shards.hashes)
    for split, copy in zip(splits, copies, strict=True):
        if not copy.exists():
            copy.write(store.path(repeat, split))
    return Shards(copies, shards.hashes, shards.memory_mib)


def tuning_data(study: Study, repeat: int) -> TuningData:
    names = ("train", "val_unseen", "val_seen")
    return TuningData(*(for_workers(study, repeat, [name]) for name in names))


def planner_for(study: Study, repeat: int) -> Planner:
    return Planner(study.settings, working_splits(study, repeat).read(repeat, ["train"]))


def validation_fit_folder(study: Study, repeat: int, name: str) -> Path:
    """A model fitted without the validation combinations, on which a search can be judged."""
    if name == "model":
        return study.outputs / "tune" / str(repeat)
    return study.outputs / "train" / str(repeat) / f"{name}.validation"
