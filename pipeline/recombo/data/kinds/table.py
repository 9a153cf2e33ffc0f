"""Rows of measurements: float32 (features,), with NaN for a gap."""

from recombo.data.kinds.base import Kind, Preset


class TableKind(Kind):
    has_units = True
    caption = "Each stripe is one standardised feature."

    def preset(self, shape: tuple[int, ...], is_paper: bool) -> Preset:
        return Preset("mlp", 128, 16, 64, 800, 400, 3)
