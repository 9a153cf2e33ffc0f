"""Selects and loads a pretrained encoder, and computes its features in chunks of rows."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from recombo.core.errors import RecomboError
from recombo.core.plugins import is_import_path
from recombo.core.precision import wants_bf16
from recombo.core.settings import Settings
from recombo.data.pretrained import ENCODERS, build_encoder
from recombo.data.pretrained.base import Encoder, Features, build_network, wrap_encoder_errors
from recombo.data.pretrained.encoders import TextTower, VisionEncoder, is_image_text
from recombo.data.pretrained.weights import EncoderSpec, fetch
from recombo.data.schema import InputSpec, Originals
from recombo.training.backend import Backend, Call

_TEXT_KIND = "document"


def find_input_encoder(
    settings: Settings, kind: str, base: Path, has_gpu: bool = False, has_prompt: bool = False
) -> tuple[EncoderSpec | None, list[str]]:
    """`find_encoder` for a study's inputs. Only the user's own data has an encoder."""
    setting = settings.embed.model
    if not settings.data.path:
        is_set = setting not in ("auto", "none")
        return None, ["embed.model is for the files of data.path, so it is not used."] * is_set
    if (setting, kind) == ("auto", "image") and (has_gpu or has_prompt):
        try:
            return find_encoder(VisionEncoder.larger, kind, base)
        except RecomboError:
            if has_prompt:
                raise
    spec, notes = find_encoder(setting, kind, base)
    if has_prompt and not (spec and kind == "image" and _reads_texts(spec)):
        raise RecomboError(
            "A prompt needs photos, and an image-text encoder such as CLIP or SigLIP. Set "
            f"embed.model to auto, which takes {VisionEncoder.larger}, or remove the prompt."
        )
    return spec, notes


def _reads_texts(spec: EncoderSpec) -> bool:
    return not is_import_path(spec.name) and is_image_text(fetch(spec.name, spec.revision)[0])


def find_encoder(setting: str, kind: str, base: Path) -> tuple[EncoderSpec | None, list[str]]:
    """Resolve `embed.model` to an encoder, if any, and notes for the user. Downloads the weights.

    `setting` is `auto`, `none`, a Hugging Face NAME or NAME@REVISION, a folder that may be
    relative to `base`, or a plug-in's `module:Class`.
    """
    if setting == "none" or (setting == "auto" and kind not in ENCODERS):
        return None, []
    if kind not in ENCODERS:
        raise RecomboError(
            f"embed.model is {setting}, but only photos, recordings and texts have pretrained "
            f"encoders, and these inputs are of the kind {kind}. Set it to auto."
        )
    name = ENCODERS[kind].default if setting == "auto" else setting
    folder = base / Path(name).expanduser()
    if setting != "auto" and (folder.exists() or name.startswith((".", "/", "~"))):
        name, pinned = str(folder.resolve()), ""
    elif is_import_path(name):
        return EncoderSpec(kind, name, build_network(name)[1]), []
    else:
        name, _, pinned = name.partition("@")
    try:
        _, revision = fetch(name, pinned or None)
        return EncoderSpec(kind, name, revision), []
    except RecomboError:
        if setting != "auto":
            raise
    return None, [
        f"The encoder {name} is not available, so the raw inputs are used, which is usually far "
        f"less accurate. With network access, set embed.model: {name} and run `recombo check`."
    ]


def find_name_encoder(
    setting: str, input_encoder: EncoderSpec | None, base: Path
) -> EncoderSpec | None:
    """Resolve `embed.level_names`. With `auto` it is the inputs' encoder, if that reads text."""
    if setting == "auto":
        return input_encoder if input_encoder and input_encoder.kind == _TEXT_KIND else None
    encoder, _ = find_encoder(setting, _TEXT_KIND, base)
    return encoder and replace(encoder, options={"precision": "fp32"})


def embed_texts(spec: EncoderSpec, texts: list[str], backend: Backend) -> np.ndarray:
    """The (texts, features) output of a text encoder's last layer."""
    chunks = compute_embeddings(spec, [partial(str, text) for text in texts], backend)
    return np.concatenate([[*features.values()][-1] for features in chunks])


def embed_prompts(spec: EncoderSpec, texts: list[str], backend: Backend) -> np.ndarray:
    """The (texts, features) vectors of an image-text model's `TextTower`."""
    size = ENCODERS[spec.kind].chunk_rows
    chunks = (texts[start : start + size] for start in range(0, len(texts), size))
    return np.concatenate(list(backend.map(Call(_load_text_tower, (spec,)), chunks)))


def _load_text_tower(spec: EncoderSpec, device: str) -> TextTower:
    return TextTower(spec, device, wants_bf16(spec.options["precision"], torch.device(device)))


def resolve_precision(setting: str, backend: Backend) -> str:
    """Resolve `embed.precision` to fp32 or bf16, for the device that will compute the features.

    A model stores the result, so that it computes the same features on other hardware.
    """
    if setting != "auto":
        return setting
    (is_bf16,) = backend.map(Call(_make_bf16_check, ()), [setting])
    return "bf16" if is_bf16 else "fp32"


def _make_bf16_check(device: str) -> Callable[[str], bool]:
    return partial(wants_bf16, device=torch.device(device))


def configure_encoder(
    spec: EncoderSpec, inputs: InputSpec, originals: Originals, precision: str
) -> EncoderSpec:
    """Return `spec` with the preprocessing options for these inputs, and the precision."""
    if is_import_path(spec.name):
        return replace(spec, options={"precision": precision})
    encoder_class = ENCODERS[spec.kind]
    with wrap_encoder_errors(spec.name):
        folder, _ = fetch(spec.name, spec.revision)
        options = encoder_class.options_for(folder, originals)
    shared_options = {
        key: inputs.options[key] for key in encoder_class.shared_options if key in inputs.options
    }
    return replace(spec, options={**options, **shared_options, "precision": precision})


def load_encoder(spec: EncoderSpec, device: str) -> Encoder:
    bf16 = wants_bf16(spec.options["precision"], torch.device(device))
    return build_encoder(spec, device, bf16)


def split_into_chunks(spec: EncoderSpec, originals: Originals) -> Iterator[Originals]:
    """Split the inputs into lists of the encoder's chunk size."""
    size = ENCODERS[spec.kind].chunk_rows
    for start in range(0, len(originals), size):
        yield [originals[row] for row in range(start, min(start + size, len(originals)))]


def compute_embeddings(
    spec: EncoderSpec, originals: Originals, backend: Backend
) -> Iterator[Features]:
    """Compute the encoder's features on the backend, and yield them in order, chunk by chunk."""
    return backend.map(Call(load_encoder, (spec,)), split_into_chunks(spec, originals))
