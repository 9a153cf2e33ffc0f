"""The two files of a stored model, model.json and weights.safetensors, and its pickled form."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.numpy

from recombo import __version__
from recombo.core.errors import RecomboError, check_path
from recombo.core.files import file_hash, read_json, replacing, write_json
from recombo.core.plugins import copy_plugins, refuse_script_classes
from recombo.core.serialization import Arrays, decode_value, encode_value
from recombo.model.migrations import migrate_files
from recombo.model.model import Model

FORMAT_VERSION = 5
_WEIGHTS = "weights.safetensors"
_DESCRIPTION = "model.json"
_REMEDY = "Copy the model's whole folder again, or run its study."


def encode_model(model: Model) -> tuple[dict[str, Any], Arrays]:
    description, arrays = encode_value(model)
    return {"format_version": FORMAT_VERSION, "recombo_version": __version__, **description}, arrays


def decode_model(description: dict[str, Any], arrays: Arrays, folder: Path) -> Model:
    """A model of any format. Its plug-ins and local encoders are looked for near `folder`."""
    description = dict(description)
    version, _ = description.pop("format_version"), description.pop("recombo_version", None)
    if version > FORMAT_VERSION:
        raise RecomboError(
            f"This model has model format {version}, and this recombo reads up to "
            f"{FORMAT_VERSION}. Upgrade recombo."
        )
    if version < FORMAT_VERSION:
        model = migrate_files(description, arrays, folder)
    else:
        model = decode_value(description, arrays)
    if not all(method.can_be_stored for method in model.methods):
        raise ValueError("it holds a pickle, which is never loaded")
    return model.with_encoders_near(folder)


def save_model(folder: Path, model: Model) -> None:
    """Writes the two files and copies any plug-ins. It touches no other file in the folder."""
    refuse_script_classes(model.plugins)
    description, arrays = encode_model(model)
    # Both files are complete before either replaces an old one.
    with replacing(folder / _DESCRIPTION) as json_file, replacing(folder / _WEIGHTS) as weights:
        # Bytes, because safetensors' own writer makes a file that only its owner can read.
        weights.write_bytes(safetensors.numpy.save(arrays))
        write_json(json_file, description | {"weights_sha256": file_hash(weights)})
    copy_plugins(model.plugins, folder / "plugins")


def read_model(folder: Path) -> Model:
    """Checks the files, and returns their model."""
    if not (folder / _DESCRIPTION).is_file():
        raise RecomboError(
            f"{folder} is not a recombo model: it has no {_DESCRIPTION}. "
            "A finished study has its model in outputs/model."
        )
    description, path = read_json(folder / _DESCRIPTION, _REMEDY), folder / _WEIGHTS
    try:
        if not path.is_file() or file_hash(path) != description.pop("weights_sha256"):
            raise RecomboError(f"{path} is missing or damaged: its checksum differs. {_REMEDY}")
        return decode_model(description, safetensors.numpy.load_file(path), folder)
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise RecomboError(f"{folder / _DESCRIPTION} is damaged ({error!r}). {_REMEDY}") from error


def check_model_destination(path: Any) -> Path:
    """Refuses a folder that holds anything but a recombo model."""
    folder, holds_model = check_path(path, "The model's folder"), False
    # Other libraries write a model.json too.
    with suppress(OSError, ValueError, AttributeError):
        holds_model = json.loads((folder / _DESCRIPTION).read_bytes()).get("recombo_version")
    if folder.is_file() or (any(folder.glob("*")) and not holds_model):
        raise RecomboError(
            f"{folder} exists and is not a model, so it is kept. Choose another folder."
        )
    return folder
