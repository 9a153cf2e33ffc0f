"""Single words, letter by letter: uint8 one-hot (alphabet, positions)."""

import numpy as np

from recombo.data.kinds.base import Kind, Preset
from recombo.data.schema import InputSpec


class LetterKind(Kind):
    dtype = np.uint8
    full_scale = 1.0
    convolved = "frames"

    def preset(self, shape: tuple[int, ...], is_paper: bool) -> Preset:
        return Preset("mlp", 128, 16, 64, 1000, 400, 15, follows_rows=False)

    def compositions(self, shape: tuple[int, ...], slots: int) -> list[str]:
        return ["concatenation", "sum"]

    def show(self, scaled: np.ndarray, spec: InputSpec) -> dict[str, str]:
        alphabet = spec.options["alphabet"]
        return {"text": "".join(alphabet[c.argmax()] for c in scaled.T if c.sum() > 0.5)}
