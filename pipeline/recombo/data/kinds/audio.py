"""Recordings: float32 (mel bands, frames)."""

from recombo.data.kinds.base import Kind, Preset


class AudioKind(Kind):
    # A band has one mean and one scale, wherever in time.
    pooled_axes = (0, 2)
    convolved = "frames"
    augmentation = "frames"
    caption = "Time runs across, and pitch up."

    def preset(self, shape: tuple[int, ...], is_paper: bool) -> Preset:
        return Preset("conv", 128, 16, 64, 1500, 400, 0.5)
