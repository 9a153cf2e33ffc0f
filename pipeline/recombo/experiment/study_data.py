"""What several stages read."""

from collections.abc import Sequence
from pathlib import Path

from recombo.data.schema import TESTS
from recombo.data.shards import Shards
from recombo.experiment.jobs import TuningData
from recombo.experiment.planner import Planner
from recombo.experiment.study import Study


def for_workers(study: Study, repeat: int, splits: Sequence[str]) -> Shards:
    """Where there is a shared storage, the files are copied there, once, under their hashes."""
    shards = study.splits.shards(repeat, splits, study.settings.train.memory_mib)
    if not study.settings.cluster.storage:
        return shards
    copies = tuple(study.storage / "splits" / f"{digest}.parquet" for digest in shards.hashes)
    for split, copy in zip(splits, copies, strict=True):
        if not copy.exists():
            copy.write(study.splits.path(repeat, split))
    return Shards(copies, shards.hashes, shards.memory_mib)


def tuning_data(study: Study, repeat: int) -> TuningData:
    names = ("train", "val_unseen", "val_seen")
    return TuningData(*(for_workers(study, repeat, [name]) for name in names))


def tests_for_workers(study: Study, repeat: int) -> dict[str, Shards]:
    return {split: for_workers(study, repeat, [split]) for split in TESTS}


def planner_for(study: Study, repeat: int) -> Planner:
    return Planner(study.settings, study.splits.read(repeat, ["train"]))


def validation_fit_folder(study: Study, repeat: int, name: str) -> Path:
    """A model fitted without the validation combinations, on which a search can be judged."""
    if name == "model":
        return study.outputs / "tune" / str(repeat)
    return study.outputs / "train" / str(repeat) / f"{name}.validation"
