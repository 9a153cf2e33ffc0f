"""Any input after the `project` stage: float32 (components,)."""

from recombo.data.kinds.base import Kind, Preset


class FeatureKind(Kind):
    caption = "Each stripe is one principal component of the features."

    def preset(self, shape: tuple[int, ...], is_paper: bool) -> Preset:
        return Preset("mlp", 128, 16, 64, 800, 400, 3)
