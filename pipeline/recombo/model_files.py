"""The two files of any stored model: model.json and weights.safetensors."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import safetensors.numpy

from recombo import __version__
from recombo.core.arguments import check_path
from recombo.core.errors import RecomboError
from recombo.core.files import file_hash, read_json, replacing, write_json
from recombo.core.journal import Arrays

FORMAT_VERSION = 5
_WEIGHTS = "weights.safetensors"
_DESCRIPTION = "model.json"
_REMEDY = "Copy the model's whole folder again, or run its study."
Model = TypeVar("Model")


def write_model(folder: Path, description: dict[str, Any], arrays: Arrays) -> None:
    """Writes the model's two files, and touches no other file in the folder."""
    arrays = {name: np.array(array, order="C") for name, array in arrays.items()}
    # Both files are complete before either replaces an old one.
    with replacing(folder / _DESCRIPTION) as json_file, replacing(folder / _WEIGHTS) as weights:
        # Bytes, because safetensors' own writer makes a file that only its owner can read.
        weights.write_bytes(safetensors.numpy.save(arrays))
        versions = {"format_version": FORMAT_VERSION, "recombo_version": __version__}
        write_json(json_file, versions | description | {"weights_sha256": file_hash(weights)})


def read_model(folder: Path, decode: Callable[[dict[str, Any], Arrays], Model]) -> Model:
    """Checks the files, and returns what `decode` makes of the description and the arrays."""
    if not (folder / _DESCRIPTION).is_file():
        raise RecomboError(
            f"{folder} is not a recombo model: it has no {_DESCRIPTION}. "
            "A finished study has its model in outputs/model."
        )
    description, path = read_json(folder / _DESCRIPTION, _REMEDY), folder / _WEIGHTS
    try:
        if description["format_version"] > FORMAT_VERSION:
            raise RecomboError(
                f"{folder} has model format {description['format_version']}, and this recombo "
                f"reads up to {FORMAT_VERSION}. Upgrade recombo."
            )
        if not path.is_file() or file_hash(path) != description["weights_sha256"]:
            raise RecomboError(f"{path} is missing or damaged: its checksum differs. {_REMEDY}")
        return decode(description, safetensors.numpy.load_file(path))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise RecomboError(f"{folder / _DESCRIPTION} is damaged ({error!r}). {_REMEDY}") from error


def description_keys(folder: Path) -> set[str]:
    """The keys of the folder's model.json, or none if that cannot be read."""
    try:
        description = json.loads((folder / _DESCRIPTION).read_bytes())
    except (OSError, ValueError):
        return set()
    return set(description) if isinstance(description, dict) else set()


def check_model_destination(path: Any) -> Path:
    """Refuses a folder that holds anything but a recombo model."""
    folder = check_path(path, "The model's folder")
    # Other libraries write a model.json too.
    holds_model = "recombo_version" in description_keys(folder)
    if folder.is_file() or (any(folder.glob("*")) and not holds_model):
        raise RecomboError(
            f"{folder} exists and is not a model, so it is kept. Choose another folder."
        )
    return folder
