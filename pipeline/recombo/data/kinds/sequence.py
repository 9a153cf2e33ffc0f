"""Sentences of a small language: int32 tokens (positions,)."""

import numpy as np

from recombo.data.kinds.base import Kind, Preset


class SequenceKind(Kind):
    dtype = np.int32

    def preset(self, shape: tuple[int, ...], is_paper: bool) -> Preset:
        return Preset("lstm", 32, 16, 128, 2500, 1000, 0, 0.1, 1.0, 1.0, 0.01, follows_rows=False)
