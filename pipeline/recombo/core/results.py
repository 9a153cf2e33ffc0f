"""Several results as one, and results as files of a study's outputs."""

from collections.abc import Mapping
from pathlib import Path

from recombo.core.errors import RecomboError
from recombo.core.journal import Result, load_result, save_result
from recombo.core.storage import Storage


def packed(parts: Mapping[str, Result]) -> Result:
    arrays = {
        f"{name}/{key}": array for name, part in parts.items() for key, array in part.arrays.items()
    }
    return Result(arrays, {name: part.notes for name, part in parts.items()})


def unpacked(whole: Result) -> dict[str, Result]:
    parts = {name: Result({}, notes) for name, notes in whole.notes.items()}
    for key, array in whole.arrays.items():
        name, _, rest = key.partition("/")
        parts[name].arrays[rest] = array
    return parts


def write_result(path: Path, result: Result) -> None:
    save_result(Storage(str(path.parent.absolute())) / path.name, result)


def read_result(path: Path) -> Result:
    if (result := load_result(Storage(str(path.parent.absolute())) / path.name)) is None:
        raise RecomboError(f"{path} is missing or damaged. Run `recombo run` to make it.")
    return result
