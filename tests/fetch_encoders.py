"""Fetches the default pretrained encoders, for tests that have no network."""

from pathlib import Path

from recombo.data.pretrained import ENCODERS
from recombo.training.embedding import find_encoder

if __name__ == "__main__":
    for kind, encoder in ENCODERS.items():
        spec = find_encoder("auto", kind, Path())[0]
        print(spec or f"{encoder.default} is not available, so its test will skip.")
