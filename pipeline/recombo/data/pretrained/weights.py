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
    # The hub's commit, or a hash of the folder's weights and settings.
    revision: str
    options: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.name} at {self.revision[:8]}"


def fetch(name: str, revision: str | None, extras: tuple[str, ...]) -> tuple[Path, str]:
    """The folder of the encoder's files, and its revision. What is cached needs no network."""
    if Path(name).is_absolute():
        return Path(name), _folder_revision(Path(name), revision)
    try:
        folder = _needed(name, "config.json", revision).parent
        for extra in extras:
            _file(name, extra, folder.name)
        if _file(name, _WEIGHTS, folder.name) is None:
            index = json.loads(_needed(name, _INDEX, folder.name).read_text())
            for shard in set(index["weight_map"].values()):
                _needed(name, shard, folder.name)
    except Exception as error:
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0][:160]
        raise RecomboError(
            f"Cannot get the encoder {name} with safetensors weights ({cause}). Check embed.model, "
            "run `recombo check` where there is a network, or name a folder that holds it. On a "
            "cluster, every node needs a network or the same HF_HOME."
        ) from error
    return folder, folder.name


def _needed(name: str, file: str, revision: str | None) -> Path:
    if (path := _file(name, file, revision)) is None:
        raise FileNotFoundError(f"it has no {_WEIGHTS if file == _INDEX else file}")
    return path


def _file(name: str, file: str, revision: str | None) -> Path | None:
    """None if the model has no such file, which the cache remembers too."""
    import huggingface_hub as hub
    from huggingface_hub.errors import HfHubHTTPError, RemoteEntryNotFoundError

    if (cached := hub.try_to_load_from_cache(name, file, revision=revision)) is not None:
        return Path(cached) if isinstance(cached, str) else None
    # A download keeps trying for long where there is no network. Any answer shows that there is.
    with suppress(HfHubHTTPError):
        hub.get_hf_file_metadata(hub.hf_hub_url(name, file, revision=revision))
    try:
        return Path(hub.hf_hub_download(name, file, revision=revision))
    except RemoteEntryNotFoundError:
        return None


def _folder_revision(folder: Path, wanted: str | None) -> str:
    if not folder.is_dir():
        raise RecomboError(
            f"The encoder's folder {folder} does not exist. Every machine that computes features "
            "or predicts needs it at this path."
        )
    weights = sorted(folder.glob("*.safetensors"))
    if not weights or not (folder / "config.json").is_file():
        raise RecomboError(
            f"The encoder's folder {folder} needs config.json and safetensors weights, as "
            "save_pretrained writes them. Pickled weights are never loaded."
        )
    found = content_hash([file_hash(file) for file in (*weights, *sorted(folder.glob("*.json")))])
    if wanted not in (None, found):
        raise RecomboError(f"{folder} no longer holds the encoder that the model was trained on.")
    return found
