"""Pictures: uint8 (channels, height, width)."""

import numpy as np

from recombo.data.kinds.base import Kind, Preset, picture
from recombo.data.schema import InputSpec


class ImageKind(Kind):
    dtype = np.uint8
    full_scale = 255.0
    convolved = "pixels"

    def preset(self, shape: tuple[int, ...], is_paper: bool) -> Preset:
        if min(shape[1:]) < 16:
            return Preset("mlp", 256, 16, 128, 1200, 400, 30, 0.2)
        # Without replay a step costs half as much, and the search needs a well-trained h.
        steps, trial_steps = (3500, 700) if is_paper else (3000, 400)
        return Preset("conv", 256, 24, 128, steps, trial_steps, 12, 0.2)

    def compositions(self, shape: tuple[int, ...], slots: int) -> list[str]:
        return ["sum", "bounded_sum"] + ["mask_color", "mask_tint"] * (slots == 2 and shape[0] > 1)

    def show(self, scaled: np.ndarray, spec: InputSpec) -> dict[str, str]:
        return picture(scaled)
