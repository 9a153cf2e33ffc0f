"""Which pretrained encoder a study uses, and its features, a chunk of rows at a time."""

from collections.abc import Iterator
from pathlib import Path

import torch

from recombo.core.errors import RecomboError
from recombo.data.dataset import Originals
from recombo.data.pretrained import ENCODERS
from recombo.data.pretrained.base import Encoder, Features, explained
from recombo.data.pretrained.weights import EncoderSpec, fetch
from recombo.data.schema import InputSpec
from recombo.experiment.backend import Backend, Call
from recombo.experiment.study import Study
from recombo.models.precision import wants_bf16


def encoder_of(study: Study, kind: str) -> tuple[EncoderSpec | None, list[str]]:
    """Fetches the weights. Also gives the notes for the user."""
    wanted = study.settings.embed.model
    if study.settings.data.path:
        return find_encoder(wanted, kind, study.folder)
    is_named = wanted not in ("auto", "none")
    return None, ["embed.model is for the files of data.path, so it is not used."] * is_named


def find_encoder(setting: str, kind: str, base: Path) -> tuple[EncoderSpec | None, list[str]]:
    if setting == "none" or (setting == "auto" and kind not in ENCODERS):
        return None, []
    if kind not in ENCODERS:
        raise RecomboError(
            f"embed.model is {setting}, but only photos, recordings and texts have pretrained "
            f"encoders, and these inputs are of the kind {kind}. Make it auto."
        )
    name = ENCODERS[kind].default if setting == "auto" else setting
    folder = base / Path(name).expanduser()
    if setting != "auto" and (folder.exists() or name.startswith((".", "/", "~"))):
        name = str(folder.resolve())
    try:
        return EncoderSpec(kind, name, fetch(name, None, ENCODERS[kind].files)[1]), []
    except RecomboError:
        if setting != "auto":
            raise
    return None, [
        f"The encoder {name} cannot be had, so the raw inputs are used, which is far less "
        f"accurate as a rule. With a network, set embed.model: {name} and run `recombo check`."
    ]


def fitted_to(
    spec: EncoderSpec, inputs: InputSpec, originals: Originals, precision: str
) -> EncoderSpec:
    kind = ENCODERS[spec.kind]
    with explained(spec.name):
        options = kind.options_for(fetch(spec.name, spec.revision, kind.files)[0], originals)
    shared = {key: inputs.options[key] for key in kind.shared_options if key in inputs.options}
    return EncoderSpec(
        spec.kind, spec.name, spec.revision, {**options, **shared, "precision": precision}
    )


def load_encoder(spec: EncoderSpec, device: str) -> Encoder:
    bf16 = wants_bf16(spec.options["precision"], torch.device(device))
    return ENCODERS[spec.kind](spec, device, bf16)


def try_out(spec: EncoderSpec) -> None:
    """Refuses one that cannot be loaded, or takes another kind of input."""
    ENCODERS[spec.kind](spec)


def chunked(spec: EncoderSpec, originals: Originals) -> Iterator[Originals]:
    size = ENCODERS[spec.kind].chunk_rows
    for at in range(0, len(originals), size):
        yield [originals[row] for row in range(at, min(at + size, len(originals)))]


def embedded(spec: EncoderSpec, originals: Originals, backend: Backend) -> Iterator[Features]:
    return backend.map(Call(load_encoder, (spec,)), chunked(spec, originals))
