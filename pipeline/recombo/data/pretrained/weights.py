"""Locate an encoder's files on the Hugging Face Hub or in a folder. Only safetensors are used."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

from recombo.core.errors import RecomboError
from recombo.core.files import content_hash, file_hash
from recombo.core.serialization import Storable

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
_WEIGHTS_FILE = "model.safetensors"
_SHARD_INDEX_FILE = "model.safetensors.index.json"


@dataclass(frozen=True)
class EncoderSpec(Storable):
    """Identifies an encoder exactly, so that prediction computes the same features as training."""

    kind: str
    # A model name on the Hub, or the absolute path of a folder.
    name: str
    # The commit on the Hub, or a hash of the folder's weights and configuration.
    revision: str
    options: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.name} at {self.revision[:8]}"

    def found_near(self, folder: Path) -> "EncoderSpec":
        """Follows a local encoder that has moved along with `folder`. Its hash identifies it.

        Each ending of its old path is tried in that folder, and in each folder above.
        """
        old = Path(self.name)
        if not old.is_absolute() or old.is_dir():
            return self
        endings = [Path(*old.parts[start:]) for start in range(1, len(old.parts))]
        folder = folder.resolve()
        for parent, ending in product((folder, *folder.parents), endings):
            with suppress(RecomboError, OSError):
                _folder_revision(parent / ending, self.revision)
                return replace(self, name=str(parent / ending))
        return self


def fetch(name: str, revision: str | None, optional_files: tuple[str, ...]) -> tuple[Path, str]:
    """Return the encoder's local folder and revision, downloading whatever is not cached.

    `optional_files` are downloaded too, if the model has them. A cached commit needs no network.
    """
    if Path(name).is_absolute():
        return Path(name), _folder_revision(Path(name), revision)
    try:
        folder = _download_required(name, "config.json", revision).parent
        is_cached = any((folder / file).exists() for file in (_WEIGHTS_FILE, _SHARD_INDEX_FILE))
        if not (is_cached and revision == folder.name):
            _download_optional(name, optional_files, folder.name, is_cached)
        if not (folder / _SHARD_INDEX_FILE).exists() and _download(
            name, _WEIGHTS_FILE, folder.name
        ):
            return folder, folder.name
        index = json.loads(_download_required(name, _SHARD_INDEX_FILE, folder.name).read_text())
        for shard in set(index["weight_map"].values()):
            _download_required(name, shard, folder.name)
    except Exception as error:
        raise RecomboError(f"Cannot get the encoder {name}: {_explain(error, revision)}") from error
    return folder, folder.name


def _explain(error: BaseException, revision: str | None) -> str:
    """Return the cause of a failed download, and the remedy."""
    from huggingface_hub import errors

    # The client reports any refusal as a lack of network, with the real answer as its cause.
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, errors.GatedRepoError):
        return "it is gated. Accept its terms on Hugging Face, and set HF_TOKEN."
    if isinstance(error, errors.RepositoryNotFoundError):
        return "Hugging Face has not found it. Check embed.model, or set HF_TOKEN if it is private."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"it has no revision {revision}. Check embed.model."
    cause = " ".join(str(error).split())[:240].rstrip(".") or type(error).__name__
    return (
        f"{cause}. Check embed.model, run `recombo check` where there is a network, or name a "
        "folder that holds it with safetensors weights. On a cluster, every node needs a network "
        "or the same HF_HOME."
    )


def _download_optional(name: str, files: tuple[str, ...], revision: str, is_cached: bool) -> None:
    """Download those of the files that exist. If the weights are cached, no network is needed."""
    for file in files:
        try:
            _download(name, file, revision)
        except Exception as error:
            # A mirror may answer for a missing file with a plain 403 or 404.
            response = getattr(error, "response", None) or getattr(
                error.__cause__, "response", None
            )
            if getattr(response, "status_code", None) in (403, 404):
                continue
            if is_cached:
                return
            raise


def _download_required(name: str, file: str, revision: str | None) -> Path:
    if (path := _download(name, file, revision)) is None:
        raise FileNotFoundError(f"it has no {_WEIGHTS_FILE if file == _SHARD_INDEX_FILE else file}")
    return path


def _download(name: str, file: str, revision: str | None) -> Path | None:
    """Return the file's cached path, or None if the model has no such file (also cached)."""
    import huggingface_hub as hub
    from huggingface_hub.errors import HfHubHTTPError, RemoteEntryNotFoundError

    if (cached := hub.try_to_load_from_cache(name, file, revision=revision)) is not None:
        return Path(cached) if isinstance(cached, str) else None
    # Fail fast without a network, where a download would keep retrying. An HTTP error is fine
    # here, because it shows that the Hub is reachable.
    with suppress(HfHubHTTPError):
        hub.get_hf_file_metadata(hub.hf_hub_url(name, file, revision=revision))
    try:
        return Path(hub.hf_hub_download(name, file, revision=revision))
    except RemoteEntryNotFoundError:
        return None


def _folder_revision(folder: Path, expected_revision: str | None) -> str:
    """Hash a local encoder's files, and check the hash against `expected_revision` if given."""
    if not folder.is_dir():
        raise RecomboError(
            f"The encoder's folder {folder} does not exist. Put it there, or under the same name "
            "in or beside the model's folder. On a cluster, every node needs it at this path."
        )
    weights = sorted(folder.glob("*.safetensors"))
    if not weights or not (folder / "config.json").is_file():
        raise RecomboError(
            f"The encoder's folder {folder} needs config.json and safetensors weights, as "
            "save_pretrained writes them. Pickled weights are never loaded."
        )
    configs = sorted(folder.glob("*.json"))
    revision = content_hash([file_hash(file) for file in weights + configs])
    if expected_revision not in (None, revision):
        raise RecomboError(f"{folder} no longer holds the encoder that the model was trained on.")
    return revision
