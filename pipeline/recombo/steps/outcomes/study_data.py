"""An outcome study's rows, and the files that its stages pass to each other."""

from collections.abc import Mapping
from pathlib import Path

from recombo.core.journal import Result
from recombo.core.results import pack_results, read_result, unpack_results, write_result
from recombo.data.parquet import read_samples
from recombo.data.schema import Samples
from recombo.study import Study


def read_split(study: Study, repeat: int, split: str) -> Samples:
    return read_samples(study.splits.path(repeat, split))


def has_refit(study: Study) -> bool:
    """Whether the study also fits a model on all the rows."""
    refit = study.settings.train.refit
    return study.settings.split.holdout != "none" if refit == "auto" else refit


def candidates_path(study: Study, name: int | str, outcome: int) -> Path:
    """Where `train` keeps an outcome's fits and folds. `name` is a repeat, or "deploy"."""
    return study.outputs / "train" / f"candidates-{name}-{outcome}"


def write_parts(path: Path, parts: Mapping[str, Mapping[str, Result]]) -> None:
    write_result(path, pack_results({name: pack_results(part) for name, part in parts.items()}))


def read_parts(path: Path) -> dict[str, dict[str, Result]]:
    return {name: unpack_results(part) for name, part in unpack_results(read_result(path)).items()}
