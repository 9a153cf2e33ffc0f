"""What several stages read."""

from pathlib import Path

import numpy as np

from recombo.data.parquet import read_inputs
from recombo.data.schema import TESTS
from recombo.jobs import TuningData
from recombo.study import Study


def tuning_data(study: Study, repeat: int) -> TuningData:
    names = ("train", "val_unseen", "val_seen")
    return TuningData(*(study.splits.read(repeat, [name]) for name in names))


def unlabelled_tests(study: Study, repeat: int) -> list[np.ndarray]:
    """Only evaluate reads the test labels."""
    return [read_inputs(study.splits.path(repeat, split))[1] for split in TESTS]


def probe_folder(study: Study, repeat: int, name: str) -> Path:
    """A model fitted without the validation combinations, on which a search can be judged."""
    if name == "model":
        return study.outputs / "tune" / str(repeat)
    return study.outputs / "train" / str(repeat) / f"{name}.probe"
