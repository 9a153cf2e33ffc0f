"""Any input after the `project` stage: float32 (components,)."""

from recombo.data.kinds.base import Kind, Preset


class FeatureKind(Kind):
    caption = "Each stripe is one principal component of the features."

    # They are scaled already.
    full_scale = 1.0

    def compositions(self, shape: tuple[int, ...], slots: int) -> list[str]:
        return ["interacting", "sum"]

    def preset(self, shape: tuple[int, ...], is_paper: bool) -> Preset:
        return Preset("linear", 64, 24, 128, 400, 400, 8)
