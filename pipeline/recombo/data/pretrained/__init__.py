"""Registry of frozen pretrained encoders, keyed by input kind."""

from recombo.core.plugins import is_import_path
from recombo.data.pretrained.base import Encoder, PluginEncoder
from recombo.data.pretrained.encoders import LanguageEncoder, SpeechEncoder, VisionEncoder
from recombo.data.pretrained.weights import EncoderSpec

ENCODERS: dict[str, type[Encoder]] = {
    "image": VisionEncoder,
    "audio": SpeechEncoder,
    "document": LanguageEncoder,
}


def build_encoder(spec: EncoderSpec, device: str = "cpu", bf16: bool = False) -> Encoder:
    encoder_class = PluginEncoder if is_import_path(spec.name) else ENCODERS[spec.kind]
    return encoder_class(spec, device, bf16)
