"""Finds an encoder's files, on the Hugging Face hub or in a folder. Only safetensors count."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from recombo.core.errors import RecomboError
from recombo.core.files import content_hash, file_hash

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"


@dataclass(frozen=True)
class EncoderSpec:
    """Names an encoder exactly, so that prediction computes the features that training had."""

    kind: str
    # A name on the hub, or the absolute path of a folder.
    name: str
    # The hub's commit, or a hash of the folder's weights.
    revision: str
    options: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.name} at {self.revision[:8]}"


def fetch(name: str, revision: str | None, extras: tuple[str, ...]) -> tuple[Path, str]:
    """The folder of the encoder's files, and its revision. What is cached needs no network."""
    if Path(name).is_absolute():
        return Path(name), _folder_revision(Path(name), revision)
    from huggingface_hub.errors import EntryNotFoundError

    try:
        folder = _file(name, "config.json", revision).parent
        if not (folder / _WEIGHTS).exists() or not all((folder / n).exists() for n in extras[:1]):
            for extra in extras:
                with suppress(EntryNotFoundError):
                    _file(name, extra, folder.name)
            # Last, because their presence says that the rest has been fetched.
            _fetch_weights(name, folder)
    except Exception as error:
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0][:160]
        raise RecomboError(
            f"Cannot get the encoder {name} with safetensors weights ({cause}). Check embed.model, "
            "run `recombo check` where there is a network, or name a folder that holds it."
        ) from error
    return folder, folder.name


def _file(name: str, file: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(name, file, revision=revision)
    if isinstance(cached, str):
        return Path(cached)
    return Path(hf_hub_download(name, file, revision=revision))


def _fetch_weights(name: str, folder: Path) -> None:
    from huggingface_hub.errors import EntryNotFoundError

    if not (folder / _INDEX).exists():
        with suppress(EntryNotFoundError):
            _file(name, _WEIGHTS, folder.name)
            return
    for shard in set(
        json.loads(_file(name, _INDEX, folder.name).read_text())["weight_map"].values()
    ):
        _file(name, shard, folder.name)


def _folder_revision(folder: Path, wanted: str | None) -> str:
    files = sorted(folder.glob("*.safetensors"))
    if not files or not (folder / "config.json").is_file():
        raise RecomboError(
            f"The encoder's folder {folder} needs config.json and safetensors weights, as "
            "save_pretrained writes them. Pickled weights are never loaded."
        )
    found = content_hash([file_hash(file) for file in files])
    if wanted not in (None, found):
        raise RecomboError(f"{folder} no longer holds the encoder that the model was trained on.")
    return found
