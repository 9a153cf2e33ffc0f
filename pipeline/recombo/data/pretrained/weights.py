"""Locate an encoder's files on the Hugging Face Hub or in a folder. Only safetensors are used."""

import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from recombo.core.errors import RecomboError
from recombo.core.files import content_hash, file_hash
from recombo.core.serialization import Storable

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
# What is downloaded of a model on the Hub: never code, pickles or the weights of other frameworks.
_FILES = [
    *("model.safetensors", "model-*.safetensors", "model.safetensors.index.json", "*config*.json"),
    *("tokenizer.json", "*tokens*.json", "vocab.*", "merges.txt", "*.model", "modules.json"),
]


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


def fetch(name: str, revision: str | None) -> tuple[Path, str]:
    """Return the encoder's local folder and revision. What is cached needs no network."""
    if Path(name).is_absolute():
        return Path(name), _folder_revision(Path(name), revision)
    import huggingface_hub as hub

    try:
        # Naming the cached commit keeps the features the same, even if the model has changed since.
        cached = hub.try_to_load_from_cache(name, "config.json", revision=revision)
        commit = Path(cached).parent.name if isinstance(cached, str) else revision
        is_local = isinstance(cached, str) and not _can_list(name, commit)
        folder = Path(
            hub.snapshot_download(
                name, revision=commit, allow_patterns=_FILES, local_files_only=is_local
            )
        )
        if not any(folder.glob("*.safetensors")):
            raise FileNotFoundError("it has no model.safetensors")
    except Exception as error:
        raise RecomboError(f"Cannot get the encoder {name}: {_explain(error, revision)}") from error
    return folder, folder.name


def _can_list(name: str, commit: str | None) -> bool:
    """Whether the cache or the Hub can list a commit's files. Else a download would keep trying."""
    import huggingface_hub as hub

    for look_up in (hub.get_cached_repo_tree, partial(hub.model_info, timeout=10)):
        with suppress(Exception):
            return bool(look_up(name, revision=commit))
    return False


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
